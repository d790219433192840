"""All that is public for a family in another package. docs/families.md has an example."""

from omnitriton.errors import RequestError, SetupError
from omnitriton.families.checkpoint import Checkpoint
from omnitriton.families.family import Family
from omnitriton.families.output import Output
from omnitriton.messages import Capabilities, Close, Speech, Text
from omnitriton.worker import Job, Port, Worker

__all__ = [
    "Capabilities",
    "Checkpoint",
    "Close",
    "Family",
    "Job",
    "Output",
    "Port",
    "RequestError",
    "SetupError",
    "Speech",
    "Text",
    "Worker",
]
