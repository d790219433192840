"""The rows that open a Qwen3-TTS passage: instructions, language, speaker, an example to follow, and text."""

from collections import deque
from typing import NamedTuple

from torch import Tensor

from omnitriton.engine.generation import Injection, content_mark
from omnitriton.families.qwen3_tts.config import Config
from omnitriton.stages.talker.model import TalkerModel
from omnitriton.stages.talker.prompt import Codes, PromptBuilder, TalkerPrompt

SHORTEST_EXAMPLE = 12  # tokens: a heading alone is too little to know a voice by


class Example(NamedTuple):
    """Speech that the talker takes as its own, and carries on from."""

    tokens: list[int]
    codes: Codes


class Role(NamedTuple):
    header: list[int]  # tokens of the instructions' turn, if any, and of the opening of the assistant's
    language: int | None
    speaker: int | Tensor | None = None  # a preset's id, or the whole input vector of the speaker's position
    example: Example | None = None


class TTSPromptBuilder(PromptBuilder):
    """Owns one stream's `Role`. A side thread may make it, and the engine thread uses it.

    With `streaming`, the text goes in one token a frame. Without, all of it is in the prompt.
    """

    def __init__(self, model: TalkerModel, config: Config, role: Role, streaming: bool) -> None:
        self._model = model
        self._config = config
        self._role = role
        self._streaming = streaming
        self.priming = role.example.codes if role.example else None

    def remember(self, tokens: list[int], codes: Codes) -> None:
        """With no speaker, each passage would get a voice of its own. So the first become the others' example."""
        example = self._role.example or Example([], [])
        if self._role.speaker is None and len(example.tokens) < SHORTEST_EXAMPLE:
            self._role = self._role._replace(example=Example(example.tokens + tokens, example.codes + codes))

    def build(self, text: deque[int], ended: bool) -> TalkerPrompt | None:
        row = self._model.row
        talker = self._config.talker_config
        pad = self._config.tts_pad_token_id
        example = self._role.example or Example([], [])
        frames = [[talker.codec_bos_id], *example.codes]
        if not ended and (not self._streaming or len(example.tokens) + len(text) < len(frames)):
            return None
        opening = self._preamble()
        text.extendleft(reversed(example.tokens))
        if not self._streaming:
            opening.rows.extend(row(token, talker.codec_pad_id) for token in text)
            text.clear()
        opening.rows.extend(row(text.popleft() if text else pad, *codes) for codes in frames)
        return opening

    def _preamble(self) -> TalkerPrompt:
        row = self._model.row
        config = self._config
        talker = config.talker_config
        role = self._role
        if role.language is None:
            markers = [talker.codec_nothink_id, talker.codec_think_bos_id, talker.codec_think_eos_id]
        else:
            markers = [talker.codec_think_id, talker.codec_think_bos_id, role.language, talker.codec_think_eos_id]
        markers += [role.speaker] if isinstance(role.speaker, int) else []
        rows = [*map(row, role.header), *(row(config.tts_pad_token_id, code) for code in markers)]
        injections = []
        if isinstance(role.speaker, Tensor):
            injections.append(Injection(len(rows), role.speaker[None, None]))
            rows.append(self._model.stand_in_row(content_mark(role.speaker)))
        return TalkerPrompt([*rows, row(config.tts_bos_token_id, talker.codec_pad_id)], None, tuple(injections))
