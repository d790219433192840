"""Builds each of Qwen3-Omni's workers, and says how much GPU memory they need."""

from omnitriton.families.base import Family
from omnitriton.families.qwen3_omni.encoder import OmniTowers
from omnitriton.families.qwen3_omni.models import Code2Wav, OmniTalkerModel, OmniThinkerModel
from omnitriton.families.qwen3_omni.processor import PROCESSORS
from omnitriton.families.qwen3_omni.talker import OmniTalker
from omnitriton.loading.memory import MemoryNeed
from omnitriton.loading.models import model_need, read_config
from omnitriton.ops.device import Device
from omnitriton.stages.code2wav.codec import CodecWorker, codec_need, codec_slots
from omnitriton.stages.context import StageContext
from omnitriton.stages.encoder.multimodal import MultimodalEncoder
from omnitriton.stages.encoder.towers import towers_need
from omnitriton.stages.thinker.worker import ThinkerWorker, default_sampling
from omnitriton.stages.worker import Worker
from omnitriton.text.chat_template import ChatTemplate


def encoder(context: StageContext) -> Worker:
    config = read_config(context.checkpoint)
    towers = OmniTowers(context.open_weights(), config.thinker_config)
    return MultimodalEncoder(context, towers, PROCESSORS.read(context.checkpoint, config))


def encoder_need(family: Family, device: Device) -> MemoryNeed:
    config = read_config(family.checkpoint).thinker_config
    return towers_need(lambda weights: OmniTowers(weights, config), family.settings, device)


def thinker(context: StageContext) -> Worker:
    config = read_config(context.checkpoint)
    model = OmniThinkerModel(context.open_weights(), config)
    engine = context.open_engine(model, config.thinker_config.text_config.max_position_embeddings, elastic=True)
    tokenizer = PROCESSORS.read_tokenizer(context.checkpoint, config)
    defaults = default_sampling(context.checkpoint, 8192)
    return ThinkerWorker(engine, tokenizer, defaults, context.settings.encoder_cache_bytes // 2)


def thinker_need(family: Family, device: Device) -> MemoryNeed:
    checkpoint = family.checkpoint
    return model_need(lambda weights: OmniThinkerModel(weights, read_config(checkpoint)), device, checkpoint)


def talker(context: StageContext[Family]) -> Worker:
    config = read_config(context.checkpoint)
    model = OmniTalkerModel(context.open_weights(), config)
    engine = context.open_engine(model, config.talker_config.text_config.max_position_embeddings)
    text = ChatTemplate(PROCESSORS.read_tokenizer(context.checkpoint, config))
    return OmniTalker(context.family, engine, model, config, text)


def talker_need(family: Family, device: Device) -> MemoryNeed:
    return model_need(lambda weights: OmniTalkerModel(weights, read_config(family.checkpoint)), device)


def code2wav(context: StageContext[Family]) -> Worker:
    slots = codec_slots(context.settings)
    codec = Code2Wav(context.open_weights(), read_config(context.checkpoint), slots)
    return CodecWorker(codec, slots, context.family.capabilities.sample_rate)


def code2wav_need(family: Family, device: Device) -> MemoryNeed:
    return codec_need(lambda weights: Code2Wav(weights, read_config(family.checkpoint), 1), family.settings, device)
