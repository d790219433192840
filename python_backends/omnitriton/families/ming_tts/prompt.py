"""The rows that open a Ming passage: a turn with the speaker and the text, a caption, and speech to carry on from."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.engine.generation import Injection, content_mark
from omnitriton.families.ming_tts.config import SPEAKER_WIDTH
from omnitriton.families.ming_tts.instructions import caption
from omnitriton.families.ming_tts.model import TalkerModel
from omnitriton.families.ming_tts.reference_audio import Reference
from omnitriton.protocol.messages import Speech
from omnitriton.stages.talker.passage_prompts import (
    NO_EXAMPLE,
    Example,
    PassagePromptBuilder,
    PassagePrompts,
    SpeechFamily,
)
from omnitriton.stages.talker.prompt import NO_TEXT, TalkerPrompt
from omnitriton.stages.talker.speaker import read_embedding
from omnitriton.text.chat_template import ChatTemplate

TASK = "Please generate speech based on the following description.\n"


class Template(NamedTuple):
    """Its pieces are tokenised one by one, as the makers do."""

    opening: tuple[str, ...]
    speaker_start: str
    speaker_end: str
    reply: tuple[str, ...]
    caption_end: str = "<|endoftext|>"


QWEN = Template(
    ("<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n", "<|im_start|>user\n"),
    "<|vision_start|>",
    "<|vision_end|>\n",
    ("<|im_end|>\n", "<|im_start|>assistant\n"),
)
BAILING = Template(("<role>HUMAN</role>",), "<spk>", "</spk>\n", ("<role>ASSISTANT</role>",))


class Prompts(PassagePrompts[Reference]):
    def __init__(self, family: SpeechFamily, model: TalkerModel, tokenizer: ChatTemplate, template: Template) -> None:
        super().__init__(family, tokenizer)
        self._caption_end = template.caption_end
        self.model = model
        self.before_speaker = self._markup(*template.opening, TASK, "  speaker_1:", template.speaker_start)
        self.before_text = self._markup(template.speaker_end, " Text input:\n")
        self._reply = self._markup(*template.reply)
        self._speaker_head = [each.float().cpu() for each in model.speaker_head]

    def prompt_builder(
        self, speech: Speech, voice: str, clip: Reference | None, transcript: str
    ) -> PassagePromptBuilder:
        after_text = list(self._reply)
        if speech.instructions and speech.instructions.strip():
            after_text += self.tokenizer.plain(caption(speech.instructions)) + self._markup(self._caption_end)
        after_text += self._markup("<audio>")
        example = Example(transcript, self.model.samples_of(clip.latents)) if clip and transcript else NO_EXAMPLE
        return _PromptBuilder(self, example, self._speaker(speech, clip), after_text)

    def _speaker(self, speech: Speech, clip: Reference | None) -> Tensor | None:
        if clip:
            return F.linear(torch.from_numpy(clip.embedding), *self._speaker_head)
        if speech.speaker_embedding:
            return F.linear(read_embedding(speech.speaker_embedding, SPEAKER_WIDTH), *self._speaker_head)
        return None

    def _markup(self, *pieces: str) -> list[int]:
        return [token for piece in pieces for token in self.tokenizer.markup(piece)]


class _PromptBuilder(PassagePromptBuilder):
    """With no `speaker`, its position holds zeros, and the talker chooses a voice."""

    def __init__(self, prompts: Prompts, example: Example, speaker: Tensor | None, after_text: list[int]) -> None:
        super().__init__(example, drifts=speaker is None)
        self._prompts = prompts
        self._after_text = after_text
        self._speaker_token = NO_TEXT if speaker is None else -2 - content_mark(speaker)
        self._injections = () if speaker is None else (Injection(len(prompts.before_speaker), speaker[None, None]),)

    def prompt(self, text: str) -> TalkerPrompt:
        prompts = self._prompts
        words = prompts.tokenizer.plain(self.example.text) + prompts.tokenizer.plain(text)
        tokens = [*prompts.before_speaker, self._speaker_token, *prompts.before_text, *words, *self._after_text]
        rows = prompts.model.text_rows(tokens) + prompts.model.patch_rows(self.example.codes)
        return TalkerPrompt(rows, injections=self._injections)
