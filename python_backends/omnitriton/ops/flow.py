"""The operations of flow-matching voices, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.kernels.operands import LARGEST_HALF, Block, WindowConv


class FlowOps:
    """Part of `PlainOps`. It has no state, so any thread may use it."""

    def adaptive_norm(
        self,
        x: Tensor,
        branch: Tensor | None,
        gate: Tensor | None,
        scale: Tensor,
        shift: Tensor,
        eps: float,
        dtype: torch.dtype,
    ) -> Tensor:
        """Adds the gated branch to the float32 `x` in place, and returns the layer norm of that."""
        if branch is not None and gate is not None:
            x.addcmul_(branch, gate)
        return F.layer_norm(x, x.shape[-1:], scale, shift, eps).to(dtype)

    def block_attention(
        self, qkv: Tensor, rotation: Tensor, blocks: Tensor, cache: Tensor | None, back: int, ahead: int
    ) -> Tensor:
        """A frame sees its own block, and that many blocks `back` and `ahead`, within its window's length.

        `qkv` is [2 * blocks, frames, heads, 3, head]: guided, and then free. `blocks` has a row of `Block` for each,
        and `cache` is [pages, 2, frames, heads, 2, head]. The first head's queries and keys are rotated in place, by
        the cosines and sines in `rotation` [positions, 2, head / 2].
        """
        size = qkv.shape[1]
        halves = qkv.unflatten(0, (2, -1))
        positions = blocks[:, Block.INDEX, None] * size + torch.arange(size, device=qkv.device)
        turn = torch.complex(*rotation[positions].unbind(2))[:, :, None]
        first = halves[:, :, :, 0, :2]
        first.copy_(torch.view_as_real(torch.view_as_complex(first.float().unflatten(-1, (-1, 2))) * turn).flatten(-2))
        out = torch.zeros_like(halves[..., 0, :])
        for at, row in enumerate(blocks.tolist()):
            cached = row[Block.CACHED]
            length = row[Block.LENGTH]
            if cache is not None and row[Block.KEEP]:
                cache[row[Block.KEEP]] = halves[:, at, :, :, 1:]
            if not length or row[Block.INDEX] != cached:
                continue
            own = slice(at, at + -(-length // size) - cached)
            pages = [] if cache is None else [cache[page] for page in row[Block.PAGES :][:cached]]
            pairs = torch.cat([*pages, halves[:, own, :, :, 1:].flatten(1, 2)], 1)[:, :length]
            queries = halves[:, own, :, :, 0].flatten(1, 2).transpose(1, 2)
            keys, values = pairs.permute(3, 0, 2, 1, 4)
            indices = torch.arange(cached * size + queries.shape[2], device=qkv.device) // size
            distance = indices[:length] - indices[cached * size :, None]
            visible = (distance >= -back) & (distance <= ahead)
            mixed = F.scaled_dot_product_attention(queries, keys, values, visible)
            out[:, own] = mixed.transpose(1, 2).unflatten(1, (-1, size))
        return out.flatten(0, 1).flatten(2)

    def mix_grouped(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Mish of an unpadded convolution over [blocks, frames, width]. `weight` is [width, taps, a group's width]."""
        return F.mish(F.conv1d(x.mT, weight.mT, bias, groups=len(weight) // weight.shape[2])).mT

    def window_conv(self, x: Tensor, layer: WindowConv, residual: Tensor | None = None) -> Tensor:
        after = (layer.weight.shape[1] - 1) * layer.dilation - layer.before
        padded = F.pad(x.mT, (layer.before, after)).float()
        y = F.conv1d(padded, layer.weight.mT.float(), layer.bias, dilation=layer.dilation).mT
        return y if residual is None else y.add_(residual)

    def snake(self, x: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
        """Over float32 [..., channels]. `factors` is [2, channels]: each one's frequency, and its amplitude."""
        return _narrowed(_snake(x, factors), dtype)

    def smooth_snake(self, x: Tensor, lengths: Tensor, factors: Tensor, taps: Tensor, dtype: torch.dtype) -> Tensor:
        """`snake` at twice the rate of `x` [windows, samples, channels], between two uses of one low-pass filter.

        The filter is symmetric. It repeats a window's end samples, and the result is zero past its length.
        """
        channels = x.shape[2]
        half = len(taps) // 2
        phases = 2 * F.pad(taps, (1, 1)).view(-1, 2).T.flip(0)  # for the even outputs, and for the odd ones
        up = phases.repeat(channels, 1)[:, None]
        down = taps.repeat(channels, 1, 1)
        doubled = F.conv1d(_extend(x.mT, lengths, half // 2, half // 2), up, groups=channels)
        doubled = _snake(doubled.unflatten(1, (channels, 2)).mT.flatten(2), factors[..., None])
        halved = F.conv1d(_extend(doubled, 2 * lengths, half - 1, half), down, stride=2, groups=channels)
        return _narrowed(within(halved, lengths).mT, dtype)


def _snake(x: Tensor, factors: Tensor) -> Tensor:
    return torch.addcmul(x, (x * factors[0]).sin_().square_(), factors[1])


def _narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.clamp(-LARGEST_HALF, LARGEST_HALF).half() if dtype == torch.float16 else x.to(dtype)


def within(x: Tensor, lengths: Tensor) -> Tensor:
    """Zero past each row's length, as a convolution's own padding would be."""
    return torch.where(torch.arange(x.shape[-1], device=x.device) < lengths[:, None, None], x, 0)


def _extend(x: Tensor, lengths: Tensor, before: int, after: int) -> Tensor:
    times = torch.arange(-before, x.shape[-1] + after, device=x.device).clamp(min=0).minimum(lengths[:, None] - 1)
    return x.gather(2, times[:, None].expand(-1, x.shape[1], -1))
