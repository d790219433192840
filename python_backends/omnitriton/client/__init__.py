"""The Python SDK, over gRPC. It needs no torch.

with Client("localhost:8001") as client:
    for chunk in client.chat("Why is the sky blue?"):
        print(chunk.text, end="")
"""

from omnitriton.client.batch import AsyncOmni, Omni
from omnitriton.client.clients import AsyncClient, AsyncStream, Client, Stream
from omnitriton.client.results import Chunk, OmnitritonError
from omnitriton.topology import SAMPLE_RATE

__all__ = [
    "SAMPLE_RATE",
    "AsyncClient",
    "AsyncOmni",
    "AsyncStream",
    "Chunk",
    "Client",
    "Omni",
    "OmnitritonError",
    "Stream",
]
