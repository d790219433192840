"""A checkpoint's config and weights, for the workers that run on torch."""

from collections.abc import Callable
from typing import Any

from transformers import AutoConfig

from omnitriton.engine.memory import Need
from omnitriton.engine.model import Model
from omnitriton.families.checkpoint import Checkpoint
from omnitriton.layers.device import Device
from omnitriton.layers.weights import Inventory, RandomWeights, SavedWeights, Weights
from omnitriton.settings import Settings


def read_config(checkpoint: Checkpoint) -> Any:
    return AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)


def open_weights(checkpoint: Checkpoint, settings: Settings, subfolder: str = "") -> Weights:
    device = Device.open(settings)
    device.activate()
    return RandomWeights(device) if checkpoint.dummy else SavedWeights(device, checkpoint.weight_files(subfolder))


def model_need(build: Callable[[Weights], Model], device: Device) -> Need:
    inventory = Inventory(device.dtype)
    per_position = build(inventory).bytes_per_position
    return Need(inventory.size, per_position)
