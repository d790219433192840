"""A checkpoint's config and weights, for the workers that run on torch."""

import copy
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from omnitriton.layers.weights import Weights
from omnitriton.loading.adapter import Adapter
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.memory import MIB, STEP_TOKENS, MemoryNeed
from omnitriton.loading.quantised_weights import QuantisedWeights
from omnitriton.loading.quantization_config import read_quantization_config
from omnitriton.loading.weights import AdaptedWeights, MetaWeights, RandomWeights, SavedWeights
from omnitriton.ops.device import Device
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.settings import Settings

ENGINE = 256 * MIB  # its graphs, its logits and the matrix library's workspaces


def read_config(checkpoint: Checkpoint) -> Any:
    return AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)


def open_device(settings: Settings) -> Device:
    device = Device.open(settings)
    device.activate()
    return device


def open_weights(
    checkpoint: Checkpoint, settings: Settings, subfolder: str = "", adapter: Adapter | None = None
) -> Weights:
    device = open_device(settings)
    config = read_quantization_config(checkpoint)
    if checkpoint.dummy:
        return RandomWeights(device, config)
    files = checkpoint.weight_files(subfolder)
    if config:
        return QuantisedWeights(device, files, config)
    return AdaptedWeights(device, files, adapter) if adapter else SavedWeights(device, files)


def in_float32(weights: Weights) -> Weights:
    exact = copy.copy(weights)
    exact.device = dataclasses.replace(weights.device, dtype=torch.float32)
    return exact


def read_pickle(path: Path) -> dict[str, Any]:
    """A file that `torch.save` wrote. Only tensors and plain data are read from it."""
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=True)
    except Exception as error:  # torch's have no common base
        raise SetupError(f"{path} is damaged, or holds more than tensors ({type(error).__name__})") from None


def model_need(build: Callable[[Weights], Any], device: Device, checkpoint: Checkpoint | None = None) -> MemoryNeed:
    """Of the engine's `Model` that `build` makes, which is given weights that hold no data.

    With its `checkpoint`, they are as small as that says they are quantised.
    """
    config = read_quantization_config(checkpoint) if checkpoint else None
    meta_weights = MetaWeights(device.dtype, device.split, device.quantisation, config)
    model = build(meta_weights)
    per_step_token = model.decoder.bytes_per_step_token
    working = ENGINE + STEP_TOKENS * per_step_token + model.decoder.widened_bytes
    return MemoryNeed(meta_weights.size, model.bytes_per_position, working, per_step_token)


def weights_bytes(load: Callable[[Weights, Any], object], config: Any, device: Device) -> int:
    """Of all that `load` reads."""
    meta_weights = MetaWeights(device.dtype)
    load(meta_weights, config)
    return meta_weights.size
