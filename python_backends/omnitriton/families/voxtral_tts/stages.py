"""Builds Voxtral TTS's workers, and says how much GPU memory they need."""

from omnitriton.families.voxtral_tts import VoxtralTTS
from omnitriton.families.voxtral_tts.codec import Code2Wav
from omnitriton.families.voxtral_tts.config import WEIGHT_FILE
from omnitriton.families.voxtral_tts.model import TalkerModel
from omnitriton.families.voxtral_tts.prompt import Prompts
from omnitriton.loading.memory import MemoryNeed
from omnitriton.loading.models import model_need
from omnitriton.loading.pickled_weights import open_file
from omnitriton.ops.device import Device
from omnitriton.stages.code2wav.codec import CodecWorker, codec_need, codec_slots
from omnitriton.stages.context import StageContext
from omnitriton.stages.talker.passage_talker import FlowHeadTalker
from omnitriton.stages.worker import Worker


def talker(context: StageContext[VoxtralTTS]) -> Worker:
    model = TalkerModel(open_file(context.checkpoint, context.open_device(), WEIGHT_FILE), context.family.config)
    return FlowHeadTalker(context, model, Prompts(context.family, model))


def talker_need(family: VoxtralTTS, device: Device) -> MemoryNeed:
    return model_need(lambda weights: TalkerModel(weights, family.config), device)


def code2wav(context: StageContext[VoxtralTTS]) -> Worker:
    family = context.family
    slots = codec_slots(context.settings)
    codec = Code2Wav(open_file(context.checkpoint, context.open_device(), WEIGHT_FILE), family.config.multimodal, slots)
    return CodecWorker(codec, slots, family.capabilities.sample_rate)


def code2wav_need(family: VoxtralTTS, device: Device) -> MemoryNeed:
    return codec_need(lambda weights: Code2Wav(weights, family.config.multimodal, 1), family.settings, device)
