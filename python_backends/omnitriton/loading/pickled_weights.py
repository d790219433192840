"""Weights in one file of a checkpoint, which `torch.save` may have written."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from omnitriton.layers.weights import PARAMETRIZED, Weights
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.models import read_pickle
from omnitriton.loading.weights import RandomWeights, SavedWeights
from omnitriton.ops.device import Device
from omnitriton.protocol.errors import SetupError


def open_file(checkpoint: Checkpoint, device: Device, *names: str) -> Weights:
    """From the first of these files that the checkpoint has."""
    if checkpoint.dummy:
        return RandomWeights(device)
    paths = checkpoint.first_of(*names)
    return SavedWeights(device, paths) if paths[0].suffix == ".safetensors" else PickledWeights(device, paths[0])


class PickledWeights(Weights):
    """It may be a trainer's whole state. Weight normalisation has its older names, however it was saved."""

    shapes_from = "config.json"

    def __init__(self, device: Device, path: Path) -> None:
        super().__init__(device)
        saved = read_pickle(path)
        self._name = path.name
        tensors = saved.get("state_dict", saved.get("generator", saved))
        self._tensors = {_usual(key): value for key, value in tensors.items()}

    def _read(self, names: Sequence[str], shape: tuple[int, ...]) -> Tensor:
        for name in names:
            if name not in self._tensors:
                raise SetupError(f"{self._name} has no tensor {name}")
            if (found := self._tensors[name].shape) != shape:
                raise SetupError(f"{name} has the shape {list(found)}, but {self.shapes_from} implies {list(shape)}")
        return torch.stack([self._tensors[name] for name in names]).to(self.device.place, self.device.dtype)


def _usual(name: str) -> str:
    for older, newer in PARAMETRIZED.items():
        name = name.replace(newer, older)
    return name.removeprefix("generator.")
