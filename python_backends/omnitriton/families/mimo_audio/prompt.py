"""The rows that open a passage of speech, and the system turn that gives a voice."""

import re
from collections import deque
from typing import cast

import numpy as np
from torch import Tensor

from omnitriton.engine.sequence import Row
from omnitriton.families.mimo_audio import MimoAudio
from omnitriton.families.mimo_audio.audio_encoder import AudioEncoder, in_patches
from omnitriton.families.mimo_audio.model import TalkerModel
from omnitriton.families.mimo_audio.template import SPOKEN_REPLY, Template
from omnitriton.protocol.messages import Speech
from omnitriton.stages.talker.passage_prompts import NO_EXAMPLE, Example, PassagePromptBuilder, PassagePrompts
from omnitriton.stages.talker.prompt import Codes, TalkerPrompt
from omnitriton.stages.talker.reference_audio import SerialClipEncoder

# The words that it was trained with.
TASK = "Please convert this text to speech"
CHINESE_TASK = "请将这段文字转换为语音"
IN_A_STYLE = "你需要根据指定的风格指令和文本内容来生成语音。"
IN_A_VOICE = "你需要根据指定的风格指令和文本内容来生成和语音prompt具有相同音色的语音。你的音色应该是："  # noqa: RUF001
CHAT_VOICE = "Your voice should be:"
HAN = re.compile("[\u4e00-\u9fff]")


class ClipEncoder(SerialClipEncoder[np.ndarray]):
    def __init__(self, family: MimoAudio, encoder: AudioEncoder) -> None:
        config = family.tokenizer_config
        super().__init__(encoder.device, config.sampling_rate, config.frame_samples)
        self._encoder = encoder
        self._frames = family.config.group_size

    def encode_one(self, clip: np.ndarray) -> np.ndarray:
        """Its patches."""
        [segment] = self._encoder.segments(clip)
        deque(self._encoder.encode([segment]), maxlen=0)
        return in_patches(cast(Tensor, segment.codes), self._frames).cpu().numpy()


class Prompts(PassagePrompts[np.ndarray]):
    def __init__(self, family: MimoAudio, model: TalkerModel, template: Template) -> None:
        super().__init__(family, template)
        self._model = model
        self._template = template

    def prompt_builder(self, speech: Speech, voice: str, clip: np.ndarray | None, transcript: str) -> "Speaker":
        example = NO_EXAMPLE if clip is None else Example(transcript, clip.tolist())
        return Speaker(self._model, self._template, example, speech.instructions)


class Speaker(PassagePromptBuilder):
    """With instructions or an example, the model thinks about how to speak before it does."""

    def __init__(self, model: TalkerModel, template: Template, example: Example, instructions: str | None) -> None:
        super().__init__(example, drifts=not example.codes)
        self._model = model
        self._template = template
        self._style = f"({instructions})" if instructions else ""

    def prompt(self, text: str) -> TalkerPrompt:
        text = text.strip()
        text = text.capitalize() if text.isupper() or text.islower() else text
        asked = self._template.escape_specials(f"{CHINESE_TASK if HAN.search(text) else TASK}: {text}{self._style}")
        turn = f"<|im_start|>user\n{asked}<|im_end|>\n<|im_start|>assistant\n"
        if not (self.example.codes or self._style):
            return TalkerPrompt(self._rows(turn + SPOKEN_REPLY))
        system_turn = self._system_turn(IN_A_VOICE if self.example.codes else IN_A_STYLE)
        return TalkerPrompt(system_turn + self._rows(f"{turn}<think>\n"))

    def before_a_chat(self) -> list[Row]:
        return self._system_turn(CHAT_VOICE) if self.example.codes else []

    def remember(self, tokens: list[int], codes: Codes) -> None:
        super().remember(tokens, [sample[1:] for sample in codes])

    def _system_turn(self, text: str) -> list[Row]:
        rows = self._rows(f"<|im_start|>system\n{text}")
        if self.example.codes:
            rows += self._rows("<|sosp|>") + self._model.patch_rows(self.example.codes) + self._rows("<|eosp|>")
        return rows + self._rows("<|im_end|>\n")

    def _rows(self, markup: str) -> list[Row]:
        return self._model.text_rows(self._template.markup(markup))
