"""Ming-omni-tts's talker, under this checkpoint's names, with its preset voices."""

import numpy as np

from omnitriton.families.ming_flash import MingFlash
from omnitriton.families.ming_tts.model import Names, TalkerModel
from omnitriton.families.ming_tts.prompt import QWEN, Prompts
from omnitriton.families.ming_tts.reference_audio import Reference, ReferenceEncoder
from omnitriton.layers.weights import Weights
from omnitriton.media.audio import clip_samples, read_reference
from omnitriton.protocol.errors import RequestError, SetupError
from omnitriton.protocol.messages import Speech
from omnitriton.stages.talker.passage_prompts import PassagePromptBuilder
from omnitriton.text.chat_template import ChatTemplate

NAMES = Names(language_model="model", aggregator="aggregator", flow="cfm.model")
FEWEST_PATCHES = 12


def of_vae(weights: Weights) -> Weights:
    """It has a file of its own here."""
    return weights.renamed("audio.", "")


class ClipEncoder(ReferenceEncoder):
    def latents(self, clip: np.ndarray) -> np.ndarray:
        """The zeros that fill its patches come first, so that the talker carries on from its last sound."""
        return super().latents(np.pad(clip, (-len(clip) % self.hop, 0)))


class PresetPrompts(Prompts):
    """A preset is a clip in the checkpoint, which is encoded as the stage loads."""

    def __init__(self, family: MingFlash, model: TalkerModel, tokenizer: ChatTemplate, encoder: ClipEncoder) -> None:
        super().__init__(family, model, tokenizer, QWEN._replace(caption_end="<|im_end|>"))
        self._presets: dict[str, tuple[Reference, str]] = {}
        for name, preset in family.preset_clips.items():
            [path] = family.checkpoint.files(preset.file)
            try:
                samples = clip_samples(read_reference(path.read_bytes()), encoder.sample_rate)
            except RequestError as error:
                raise SetupError(f"{path}, the clip of the voice {name}, cannot be used: {error}") from None
            self._presets[name] = encoder.encode_one(samples), preset.prompt_text
        self.clone_with(encoder)

    def prompt_builder(
        self, speech: Speech, voice: str, clip: Reference | None, transcript: str
    ) -> PassagePromptBuilder:
        return super().prompt_builder(speech, voice, *self._presets.get(voice, (clip, transcript)))
