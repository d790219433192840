"""An input picture: a row for its time, its latents, a separator, and SigLIP 2's features."""

import hashlib

import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor

from omnitriton.families.hunyuan_image.config import Config
from omnitriton.families.hunyuan_image.dense import offsets
from omnitriton.families.hunyuan_image.patches import PatchesIn
from omnitriton.families.hunyuan_image.template import Size
from omnitriton.families.hunyuan_image.vae import VaeEncoder
from omnitriton.layers.blocks import Block, chain, linear
from omnitriton.layers.weights import Weights
from omnitriton.protocol.messages import Media
from omnitriton.stages.arrays import to_array

VIT_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_patches", "patch_size"),
    *("hidden_act", "layer_norm_eps"),
)


class ImageEncoder:
    def __init__(self, weights: Weights, config: Config) -> None:
        self._config = config
        self._device = weights.device
        self._vae = VaeEncoder(weights, config.vae)
        self._patches = PatchesIn(weights, config)
        self._processor = transformers.Siglip2ImageProcessor.from_dict(config.vit_processor)
        own = transformers.Siglip2VisionConfig(**{key: config.vit[key] for key in VIT_KEYS})
        with weights.device.place:
            self._vit = transformers.Siglip2VisionModel._from_config(own, dtype=weights.device.dtype).eval()
        (weights / "vision_model").fill(self._vit, lambda name: name.removeprefix("vision_model."))
        self._align = _aligner(weights / "vision_aligner.layers", config)

    def rows(self, size: Size) -> int:
        return 2 + size[0] * size[1] // self._config.vae.ffactor_spatial**2 + self._processor.max_num_patches

    def encode(
        self, picture: Image.Image, size: Size, start: int, separator: Tensor, generator: torch.Generator
    ) -> Media:
        place = self._device.place
        latents = self._vae(_cropped(picture, size), generator)
        patches = self._patches(latents, torch.zeros(1, device=place))
        inputs = self._processor(picture, return_tensors="pt").to(place)
        features = self._vit(inputs["pixel_values"], inputs["pixel_attention_mask"], inputs["spatial_shapes"])
        rows = torch.cat([patches, separator[None], self._align(features.last_hidden_state[0])])  # padding included
        grid_height, grid_width = inputs["spatial_shapes"][0].tolist()
        grids = (1, latents.shape[1], latents.shape[2]), (len(patches) + 1, grid_height, grid_width)
        vectors = to_array(rows[:, None])
        places = to_array(torch.from_numpy(offsets(len(rows), grids)))
        mark = int.from_bytes(hashlib.blake2b(vectors.data, digest_size=7).digest(), "big")
        return Media(start, mark, vectors, places, len(rows))


def _aligner(weights: Weights, config: Config) -> Block:
    blocks = [linear(weights / 0, config.vit["hidden_size"], config.hidden_size)]
    width = config.hidden_size
    for depth in range(1, config.vit_aligner["depth"]):
        blocks += [F.gelu, linear(weights / (2 * depth), width, width)]
    return chain(blocks)


def _cropped(picture: Image.Image, size: Size) -> Image.Image:
    """Scaled until it covers `size`, and cut to its middle."""
    scale = max(size[0] / picture.width, size[1] / picture.height)
    scaled = picture.resize((round(picture.width * scale), round(picture.height * scale)), Image.Resampling.LANCZOS)
    left = round((scaled.width - size[0]) / 2)
    top = round((scaled.height - size[1]) / 2)
    return scaled.crop((left, top, left + size[0], top + size[1]))
