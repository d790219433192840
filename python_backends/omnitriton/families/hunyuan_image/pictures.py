"""A picture that the model looks at: a row for its time, its latents, a separator, and SigLIP 2's view of it."""

import hashlib

import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor

from omnitriton.families.arrays import to_array
from omnitriton.families.hunyuan_image.blocks import Block, chain, linear
from omnitriton.families.hunyuan_image.config import Config
from omnitriton.families.hunyuan_image.dense import offsets
from omnitriton.families.hunyuan_image.patches import PatchesIn
from omnitriton.families.hunyuan_image.template import Size
from omnitriton.families.hunyuan_image.vae import VaeEncoder
from omnitriton.layers.weights import Weights
from omnitriton.messages import Media

SIGHT = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_patches", "patch_size"),
    *("hidden_act", "layer_norm_eps"),
)


class Eyes:
    def __init__(self, weights: Weights, config: Config) -> None:
        self._config, self._device = config, weights.device
        self._encode, self._patches = VaeEncoder(weights, config.vae), PatchesIn(weights, config)
        self._processor = transformers.Siglip2ImageProcessor.from_dict(config.vit_processor)
        own = transformers.Siglip2VisionConfig(**{key: config.vit[key] for key in SIGHT})
        with weights.device.place:
            self._sight = transformers.Siglip2VisionModel._from_config(own, dtype=weights.device.dtype).eval()
        (weights / "vision_model").fill(self._sight, lambda name: name.removeprefix("vision_model."))
        self._align = _aligner(weights / "vision_aligner.layers", config)

    def rows(self, size: Size) -> int:
        return 2 + size[0] * size[1] // self._config.vae.ffactor_spatial**2 + self._processor.max_num_patches

    def look(self, picture: Image.Image, size: Size, start: int, separator: Tensor, draw: torch.Generator) -> Media:
        place = self._device.place
        latents = self._encode(_cropped(picture, size), draw)
        patches = self._patches(latents, torch.zeros(1, device=place))
        inputs = self._processor(picture, return_tensors="pt").to(place)
        seen = self._sight(inputs["pixel_values"], inputs["pixel_attention_mask"], inputs["spatial_shapes"])
        rows = torch.cat([patches, separator[None], self._align(seen.last_hidden_state[0])])  # padding included
        high, wide = inputs["spatial_shapes"][0].tolist()
        grids = (1, latents.shape[1], latents.shape[2]), (len(patches) + 1, high, wide)
        vectors, places = to_array(rows[:, None]), to_array(torch.from_numpy(offsets(len(rows), grids)))
        mark = int.from_bytes(hashlib.blake2b(vectors.data, digest_size=7).digest(), "big")
        return Media(start, mark, vectors, places, len(rows))


def _aligner(weights: Weights, config: Config) -> Block:
    blocks, width = [linear(weights / 0, config.vit["hidden_size"], config.hidden_size)], config.hidden_size
    for depth in range(1, config.vit_aligner["depth"]):
        blocks += [F.gelu, linear(weights / (2 * depth), width, width)]
    return chain(blocks)


def _cropped(picture: Image.Image, size: Size) -> Image.Image:
    """Scaled until it covers `size`, and cut to its middle."""
    scale = max(size[0] / picture.width, size[1] / picture.height)
    scaled = picture.resize((round(picture.width * scale), round(picture.height * scale)), Image.Resampling.LANCZOS)
    left, top = round((scaled.width - size[0]) / 2), round((scaled.height - size[1]) / 2)
    return scaled.crop((left, top, left + size[0], top + size[1]))
