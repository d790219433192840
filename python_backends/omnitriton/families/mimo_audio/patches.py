"""Two small transformers: one makes a vector of a patch's codes, and one samples a patch from the backbone's state."""

from typing import NamedTuple

import torch
from torch import Tensor

from omnitriton.families.mimo_audio.config import Config, first_rows
from omnitriton.kernels.operands import PAGE, Layout
from omnitriton.layers.code_predictor import first_sequences, one_page_pass
from omnitriton.layers.decoder import Decoder, DecoderVariant
from omnitriton.layers.uncached import ShortTransformer
from omnitriton.layers.weights import ALL, Weights
from omnitriton.ops.device import Event

QWEN2 = DecoderVariant(head_norms=False, qkv_bias=True)
LAST_PASSES = 3  # that take about as long as the host does to plan the next step


class PatchEncoder:
    """Owns its weights and no state. A patch is its frames' codes, frame after frame."""

    def __init__(self, weights: Weights, config: Config) -> None:
        self._ops = weights.device.ops
        self._frames = config.group_size
        tables = [
            weights.take(f"speech_embeddings.{at}.weight", size + 1, config.local_dim)[:size]
            for at, size in enumerate(config.codebooks)
        ]
        self.table = torch.cat(tables)
        rows = first_rows(config.codebooks) * config.group_size
        self.offsets = torch.tensor(rows, dtype=torch.int32, device=weights.device.place)  # of a patch's codes in it
        own = weights / "input_local_transformer"
        self._transformer = ShortTransformer(own, config.patch_encoder, QWEN2, config.group_size)
        joined = weights.take("speech_group_downcast.weight", config.hidden_size, config.group_size * config.local_dim)
        self._out = weights.linear(joined * self._transformer.norm[0].repeat(config.group_size))

    def __call__(self, patches: Tensor) -> Tensor:
        """int32 [patches, codes] to the backbone's inputs."""
        frames = self._ops.embed((patches + self.offsets).view(len(patches) * self._frames, -1), self.table)
        normed = self._ops.normalise(self._transformer(frames, ALL), self._transformer.norm[1])
        return self._ops.linear(normed.view(len(patches), -1), self._out)


class _Pass(NamedTuple):
    codes: list[tuple[int, int]]  # that it samples: each one's codebook, and its column in a patch
    columns: Tensor
    layout: Layout
    rope: Tensor


class PatchDecoder:
    """Owns a decoder and its KV cache. The talker's engine thread runs it, inside the step's graph.

    Each codebook runs its delay behind the first, so one pass samples codes of several frames.
    """

    def __init__(self, weights: Weights, config: Config, backbone: Decoder, encoder: PatchEncoder) -> None:
        self._device = weights.device
        self._config = config
        self._encoder = encoder
        self._decoder = Decoder(weights / "local_transformer", config.patch_decoder, QWEN2)
        width = config.local_dim
        self._into = (weights / "hidden_states_downcast").affine(width, config.hidden_size, False, backbone.norm)
        heads = [  # the last row is for no audio, and is never sampled
            weights.take(f"local_transformer_lm_heads.{at}.weight", size + 1, width)[:size]
            for at, size in enumerate(config.codebooks)
        ]
        self._heads = [weights.linear(head, norm=self._decoder.norm) for head in heads]

    def allocate(self, rows: int) -> None:
        self._cache = self._decoder.new_cache(rows * PAGE)
        self._seen = [self._device.zeros(rows + 1, size, dtype=torch.int8) for size in self._config.codebooks]
        self._passes = [self._plan(position, rows) for position in range(self._config.passes)]

    def __call__(self, hidden: Tensor, sampler_rows: Tensor, patches: Tensor, nearly_done: Event) -> None:
        """From the output of the backbone's last layer, fills `patches`."""
        ops = self._device.ops
        rows = len(hidden)
        x = ops.linear(hidden, self._into)
        for left, (codes, columns, layout, rope) in zip(range(len(self._passes), 0, -1), self._passes, strict=True):
            if left == min(LAST_PASSES, len(self._passes)):
                nearly_done.queue()
            self._decoder(x, rope[:rows], self._cache, first_sequences(layout, rows))
            for codebook, column in codes:
                logits = ops.linear(x, self._heads[codebook], "logits")
                ops.sample(logits, sampler_rows, self._seen[codebook], None, patches[:, column], column)
            if left > 1:
                x = ops.embed((patches + self._encoder.offsets).index_select(1, columns), self._encoder.table)

    def _plan(self, position: int, rows: int) -> _Pass:
        delays = self._config.delays
        codes = [
            (codebook, (position - delay) * len(delays) + codebook)
            for codebook, delay in enumerate(delays)
            if 0 <= position - delay < self._config.group_size
        ]
        columns = torch.tensor([column for _, column in codes], device=self._device.place)
        return _Pass(codes, columns, *one_page_pass(self._decoder, rows, position, 1))
