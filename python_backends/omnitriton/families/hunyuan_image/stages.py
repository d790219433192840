"""Builds HunyuanImage's workers, and says how much GPU memory rank 0 of each needs."""

from collections.abc import Callable

import torch

from omnitriton.families.hunyuan_image import HunyuanImage
from omnitriton.families.hunyuan_image.ar import HunyuanAr
from omnitriton.families.hunyuan_image.backbone import VARIANT, load_table
from omnitriton.families.hunyuan_image.config import Config
from omnitriton.families.hunyuan_image.dit import HunyuanDit
from omnitriton.families.hunyuan_image.image_encoder import ImageEncoder
from omnitriton.families.hunyuan_image.patches import PatchesIn, PatchesOut
from omnitriton.families.hunyuan_image.vae import VaeDecoder
from omnitriton.layers.decoder import Decoder
from omnitriton.layers.weights import Weights
from omnitriton.loading.memory import GIB, MemoryNeed
from omnitriton.loading.weights import MetaWeights
from omnitriton.ops.device import Device
from omnitriton.stages.context import StageContext
from omnitriton.stages.diffusion.output import DecodingWorker
from omnitriton.stages.worker import Worker

WORKING_ROOM = 8 * GIB  # on a GPU, for each stage: the VAE's four frames, or the experts' rows and the prompts' caches


def ar(context: StageContext[HunyuanImage]) -> Worker:
    context.family.download()
    return HunyuanAr(context)


def ar_need(family: HunyuanImage, device: Device) -> MemoryNeed:
    backbone = _backbone_need(family, device)
    own = _need(family, device, load_table, load_table, *[ImageEncoder] * family.defaults.instruct)
    return backbone._replace(fixed=backbone.fixed + own.fixed)


def dit(context: StageContext[HunyuanImage]) -> Worker:
    return HunyuanDit(context)


def dit_need(family: HunyuanImage, device: Device) -> MemoryNeed:
    return MemoryNeed(
        _backbone_need(family, device).fixed + _need(family, device, load_table, PatchesIn, PatchesOut).fixed
    )


def vae(context: StageContext[HunyuanImage]) -> Worker:
    config = context.family.config.vae
    decode = VaeDecoder(context.open_weights(), config)
    return DecodingWorker(context, decode, torch.zeros(config.latent_channels, 16, 16))


def vae_need(family: HunyuanImage, device: Device) -> MemoryNeed:
    return _need(family, device, lambda weights, config: VaeDecoder(weights, config.vae))


def _backbone_need(family: HunyuanImage, device: Device) -> MemoryNeed:
    """Of rank 0's share."""
    inventory = MetaWeights(device.dtype, device.split)
    decoder = Decoder(inventory, family.config, VARIANT)
    return MemoryNeed(inventory.size, decoder.bytes_per_position)


def _need(family: HunyuanImage, device: Device, *loaders: Callable[[Weights, Config], object]) -> MemoryNeed:
    size = WORKING_ROOM * device.is_cuda
    for load in loaders:
        inventory = MetaWeights(device.dtype)
        load(inventory, family.config)
        size += inventory.size
    return MemoryNeed(size)
