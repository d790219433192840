"""Builds OmniVoice's workers, and says how much GPU memory they need."""

from omnitriton.families.omnivoice import OmniVoice
from omnitriton.families.omnivoice.code2wav import DacDecoder, PassageDecoder
from omnitriton.families.omnivoice.config import CODEC_FOLDER
from omnitriton.families.omnivoice.model import MaskedModel
from omnitriton.families.omnivoice.prompt import MARKERS, Prompts
from omnitriton.families.omnivoice.reference_audio import ReferenceEncoder
from omnitriton.families.omnivoice.runner import MaskedRunner
from omnitriton.families.omnivoice.talker import OmniVoiceTalker
from omnitriton.loading.memory import GIB, MemoryNeed
from omnitriton.loading.models import model_need
from omnitriton.loading.tokenizer import read_tokenizer_file
from omnitriton.ops.device import Device
from omnitriton.protocol.errors import SetupError
from omnitriton.stages.context import StageContext
from omnitriton.stages.worker import Worker
from omnitriton.text.chat_template import ChatTemplate

TALKER_WORKING = 3 * GIB  # the largest step, the codec's encoders, and their activations for the longest clip
DECODER_MEMORY = GIB // 8, 3 * GIB // 2  # its weights, and its activations for the longest passage


def talker(context: StageContext[OmniVoice]) -> Worker:
    family = context.family
    if context.settings.tensor_parallel_size > 1:
        raise SetupError(f"tensor_parallel_size: {context.checkpoint.name} cannot be split; give its talker replicas")
    model = MaskedModel(context.open_weights(), family.config)
    markers = {marker: model.vocabulary - 1 - at for at, marker in enumerate(MARKERS)}
    prompts = Prompts(family, model, ChatTemplate(read_tokenizer_file(context.checkpoint, model.vocabulary, markers)))
    prompts.clone_with(ReferenceEncoder(context.open_weights(CODEC_FOLDER), family.codec_config, model.groups))
    return OmniVoiceTalker(MaskedRunner(model, context.settings.sequences), prompts, family.capabilities.frame_seconds)


def talker_need(family: OmniVoice, device: Device) -> MemoryNeed:
    return MemoryNeed(
        model_need(lambda weights: MaskedModel(weights, family.config), device).fixed, working=TALKER_WORKING
    )


def code2wav(context: StageContext[OmniVoice]) -> Worker:
    config = context.family.codec_config
    groups = context.family.config.num_audio_codebook
    return PassageDecoder(DacDecoder(context.open_weights(CODEC_FOLDER), config, groups), config, groups)


def code2wav_need(family: OmniVoice, device: Device) -> MemoryNeed:
    weights, activations = DECODER_MEMORY
    return MemoryNeed(weights, working=activations)
