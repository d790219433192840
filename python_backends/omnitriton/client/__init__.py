"""The Python SDK, over gRPC. It needs no torch.

with Client("localhost:8001") as client:
    for chunk in client.chat("Why is the sky blue?"):
        print(chunk.text, end="")
"""

from omnitriton.client.offline import AsyncOmni, Omni
from omnitriton.protocol.topology import SAMPLE_RATE
from omnitriton.protocol.transcripts import Segment, Word
from omnitriton.sdk.clients import AsyncClient, AsyncStream, Client, Stream
from omnitriton.sdk.results import Chunk, OmnitritonError

__all__ = [
    "SAMPLE_RATE",
    "AsyncClient",
    "AsyncOmni",
    "AsyncStream",
    "Chunk",
    "Client",
    "Omni",
    "OmnitritonError",
    "Segment",
    "Stream",
    "Word",
]
