"""Whisper's checkpoint."""

from pathlib import Path

from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.quantization_config import read_quantization_config
from omnitriton.protocol.settings import Settings


def transcriber_checkpoint(settings: Settings) -> Checkpoint:
    """`--load-format dummy` applies only to a folder that holds no weights."""
    folder = Path(settings.transcriber)
    weightless = folder.is_dir() and not any(folder.glob("*.safetensors"))
    checkpoint = Checkpoint(settings.transcriber, settings.dummy and weightless)
    read_quantization_config(checkpoint)  # which refuses a kind that cannot be read
    return checkpoint
