"""Builds Ming-omni-tts's workers, and says how much GPU memory they need."""

from omnitriton.families.ming_tts import MingTTS
from omnitriton.families.ming_tts.code2wav import VaeDecoder, VaeWorker
from omnitriton.families.ming_tts.config import SPEAKER_FILE, SPEAKER_WIDTH, MoeConfig
from omnitriton.families.ming_tts.model import TalkerModel
from omnitriton.families.ming_tts.prompt import BAILING, QWEN, Prompts
from omnitriton.families.ming_tts.reference_audio import ReferenceEncoder
from omnitriton.loading.memory import GIB, MemoryNeed
from omnitriton.loading.models import model_need
from omnitriton.loading.tokenizer import read_tokenizer_file
from omnitriton.ops.device import Device
from omnitriton.stages.code2wav.codec import codec_need, codec_slots
from omnitriton.stages.context import StageContext
from omnitriton.stages.talker.passage_talker import LatentTalker
from omnitriton.stages.talker.speaker_encoder import CamPlus
from omnitriton.stages.worker import Worker
from omnitriton.text.chat_template import ChatTemplate

FEWEST_PATCHES = 5
CLONING = GIB // 2  # for each byte of the dtype: the VAE's encoder, and its activations for the longest clip


def talker(context: StageContext[MingTTS]) -> Worker:
    config = context.family.config
    weights = context.open_weights()
    model = TalkerModel(weights, config)
    tokenizer = read_tokenizer_file(context.checkpoint, config.llm_config.vocab_size, {})
    template = BAILING if isinstance(config, MoeConfig) else QWEN
    prompts = Prompts(context.family, model, ChatTemplate(tokenizer), template)
    prompts.clone_with(ReferenceEncoder(weights, CamPlus(context.checkpoint, SPEAKER_FILE, SPEAKER_WIDTH), config))
    return LatentTalker(context, model, prompts, FEWEST_PATCHES)


def talker_need(family: MingTTS, device: Device) -> MemoryNeed:
    need = model_need(lambda weights: TalkerModel(weights, family.config), device)
    return need._replace(working=need.working + CLONING * device.dtype.itemsize)


def code2wav(context: StageContext[MingTTS]) -> Worker:
    config = context.family.config.audio_tokenizer_config
    slots = codec_slots(context.settings)
    return VaeWorker(VaeDecoder(context.open_weights(), config, slots), slots, config)


def code2wav_need(family: MingTTS, device: Device) -> MemoryNeed:
    config = family.config.audio_tokenizer_config
    return codec_need(lambda weights: VaeDecoder(weights, config, 1), family.settings, device)
