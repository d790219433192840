"""Where a model's tensors come from. A model asks for each by its name and shape on disk."""

import copy
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from omnitriton.errors import SetupError
from omnitriton.kernels.operands import Linear
from omnitriton.layers.device import Device, Split
from omnitriton.layers.plain import PlainOps

Part = tuple[slice, ...]
ALL = slice(None)


class Weights:
    """`weights / "layers" / 3` is the same source, with that before every name."""

    def __init__(self, device: Device) -> None:
        self.device, self._prefix = device, ""

    def __truediv__(self, part: str | int) -> "Weights":
        scoped = copy.copy(self)
        scoped._prefix = f"{self._prefix}{part}."
        return scoped

    def on(self, device: Device) -> "Weights":
        moved = copy.copy(self)
        moved.device = device
        return moved

    def unsplit(self) -> "Weights":
        """For a decoder that rank 0 runs alone."""
        return self.on(replace(self.device, split=Split()))

    def take(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        """`shape` is the whole tensor's. With `part`, only that is read."""
        return self._get([self._prefix + name], shape, (ALL, *part))[0]

    def stack(self, pattern: str, count: int, *shape: int, part: Part = ()) -> Tensor:
        """The tensors whose names are `pattern` with each index in place of `{}`."""
        return self._get([self._prefix + pattern.format(index) for index in range(count)], shape, part)

    def linear(self, weight: Tensor, bias: Tensor | None = None, norm: tuple[Tensor, float] | None = None) -> Linear:
        """`norm` is the gain and epsilon of an RMS norm before the product."""
        weight = weight if norm is None else weight * norm[0]
        return Linear(self.device.ops.matrix(weight.contiguous()), bias, norm[1] if norm else None)

    def fill(self, module: torch.nn.Module, on_disk: Callable[[str], str | None] = str) -> None:
        """Loads a transformers module. `on_disk` gives each tensor's saved name, or None if it is not needed."""
        for name, tensor in module.state_dict().items():
            if saved := on_disk(name):
                tensor.copy_(self.take(saved, *tensor.shape))

    def _get(self, names: Sequence[str], shape: tuple[int, ...], part: Part) -> Tensor:
        return self._read(names, shape) if all(cut == ALL for cut in part) else self._read_part(names, shape, part)

    def _read(self, names: Sequence[str], shape: tuple[int, ...]) -> Tensor:
        raise NotImplementedError

    def _read_part(self, names: Sequence[str], shape: tuple[int, ...], part: Part) -> Tensor:
        return self._read(names, shape)[part].clone(memory_format=torch.contiguous_format)


class SavedWeights(Weights):
    """Safetensors files. Only the tensors that a stage asks for are read."""

    def __init__(self, device: Device, files: Sequence[Path]) -> None:
        super().__init__(device)
        self._files = _OpenFiles()
        self._paths = {name: path for path in files for name in self._open(path).keys()}  # noqa: SIM118

    def _read(self, names: Sequence[str], shape: tuple[int, ...]) -> Tensor:
        return self._read_part(names, shape, (ALL,))

    def _read_part(self, names: Sequence[str], shape: tuple[int, ...], part: Part) -> Tensor:
        stacked = self.device.empty(*_part_shape(names, shape, part))
        for name, target in zip(names[part[0]], stacked, strict=True):
            if name not in self._paths:
                raise SetupError(f"the checkpoint has no tensor {name}")
            if (found := (file := self._open(self._paths[name])).get_slice(name).get_shape()) != list(shape):
                raise SetupError(f"{name} has the shape {found}, but config.json implies {list(shape)}")
            target.copy_(file.get_slice(name)[part[1:]] if part[1:] else file.get_tensor(name))
        return stacked

    def _open(self, path: Path) -> Any:
        if path not in self._files:
            try:
                self._files[path] = safetensors.safe_open(path, "pt")
            except (safetensors.SafetensorError, OSError) as error:
                raise SetupError(f"{path} cannot be read: {error}") from None
        return self._files[path]


class _OpenFiles(dict[Path, Any]):
    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Another rank opens its own."""
        return _OpenFiles, ()


def _part_shape(names: Sequence[str], shape: tuple[int, ...], part: Part) -> torch.Size:
    return torch.empty(len(names), *shape, device="meta")[part].shape


class RandomWeights(Weights):
    """For `--load-format dummy`. A name gives the same tensor in every stage and every run on the same device.

    The scales keep signals alive and embeddings dominant, so that routers spread tokens and audio does not clip.
    """

    def _read(self, names: Sequence[str], shape: tuple[int, ...]) -> Tensor:
        name, tensor = names[0], self.device.empty(len(names), *shape)
        generator = torch.Generator(self.device.place).manual_seed(zlib.crc32(name.encode()))
        if len(shape) == 1:
            gain = name.endswith(("weight", "cluster_usage"))
            return tensor.normal_(float(gain), 0.1 if gain else 0.05, generator=generator)
        if any(word in name for word in ("embed_tokens", "embedding")):
            return tensor.normal_(0, 1, generator=generator)
        # Attention averages, so a strong one grows what all positions share, which biases every router.
        scale = 0.6 if len(shape) == 3 else 0.12 if "o_proj" in name else 0.3 if "down_proj" in name else 1
        return tensor.normal_(0, scale / math.sqrt(math.prod(shape[1:])), generator=generator)


class Inventory(Weights):
    """Holds no data: it lists what a model asks for, to size it before anything is loaded."""

    def __init__(self, dtype: torch.dtype, split: Split = Split()) -> None:  # noqa: B008
        super().__init__(Device(torch.device("meta"), dtype, PlainOps(), split=split))
        self.shapes: dict[str, tuple[int, ...]] = {}

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values())) * self.device.dtype.itemsize

    def _read(self, names: Sequence[str], shape: tuple[int, ...]) -> Tensor:
        self.shapes.update(dict.fromkeys(names, shape))
        return self.device.empty(len(names), *shape)

    def _read_part(self, names: Sequence[str], shape: tuple[int, ...], part: Part) -> Tensor:
        return self._read(names[part[0]], tuple(_part_shape(names, shape, part)[1:]))
