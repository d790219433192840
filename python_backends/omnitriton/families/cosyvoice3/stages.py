"""Builds CosyVoice3's workers, and says what they need of a card."""

from omnitriton.engine import memory
from omnitriton.engine.engine import Engine
from omnitriton.families import flowing
from omnitriton.families.chat_format import ChatFormat
from omnitriton.families.cosyvoice3 import CosyVoice3
from omnitriton.families.cosyvoice3.files import open_pickle, read_cosy_tokenizer, text_model
from omnitriton.families.cosyvoice3.model import TalkerModel
from omnitriton.families.cosyvoice3.talker import CosyTalker
from omnitriton.families.cosyvoice3.token2wav import Token2Wav
from omnitriton.families.loading import model_need, read_config
from omnitriton.layers.device import Device
from omnitriton.layers.weights import Weights
from omnitriton.worker import Worker

CONTEXT = 8192  # holds the longest passage at its frame budget, after an example
USUAL_CONTEXT = 2048  # the cache takes this much for each stream, and leaves the rest of the card alone


def talker_model(family: CosyVoice3, weights: Weights) -> TalkerModel:
    return TalkerModel(weights, family.config.llm, read_config(text_model(family.checkpoint)))


def talker(family: CosyVoice3) -> Worker:
    (device := Device.open(family.settings)).activate()
    model = talker_model(family, open_pickle(family.checkpoint, device, "llm.pt"))
    positions = max(family.settings.sequences * USUAL_CONTEXT, CONTEXT)
    cache = min(family.cache_bytes("talker", device), positions * model.bytes_per_position)
    engine = Engine(model, family.settings, CONTEXT, cache)
    return CosyTalker(family, engine, model, ChatFormat(read_cosy_tokenizer(family.checkpoint)))


def code2wav(family: CosyVoice3) -> Worker:
    (device := Device.open(family.settings)).activate()
    flow, hift = (open_pickle(family.checkpoint, device, name) for name in ("flow.pt", "hift.pt"))
    return flowing.FlowWorker(Token2Wav(flow, hift, family.config))


def needs(family: CosyVoice3, device: Device) -> dict[str, memory.Need]:
    return {"talker": model_need(lambda weights: talker_model(family, weights), device), "code2wav": flowing.NEED}
