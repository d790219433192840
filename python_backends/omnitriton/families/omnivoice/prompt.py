"""What OmniVoice reads beside a passage's masked frames: its style, the text, and any example."""

import re
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from omnitriton.families.omnivoice import OmniVoice
from omnitriton.families.omnivoice.instructions import HAN, read_attributes, written
from omnitriton.families.omnivoice.model import MaskedModel
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Code2WavRequest, Speech
from omnitriton.protocol.parameters import Parameters
from omnitriton.stages.talker.passage_prompts import NO_EXAMPLE, Example, PassagePromptBuilder, PassagePrompts
from omnitriton.stages.talker.prompt import TalkerPrompt
from omnitriton.text.chat_template import ChatTemplate

MARKERS = ["<|denoise|>", *(f"<|{name}_{edge}|>" for name in ("lang", "instruct", "text") for edge in ("start", "end"))]
SOUND = re.compile(
    r"(\[(?:laughter|sigh|confirmation-en|question-(?:en|ah|oh|ei|yi)|surprise-(?:ah|oh|wa|yo)|dissatisfaction-hnn)\])"
)
SPACE_BESIDE_HAN = re.compile(rf"(?<={HAN.pattern})\s+|\s+(?={HAN.pattern})")
NARROW_BRACKETS = str.maketrans("\uff08\uff09", "()")
LANGUAGE_CODE = re.compile("[a-z]{2,3}")
OWN_CODES = {"ar": "arb", "jw": "jv", "ne": "npi", "tl": "fil"}  # where OmniVoice's is not the usual one


class Reference(NamedTuple):
    codes: np.ndarray  # int16 [frames, groups]
    gain: float  # that brings speech in its voice back to the clip's level

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes


class Prompts(PassagePrompts[Reference]):
    needs_transcript = True

    def __init__(self, family: OmniVoice, model: MaskedModel, tokenizer: ChatTemplate) -> None:
        super().__init__(family, tokenizer)
        self.model = model

    def language(self, speech: Speech) -> str | None:
        asked = (speech.language or "auto").strip().lower()
        if asked == "auto":
            return None
        code = TO_LANGUAGE_CODE.get(asked, asked)
        if not LANGUAGE_CODE.fullmatch(code):
            raise RequestError(
                "language", f"there is no language {asked[:80]!r}; give its ISO 639 code, such as en or yue"
            )
        return code

    def prompt_builder(
        self, speech: Speech, voice: str, clip: Reference | None, transcript: str
    ) -> PassagePromptBuilder:
        example = Example(_punctuated(transcript.strip()), clip.codes.tolist()) if clip else NO_EXAMPLE
        language = self.language(speech) or "None"
        attributes = read_attributes(speech.instructions or "")
        return _PromptBuilder(self, example, OWN_CODES.get(language, language), attributes, clip.gain if clip else None)


class _PromptBuilder(PassagePromptBuilder):
    def __init__(
        self, prompts: Prompts, example: Example, language: str, attributes: list[str], gain: float | None
    ) -> None:
        super().__init__(example, drifts=not example.codes)
        self._prompts = prompts
        self._language = language
        self._attributes = attributes
        self._gain = gain

    def code2wav_request(self, parameters: Parameters) -> Code2WavRequest:
        return replace(super().code2wav_request(parameters), gain=self._gain)

    def prompt(self, text: str) -> TalkerPrompt:
        tokenizer = self._prompts.tokenizer
        style = "<|denoise|>" * bool(self.example.codes) + f"<|lang_start|>{self._language}<|lang_end|>"
        style += f"<|instruct_start|>{written(self._attributes, text) or 'None'}<|instruct_end|>"
        whole = " ".join(f"{self.example.text} {text}".translate(NARROW_BRACKETS).split())
        words = [token for piece in SOUND.split(SPACE_BESIDE_HAN.sub("", whole)) for token in tokenizer.plain(piece)]
        tokens = [*tokenizer.markup(f"{style}<|text_start|>"), *words, *tokenizer.markup("<|text_end|>")]
        return TalkerPrompt(self._prompts.model.rows(tokens, self.example.codes))


def _punctuated(transcript: str) -> str:
    if not transcript[-1].isalnum():
        return transcript
    return transcript + ("\u3002" if HAN.search(transcript) else ".")
