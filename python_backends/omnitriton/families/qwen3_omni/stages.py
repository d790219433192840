"""Builds each of Qwen3-Omni's workers, and divides the card among them."""

from typing import Any

from omnitriton.engine import memory
from omnitriton.engine.codec import CodecRunner, ring_pages
from omnitriton.engine.engine import Engine
from omnitriton.families.chat_format import ChatFormat
from omnitriton.families.code2wav import CodecWorker
from omnitriton.families.family import Family
from omnitriton.families.loading import open_weights, read_config
from omnitriton.families.qwen3_omni.models import Code2Wav, TalkerModel, thinker_model
from omnitriton.families.qwen3_omni.processor import read_omni_tokenizer, read_processor
from omnitriton.families.qwen3_omni.talker import TalkerWorker
from omnitriton.families.thinker import ThinkerWorker, default_sampling
from omnitriton.kernels.operands import PAGE
from omnitriton.layers.device import Device
from omnitriton.layers.weights import Inventory
from omnitriton.settings import Settings
from omnitriton.worker import Worker

TOWER_WEIGHTS = 1_300_000_000  # the audio and vision encoders' parameters, rounded up
TOWER_ACTIVATIONS = memory.GIB


def encoder(family: Family) -> Worker:
    from omnitriton.families.qwen3_omni.encoder import OmniEncoder  # only this stage needs transformers' models

    config, weights = read_config(family.checkpoint), open_weights(family.checkpoint, family.settings)
    _cache_bytes("thinker", config, family.settings, weights.device)  # fails now if the card is too small
    return OmniEncoder(family, config, weights, read_processor(family.checkpoint, config))


def thinker(family: Family) -> Worker:
    config, weights = read_config(family.checkpoint), open_weights(family.checkpoint, family.settings)
    cache = _cache_bytes("thinker", config, family.settings, weights.device)
    context = config.thinker_config.text_config.max_position_embeddings
    engine = Engine(thinker_model(weights, config), family.settings, context, cache)
    return ThinkerWorker(
        engine, read_omni_tokenizer(family.checkpoint, config), default_sampling(family.checkpoint, 8192)
    )


def talker(family: Family) -> Worker:
    config, weights = read_config(family.checkpoint), open_weights(family.checkpoint, family.settings)
    cache = _cache_bytes("talker", config, family.settings, weights.device)
    model = TalkerModel(weights, config)
    engine = Engine(model, family.settings, config.talker_config.text_config.max_position_embeddings, cache)
    return TalkerWorker(
        engine, model, config, ChatFormat(read_omni_tokenizer(family.checkpoint, config)), family.capabilities
    )


def code2wav(family: Family) -> Worker:
    config, weights = read_config(family.checkpoint), open_weights(family.checkpoint, family.settings)
    slots = _codec_slots(family.settings)
    return CodecWorker(CodecRunner(Code2Wav(weights, config, slots), slots), slots)


def _codec_slots(settings: Settings) -> int:
    """More than the talker's, since a stream that it has finished may still have frames to decode."""
    return settings.max_num_seqs + 16


def needs(config: Any, settings: Settings, device: Device) -> dict[str, memory.Need]:
    thinking, talking, decoding = (Inventory(device.dtype) for _ in range(3))
    per_position = thinker_model(thinking, config).bytes_per_position
    found = {
        "encoder": memory.Need(TOWER_WEIGHTS * device.dtype.itemsize + TOWER_ACTIVATIONS),
        "thinker": memory.Need(thinking.size, per_position),
    }
    if config.enable_audio_output:
        per_position, codec = TalkerModel(talking, config).bytes_per_position, Code2Wav(decoding, config, 1)
        ring = ring_pages(config.code2wav_config.sliding_window) * PAGE * codec.transformer.bytes_per_position
        found["talker"] = memory.Need(talking.size, per_position)
        found["code2wav"] = memory.Need(decoding.size + _codec_slots(settings) * ring)
    return found


def _cache_bytes(stage: str, config: Any, settings: Settings, device: Device) -> int:
    if device.memory is None:
        return memory.HOST_CACHE
    return memory.cache_bytes(stage, needs(config, settings, device), device.memory)
