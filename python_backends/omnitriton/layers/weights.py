"""Where a model's tensors come from. A model asks for each by its name and shape on disk."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from omnitriton.kernels.operands import Linear
from omnitriton.ops.device import Device, Sharding

Part = tuple[slice, ...]
ALL = slice(None)


class Weights:
    """A source of tensors, used while a model loads. It keeps none: each belongs to whoever took it.

    `weights / "layers" / 3` is the same source, with that before every name.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self._prefix = ""
        self._renamed = "", ""

    def __truediv__(self, part: str | int) -> "Weights":
        scoped = copy.copy(self)
        scoped._prefix = f"{self._prefix}{part}."
        return scoped

    def on(self, device: Device) -> "Weights":
        moved = copy.copy(self)
        moved.device = device
        return moved

    def renamed(self, usual: str, saved: str) -> "Weights":
        """A tensor whose whole name starts with `usual` is read from one that starts with `saved`."""
        renamed = copy.copy(self)
        renamed._renamed = usual, saved
        return renamed

    def unsplit(self) -> "Weights":
        """For a decoder that rank 0 runs alone."""
        return self.on(replace(self.device, split=Sharding()))

    def take(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        """`shape` is the whole tensor's. With `part`, only that is read."""
        return self._get([self._prefix + name], shape, (ALL, *part))[0]

    def stack(self, pattern: str, count: int, *shape: int, part: Part = ()) -> Tensor:
        """The tensors whose names are `pattern` with each index in place of `{}`."""
        return self._get([self._prefix + pattern.format(index) for index in range(count)], shape, part)

    def linear(self, weight: Tensor, bias: Tensor | None = None, norm: tuple[Tensor, float] | None = None) -> Linear:
        """`norm` is the gain and epsilon of an RMS norm before the product."""
        weight = weight if norm is None else weight * norm[0]
        return self.device.ops.prepared(Linear(weight.contiguous(), bias, norm[1] if norm else None))

    def fill(self, module: torch.nn.Module, on_disk: Callable[[str], str | None] = str) -> None:
        """Loads a transformers module. `on_disk` gives each tensor's saved name, or None if it is not needed."""
        for name, tensor in module.state_dict().items():
            if saved := on_disk(name):
                tensor.copy_(self.take(saved, *tensor.shape))

    def _get(self, names: Sequence[str], shape: tuple[int, ...], part: Part) -> Tensor:
        usual, saved = self._renamed
        names = [saved + name.removeprefix(usual) if name.startswith(usual) else name for name in names]
        return self._read(names, shape) if all(cut == ALL for cut in part) else self._read_part(names, shape, part)

    def _read(self, names: Sequence[str], shape: tuple[int, ...]) -> Tensor:
        raise NotImplementedError

    def _read_part(self, names: Sequence[str], shape: tuple[int, ...], part: Part) -> Tensor:
        return self._read(names, shape)[part].clone(memory_format=torch.contiguous_format)
