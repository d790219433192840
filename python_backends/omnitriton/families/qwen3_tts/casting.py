"""The rows that open a Qwen3-TTS passage: instructions, language, speaker, an example to follow, and text."""

import hashlib
from collections import deque
from typing import NamedTuple

from torch import Tensor

from omnitriton.engine.generation import Injection
from omnitriton.families.qwen3_tts.config import Config
from omnitriton.families.talker import Casting, Codes, Opening
from omnitriton.families.talker_model import TalkerModel


class Example(NamedTuple):
    """Speech that the talker takes as its own, and carries on from."""

    tokens: list[int]
    codes: Codes


class Role(NamedTuple):
    header: list[int]  # tokens of the instructions' turn, if any, and of the opening of the assistant's
    language: int | None
    speaker: int | Tensor | None = None  # a preset's id, or the whole input vector of the speaker's position
    example: Example | None = None


class TTSCasting(Casting):
    """With `streaming`, the text goes in one token a frame. Without, all of it is in the prompt."""

    def __init__(self, model: TalkerModel, config: Config, role: Role, streaming: bool) -> None:
        self._model, self._config, self._role, self._streaming = model, config, role, streaming
        self.priming = role.example.codes if role.example else None

    def remember(self, tokens: list[int], codes: Codes) -> None:
        """With no speaker, each passage would get a voice of its own. So the first becomes the others' example."""
        if self._role.speaker is None and not self._role.example:
            self._role = self._role._replace(example=Example(tokens, codes))

    def opening(self, text: deque[int], ended: bool) -> Opening | None:
        row, talker, pad = self._model.row, self._config.talker_config, self._config.tts_pad_token_id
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

    def _preamble(self) -> Opening:
        row, config, talker, role = self._model.row, self._config, self._config.talker_config, self._role
        if role.language is None:
            markers = [talker.codec_nothink_id, talker.codec_think_bos_id, talker.codec_think_eos_id]
        else:
            markers = [talker.codec_think_id, talker.codec_think_bos_id, role.language, talker.codec_think_eos_id]
        markers += [role.speaker] if isinstance(role.speaker, int) else []
        rows, injections = [*map(row, role.header), *(row(config.tts_pad_token_id, code) for code in markers)], []
        if isinstance(role.speaker, Tensor):
            digest = hashlib.blake2b(role.speaker.float().numpy().tobytes(), digest_size=7).digest()
            injections.append(Injection(len(rows), role.speaker[None, None]))
            rows.append(self._model.stand_in_row(int.from_bytes(digest, "big")))
        return Opening([*rows, row(config.tts_bos_token_id, talker.codec_pad_id)], None, tuple(injections))
