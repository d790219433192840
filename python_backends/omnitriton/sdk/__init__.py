"""The gRPC clients that `omnitriton.client` exports. The gateway and the launcher are built on them."""

from omnitriton.protocol.topology import SAMPLE_RATE
from omnitriton.sdk.clients import AsyncClient, AsyncStream, Client, Stream
from omnitriton.sdk.results import Chunk, OmnitritonError

__all__ = ["SAMPLE_RATE", "AsyncClient", "AsyncStream", "Chunk", "Client", "OmnitritonError", "Stream"]
