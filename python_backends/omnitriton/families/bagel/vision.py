"""The vision encoder: SigLIP at a picture's own proportions, and a connector to the transformer's width."""

from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from omnitriton.families.bagel.config import VIT_SIDE, Config
from omnitriton.families.bagel.pictures import FOR_VIT, Bounds
from omnitriton.layers.encoder import dense, layer_norm, siglip_layer
from omnitriton.layers.weights import Weights
from omnitriton.stages.encoder.batching import Turns
from omnitriton.stages.encoder.pool import DecodePool
from omnitriton.stages.encoder.vision_tower import VisionTower
from omnitriton.stages.shared_array import SharedArray
from omnitriton.stages.tasks import wait

HALF = [0.5] * 3  # the mean and the deviation of each colour


class Siglip:
    """A `VisionEncoder`. It owns its weights and no state, and its stage's engine thread runs it."""

    frames = 1
    merge = 1
    window: int | None = None

    def __init__(self, weights: Weights, config: Config) -> None:
        vit = config.vit
        width = vit.hidden_size
        own = weights / "vit_model.vision_model"
        self.device = weights.device
        self.patch: int = vit.patch_size
        self.output_width = config.llm.hidden_size
        self.layers = [siglip_layer(own / "encoder.layers" / at, vit) for at in range(vit.num_hidden_layers - 1)]
        self.full_layers: list[int] = []
        self.outputs: list[tuple[int, Callable[[Tensor], Tensor]]] = [(len(self.layers) - 1, self._connect)]
        patches = own / "embeddings.patch_embedding"
        colours_last = patches.take("weight", width, 3 * self.patch**2).unflatten(1, (-1, 3))
        self._patches = weights.linear(colours_last.mT.flatten(1), patches.take("bias", width))
        self._positions = weights.kept(own.take("embeddings.position_embedding.weight", VIT_SIDE**2, width))
        self._norm = layer_norm(own / "post_layernorm", width, vit.layer_norm_eps)
        self._inner = dense(weights / "connector.fc1", self.output_width, width)
        self._outer = dense(weights / "connector.fc2", self.output_width, self.output_width)
        self._output_positions = weights.kept(weights.take("vit_pos_embed.pos_embed", VIT_SIDE**2, self.output_width))

    def embed(self, pixels: Tensor, places: Tensor) -> Tensor:
        return self.device.ops.product(pixels, self._patches) + _look_up(self._positions, places)

    def output_positions(self, places: Tensor) -> Tensor:
        return _look_up(self._output_positions, places)

    def _connect(self, x: Tensor) -> Tensor:
        ops = self.device.ops
        return ops.product(ops.gelu_product(self._norm(x), self._inner, tanh=True), self._outer)


class PictureEncoder:
    """Owns the vision tower, whose `turns` its stage's engine thread takes."""

    def __init__(self, model: Siglip, marks: Tensor, pool: DecodePool) -> None:
        """`marks` are the vectors before and after a picture."""
        self._tower = VisionTower(model, HALF, HALF, rotary=False, output_positions=model.output_positions)
        self.turns = Turns(self._tower.queues)
        self._marks = marks.cpu()
        self._pool = pool

    async def encode(self, picture: Image.Image, bounds: Bounds = FOR_VIT) -> SharedArray:
        """[patches and the two marks, 1, width]."""
        frame = await wait(self._pool.call(lambda: self._tower.cut(np.array(bounds.resize(picture))[None])))
        count = len(frame.cells)
        vectors = SharedArray((count + 2, 1, self._marks.shape[1]), self._marks.dtype)
        vectors.write(np.array([0, count + 1]), self._marks)
        await self._tower.encode([frame], vectors, np.arange(1, count + 1))
        return vectors


def _look_up(table: Tensor, places: Tensor) -> Tensor:
    return torch.index_select(table, 0, places[:, 0] * VIT_SIDE + places[:, 1])
