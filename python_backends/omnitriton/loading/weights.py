"""Where weights come from: safetensors files, a random generator, or nowhere."""

import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from omnitriton.kernels.operands import Matrix, QuantisedMatrix
from omnitriton.layers.weights import ALL, Part, Weights
from omnitriton.loading.adapter import WEIGHTS, Adapter
from omnitriton.loading.quantization_config import QuantizationConfig
from omnitriton.ops.device import Device, Sharding
from omnitriton.ops.plain import PlainOps
from omnitriton.ops.quantised import quantise
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.quantisation import Scheme


class SavedWeights(Weights):
    """Safetensors files. Only the tensors that a stage asks for are read."""

    def __init__(self, device: Device, files: Sequence[Path]) -> None:
        super().__init__(device)
        self._files = _OpenFiles()
        self._paths = {name: path for path in files for name in self._open(path).keys()}  # noqa: SIM118
        self.version = [(each.st_ino, each.st_mtime_ns) for each in map(Path.stat, files)]

    def _read(self, names: Sequence[str], shape: tuple[int, ...]) -> Tensor:
        return self._read_part(names, shape, (ALL,))

    def _read_part(self, names: Sequence[str], shape: tuple[int, ...], part: Part) -> Tensor:
        stacked = self.device.empty(*_part_shape(names, shape, part))
        for name, target in zip(names[part[0]], stacked, strict=True):
            if name not in self._paths:
                raise SetupError(f"the checkpoint has no tensor {name}")
            file = self._open(self._paths[name])
            found = file.get_slice(name).get_shape()
            if found != list(shape):
                raise SetupError(f"{name} has the shape {found}, but config.json implies {list(shape)}")
            target.copy_(self._tensor(name, part[1:]))
        return stacked

    def _tensor(self, name: str, part: Part) -> Tensor:
        file = self._open(self._paths[name])
        return file.get_slice(name)[part] if part else file.get_tensor(name)

    def _shapes(self, path: Path) -> dict[str, list[int]]:
        file = self._open(path)
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118

    def _open(self, path: Path) -> Any:
        if path not in self._files:
            try:
                self._files[path] = safetensors.safe_open(path, "pt")
            except (safetensors.SafetensorError, OSError) as error:
                raise SetupError(f"{path} cannot be read: {error}") from None
        return self._files[path]


class AdaptedWeights(SavedWeights):
    """With an adapter merged in, in float32, one tensor at a time."""

    def __init__(self, device: Device, files: Sequence[Path], adapter: Adapter) -> None:
        super().__init__(device, files)
        [self._adapter_file] = adapter.checkpoint.files(WEIGHTS)
        saved = {name: shape for path in files for name, shape in self._shapes(path).items()}
        self._changes = adapter.changes(saved, self._shapes(self._adapter_file))

    def _tensor(self, name: str, part: Part) -> Tensor:
        if not (change := self._changes.get(name)):
            return super()._tensor(name, part)
        read = self._open(self._adapter_file).get_tensor
        tensor = read(change.replacement) if change.replacement else super()._tensor(name, ())
        if change.factors:
            tensor, up, down = (each.to(self.device.place).float() for each in (tensor, *map(read, change.factors)))
            tensor = tensor.addmm(up, down, alpha=change.scale)
        return tensor[part]


class _OpenFiles(dict[Path, Any]):
    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Another rank opens its own."""
        return _OpenFiles, ()


def _part_shape(names: Sequence[str], shape: tuple[int, ...], part: Part) -> torch.Size:
    return torch.empty(len(names), *shape, device="meta")[part].shape


class _UnsavedWeights(Weights):
    """Its matrices are quantised as `config` says that the checkpoint's would be."""

    def __init__(self, device: Device, config: QuantizationConfig | None = None) -> None:
        super().__init__(device)
        self._config = config

    def _read_saved_form(self, names: Sequence[str], shape: tuple[int, ...], part: Part) -> Matrix:
        weights = self._read_plain(names, shape, part)
        return (
            quantise(weights, self._config.scheme) if self._config and names[0] not in self._config.plain else weights
        )


class RandomWeights(_UnsavedWeights):
    """For `--load-format dummy`. A name gives the same tensor in every stage and every run on the same device.

    The scales keep signals alive and embeddings dominant, so that routers spread tokens and audio does not clip.
    """

    def _read(self, names: Sequence[str], shape: tuple[int, ...]) -> Tensor:
        name = names[0]
        tensor = self.device.empty(len(names), *shape)
        generator = torch.Generator(self.device.place).manual_seed(zlib.crc32(name.encode()))
        if len(shape) == 1:
            gain = name.endswith(("weight", "cluster_usage"))
            return tensor.normal_(float(gain), 0.1 if gain else 0.05, generator=generator)
        if any(word in name for word in ("embed_tokens", "embedding")):
            return tensor.normal_(0, 1, generator=generator)
        # Attention averages, so a strong one grows what all positions share, which biases every router.
        scale = 0.6 if len(shape) == 3 else 0.12 if "o_proj" in name else 0.3 if "down_proj" in name else 1
        return tensor.normal_(0, scale / math.sqrt(math.prod(shape[1:])), generator=generator)


class MetaWeights(_UnsavedWeights):
    """Holds no data: it lists what a model asks for, to size it before anything is loaded."""

    def __init__(
        self,
        dtype: torch.dtype,
        split: Sharding = Sharding(),  # noqa: B008
        quantisation: Scheme | None = None,
        config: QuantizationConfig | None = None,
    ) -> None:
        device = Device(torch.device("meta"), dtype, PlainOps(), split=split, quantisation=quantisation)
        super().__init__(device, config)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.saved_shapes: dict[str, tuple[int, ...]] = {}  # of whole tensors, however little of one is read
        self._savings: list[int] = []  # by quantising, in bytes

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values())) * self.device.dtype.itemsize - sum(self._savings)

    def quantised(self, matrix: Matrix) -> Matrix:
        group_bytes = self._config.group_bytes if self._config and isinstance(matrix, QuantisedMatrix) else 2
        matrix = super().quantised(matrix)
        if isinstance(matrix, QuantisedMatrix):
            size = matrix.words.nbytes + matrix.scales.numel() * group_bytes
            self._savings.append(matrix.shape.numel() * self.device.dtype.itemsize - size)
        return matrix

    def _read_plain(self, names: Sequence[str], shape: tuple[int, ...], part: Part) -> Tensor:
        self.saved_shapes.update(dict.fromkeys(names, shape))
        return super()._read_plain(names, shape, part)

    def _read(self, names: Sequence[str], shape: tuple[int, ...]) -> Tensor:
        self.shapes.update(dict.fromkeys(names, shape))
        return self.device.empty(len(names), *shape)

    def _read_part(self, names: Sequence[str], shape: tuple[int, ...], part: Part) -> Tensor:
        """Different parts of one tensor all count."""
        own = [f"{name}{part[1:] or ''}" for name in names[part[0]]]
        return self._read(own, tuple(_part_shape(names, shape, part)[1:]))
