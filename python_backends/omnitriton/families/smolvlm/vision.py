"""SmolVLM's vision encoder: SigLIP over square tiles, and a projection of each cell of patches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from omnitriton.layers.encoder import layer_norm, siglip_layer
from omnitriton.layers.weights import Weights


class TileEncoder:
    """A `VisionEncoder`. It owns its weights and no state, and the encoder stage's engine thread runs it."""

    frames = 1
    window: int | None = None

    def __init__(self, weights: Weights, config: Any) -> None:
        vision = config.vision_config
        width = vision.hidden_size
        own = weights / "model.vision_model"
        self.device = weights.device
        self.patch: int = vision.patch_size
        self.merge: int = config.scale_factor
        self.side: int = vision.image_size // self.patch  # patches
        self.output_width: int = config.text_config.hidden_size
        self.layers = [siglip_layer(own / "encoder.layers" / at, vision) for at in range(vision.num_hidden_layers)]
        self.full_layers: list[int] = []
        self.outputs: list[tuple[int, Callable[[Tensor], Tensor]]] = [(len(self.layers) - 1, self._project)]
        patches = own / "embeddings.patch_embedding"
        matrix = patches.take("weight", width, 3, self.patch, self.patch).flatten(1)
        self._patches = weights.linear(matrix, patches.take("bias", width))
        table = own.take("embeddings.position_embedding.weight", self.side**2, width)
        buckets = _buckets(self.side)
        self._positions = table[(buckets[:, None] * self.side + buckets).flatten()]
        self._norm = layer_norm(own / "post_layernorm", width, vision.layer_norm_eps)
        name = "model.connector.modality_projection.proj.weight"
        self._projection = weights.linear(weights.take(name, self.output_width, width * self.merge**2))

    def embed(self, pixels: Tensor, places: Tensor) -> Tensor:
        positions = self._positions.index_select(0, places[:, 0] * self.side + places[:, 1])
        return self.device.ops.product(pixels, self._patches) + positions

    def _project(self, x: Tensor) -> Tensor:
        """Padding need not be whole cells."""
        cells = len(x) // self.merge**2
        return self.device.ops.product(self._norm(x[: cells * self.merge**2]).view(cells, -1), self._projection)


def _buckets(side: int) -> Tensor:
    """The trained position of each row or column. Unless `side` is a power of two, rounding moves some back by one."""
    fractions = torch.arange(side) * (1 / torch.tensor(side))
    return torch.bucketize(fractions, torch.arange(1 / side, 1, 1 / side), right=True)
