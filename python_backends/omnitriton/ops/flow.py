"""The operations of flow-matching voices, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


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

    def block_attention(self, qkv: Tensor, angles: Tensor, lengths: Tensor, size: int, back: int, ahead: int) -> Tensor:
        """A frame sees its own block of `size`, and that many blocks `back` and `ahead`, within its window's length.

        `qkv` is [windows, frames, heads, 3, head]. The first head's query and key are rotated in place, by `angles`
        [frames, head / 2]. Rows past a window's length mean nothing.
        """
        first = qkv[:, :, 0, :2]
        turn = torch.polar(torch.ones_like(angles), angles)[:, None]
        pairs = torch.view_as_complex(first.float().unflatten(-1, (-1, 2)))
        first.copy_(torch.view_as_real(pairs * turn).flatten(-2))
        frames = torch.arange(qkv.shape[1], device=qkv.device)
        distance = frames // size - frames[:, None] // size
        visible = (distance >= -back) & (distance <= ahead) & (frames < lengths[:, None, None, None])
        q, k, v = qkv.permute(3, 0, 2, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2).flatten(2)

    def mix_grouped(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Mish of a causal convolution over [windows, frames, width]. `weight` is [width, taps, a group's channels]."""
        width, taps, group = weight.shape
        return F.mish(F.conv1d(F.pad(x.mT, (taps - 1, 0)), weight.mT, bias, groups=width // group)).mT

    def smooth_snake(self, x: Tensor, lengths: Tensor, snake: Tensor, taps: Tensor) -> Tensor:
        """`snake` at twice the rate of `x` [rows, channels, samples], between two uses of one low-pass filter.

        The filter is symmetric. It repeats a row's end samples, and the result is zero past its length.
        """
        channels = x.shape[1]
        half = len(taps) // 2
        phases = 2 * F.pad(taps, (1, 1)).view(-1, 2).T.flip(0)  # for the even outputs, and for the odd ones
        up = phases.repeat(channels, 1)[:, None]
        down = taps.repeat(channels, 1, 1)
        doubled = F.conv1d(_extend(x, lengths, half // 2, half // 2), up, groups=channels)
        doubled = apply_snake(doubled.unflatten(1, (channels, 2)).mT.flatten(2), snake)
        return within(F.conv1d(_extend(doubled, 2 * lengths, half - 1, half), down, stride=2, groups=channels), lengths)


def apply_snake(x: Tensor, snake: Tensor) -> Tensor:
    """`snake` is [2, channels, 1]: each channel's frequency, and its amplitude."""
    return torch.addcmul(x, (x * snake[0]).sin_().square_(), snake[1])


def within(x: Tensor, lengths: Tensor) -> Tensor:
    """Zero past each row's length, as a convolution's own padding would be."""
    return torch.where(torch.arange(x.shape[-1], device=x.device) < lengths[:, None, None], x, 0)


def _extend(x: Tensor, lengths: Tensor, before: int, after: int) -> Tensor:
    times = torch.arange(-before, x.shape[-1] + after, device=x.device).clamp(min=0).minimum(lengths[:, None] - 1)
    return x.gather(2, times[:, None].expand(-1, x.shape[1], -1))
