"""Builds MammothModa2's workers, and says how much GPU memory they need. The thinker and the ar stage share Qwen."""

from typing import cast

import torch

from omnitriton.engine.generation import STOP_TOKEN
from omnitriton.engine.guidance import GuidedEngine
from omnitriton.engine.model import Model
from omnitriton.families.mammoth import Mammoth
from omnitriton.families.mammoth.ar import MammothAr
from omnitriton.families.mammoth.backbone import Backbone, picture_weights, understanding
from omnitriton.families.mammoth.condition import Conditioner
from omnitriton.families.mammoth.config import CHAT_SAMPLING_FILE, PICTURE_SAMPLING_FILE, Config, PictureTokens
from omnitriton.families.mammoth.dit import MammothDit
from omnitriton.families.mammoth.picture_model import PictureModel
from omnitriton.families.mammoth.template import Template
from omnitriton.families.mammoth.transformer import Transformer
from omnitriton.layers.weights import Weights
from omnitriton.loading.memory import GIB, MemoryNeed
from omnitriton.loading.models import model_need, weights_bytes
from omnitriton.loading.processors import ChatProcessor, read_picture_processor
from omnitriton.loading.shared_weights import load_shared, shared_need
from omnitriton.ops.device import Device
from omnitriton.protocol.lazy import lazy
from omnitriton.stages.context import StageContext
from omnitriton.stages.diffusion.output import DecodingWorker
from omnitriton.stages.encoder.multimodal import MultimodalEncoder
from omnitriton.stages.encoder.qwen_vision import QWEN3_VL_SPELLINGS, DeepstackVision, WindowedVision
from omnitriton.stages.encoder.towers import Towers, towers_need
from omnitriton.stages.thinker.worker import ThinkerWorker, default_sampling
from omnitriton.stages.worker import Worker

VaeDecoder = lazy("omnitriton.families.mammoth.vae:VaeDecoder")  # only it needs diffusers

PICTURES_AT_ONCE = 32
LARGEST_CACHE = 8 * GIB  # holds them at 1024 by 1024
# In 16 bits, for pictures of that size. The ar stage's is besides its engine's.
WORKING = {"ar": GIB, "dit": 2.5 * GIB, "vae": 3.5 * GIB}


class VisionTowers(Towers):
    def __init__(self, weights: Weights, config: Config) -> None:
        own = weights / "llm_model.model.visual"
        shape = config.llm_config.vision_config
        self.config = config.llm_config
        self.vision = (
            DeepstackVision(own.spelt(QWEN3_VL_SPELLINGS), shape) if config.on_qwen3 else WindowedVision(own, shape)
        )


def encoder(context: StageContext[Mammoth]) -> Worker:
    template = Template(context.family)
    processor = ChatProcessor(template.tokenizer, template.source, read_picture_processor(context.checkpoint))
    return MultimodalEncoder(context, VisionTowers(context.open_weights(), context.family.config), processor)


def encoder_need(family: Mammoth, device: Device) -> MemoryNeed:
    return towers_need(lambda weights: VisionTowers(weights, family.config), family.settings, device)


def thinker(context: StageContext[Mammoth]) -> Worker:
    template = Template(context.family)
    model = _understanding(context, context.open_weights())
    model.bans[[*template.stops]] = STOP_TOKEN
    engine = context.open_engine(model, _positions(context.family), elastic=True)
    return ThinkerWorker(engine, template.tokenizer, default_sampling(context.checkpoint, 8192, CHAT_SAMPLING_FILE))


def thinker_need(family: Mammoth, device: Device) -> MemoryNeed:
    need = model_need(lambda weights: understanding(weights, family.config), device)
    return need._replace(fixed=0, shared=(shared_need(family.checkpoint, device.dtype, understanding, family.config),))


def ar(context: StageContext[Mammoth]) -> Worker:
    family = context.family
    config = family.config
    checkpoint = context.checkpoint
    weights = context.open_weights()
    # Not in a matrix library's own form, since plain operations multiply by them too.
    pictures = picture_weights(weights.kept_by(torch.Tensor.contiguous), config)
    backbone = Backbone(config, _understanding(context, weights), pictures)
    published = checkpoint.dummy and not checkpoint.has(PICTURE_SAMPLING_FILE)
    tokens = PictureTokens() if published else checkpoint.config(PictureTokens, PICTURE_SAMPLING_FILE)
    model = PictureModel(weights, backbone, pictures, tokens, config.llm_config.first_picture_token)
    engine = context.open_engine(
        model, _positions(family), sequences=PICTURES_AT_ONCE, max_cache_bytes=LARGEST_CACHE, kind=GuidedEngine
    )
    model.engine = cast(GuidedEngine, engine)
    return MammothAr(family, model, backbone, Conditioner(weights, config), Template(family))


def ar_need(family: Mammoth, device: Device) -> MemoryNeed:
    need = thinker_need(family, device)
    return need._replace(
        fixed=sum(weights_bytes(load, family.config, device) for load in (picture_weights, Conditioner)),
        per_position=2 * need.per_position,
        working=need.working + _working("ar", device),
    )


def dit(context: StageContext[Mammoth]) -> Worker:
    return MammothDit(context.family, context.open_weights())


def dit_need(family: Mammoth, device: Device) -> MemoryNeed:
    return MemoryNeed(weights_bytes(Transformer, family.config, device), working=_working("dit", device))


def vae(context: StageContext[Mammoth]) -> Worker:
    config = context.family.config
    decode = VaeDecoder(context.open_weights(), config, context.plan.allowance("vae"))
    return DecodingWorker(context, decode, torch.zeros(config.gen_dit_config.in_channels, 128, 128))


def vae_need(family: Mammoth, device: Device) -> MemoryNeed:
    return MemoryNeed(weights_bytes(VaeDecoder, family.config, device), working=_working("vae", device))


def _understanding(context: StageContext[Mammoth], weights: Weights) -> Model:
    return load_shared(context.checkpoint, weights, understanding, context.family.config)


def _positions(family: Mammoth) -> int:
    return family.config.llm_config.text_config.max_position_embeddings


def _working(stage: str, device: Device) -> int:
    return int(WORKING[stage] * device.dtype.itemsize / 2)
