"""All that is public for a family in another package. docs/families.md has examples.

Importing it loads no torch. The names that need torch load it when they are imported, so keep those in the module that
holds a family's workers.
"""

from typing import TYPE_CHECKING

from omnitriton.families.base import Family, StageSpec, stages_in
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.memory import MemoryNeed
from omnitriton.protocol.errors import RequestError, SetupError
from omnitriton.protocol.lazy import lazy_exports
from omnitriton.protocol.messages import Capabilities, Close, DiffusionRequest, Speech, Text
from omnitriton.protocol.parameters import Sampling
from omnitriton.stages.code2wav.output import Output
from omnitriton.stages.context import StageContext
from omnitriton.stages.worker import Job, Port, Worker

if TYPE_CHECKING:
    from omnitriton.engine.engine import Engine
    from omnitriton.engine.generation import Generation
    from omnitriton.engine.model import Model
    from omnitriton.layers.decoder import DecoderVariant
    from omnitriton.layers.weights import Weights
    from omnitriton.loading.models import model_need, read_config
    from omnitriton.ops.device import Device
    from omnitriton.stages.autoregressive import AutoregressiveJob, AutoregressiveWorker
    from omnitriton.stages.diffusion.output import send_images
    from omnitriton.stages.diffusion.validation import complete_request
    from omnitriton.stages.encoder.worker import text_encoder
    from omnitriton.stages.thinker.worker import ThinkerWorker, language_model

__getattr__ = lazy_exports(
    {
        "AutoregressiveJob": "omnitriton.stages.autoregressive",
        "AutoregressiveWorker": "omnitriton.stages.autoregressive",
        "DecoderVariant": "omnitriton.layers.decoder",
        "Device": "omnitriton.ops.device",
        "Engine": "omnitriton.engine.engine",
        "Generation": "omnitriton.engine.generation",
        "Model": "omnitriton.engine.model",
        "ThinkerWorker": "omnitriton.stages.thinker.worker",
        "Weights": "omnitriton.layers.weights",
        "complete_request": "omnitriton.stages.diffusion.validation",
        "language_model": "omnitriton.stages.thinker.worker",
        "model_need": "omnitriton.loading.models",
        "read_config": "omnitriton.loading.models",
        "send_images": "omnitriton.stages.diffusion.output",
        "text_encoder": "omnitriton.stages.encoder.worker",
    }
)

__all__ = [
    "AutoregressiveJob",
    "AutoregressiveWorker",
    "Capabilities",
    "Checkpoint",
    "Close",
    "DecoderVariant",
    "Device",
    "DiffusionRequest",
    "Engine",
    "Family",
    "Generation",
    "Job",
    "MemoryNeed",
    "Model",
    "Output",
    "Port",
    "RequestError",
    "Sampling",
    "SetupError",
    "Speech",
    "StageContext",
    "StageSpec",
    "Text",
    "ThinkerWorker",
    "Weights",
    "Worker",
    "complete_request",
    "language_model",
    "model_need",
    "read_config",
    "send_images",
    "stages_in",
    "text_encoder",
]
