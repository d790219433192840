"""A pass of the code predictor as one kernel, for a few rows on Hopper. persistent.cu says how it works."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from omnitriton.kernels import nvrtc
from omnitriton.kernels.operands import PAGE, CachedLayer, Linear

SOURCE = Path(__file__).with_name("persistent.cu")
BLOCKS = 128  # which wait for each other, so each needs a processor of its own
THREADS = 320
ROWS = 8
WIDTH = 1024
HEADS = 16
KV_HEADS = 8
HEAD_WIDTH = 128
INNER = 3072
VOCABULARY = 2048
QKV_WIDTH = (HEADS + 2 * KV_HEADS) * HEAD_WIDTH
SHAPES = [(QKV_WIDTH, WIDTH), (WIDTH, HEADS * HEAD_WIDTH), (2 * INNER, WIDTH), (WIDTH, INNER)]
MAIL_WORDS = (QKV_WIDTH + HEADS * HEAD_WIDTH + 2 * WIDTH + INNER) // 2  # of one row in one layer
SHARED_BYTES = 219_328


def fits(layers: Sequence[CachedLayer], head: Linear) -> bool:
    """Whether this is the shape that Qwen3-TTS and Qwen3-Omni publish, in bfloat16, on a whole card that has room."""
    if not head.weight.is_cuda or head.weight.dtype != torch.bfloat16 or head.weight.shape != (VOCABULARY, WIDTH):
        return False
    card = torch.cuda.get_device_properties(head.weight.device)
    if card.major != 9 or card.multi_processor_count < BLOCKS or nvrtc.shares_processors(head.weight.device):
        return False
    return all(map(_is_published, layers))


def _is_published(layer: CachedLayer) -> bool:
    heads = layer.heads
    plain = heads.gains is not None and not heads.gains_last and not heads.window
    counted = (heads.count, heads.kv_count, heads.width) == (HEADS, KV_HEADS, HEAD_WIDTH)
    shaped = [each.weight.shape for each in layer.matrices] == SHAPES
    return plain and counted and shaped and all(each.bias is None for each in layer.matrices)


def compile_cubin(layers: int, eps: float, head_eps: float) -> bytes:
    sizes = {"LAYERS": layers, "WIDTH": WIDTH, "HEADS": HEADS, "KV_HEADS": KV_HEADS, "INNER": INNER, "PAGE": PAGE}
    sizes |= {"VOCABULARY": VOCABULARY, "BLOCKS": BLOCKS, "ROWS": ROWS, "SHARED_BYTES": SHARED_BYTES}
    return nvrtc.compile_cubin(SOURCE, "sm_90", sizes | {"EPS": f"{eps:e}f", "HEAD_EPS": f"{head_eps:e}f"})


class PersistentPass:
    """Owns the kernel and its mail. The talker's engine thread calls it.

    Each call empties the mail of the next position's, so a frame needs an even number of calls, in order.
    """

    rows = ROWS

    def __init__(self, layers: Sequence[CachedLayer], head: Linear) -> None:
        assert head.eps is not None
        self._layers = [
            tensor
            for layer in layers
            for tensor in (*(each.weight for each in layer.matrices), layer.heads.gains, layer.cache)
            if tensor is not None
        ]
        self._mail = head.weight.new_full((2, len(layers) * MAIL_WORDS * ROWS), -1, dtype=torch.int32)
        cubin = compile_cubin(len(layers), head.eps, layers[0].heads.eps)
        with torch.cuda.device(head.weight.device):
            self._kernel = nvrtc.Kernel(cubin, "predictor_pass", BLOCKS, THREADS, SHARED_BYTES)

    def __call__(self, codes: Tensor, table: Tensor, position: int, rope: Tensor, head: Linear) -> Tensor:
        """The logits that follow `codes` [rows] at this position. Row `i` has page `i` of the caches."""
        logits = table.new_empty(len(codes), VOCABULARY, dtype=torch.float32)
        mail = self._mail[position % 2], self._mail[1 - position % 2]
        operands = head.weight, table, codes, rope, logits, *mail, codes.stride(0), len(codes), position
        self._kernel([*self._layers, *operands])
        return logits
