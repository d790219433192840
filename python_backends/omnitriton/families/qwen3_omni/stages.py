"""Builds each of Qwen3-Omni's workers, and says what they need of a card."""

from typing import Any

from omnitriton.engine import memory
from omnitriton.engine.engine import Engine
from omnitriton.families.chat_format import ChatFormat
from omnitriton.families.code2wav import CodecWorker, codec_need, codec_slots
from omnitriton.families.family import Family
from omnitriton.families.loading import model_need, open_weights, read_config
from omnitriton.families.qwen3_omni.models import Code2Wav, OmniTalkerModel, thinker_model
from omnitriton.families.qwen3_omni.processor import PROCESSORS
from omnitriton.families.qwen3_omni.talker import OmniTalker
from omnitriton.families.thinker import ThinkerWorker, default_sampling
from omnitriton.layers.device import Device
from omnitriton.settings import Settings
from omnitriton.worker import Worker

TOWER_WEIGHTS = 1_300_000_000  # the audio and vision encoders' parameters, rounded up
TOWER_ACTIVATIONS = memory.GIB


def thinker(family: Family) -> Worker:
    config, weights = read_config(family.checkpoint), open_weights(family.checkpoint, family.settings)
    cache, context = (
        family.cache_bytes("thinker", weights.device),
        config.thinker_config.text_config.max_position_embeddings,
    )
    engine = Engine(thinker_model(weights, config), family.settings, context, cache)
    return ThinkerWorker(
        engine, PROCESSORS.read_tokenizer(family.checkpoint, config), default_sampling(family.checkpoint, 8192)
    )


def talker(family: Family) -> Worker:
    config, weights = read_config(family.checkpoint), open_weights(family.checkpoint, family.settings)
    cache, model = family.cache_bytes("talker", weights.device), OmniTalkerModel(weights, config)
    engine = Engine(model, family.settings, config.talker_config.text_config.max_position_embeddings, cache)
    return OmniTalker(family, engine, model, config, ChatFormat(PROCESSORS.read_tokenizer(family.checkpoint, config)))


def code2wav(family: Family) -> Worker:
    config, weights = read_config(family.checkpoint), open_weights(family.checkpoint, family.settings)
    slots = codec_slots(family.settings)
    return CodecWorker(Code2Wav(weights, config, slots), slots)


def needs(config: Any, settings: Settings, device: Device) -> dict[str, memory.Need]:
    found = {
        "encoder": memory.Need(TOWER_WEIGHTS * device.dtype.itemsize + TOWER_ACTIVATIONS),
        "thinker": model_need(lambda weights: thinker_model(weights, config), device),
    }
    if config.enable_audio_output:
        found["talker"] = model_need(lambda weights: OmniTalkerModel(weights, config), device)
        found["code2wav"] = codec_need(lambda weights: Code2Wav(weights, config, 1), settings, device)
    return found
