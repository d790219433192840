"""Builds Qwen2.5-Omni's thinker and talker, and says what the stages need of a card."""

from typing import Any

from omnitriton.engine import memory
from omnitriton.engine.engine import Engine
from omnitriton.families import flowing
from omnitriton.families.family import Family
from omnitriton.families.loading import model_need, open_weights, read_config
from omnitriton.families.qwen2_5_omni.files import PROCESSORS, read_speakers
from omnitriton.families.qwen2_5_omni.models import TalkerModel, ThinkerModel
from omnitriton.families.qwen2_5_omni.talker import StateTalker
from omnitriton.families.qwen2_5_omni.thinker import StateThinker
from omnitriton.layers.device import Device
from omnitriton.worker import Worker

TOWER_WEIGHTS = 1_350_000_000  # the audio and vision encoders' parameters, rounded up
TOWER_ACTIVATIONS = memory.GIB


def thinker(family: Family) -> Worker:
    config, weights = read_config(family.checkpoint), open_weights(family.checkpoint, family.settings)
    cache, model = family.cache_bytes("thinker", weights.device), ThinkerModel(weights, config)
    engine = Engine(model, family.settings, config.thinker_config.text_config.max_position_embeddings, cache)
    return StateThinker(family, engine, PROCESSORS.read_tokenizer(family.checkpoint, config))


def talker(family: Family) -> Worker:
    config, weights = read_config(family.checkpoint), open_weights(family.checkpoint, family.settings)
    cache, model, own = family.cache_bytes("talker", weights.device), TalkerModel(weights, config), config.talker_config
    openers = [speaker.token for speaker in read_speakers(family.checkpoint, config, weights).values()]
    markers = model.markers(weights, [own.tts_text_end_token_id, own.tts_text_pad_token_id, *openers])
    return StateTalker(family, Engine(model, family.settings, own.max_position_embeddings, cache), model, own, markers)


def needs(config: Any, device: Device) -> dict[str, memory.Need]:
    found = {
        "encoder": memory.Need(TOWER_WEIGHTS * device.dtype.itemsize + TOWER_ACTIVATIONS),
        "thinker": model_need(lambda weights: ThinkerModel(weights, config), device),
    }
    if config.enable_audio_output:
        found |= {"talker": model_need(lambda weights: TalkerModel(weights, config), device), "code2wav": flowing.NEED}
    return found
