"""Qwen2.5-Omni's talker stage: it reads the thinker's state of every prompt token, then of one reply token a code."""

from collections import deque
from typing import Any

from torch import Tensor

from omnitriton.engine.engine import Engine
from omnitriton.engine.sequence import Row
from omnitriton.errors import RequestError
from omnitriton.families.arrays import rotary_positions, to_array, to_tensor
from omnitriton.families.family import Family
from omnitriton.families.flow_talker import FlowUtterance
from omnitriton.families.qwen2_5_omni.models import TalkerModel
from omnitriton.families.script import Piece, Script
from omnitriton.families.splitting import is_speakable
from omnitriton.families.talker import Casting, Manner, Opening, TalkerWorker
from omnitriton.messages import Array, Decoding, Open, Text, Voicing
from omnitriton.parameters import Parameters, Sampling
from omnitriton.worker import Job, Port

TALKER = Sampling(temperature=0.9, top_k=40, top_p=0.8, repetition_penalty=1.05)
CODES_PER_FRAME = 4


def _mark(vector: bytes) -> int:
    """What stands for a vector in the talker's text. It comes from the content, so prefixes can be reused."""
    return hash(vector) % 2**62


class StateTalker(TalkerWorker[TalkerModel]):
    def __init__(self, family: Family, engine: Engine, model: TalkerModel, config: Any, markers: Tensor) -> None:
        """`markers` are the vectors that end the text, that pad it, and that open it in each voice."""
        end, padding, *openers = self.markers = [to_array(vector).data for vector in markers]
        super().__init__(engine, model, Manner(TALKER, Sampling(), _mark(end), _mark(padding), 0, CODES_PER_FRAME))
        self._voices, self._config = family.voices, config
        self._openers = dict(zip(family.voices.presets, openers, strict=True))

    def open(self, port: Port, opening: Open) -> Job:
        if not isinstance(opening, Voicing):
            raise self.refusal()
        prompt, voice = opening.prompt, self._voices.resolve(opening.prompt.voice)
        states = self.vectors(opening.states, len(prompt.tokens))
        rows: list[Row] = [(-1 - _mark(vector), -1) for vector in states]
        rows.append((-1 - _mark(self._openers[voice]), self._config.tts_codec_pad_token_id))
        script = _States(self, port, [*self.markers, *states], opening.passages)
        utterance = FlowUtterance(self, port, script, prompt.parameters, prompt.field)
        utterance.cast(
            _Reply(self._config, voice, Opening(rows, rotary_positions(len(rows) + 1, prompt.media)), script)
        )
        return utterance

    def vectors(self, states: Array | None, count: int) -> list[bytes]:
        if not count:
            return []
        if not states or states.shape != (count, self.model.decoder.width):
            raise RequestError("in", "the talker needs the thinker's state of every token")
        data, size = to_array(to_tensor(states).to(self.model.device.dtype)).data, len(self.markers[0])
        return [data[at : at + size] for at in range(0, len(data), size)]


class _States(Script):
    """Its tokens are marks. `vectors` holds what they stand for, for the passage that is being read."""

    def __init__(self, worker: StateTalker, port: Port, prompt: list[bytes], passages: bool) -> None:
        self.continues, self._worker, self._port = passages, worker, port
        self._prompt = {-1 - _mark(vector): vector for vector in prompt}
        self.vectors, self._ended = self._prompt, True
        self._texts: deque[tuple[Text, list[bytes]]] = deque()

    def add(self, text: Text) -> None:
        self._texts.append((text, self._worker.vectors(text.states, len(text.tokens))))

    def close(self) -> None:
        self.add(Text("", ends="text"))

    def next(self) -> Piece | None:
        if not self._texts:
            return None
        (text, vectors), self.vectors = self._texts.popleft(), dict(self._prompt) if self._ended else self.vectors
        self.vectors.update({-1 - _mark(vector): vector for vector in vectors})
        self._ended, self.exhausted, self.progress = bool(text.ends), text.ends == "text", text.progress
        if text.ends == "passage":
            self._port.acknowledge()
        speakable = is_speakable(text.text) if self.continues else bool(vectors)
        return Piece([*map(_mark, vectors)], text.text, speakable, self._ended)


class _Reply(Casting):
    def __init__(self, config: Any, voice: str, prompt: Opening, script: _States) -> None:
        self._config, self._voice, self._prompt, self._script = config, voice, prompt, script

    def decoding(self, parameters: Parameters) -> Decoding:
        return Decoding(self._voice, parameters.speed, seed=parameters.seed or 0)

    def opening(self, text: deque[int], ended: bool) -> Opening:
        return self._prompt._replace(
            rows=[*self._prompt.rows, (-1 - text.popleft(), self._config.tts_codec_start_token_id)],
            vectors=self._script.vectors,
            history=(self._config.tts_codec_pad_token_id,),  # it is in the prompt, and is also a stop
        )
