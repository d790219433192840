"""The cascade's talker stage: text to a Piper voice's latent frames, a clause at a time."""

import math
import re
from collections import deque

import numpy as np
from piper.phoneme_ids import phonemes_to_ids
from piper.phonemize_espeak import EspeakPhonemizer

from omnitriton.families.cascade import graphs
from omnitriton.families.cascade.voices import Piper, Voice, check_parameters
from omnitriton.families.splitting import Clauses, Passages, is_speakable
from omnitriton.messages import (
    Array,
    Body,
    Close,
    Consumed,
    Decoding,
    Frames,
    Open,
    Progress,
    Reason,
    Speech,
    Text,
)
from omnitriton.parameters import LARGEST
from omnitriton.topology import FRAME_SECONDS
from omnitriton.worker import Job, Port, Worker

AHEAD = 3  # clauses that code2wav may have waiting
UNSPOKEN = re.compile(r"[\x00-\x1f]|[*#`]{2,}|`|^\s*[*#]\s|(?<=\w)\*|\*(?=\w)")  # control characters and Markdown


class Speaker:
    def __init__(self, voice: Voice, phonemizer: EspeakPhonemizer) -> None:
        self.voice, self._phonemizer, self._session = voice, phonemizer, graphs.front_half(voice)

    def phonemes(self, text: str) -> list[int]:
        """Empty if there is nothing to say."""
        config = self.voice.config
        sentences = self._phonemizer.phonemize(config["espeak"]["voice"], UNSPOKEN.sub(" ", text))
        phonemes = [each for sentence in sentences for each in (*sentence, " ") if each in config["phoneme_id_map"]]
        return phonemes_to_ids(phonemes[:-1], config["phoneme_id_map"]) if any(map(str.isalpha, phonemes)) else []

    def latents(self, phonemes: list[int], random: np.random.Generator, temperature: float) -> np.ndarray:
        """[frames, width]"""
        usual = self.voice.config["inference"]
        scales = usual["noise_scale"] * temperature, usual["length_scale"], usual["noise_w"] * temperature
        inputs = {
            "input": np.array([phonemes], np.int64),
            "input_lengths": np.array([len(phonemes)], np.int64),
            "scales": np.array(scales, np.float32),
            "noise": random.standard_normal(graphs.NOISE, np.float32),
        }
        return self._session.run(None, inputs)[0][0].T


class PiperTalker(Worker):
    """A step is one clause. Streams take turns, and a new one goes first."""

    def __init__(self, family: Piper) -> None:
        phonemizer = EspeakPhonemizer()
        self._speakers = {name: Speaker(voice, phonemizer) for name, voice in family.files.items()}
        self._family = family
        self.jobs: deque[_Reading] = deque()
        for speaker in self._speakers.values():
            speaker.latents(speaker.phonemes("Ready."), np.random.default_rng(), 1)

    def open(self, port: Port, opening: Open) -> Job:
        if not isinstance(opening, Speech):
            raise self.refusal()
        self._family.check_speech(opening)
        check_parameters(opening.parameters)
        job = _Reading(self, port, self._speakers[self._family.voices.resolve(opening.voice)], opening)
        self.jobs.appendleft(job)
        return job

    def step(self) -> bool:
        for _ in range(len(self.jobs)):
            self.jobs.rotate(-1)
            if self.jobs[-1].advance():
                return True
        return False


class _Reading(Job):
    def __init__(self, worker: PiperTalker, port: Port, speaker: Speaker, speech: Speech) -> None:
        self._worker, self._port, self._speaker, parameters = worker, port, speaker, speech.parameters
        self._clauses, self._random = Clauses(), np.random.default_rng((parameters.seed or 0) % 2**64)
        self._temperature = 1.0 if parameters.talker.temperature is None else parameters.talker.temperature
        self._latents_a_frame = FRAME_SECONDS * speaker.voice.rate / graphs.HOP
        self._limit = int((parameters.talker.max_tokens or LARGEST) * self._latents_a_frame)
        self._phonemes = self._latents = self._unconsumed = 0
        self._clauses.add(speech.text)
        self._clauses.closed, self._is_long = not speech.live, not speech.live and len(speech.text) > Passages.LONGEST
        port.forward(Decoding(speaker.voice.name, parameters.speed))

    def feed(self, body: Body) -> None:
        if isinstance(body, Text):
            self._clauses.add(body.text)
        elif isinstance(body, Close):
            self._clauses.closed = True
        elif isinstance(body, Consumed):
            self._unconsumed -= 1

    def advance(self) -> bool:
        """False if it has to wait, for text or for code2wav."""
        if self._clauses.exhausted:
            self._end("stop")
        elif self._unconsumed < AHEAD and (clause := self._clauses.next()):
            with self._port.guard():
                self._say(clause)
                if self._is_long:
                    self._port.reply(Progress(self._clauses.progress))
        else:
            return False
        return True

    def release(self) -> None:
        self._worker.jobs.remove(self)

    def _say(self, clause: str) -> None:
        if not is_speakable(clause) or not (phonemes := self._speaker.phonemes(clause)):
            return
        whole = self._speaker.latents(phonemes, self._random, self._temperature)
        if len(latents := whole[: self._limit - self._latents]):
            self._port.forward(Frames(Array("float32", latents.shape, latents.tobytes())))
        self._phonemes, self._latents = self._phonemes + len(phonemes), self._latents + len(latents)
        self._unconsumed += 1
        if len(latents) < len(whole):
            self._end("length")

    def _end(self, reason: Reason) -> None:
        self._port.finish(reason, (self._phonemes, math.ceil(self._latents / self._latents_a_frame)))
