"""The rows that open a VoxCPM passage: a voice to imitate, the text, and speech to carry on from."""

import re
from typing import Any

from msgspec.structs import replace

from omnitriton.families.voxcpm import VoxCPM
from omnitriton.families.voxcpm.vae import Reference
from omnitriton.protocol.messages import Code2WavRequest, Speech
from omnitriton.protocol.parameters import Parameters
from omnitriton.stages.talker.latent_model import LatentModel
from omnitriton.stages.talker.passage_prompts import NO_EXAMPLE, Example, PassagePromptBuilder, PassagePrompts
from omnitriton.stages.talker.prompt import Codes, TalkerPrompt
from omnitriton.text.chat_template import ChatTemplate

AUDIO_START = 101
REFERENCE_START = 103
REFERENCE_END = 104
HAN_WORD = re.compile("[\u4e00-\u9fff]{2,}")
BRACKETS = re.compile("[()\uff08\uff09]")


class Prompts(PassagePrompts[Reference]):
    def __init__(self, family: VoxCPM, model: LatentModel, tokenizer: Any) -> None:
        super().__init__(family, ChatTemplate(tokenizer))
        self.model = model
        self.is_second = family.config.is_second
        self.needs_transcript = not self.is_second
        self._characters = _han_characters(tokenizer)

    def tokens(self, text: str) -> list[int]:
        """It was trained on Chinese a character at a time."""
        whole = self.tokenizer.plain(re.sub(r"\s+", " ", text))
        return [part for token in whole for part in self._characters.get(token, (token,))]

    def prompt_builder(
        self, speech: Speech, voice: str, clip: Reference | None, transcript: str
    ) -> PassagePromptBuilder:
        style = BRACKETS.sub("", speech.instructions or "").strip()
        if clip is None:
            return _PromptBuilder(self, style, NO_EXAMPLE, [])
        example = Example(transcript, self.model.samples_of(clip.to_continue))
        return _PromptBuilder(self, style, example, self.model.samples_of(clip.to_imitate))


class _PromptBuilder(PassagePromptBuilder):
    """An example is carried on from if its text is known and no style is asked for. VoxCPM2 imitates it too."""

    def __init__(self, prompts: Prompts, style: str, example: Example, to_imitate: Codes) -> None:
        super().__init__(example, drifts=not example.codes)
        self._prompts = prompts
        self._style = f"({style})" if style else ""
        self._to_imitate = to_imitate
        self.priming = self._continued().codes[-3 if prompts.is_second else -2 :]

    def code2wav_request(self, parameters: Parameters) -> Code2WavRequest:
        request = super().code2wav_request(parameters)
        return replace(request, unplayed=request.unplayed * self._prompts.model.patch)

    def prompt(self, text: str) -> TalkerPrompt:
        model = self._prompts.model
        rows = []
        if self._prompts.is_second and (imitated := self._to_imitate or self.example.codes):
            rows += model.text_rows([REFERENCE_START]) + model.patch_rows(imitated) + model.text_rows([REFERENCE_END])
        continued = self._continued()
        rows += model.text_rows([*self._prompts.tokens(continued.text + self._style + text), AUDIO_START])
        return TalkerPrompt(rows + model.patch_rows(continued.codes))

    def _continued(self) -> Example:
        return self.example if self.example.text and not self._style else NO_EXAMPLE


def _han_characters(tokenizer: Any) -> dict[int, list[int]]:
    """The characters of each token that is a Chinese word, with or without the mark of a space."""
    vocabulary = tokenizer.get_vocab()
    words = {token: text.replace("\u2581", "") for text, token in vocabulary.items()}
    return {
        token: tokenizer.convert_tokens_to_ids(list(word))
        for token, word in words.items()
        if HAN_WORD.fullmatch(word) and word in vocabulary
    }
