"""The cascade's talker stage: text to a Piper voice's latent frames, a clause at a time."""

import math
import re
from collections import deque
from functools import cache

import numpy as np
from piper.phoneme_ids import phonemes_to_ids
from piper.phonemize_espeak import EspeakPhonemizer

from omnitriton.families.piper import Piper, onnx_graphs
from omnitriton.families.piper.voices import Voice, check_parameters
from omnitriton.protocol.messages import (
    Array,
    Body,
    Close,
    Code2WavRequest,
    Consumed,
    Frames,
    Open,
    Progress,
    Reason,
    Silence,
    Speech,
    Text,
)
from omnitriton.protocol.parameters import LARGEST
from omnitriton.protocol.topology import FRAME_SECONDS
from omnitriton.stages.context import StageContext
from omnitriton.stages.worker import Job, Port, Worker
from omnitriton.text.front_end import TextRules
from omnitriton.text.scripts import ScriptCheck, romanized
from omnitriton.text.segmenter import PassageSegmenter, is_speakable
from omnitriton.text.spoken_text import Segment, SpokenText

AHEAD = 3  # clauses that code2wav may have waiting
CONTROL = re.compile(r"[\x00-\x1f]")
SAMPLE = 4000  # characters by which a whole text's script is judged


@cache
def _phonemizer() -> EspeakPhonemizer:
    """One for the process. Starting espeak again frees a phoneme table that it goes on using."""
    return EspeakPhonemizer()


class Speaker:
    def __init__(self, voice: Voice) -> None:
        self.voice = voice
        self._session = onnx_graphs.front_half(voice)

    def phonemes(self, text: str) -> list[int]:
        """Empty if there is nothing to say."""
        config = self.voice.config
        sentences = _phonemizer().phonemize(config["espeak"]["voice"], CONTROL.sub(" ", text))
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
            "noise": random.standard_normal(onnx_graphs.NOISE, np.float32),
        }
        return self._session.run(None, inputs)[0][0].T


class PiperTalker(Worker):
    """A step is one clause. Streams take turns, a new one goes first, and background ones last."""

    def __init__(self, context: StageContext[Piper]) -> None:
        family = context.family
        self._speakers = {name: Speaker(voice) for name, voice in family.files.items()}
        self._family = family
        self.rules = TextRules(family.settings.pronunciations, reads_numbers=False)
        self.jobs: deque[_PiperTalkerJob] = deque()
        for speaker in self._speakers.values():
            speaker.latents(speaker.phonemes("Ready."), np.random.default_rng(), 1)

    def open(self, port: Port, opening: Open) -> Job:
        if not isinstance(opening, Speech):
            raise self.refusal()
        self._family.check_speech(opening)
        check_parameters(opening.parameters)
        job = _PiperTalkerJob(self, port, self._speakers[self._family.voices.resolve(opening.voice)], opening)
        self.jobs.appendleft(job)
        return job

    def step(self) -> bool:
        for job in sorted(self.jobs, key=lambda job: job.background):
            if job.advance():
                self.jobs.remove(job)
                self.jobs.append(job)
                return True
        return False


class _PiperTalkerJob(Job):
    """Owns one stream's unspoken text, random generator and usage counts. The engine thread runs it."""

    def __init__(self, worker: PiperTalker, port: Port, speaker: Speaker, speech: Speech) -> None:
        self._worker = worker
        self._port = port
        self.background = port.background
        self._speaker = speaker
        parameters = speech.parameters
        voice = speaker.voice
        self._clauses = SpokenText.clauses(worker.rules.front_end(parameters.normalize, voice.locale), speech.slow)
        self._script_check = ScriptCheck(voice.name, voice.language) if speech.live else None
        self._doubtful = ""  # the opening clauses, while they may be in a script that the voice cannot speak
        self._romanizes = parameters.normalize != "off"
        self._random = np.random.default_rng((parameters.seed or 0) % 2**64)
        self._temperature = 1.0 if parameters.talker.temperature is None else parameters.talker.temperature
        self._latents_per_frame = FRAME_SECONDS * speaker.voice.rate / onnx_graphs.HOP
        self._limit = int((parameters.talker.max_tokens or LARGEST) * self._latents_per_frame)
        self._phonemes = 0
        self._latents = 0
        self._unconsumed = 0
        self._clauses.add(speech.text)
        if not speech.live:
            self._clauses.close()
            if not speech.text[:SAMPLE].isascii():
                sample = worker.rules.preview(
                    speech.text[:SAMPLE], "off" if parameters.normalize == "off" else "markup"
                )
                ScriptCheck(voice.name, voice.language).add(sample, final=True)
        self._is_long = not speech.live and len(speech.text) > PassageSegmenter.LONGEST
        port.forward(Code2WavRequest(voice.name, parameters.speed, trim_silence=parameters.trims))

    def feed(self, body: Body) -> None:
        if isinstance(body, Text):
            self._clauses.add(body.text)
        elif isinstance(body, Close):
            self._clauses.close()
        elif isinstance(body, Consumed):
            self._unconsumed -= 1

    def advance(self) -> bool:
        """False if it has to wait, for text or for code2wav."""
        with self._port.guard():
            if self._clauses.exhausted:
                self._end("stop")
            elif self._unconsumed < AHEAD and (clause := self._clauses.next()):
                self._take(clause)
            else:
                return False
        return True

    def release(self) -> None:
        self._worker.jobs.remove(self)

    def _take(self, clause: Segment) -> None:
        text = self._doubtful + clause.text
        if self._script_check:
            self._script_check.add(clause.text, final=self._clauses.exhausted)
        self._doubtful = text if self._script_check and self._script_check.in_doubt else ""
        if not self._doubtful:
            self._say(romanized(text, self._speaker.voice.language) if self._romanizes else text)
        if clause.pause:
            self._port.forward(Silence(clause.pause))
        if self._is_long:
            self._port.reply(Progress(self._clauses.progress))

    def _say(self, clause: str) -> None:
        phonemes = self._speaker.phonemes(clause) if is_speakable(clause) else []
        if not phonemes:
            return
        whole = self._speaker.latents(phonemes, self._random, self._temperature)
        latents = whole[: self._limit - self._latents]
        if len(latents):
            self._port.forward(Frames(Array("float32", latents.shape, latents.tobytes())))
        self._phonemes += len(phonemes)
        self._latents += len(latents)
        self._unconsumed += 1
        if len(latents) < len(whole):
            self._end("length")

    def _end(self, reason: Reason) -> None:
        self._port.finish(reason, (self._phonemes, math.ceil(self._latents / self._latents_per_frame)))
