"""The rows that open a Voxtral passage: a preset voice's vectors, and the text."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.mistral import convert_tekken_tokenizer

from omnitriton.engine.generation import Injection
from omnitriton.families.voxtral_tts import VoxtralTTS
from omnitriton.families.voxtral_tts.config import TOKENIZER_FILE, voice_file
from omnitriton.loading.models import read_pickle
from omnitriton.loading.tokenizer import stand_in_tokenizer
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.messages import Speech
from omnitriton.stages.talker.frame_model import FrameModel
from omnitriton.stages.talker.passage_prompts import NO_EXAMPLE, PassagePromptBuilder, PassagePrompts
from omnitriton.stages.talker.prompt import TalkerPrompt
from omnitriton.text.chat_template import ChatTemplate

MARKERS = ("<s>", "[BEGIN_AUDIO]", "[NEXT_AUDIO_TEXT]", "[REPEAT_AUDIO_TEXT]")
DUMMY_VOICE = 150  # positions


class Prompts(PassagePrompts[Any]):
    """Owns the voices' vectors, on the host."""

    def __init__(self, family: VoxtralTTS, model: FrameModel) -> None:
        tokenizer = _read_tokenizer(family)
        super().__init__(family, ChatTemplate(tokenizer))
        self.model = model
        start, audio, text, repeat = tokenizer.convert_tokens_to_ids(list(MARKERS))
        self.closing = [repeat, audio]
        self._openings = {}
        for number, name in enumerate(family.capabilities.voices):
            vectors = _read_voice(family, name).to(model.device.dtype)
            rows = (
                model.text_rows([start, audio]) + [model.stand_in_row(number)] * len(vectors) + model.text_rows([text])
            )
            self._openings[name] = TalkerPrompt(rows, injections=(Injection(2, vectors[:, None]),))

    def prompt_builder(self, speech: Speech, voice: str, clip: None, transcript: str) -> PassagePromptBuilder:
        return _PromptBuilder(self, self._openings[voice])


class _PromptBuilder(PassagePromptBuilder):
    def __init__(self, prompts: Prompts, opening: TalkerPrompt) -> None:
        super().__init__(NO_EXAMPLE, drifts=False)
        self._prompts = prompts
        self._opening = opening

    def prompt(self, text: str) -> TalkerPrompt:
        rows = self._prompts.model.text_rows(self._prompts.tokenizer.plain(text) + self._prompts.closing)
        return self._opening._replace(rows=self._opening.rows + rows)


def _read_tokenizer(family: VoxtralTTS) -> Any:
    checkpoint = family.checkpoint
    if checkpoint.has(TOKENIZER_FILE):
        return convert_tekken_tokenizer(str(checkpoint.folder / TOKENIZER_FILE))
    if checkpoint.dummy:
        return stand_in_tokenizer(family.config.vocab_size, {marker: at for at, marker in enumerate(MARKERS)})
    raise SetupError(f"{checkpoint.name} lacks {TOKENIZER_FILE}")


def _read_voice(family: VoxtralTTS, name: str) -> Tensor:
    width = family.config.dim
    if family.checkpoint.dummy:
        return torch.randn(DUMMY_VOICE, width, generator=torch.Generator().manual_seed(len(name)))
    [path] = family.checkpoint.files(voice_file(name))
    vectors: Any = read_pickle(path)
    if not isinstance(vectors, Tensor) or vectors.shape[1:] != (width,):
        raise SetupError(f"{path} is not a voice: expected one tensor of [positions, {width}]")
    return vectors.detach()
