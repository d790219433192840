"""Builds Qwen2.5-Omni's workers, and says how much GPU memory they need."""

from omnitriton.families.base import Family
from omnitriton.families.qwen2_5_omni.encoder import ChunkedTowers, RelayingEncoder
from omnitriton.families.qwen2_5_omni.files import PROCESSORS, read_speakers
from omnitriton.families.qwen2_5_omni.models import TalkerModel, ThinkerModel
from omnitriton.families.qwen2_5_omni.talker import StateTalker
from omnitriton.families.qwen2_5_omni.thinker import StateThinker
from omnitriton.families.qwen2_5_omni.token2wav import Token2Wav
from omnitriton.loading.memory import MemoryNeed
from omnitriton.loading.models import model_need, read_config
from omnitriton.ops.device import Device
from omnitriton.stages.code2wav import flow_matching
from omnitriton.stages.context import StageContext
from omnitriton.stages.encoder.towers import towers_need
from omnitriton.stages.worker import Worker


def encoder(context: StageContext) -> Worker:
    config = read_config(context.checkpoint)
    towers = ChunkedTowers(context.open_weights(), config.thinker_config)
    return RelayingEncoder(context, towers, PROCESSORS.read(context.checkpoint, config))


def encoder_need(family: Family, device: Device) -> MemoryNeed:
    config = read_config(family.checkpoint).thinker_config
    return towers_need(lambda weights: ChunkedTowers(weights, config), family.settings, device)


def thinker(context: StageContext[Family]) -> Worker:
    config = read_config(context.checkpoint)
    model = ThinkerModel(context.open_weights(), config)
    engine = context.open_engine(model, config.thinker_config.text_config.max_position_embeddings, elastic=True)
    return StateThinker(context.family, engine, PROCESSORS.read_tokenizer(context.checkpoint, config))


def thinker_need(family: Family, device: Device) -> MemoryNeed:
    checkpoint = family.checkpoint
    return model_need(lambda weights: ThinkerModel(weights, read_config(checkpoint)), device, checkpoint)


def talker(context: StageContext[Family]) -> Worker:
    config = read_config(context.checkpoint)
    own = config.talker_config
    weights = context.open_weights()
    model = TalkerModel(weights, config)
    openers = [speaker.token for speaker in read_speakers(context.checkpoint, config, weights).values()]
    markers = model.markers(weights, [own.tts_text_end_token_id, own.tts_text_pad_token_id, *openers])
    return StateTalker(context.family, context.open_engine(model, own.max_position_embeddings), model, own, markers)


def talker_need(family: Family, device: Device) -> MemoryNeed:
    return model_need(lambda weights: TalkerModel(weights, read_config(family.checkpoint)), device)


def code2wav(context: StageContext[Family]) -> Worker:
    config = read_config(context.checkpoint)
    weights = context.open_weights()
    speakers = read_speakers(context.checkpoint, config, weights)
    codec = Token2Wav(weights / "token2wav", config.token2wav_config, speakers)
    return flow_matching.FlowCodecWorker(codec, context.family.capabilities)


def code2wav_need(family: Family, device: Device) -> MemoryNeed:
    return flow_matching.flow_need(device)
