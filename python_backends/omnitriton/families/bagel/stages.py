"""Builds BAGEL's workers, and says how much GPU memory they need. The large parts are shared among them."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from omnitriton.engine.engine import Engine
from omnitriton.families.bagel import Bagel
from omnitriton.families.bagel.ar import REQUESTS_AT_ONCE, BagelAr, PictureModels
from omnitriton.families.bagel.backbone import generation_decoder, token_vectors, understanding_decoder, words
from omnitriton.families.bagel.config import LATENT_SIDE, PATCH, VAE_FILE, WEIGHT_FILE, Config
from omnitriton.families.bagel.dit import BagelDit
from omnitriton.families.bagel.encoder import BagelEncoder
from omnitriton.families.bagel.language_model import LanguageModel
from omnitriton.families.bagel.latents import LatentEmbedder
from omnitriton.families.bagel.prompt import THINKING
from omnitriton.families.bagel.template import Template
from omnitriton.families.bagel.vae import VaeDecoder, VaeEncoder
from omnitriton.families.bagel.vision import Siglip
from omnitriton.layers.weights import Weights
from omnitriton.loading.memory import GIB, MemoryNeed, SharedNeed
from omnitriton.loading.models import model_need, weights_bytes
from omnitriton.loading.pickled_weights import open_file
from omnitriton.loading.shared_weights import load_shared, shared_need
from omnitriton.ops.device import Device
from omnitriton.stages.context import StageContext
from omnitriton.stages.diffusion.output import DecodingWorker
from omnitriton.stages.thinker.worker import ThinkerWorker
from omnitriton.stages.worker import Worker

# In 16 bits, for pictures of 1024 by 1024. The thinker's and the ar stage's are besides their engines'.
WORKING = {"encoder": 0.75 * GIB, "thinker": 1.5 * GIB, "ar": 2.5 * GIB, "dit": 3 * GIB, "vae": 3.5 * GIB}

T = TypeVar("T")
Load = Callable[[Weights, Config], T]


def encoder(context: StageContext[Bagel]) -> Worker:
    weights = _weights(context)
    template = Template(context.family)
    marks = token_vectors(weights, context.family.config, template.picture_marks)
    return BagelEncoder(context.family, template, _shared(context, weights, Siglip), marks)


def encoder_need(family: Bagel, device: Device) -> MemoryNeed:
    return MemoryNeed(0, working=_working("encoder", device), shared=_shared_needs(family, device, Siglip))


def thinker(context: StageContext[Bagel]) -> Worker:
    weights = _weights(context)
    template = Template(context.family)
    load = partial(_shared, context, weights)
    model = LanguageModel(load(understanding_decoder), load(words), template.end)
    return ThinkerWorker(_engine(context, model), template.tokenizer, THINKING)


def thinker_need(family: Bagel, device: Device) -> MemoryNeed:
    return _engine_need("thinker", family, device)


def ar(context: StageContext[Bagel]) -> Worker:
    family = context.family
    weights = _weights(context)
    template = Template(family)
    load = partial(_shared, context, weights)
    model = LanguageModel(load(understanding_decoder), load(words), template.end, load(generation_decoder))
    vae_encoder = VaeEncoder(open_file(context.checkpoint, weights.device, VAE_FILE), family.config.vae)
    pictures = PictureModels(load(Siglip), vae_encoder, load(LatentEmbedder))
    return BagelAr(family, _engine(context, model, REQUESTS_AT_ONCE), model, template, pictures)


def ar_need(family: Bagel, device: Device) -> MemoryNeed:
    need = _engine_need("ar", family, device, generation_decoder, Siglip, LatentEmbedder)
    return need._replace(fixed=weights_bytes(VaeEncoder, family.config.vae, device))


def dit(context: StageContext[Bagel]) -> Worker:
    family = context.family
    weights = _weights(context)
    # It takes a few rows, of any number, which must not wait for a kernel to be compiled.
    understanding = _shared(context, weights.in_plain_ops(), understanding_decoder)
    decoders = understanding, _shared(context, weights, generation_decoder)
    marks = token_vectors(weights, family.config, Template(family).picture_marks)
    return BagelDit(family, weights, decoders, _shared(context, weights, LatentEmbedder), marks)


def dit_need(family: Bagel, device: Device) -> MemoryNeed:
    shared = _shared_needs(family, device, understanding_decoder, generation_decoder, LatentEmbedder)
    return MemoryNeed(0, working=_working("dit", device), shared=shared)


def vae(context: StageContext[Bagel]) -> Worker:
    config = context.family.config.vae
    decode = VaeDecoder(open_file(context.checkpoint, context.open_device(), VAE_FILE), config)
    side = LATENT_SIDE * PATCH
    return DecodingWorker(context, decode, torch.zeros(config.z_channels, side, side))


def vae_need(family: Bagel, device: Device) -> MemoryNeed:
    return MemoryNeed(weights_bytes(VaeDecoder, family.config.vae, device), working=_working("vae", device))


def _weights(context: StageContext[Bagel]) -> Weights:
    return open_file(context.checkpoint, context.open_device(), WEIGHT_FILE)


def _shared(context: StageContext[Bagel], weights: Weights, load: Load[T]) -> T:
    return load_shared(context.checkpoint, weights, load, context.family.config)


def _engine(context: StageContext[Bagel], model: LanguageModel, sequences: int | None = None) -> Engine:
    positions = context.family.config.llm.max_position_embeddings
    model.engine = context.open_engine(model, positions, elastic=not sequences, sequences=sequences)
    return model.engine


def _engine_need(stage: str, family: Bagel, device: Device, *more: Load[object]) -> MemoryNeed:
    config = family.config
    need = model_need(
        lambda weights: LanguageModel(understanding_decoder(weights, config), words(weights, config), 0), device
    )
    shared = _shared_needs(family, device, understanding_decoder, words, *more)
    return need._replace(fixed=0, working=need.working + _working(stage, device), shared=shared)


def _shared_needs(family: Bagel, device: Device, *loads: Load[object]) -> tuple[SharedNeed, ...]:
    return tuple(shared_need(family.checkpoint, device.dtype, load, family.config) for load in loads)


def _working(stage: str, device: Device) -> int:
    return int(WORKING[stage] * device.dtype.itemsize / 2)
