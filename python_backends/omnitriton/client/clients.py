"""The blocking client and the asyncio one. Both build the same requests."""

import json
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import grpc
from tritonclient.grpc import service_pb2_grpc

from omnitriton.client import wire
from omnitriton.client.results import Chunk, OmnitritonError
from omnitriton.client.wire import File

DEFAULT_URL = "localhost:8001"
CUT_SHORT = "the stream ended before the reply did"

Objects = Sequence[Mapping[str, Any]]
Reply = TypeVar("Reply")


class _Call:
    """Each request has a gRPC stream of its own, because cancellation covers a whole stream."""

    def __init__(self, call: Any, url: str) -> None:
        self._call, self._url = call, url

    def cancel(self) -> None:
        """Stops the server's work on this request. Leaving the loop over its chunks does that too."""
        self._call.cancel()


class Stream(_Call):
    """A reply's chunks, as they arrive."""

    def __iter__(self) -> Iterator[Chunk]:
        chunk = Chunk()
        try:
            with wire.translated(self._url):
                for response in self._call:
                    yield (chunk := wire.chunk(response))
            if not chunk.finish_reason:
                raise OmnitritonError(CUT_SHORT)
        finally:
            self.cancel()

    def result(self) -> Chunk:
        """Waits for the whole reply."""
        return Chunk.join(self)


class AsyncStream(_Call):
    """A reply's chunks, as they arrive."""

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        chunk = Chunk()
        try:
            with wire.translated(self._url):
                async for response in self._call:
                    yield (chunk := wire.chunk(response))
            if not chunk.finish_reason:
                raise OmnitritonError(CUT_SHORT)
        finally:
            self.cancel()

    async def result(self) -> Chunk:
        """Waits for the whole reply."""
        return Chunk.join([chunk async for chunk in self])


class _Requests(Generic[Reply]):
    """A file is its bytes or its path. Further keyword arguments are the keys of `sampling_parameters`."""

    def __init__(self, channel: Any, url: str, prefix: str, timeout: float | None) -> None:
        self._channel, self._stub = channel, service_pb2_grpc.GRPCInferenceServiceStub(channel)
        self._url, self._prefix, self._timeout = url, prefix, timeout

    def chat(
        self,
        text: str | None = None,
        *,
        messages: Objects | None = None,
        audio: File | None = None,
        image: File | Sequence[File] | None = None,
        video: File | None = None,
        voice: str | None = None,
        tools: Objects | None = None,
        **parameters: Any,
    ) -> Reply:
        """Asks a question, or with `messages` in OpenAI's form continues a conversation."""
        images = image if isinstance(image, list | tuple) else [image] if image else []
        inputs = {
            "text_input": text,
            "messages": json.dumps(messages) if messages else None,
            "audio": wire.read(audio),
            "image": [wire.read(each) for each in images],
            "video": wire.read(video),
            "voice": voice,
            "tools": json.dumps(tools) if tools else None,
        }
        return self._start("chat", inputs, parameters)

    def speak(self, text: str, *, voice: str | None = None, **parameters: Any) -> Reply:
        return self._start("speech", {"text_input": text, "voice": voice}, parameters)

    def transcribe(self, audio: File, *, language: str | None = None, **parameters: Any) -> Reply:
        return self._start("transcribe", {"audio": wire.read(audio), "language": language}, parameters)

    def _start(self, model: str, inputs: dict[str, Any], parameters: dict[str, Any]) -> Reply:
        request = wire.request(self._prefix + model, inputs | {"sampling_parameters": json.dumps(parameters)})
        return self._wrap(self._stub.ModelStreamInfer(iter([request]), timeout=self._timeout))

    def _wrap(self, call: Any) -> Reply:
        raise NotImplementedError

    def _ask_status(self) -> Any:
        return self._stub.ModelInfer(wire.request(f"{self._prefix}status", {}), timeout=self._timeout)


class Client(_Requests[Stream]):
    """`url` is Triton's gRPC address, `prefix` that of `omnitriton build`, and `timeout` seconds for a whole reply."""

    def __init__(self, url: str = DEFAULT_URL, *, prefix: str = "", timeout: float | None = None) -> None:
        super().__init__(grpc.insecure_channel(url, wire.CHANNEL_OPTIONS), url, prefix, timeout)

    def status(self) -> dict[str, Any]:
        """The loaded model's capabilities, and its stages' health."""
        with wire.translated(self._url):
            return json.loads(wire.outputs(self._ask_status())["status"])

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wrap(self, call: Any) -> Stream:
        return Stream(call, self._url)


class AsyncClient(_Requests[AsyncStream]):
    """As `Client`. Make it inside the event loop that will use it."""

    def __init__(self, url: str = DEFAULT_URL, *, prefix: str = "", timeout: float | None = None) -> None:
        super().__init__(grpc.aio.insecure_channel(url, wire.CHANNEL_OPTIONS), url, prefix, timeout)

    async def status(self) -> dict[str, Any]:
        """The loaded model's capabilities, and its stages' health."""
        with wire.translated(self._url):
            return json.loads(wire.outputs(await self._ask_status())["status"])

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _wrap(self, call: Any) -> AsyncStream:
        return AsyncStream(call, self._url)
