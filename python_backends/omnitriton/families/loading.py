"""A checkpoint's config and weights, for the workers that run on torch."""

from typing import Any

from transformers import AutoConfig

from omnitriton.families.checkpoint import Checkpoint
from omnitriton.layers.device import Device
from omnitriton.layers.weights import RandomWeights, SavedWeights, Weights
from omnitriton.settings import Settings


def read_config(checkpoint: Checkpoint) -> Any:
    return AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)


def open_weights(checkpoint: Checkpoint, settings: Settings) -> Weights:
    device = Device.open(settings)
    device.activate()
    return RandomWeights(device) if checkpoint.dummy else SavedWeights(device, checkpoint.weight_files())
