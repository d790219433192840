"""The rows that open a Fish Speech passage: a system turn with any example, and the text as the user's turn."""

import re

import numpy as np

from omnitriton.families.fish_speech import FishSpeech
from omnitriton.protocol.messages import Speech
from omnitriton.stages.talker.frame_model import FrameModel
from omnitriton.stages.talker.passage_prompts import NO_EXAMPLE, Example, PassagePromptBuilder, PassagePrompts
from omnitriton.stages.talker.prompt import NO_TEXT, TalkerPrompt
from omnitriton.text.chat_template import ChatTemplate

TASK = "convert the provided text to speech"
END_OF_TURN = "<|im_end|>\n"
SPEAKER = re.compile(r"<\|speaker:\d+\|>")
SPEAKERS = [f"<|speaker:{number}|>" for number in range(10)]


class Prompts(PassagePrompts[np.ndarray]):
    needs_transcript = True

    def __init__(self, family: FishSpeech, model: FrameModel, tokenizer: ChatTemplate) -> None:
        super().__init__(family, tokenizer, marks=SPEAKERS)
        self._model = model

    def prompt_builder(
        self, speech: Speech, voice: str, clip: np.ndarray | None, transcript: str
    ) -> PassagePromptBuilder:
        return _PromptBuilder(
            self._model, self.tokenizer, NO_EXAMPLE if clip is None else Example(transcript, clip.tolist())
        )


class _PromptBuilder(PassagePromptBuilder):
    """Each piece is tokenised by itself, as the makers do."""

    def __init__(self, model: FrameModel, tokenizer: ChatTemplate, example: Example) -> None:
        super().__init__(example, drifts=not example.codes)
        self._model = model
        self._tokenizer = tokenizer

    def prompt(self, text: str) -> TalkerPrompt:
        markup = self._tokenizer.markup
        rows = self._model.text_rows(markup("<|im_start|>system\n") + self._system_tokens())
        rows += [self._model.row(NO_TEXT, *frame) for frame in self.example.codes]
        tokens = markup(END_OF_TURN) + markup("<|im_start|>user\n") + self._tokenizer.plain(text)
        tokens += markup(END_OF_TURN) + markup("<|im_start|>assistant\n<|voice|>")
        return TalkerPrompt(rows + self._model.text_rows(tokens))

    def _system_tokens(self) -> list[int]:
        plain = self._tokenizer.plain
        if not self.example.codes:
            return plain(TASK)
        transcript = self.example.text if SPEAKER.search(self.example.text) else SPEAKERS[0] + self.example.text
        return plain(f"{TASK} reference to the following:\n\nText:\n") + plain(transcript) + plain("\n\nSpeech:\n")
