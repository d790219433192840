"""Where a model's tensors come from. A model asks for each by its name and shape on disk."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from omnitriton.kernels.operands import Linear, Matrix, QuantisedMatrix
from omnitriton.layers.matrices import with_gain
from omnitriton.ops.device import Device, Sharding
from omnitriton.ops.plain import PlainOps
from omnitriton.ops.quantised import quantise

Part = tuple[slice, ...]
ALL = slice(None)
# For `spelt`, where the weight normalisation was torch's newer one.
PARAMETRIZED = {"weight_g": "parametrizations.weight.original0", "weight_v": "parametrizations.weight.original1"}


def with_length(direction: Tensor, length: Tensor) -> Tensor:
    """A convolution's weight, from the two parts of its weight normalisation."""
    return direction * (length / direction.norm(dim=(1, 2), keepdim=True))


class Weights:
    """A source of tensors, used while a model loads. It keeps none: each belongs to whoever took it.

    `weights / "layers" / 3` is the same source, with that before every name.
    """

    version: object = None  # it changes when its files do

    def __init__(self, device: Device) -> None:
        self.device = device
        self._prefix = ""
        self._renamed = "", ""
        self._spellings: Mapping[str, str] = {}
        self._keeps_saved_form = False
        self._keep: Callable[[Tensor], Tensor] | None = None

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

    def spelt(self, spellings: Mapping[str, str]) -> "Weights":
        """Each key that a name has, in this order, is its value on disk."""
        spelt = copy.copy(self)
        spelt._spellings = spellings
        return spelt

    def in_plain_ops(self, dtype: torch.dtype | None = None) -> "Weights":
        """For layers that take any length with no graph, and so must not wait for a kernel to be compiled."""
        return self.on(Device(self.device.place, dtype or self.device.dtype, PlainOps()))

    def unsplit(self) -> "Weights":
        """For a small decoder that rank 0 runs alone, and that is never quantised."""
        return self.on(replace(self.device, split=Sharding(), quantisation=None))

    def in_saved_form(self) -> "Weights":
        """Its `matrix` and `matrices` leave a quantised checkpoint's as they are."""
        keeping = copy.copy(self)
        keeping._keeps_saved_form = True
        return keeping

    def kept_by(self, keep: Callable[[Tensor], Tensor]) -> "Weights":
        """Its `linear`s' matrices, and whatever is `kept`, are moved by `keep` to where they stay."""
        keeping = copy.copy(self)
        keeping._keep = keep
        return keeping

    def kept(self, tensor: Tensor) -> Tensor:
        """For a large one that nothing will change."""
        return self._keep(tensor) if self._keep else tensor

    def take(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        """`shape` is the whole tensor's. With `part`, only that is read."""
        return self._get([self._prefix + name], shape, (ALL, *part))[0]

    def affine(self, outputs: int, inputs: int, bias: bool = True, norm: tuple[Tensor, float] | None = None) -> Linear:
        """A saved `nn.Linear`. For `norm`, see `linear`."""
        return self.linear(self.take("weight", outputs, inputs), self.take("bias", outputs) if bias else None, norm)

    def weight_normed(self, *shape: int) -> Tensor:
        """A convolution's weight, saved as `weight_g` and `weight_v` by torch's weight normalisation."""
        exact = self.in_plain_ops(torch.float32)
        direction = exact.take("weight_v", *shape)
        length = exact.take("weight_g", shape[0], 1, 1)
        return with_length(direction, length).to(self.device.dtype)

    def stack(self, pattern: str, count: int, *shape: int, part: Part = ()) -> Tensor:
        """The tensors whose names are `pattern` with each index in place of `{}`."""
        return self._get([self._prefix + pattern.format(index) for index in range(count)], shape, part)

    def matrix(self, name: str, *shape: int, part: Part = ()) -> Matrix:
        """As `take`, for one that may be quantised."""
        return self.matrices(name, 1, *shape, part=(ALL, *part))[0]

    def matrices(self, pattern: str, count: int, *shape: int, part: Part = ()) -> Matrix:
        """As `stack`, likewise."""
        if not self._keeps_saved_form:
            return self.quantised(self.stack(pattern, count, *shape, part=part or (ALL,)))
        names = self._on_disk([self._prefix + pattern.format(index) for index in range(count)])
        return self.quantised(self._read_saved_form(names, shape, part or (ALL,)))

    def quantised(self, matrix: Matrix) -> Matrix:
        """If the stage asks for that."""
        scheme = self.device.quantisation
        return quantise(matrix, scheme) if scheme and isinstance(matrix, Tensor) else matrix

    def linear(self, weight: Matrix, bias: Tensor | None = None, norm: tuple[Tensor, float] | None = None) -> Linear:
        """`norm` is the gain and epsilon of an RMS norm before the product."""
        weight = weight if norm is None else with_gain(weight, norm[0])
        eps = norm[1] if norm else None
        if isinstance(weight, QuantisedMatrix):
            shape = torch.empty(weight.shape, device="meta")
            return self.device.ops.prepared(Linear(shape, bias, eps, quantised=weight))
        if self._keep:  # a library's own form of it would be a copy
            return Linear(self._keep(weight), bias, eps)
        return self.device.ops.prepared(Linear(weight.contiguous(), bias, eps))

    def fill(self, module: torch.nn.Module, on_disk: Callable[[str], str | None] = str) -> None:
        """Loads a transformers module. `on_disk` gives each tensor's saved name, or None if it is not needed."""
        for name, tensor in module.state_dict().items():
            if saved := on_disk(name):
                tensor.copy_(self.take(saved, *tensor.shape))

    def assign(self, module: torch.nn.Module) -> None:
        """Gives a module that was made on the meta device all its tensors."""
        saved = {name: self.take(name, *tensor.shape) for name, tensor in module.state_dict().items()}
        module.requires_grad_(False).load_state_dict(saved, assign=True)

    def _get(self, names: Sequence[str], shape: tuple[int, ...], part: Part) -> Tensor:
        return self._read_plain(self._on_disk(names), shape, part)

    def _on_disk(self, names: Sequence[str]) -> list[str]:
        for usual, saved in self._spellings.items():
            names = [name.replace(usual, saved) for name in names]
        usual, saved = self._renamed
        return [saved + name.removeprefix(usual) if name.startswith(usual) else name for name in names]

    def _read_saved_form(self, names: Sequence[str], shape: tuple[int, ...], part: Part) -> Matrix:
        return self._read_plain(names, shape, part)

    def _read_plain(self, names: Sequence[str], shape: tuple[int, ...], part: Part) -> Tensor:
        return self._read(names, shape) if all(cut == ALL for cut in part) else self._read_part(names, shape, part)

    def _read(self, names: Sequence[str], shape: tuple[int, ...]) -> Tensor:
        raise NotImplementedError

    def _read_part(self, names: Sequence[str], shape: tuple[int, ...], part: Part) -> Tensor:
        return self._read(names, shape)[part].clone(memory_format=torch.contiguous_format)


class WeightNormed(Weights):
    """For a model all of whose weights were saved by torch's weight normalisation."""

    def __init__(self, saved: Weights) -> None:
        super().__init__(saved.device)
        self._saved = saved

    def _read(self, names: Sequence[str], shape: tuple[int, ...]) -> Tensor:
        [name] = names
        layer, _, kind = name.rpartition(".")
        tensor = (self._saved / layer).weight_normed(*shape) if kind == "weight" else self._saved.take(name, *shape)
        return tensor[None]
