"""Builds Ming-flash-omni's workers, and says how much GPU memory they need."""

from omnitriton.families.ming_flash import MingFlash
from omnitriton.families.ming_flash.config import SPEAKER_FILE, TALKER, TALKER_LLM, VAE
from omnitriton.families.ming_flash.encoder import MingEncoder
from omnitriton.families.ming_flash.talker import FEWEST_PATCHES, NAMES, ClipEncoder, PresetPrompts, of_vae
from omnitriton.families.ming_flash.template import CHAT, PLACEHOLDERS, placeholder_ids, thinker_tokenizer
from omnitriton.families.ming_flash.thinker import MingThinker, thinker_model
from omnitriton.families.ming_flash.towers import MingTowers
from omnitriton.families.ming_tts.code2wav import VaeDecoder, VaeWorker
from omnitriton.families.ming_tts.config import SPEAKER_WIDTH
from omnitriton.families.ming_tts.model import TalkerModel
from omnitriton.families.ming_tts.stages import CLONING
from omnitriton.loading.memory import MemoryNeed
from omnitriton.loading.models import model_need
from omnitriton.loading.processors import ChatProcessor, read_picture_processor
from omnitriton.loading.tokenizer import read_tokenizer
from omnitriton.ops.device import Device
from omnitriton.stages.code2wav.codec import codec_need, codec_slots
from omnitriton.stages.context import StageContext
from omnitriton.stages.encoder.towers import towers_need
from omnitriton.stages.talker.passage_talker import LatentTalker
from omnitriton.stages.talker.speaker_encoder import CamPlus
from omnitriton.stages.thinker.worker import default_sampling
from omnitriton.stages.worker import Worker
from omnitriton.text.chat_template import ChatTemplate


def encoder(context: StageContext[MingFlash]) -> Worker:
    tokenizer = thinker_tokenizer(context.family)
    towers = MingTowers(context.open_weights(), context.family.config, placeholder_ids(tokenizer))
    return MingEncoder(context, towers, ChatProcessor(tokenizer, CHAT, read_picture_processor(context.checkpoint)))


def encoder_need(family: MingFlash, device: Device) -> MemoryNeed:
    any_ids = dict.fromkeys(PLACEHOLDERS, 0)
    return towers_need(lambda weights: MingTowers(weights, family.config, any_ids), family.settings, device)


def thinker(context: StageContext[MingFlash]) -> Worker:
    config = context.family.config.llm_config
    model = thinker_model(context.open_weights(), config)
    engine = context.open_engine(model, config.max_position_embeddings, elastic=True)
    return MingThinker(engine, thinker_tokenizer(context.family), default_sampling(context.checkpoint, 8192))


def thinker_need(family: MingFlash, device: Device) -> MemoryNeed:
    return model_need(lambda weights: thinker_model(weights, family.config.llm_config), device, family.checkpoint)


def talker(context: StageContext[MingFlash]) -> Worker:
    checkpoint = context.checkpoint
    config = context.family.talker_config
    model = TalkerModel(context.open_weights(TALKER), config, NAMES)
    tokenizer = read_tokenizer(checkpoint, config.llm_config.vocab_size, {}, TALKER_LLM)
    speaker_encoder = CamPlus(checkpoint, SPEAKER_FILE, SPEAKER_WIDTH)
    clip_encoder = ClipEncoder(of_vae(context.open_weights(VAE)), speaker_encoder, config)
    prompts = PresetPrompts(context.family, model, ChatTemplate(tokenizer), clip_encoder)
    return LatentTalker(context, model, prompts, FEWEST_PATCHES)


def talker_need(family: MingFlash, device: Device) -> MemoryNeed:
    need = model_need(lambda weights: TalkerModel(weights, family.talker_config, NAMES), device)
    return need._replace(working=need.working + CLONING * device.dtype.itemsize)


def code2wav(context: StageContext[MingFlash]) -> Worker:
    config = context.family.talker_config.audio_tokenizer_config
    slots = codec_slots(context.settings)
    return VaeWorker(VaeDecoder(of_vae(context.open_weights(VAE)), config, slots), slots, config)


def code2wav_need(family: MingFlash, device: Device) -> MemoryNeed:
    config = family.talker_config.audio_tokenizer_config
    return codec_need(lambda weights: VaeDecoder(weights, config, 1), family.settings, device)
