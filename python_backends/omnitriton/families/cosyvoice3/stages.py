"""Builds CosyVoice3's workers, and says how much GPU memory they need."""

from omnitriton.families.cosyvoice3 import CosyVoice3
from omnitriton.families.cosyvoice3.files import open_pickle, read_cosy_tokenizer, text_model
from omnitriton.families.cosyvoice3.model import TalkerModel
from omnitriton.families.cosyvoice3.talker import CosyTalker
from omnitriton.families.cosyvoice3.token2wav import Token2Wav
from omnitriton.layers.weights import Weights
from omnitriton.loading.memory import MemoryNeed
from omnitriton.loading.models import model_need, read_config
from omnitriton.ops.device import Device
from omnitriton.stages.code2wav import flow_matching
from omnitriton.stages.context import StageContext
from omnitriton.stages.worker import Worker
from omnitriton.text.chat_template import ChatTemplate

CONTEXT = 8192  # holds the longest passage at its frame budget, after an example
USUAL_CONTEXT = 2048  # the cache takes this much for each stream, and leaves the rest of the GPU alone


def talker_model(family: CosyVoice3, weights: Weights) -> TalkerModel:
    return TalkerModel(weights, family.config.llm, read_config(text_model(family.checkpoint)))


def talker(context: StageContext[CosyVoice3]) -> Worker:
    model = talker_model(context.family, open_pickle(context.checkpoint, context.open_device(), "llm.pt"))
    positions = max(context.settings.sequences * USUAL_CONTEXT, CONTEXT)
    engine = context.open_engine(model, CONTEXT, max_cache_bytes=positions * model.bytes_per_position)
    return CosyTalker(context.family, engine, model, ChatTemplate(read_cosy_tokenizer(context.checkpoint)))


def talker_need(family: CosyVoice3, device: Device) -> MemoryNeed:
    return model_need(lambda weights: talker_model(family, weights), device)


def code2wav(context: StageContext[CosyVoice3]) -> Worker:
    family = context.family
    device = context.open_device()
    flow, hift = (open_pickle(context.checkpoint, device, name) for name in ("flow.pt", "hift.pt"))
    codec = Token2Wav(flow, hift, family.config)
    return flow_matching.FlowCodecWorker(codec, family.capabilities, context.settings.flow_cache_bytes)


def code2wav_need(family: CosyVoice3, device: Device) -> MemoryNeed:
    return flow_matching.flow_need(device, family.settings.flow_cache_bytes)
