"""Qwen2.5-Omni's talker stage: it reads the thinker's state of every prompt token, then of one reply token a code."""

from collections import deque
from typing import Any

from torch import Tensor

from omnitriton.engine.engine import Engine
from omnitriton.engine.sequence import Row
from omnitriton.families.base import Family
from omnitriton.families.qwen2_5_omni.models import TalkerModel
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Array, Code2WavRequest, Open, TalkerRequest, Text
from omnitriton.protocol.parameters import Parameters, Sampling
from omnitriton.stages.arrays import rotary_positions, to_array, to_tensor
from omnitriton.stages.talker.flow_job import FlowTalkerJob
from omnitriton.stages.talker.prompt import PromptBuilder, TalkerPrompt
from omnitriton.stages.talker.text_source import Piece, TextSource
from omnitriton.stages.talker.worker import TalkerDefaults, TalkerWorker
from omnitriton.stages.worker import Job, Port
from omnitriton.text.segmenter import is_speakable

TALKER = Sampling(temperature=0.9, top_k=40, top_p=0.8, repetition_penalty=1.05)


def _mark(vector: bytes) -> int:
    """What stands for a vector in the talker's text. It comes from the content, so prefixes can be reused."""
    return hash(vector) % 2**62


class StateTalker(TalkerWorker[TalkerModel]):
    """Owns the talker's engine and the marker vectors, and opens a job for each stream. The engine thread runs it."""

    def __init__(self, family: Family, engine: Engine, model: TalkerModel, config: Any, markers: Tensor) -> None:
        """`markers` are the vectors that end the text, that pad it, and that open it in each voice."""
        end, padding, *openers = self.markers = [to_array(vector).data for vector in markers]
        super().__init__(
            engine,
            model,
            TalkerDefaults(TALKER, Sampling(), _mark(end), _mark(padding), family.capabilities.frame_seconds),
        )
        self._voices = family.voices
        self._config = config
        self._openers = dict(zip(family.voices.presets, openers, strict=True))

    def open(self, port: Port, opening: Open) -> Job:
        if not isinstance(opening, TalkerRequest):
            raise self.refusal()
        prompt = opening.prompt
        voice = self._voices.resolve(opening.prompt.voice)
        states = self.vectors(opening.states, len(prompt.tokens))
        rows: list[Row] = [(-1 - _mark(vector), -1) for vector in states]
        rows.append((-1 - _mark(self._openers[voice]), self._config.tts_codec_pad_token_id))
        text_source = _ThinkerStates(self, port, [*self.markers, *states], opening.passages)
        job = FlowTalkerJob(self, port, text_source, prompt.parameters, prompt.field)
        job.set_prompt_builder(
            _ReplyPromptBuilder(
                self._config, voice, TalkerPrompt(rows, rotary_positions(len(rows) + 1, prompt.media)), text_source
            )
        )
        return job

    def vectors(self, states: Array | None, count: int) -> list[bytes]:
        if not count:
            return []
        if not states or states.shape != (count, self.model.decoder.width):
            raise RequestError("in", "the talker needs the thinker's state of every token")
        data = to_array(to_tensor(states).to(self.model.device.dtype)).data
        size = len(self.markers[0])
        return [data[at : at + size] for at in range(0, len(data), size)]


class _ThinkerStates(TextSource):
    """Its tokens are marks. `vectors` holds what they stand for, for the passage that is being read."""

    def __init__(self, worker: StateTalker, port: Port, prompt: list[bytes], passages: bool) -> None:
        self.continues = passages
        self._worker = worker
        self._port = port
        self._prompt = {-1 - _mark(vector): vector for vector in prompt}
        self.vectors = self._prompt
        self._ended = True
        self._texts: deque[tuple[Text, list[bytes]]] = deque()

    def add(self, text: Text) -> None:
        self._texts.append((text, self._worker.vectors(text.states, len(text.tokens))))

    def close(self) -> None:
        self.add(Text("", ends="text"))

    def next(self) -> Piece | None:
        if not self._texts:
            return None
        text, vectors = self._texts.popleft()
        self.vectors = dict(self._prompt) if self._ended else self.vectors
        self.vectors.update({-1 - _mark(vector): vector for vector in vectors})
        self._ended = bool(text.ends)
        self.exhausted = text.ends == "text"
        self.progress = text.progress
        if text.ends == "passage":
            self._port.acknowledge()
        speakable = is_speakable(text.text) if self.continues else bool(vectors)
        return Piece([*map(_mark, vectors)], text.text, speakable, self._ended, text.pause)


class _ReplyPromptBuilder(PromptBuilder):
    def __init__(self, config: Any, voice: str, prompt: TalkerPrompt, text_source: _ThinkerStates) -> None:
        self._config = config
        self._voice = voice
        self._prompt = prompt
        self._text_source = text_source

    def code2wav_request(self, parameters: Parameters) -> Code2WavRequest:
        return Code2WavRequest(self._voice, parameters.speed, seed=parameters.seed or 0)

    def build(self, text: deque[int], ended: bool) -> TalkerPrompt:
        return self._prompt._replace(
            rows=[*self._prompt.rows, (-1 - text.popleft(), self._config.tts_codec_start_token_id)],
            vectors=self._text_source.vectors,
            history=(self._config.tts_codec_pad_token_id,),  # it is in the prompt, and is also a stop
        )
