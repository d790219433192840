"""The blocking client and the asyncio one. Both build the same requests."""

import copy
import itertools
import json
import secrets
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from omnitriton.protocol.proxies import proxy_options
from omnitriton.protocol.topology import SAMPLE_RATE
from omnitriton.sdk import unserved, wire
from omnitriton.sdk.references import References
from omnitriton.sdk.results import BUSY, Chunk, OmnitritonError
from omnitriton.sdk.wire import File, Files

DEFAULT_URL = "localhost:8001"
CUT_SHORT = "the stream ended before the reply did"

Objects = Sequence[Mapping[str, Any]]

Reply = TypeVar("Reply")


class _Call:
    """Each request has a gRPC stream of its own, because cancellation covers a whole stream.

    After an error it reads on to the stream's end, since Triton 2.51 never frees one that is cancelled as it closes.
    """

    def __init__(
        self,
        call: Any,
        url: str,
        send_whole: Callable[[], Any] | None = None,
        client: Any = None,
        live: bool = False,
        sample_rate: int = SAMPLE_RATE,
    ) -> None:
        """`send_whole` starts the request again, with the files that `call` only names. `client` explains errors.

        A `live` call may still be sending, so its stream does not end with its reply.
        """
        self._live = live
        self._sample_rate = sample_rate
        self._client = client
        self._call = call
        self._url = url
        self._send_whole = send_whole

    def cancel(self) -> None:
        """Stops the server's work on this request. Leaving the loop over its chunks does that too."""
        self._send_whole = None
        self._call.cancel()

    def _sent_again(self, response: Any) -> bool:
        """If the first response is a refusal, the server may lack a file. Older ones say so in other words."""
        send_whole = self._send_whole
        self._send_whole = None
        if not send_whole or not response.error_message or response.error_message.startswith(BUSY):
            return False
        self._call = send_whole()
        return True


class Stream(_Call):
    """A reply's chunks, as they arrive."""

    def __iter__(self) -> Iterator[Chunk]:
        chunk = Chunk()
        try:
            with wire.translated(self._url):
                for response in self._responses():
                    chunk = wire.chunk(response, self._sample_rate)
                    yield chunk
            if not chunk.finish_reason:
                raise OmnitritonError(CUT_SHORT)
        except OmnitritonError as error:
            raise (self._client._explained(error) if self._client else error) from None
        finally:
            self.cancel()

    def result(self) -> Chunk:
        """Waits for the whole reply."""
        return Chunk.join(self)

    def _responses(self) -> Iterator[Any]:
        for response in self._call:
            if response.error_message and not self._live:
                list(self._call)
            if self._sent_again(response):
                yield from self._responses()
                return
            yield response


class AsyncStream(_Call):
    """A reply's chunks, as they arrive."""

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        chunk = Chunk()
        try:
            with wire.translated(self._url):
                async for response in self._responses():
                    chunk = wire.chunk(response, self._sample_rate)
                    yield chunk
            if not chunk.finish_reason:
                raise OmnitritonError(CUT_SHORT)
        except OmnitritonError as error:
            raise (await self._client._explained(error) if self._client else error) from None
        finally:
            self.cancel()

    async def result(self) -> Chunk:
        """Waits for the whole reply."""
        return Chunk.join([chunk async for chunk in self])

    async def _responses(self) -> AsyncIterator[Any]:
        async for response in self._call:
            if response.error_message and not self._live:
                async for _ in self._call:
                    pass
            if self._sent_again(response):
                async for again in self._responses():
                    yield again
                return
            yield response


class _Requests(Generic[Reply]):
    """Owns a client's gRPC channel, and builds its requests on the caller's thread or event loop.

    A file is its bytes or its path. Further keyword arguments are the keys of `sampling_parameters`.
    """

    _reply: Callable[..., Reply]

    def __init__(self, channel: Any, url: str, prefix: str, timeout: float | None) -> None:
        self._channel = channel
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        # The streaming method, for one request: that goes out in one batch, with no thread or task to feed it.
        self._send_one = channel.unary_stream(
            "/inference.GRPCInferenceService/ModelStreamInfer",
            response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
        )
        self._url = url
        self._prefix = prefix
        self._timeout = timeout
        self._references = References()

    def chat(
        self,
        text: str | None = None,
        *,
        messages: Objects | None = None,
        audio: File | None = None,
        image: Files | None = None,
        video: File | None = None,
        voice: str | None = None,
        tools: Objects | None = None,
        templated: bool = False,
        **parameters: Any,
    ) -> Reply:
        """Asks a question, or with `messages` in OpenAI's form continues a conversation.

        With `templated`, the text is the model's whole prompt, and its special tokens count.
        """
        inputs = {
            "text_input": text,
            "audio": wire.read(audio),
            "image": wire.read_each(image),
            "video": wire.read(video),
            "voice": voice,
            "tools": json.dumps(tools) if tools else None,
            "templated": "true" if templated else None,
        }
        sampling = _sampling(parameters)
        reply = partial(self._reply, client=self, sample_rate=_sample_rate(parameters))

        def send(turns: Objects | None) -> Any:
            return self._send("chat", inputs | sampling | {"messages": wire.to_json(turns) if turns else None})

        if short := self._references.shorten(messages or []):
            return reply(send(short), self._url, partial(send, copy.deepcopy(messages)))
        return reply(send(messages), self._url)

    def speak(
        self,
        text: str,
        *,
        voice: str | None = None,
        instructions: str | None = None,
        language: str | None = None,
        ref_audio: File | None = None,
        ref_text: str | None = None,
        speaker_embedding: Sequence[float] | None = None,
        **parameters: Any,
    ) -> Reply:
        who = {"voice": voice, "instructions": instructions, "language": language, "ref_text": ref_text}
        inputs, parameters = _speech_inputs(
            who | {"ref_audio": ref_audio, "speaker_embedding": speaker_embedding} | parameters
        )
        return self._start("speech", inputs | {"text_input": text}, parameters)

    def speak_live(self, pieces: Iterable[str] | AsyncIterable[str], **options: Any) -> Reply:
        """Speaks text while more is still coming. It takes the keywords of `speak`.

        Only `AsyncClient` takes an async iterable, and it must not be given one that blocks.
        """
        inputs, parameters = _speech_inputs(options)
        model = f"{self._prefix}speech_live"
        sequence = 1 + secrets.randbits(62)
        first = wire.request(model, inputs | _sampling(parameters))

        def later(text: str, end: bool = False) -> Any:
            return wire.in_sequence(wire.request(model, {"text_input": text}), sequence, end=end)

        async def awaited(source: AsyncIterable[str]) -> AsyncIterator[Any]:
            yield first
            async for piece in source:
                yield later(piece)
            yield later("", end=True)

        wire.in_sequence(first, sequence, start=True)
        if isinstance(pieces, AsyncIterable):
            requests: Any = awaited(pieces)
        else:
            requests = itertools.chain([first], map(later, pieces), [later("", end=True)])
        call = self._stub.ModelStreamInfer(requests, timeout=self._timeout)
        return self._reply(call, self._url, client=self, live=True, sample_rate=_sample_rate(parameters))

    def transcribe(
        self, audio: File, *, language: str | None = None, prompt: str | None = None, **parameters: Any
    ) -> Reply:
        """With `timestamps="segment"` or `"word"`, chunks have `segments`. `task="translate"` gives English."""
        inputs = {"audio": wire.read(audio), "language": language, "prompt": prompt}
        return self._start("transcribe", inputs, parameters)

    def draw(self, prompt: str, *, image: Files | None = None, mask: File | None = None, **parameters: Any) -> Reply:
        """Makes pictures, or edits `image`. Chunks have `progress`, and the last has the `images`."""
        inputs = {"text_input": prompt, "image": wire.read_each(image), "mask": wire.read(mask)}
        return self._start("image", inputs, parameters)

    def film(
        self,
        prompt: str,
        *,
        image: Files | None = None,
        video: File | None = None,
        mask: File | None = None,
        audio: Files | None = None,
        **parameters: Any,
    ) -> Reply:
        """Makes a video. Chunks have `progress`, and the last has the `video`. `audio` has people's voices."""
        files = {"image": wire.read_each(image), "video": wire.read(video), "mask": wire.read(mask)}
        return self._start("video", files | {"audio": wire.read_each(audio), "text_input": prompt}, parameters)

    def _start(self, model: str, inputs: dict[str, Any], parameters: dict[str, Any]) -> Reply:
        call = self._send(model, inputs | _sampling(parameters))
        return self._reply(call, self._url, client=self, sample_rate=_sample_rate(parameters))

    def _send(self, model: str, inputs: dict[str, Any]) -> Any:
        return self._send_one(wire.serialised_request(self._prefix + model, inputs), timeout=self._timeout)

    def _ask(self, model: str, **inputs: Any) -> Any:
        return self._stub.ModelInfer(wire.request(self._prefix + model, inputs), timeout=self._timeout)


def _parameters(keywords: dict[str, Any]) -> dict[str, Any]:
    """The gateway passes its callers' keys as one object, so that none can become a keyword that names a file."""
    own = {key: value for key, value in keywords.items() if key != "sampling_parameters"}
    return keywords.get("sampling_parameters", {}) | own


def _sampling(keywords: dict[str, Any]) -> dict[str, str]:
    return {"sampling_parameters": json.dumps(_parameters(keywords))}


def _sample_rate(keywords: dict[str, Any]) -> int:
    return _parameters(keywords).get("sample_rate") or SAMPLE_RATE


def _speech_inputs(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Divides keywords into the model's inputs and its sampling parameters."""
    parameters = dict(options)
    inputs = {name: parameters.pop(name, None) for name in ("voice", "instructions", "language", "ref_text")}
    inputs["ref_audio"] = wire.read(parameters.pop("ref_audio", None))
    if (embedding := parameters.pop("speaker_embedding", None)) is not None:
        inputs["speaker_embedding"] = json.dumps([*map(float, embedding)])
    return inputs, parameters


class Client(_Requests[Stream]):
    """`url` is Triton's gRPC address, `prefix` that of `omnitriton build`, and `timeout` seconds for a whole reply."""

    _reply = Stream

    def __init__(self, url: str = DEFAULT_URL, *, prefix: str = "", timeout: float | None = None) -> None:
        super().__init__(grpc.insecure_channel(url, wire.CHANNEL_OPTIONS + proxy_options(url)), url, prefix, timeout)

    def status(self) -> dict[str, Any]:
        """The loaded model's capabilities, and its stages' health."""
        return self._json("status")

    def voices(self) -> list[dict[str, str]]:
        """Each voice's `name`, and its `kind`: preset or cloned."""
        with suppress(unserved.Unserved):
            return self._json("voices")
        return []

    def add_voice(self, name: str, ref_audio: File, ref_text: str | None = None) -> None:
        """Stores a voice to clone, in place of any of that name. `ref_text` is what the clip says."""
        self._json("voices", action="add", name=name, ref_audio=wire.read(ref_audio), ref_text=ref_text)

    def remove_voice(self, name: str) -> None:
        self._json("voices", action="remove", name=name)

    def _json(self, model: str, **inputs: Any) -> Any:
        try:
            with wire.translated(self._url):
                return json.loads(wire.outputs(self._ask(model, **inputs))[model])
        except OmnitritonError as error:
            raise self._explained(error) from None

    def _explained(self, error: OmnitritonError) -> OmnitritonError:
        if front := unserved.missing_front(error, self._prefix):
            with suppress(OmnitritonError):
                return unserved.refusal(front, self.status()) or error
        return error

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Requests[AsyncStream]):
    """As `Client`. Make it inside the event loop that will use it."""

    _reply = AsyncStream

    def __init__(self, url: str = DEFAULT_URL, *, prefix: str = "", timeout: float | None = None) -> None:
        super().__init__(
            grpc.aio.insecure_channel(url, wire.CHANNEL_OPTIONS + proxy_options(url)), url, prefix, timeout
        )

    async def status(self) -> dict[str, Any]:
        """The loaded model's capabilities, and its stages' health."""
        return await self._json("status")

    async def voices(self) -> list[dict[str, str]]:
        """Each voice's `name`, and its `kind`: preset or cloned."""
        with suppress(unserved.Unserved):
            return await self._json("voices")
        return []

    async def add_voice(self, name: str, ref_audio: File, ref_text: str | None = None) -> None:
        """Stores a voice to clone, in place of any of that name. `ref_text` is what the clip says."""
        await self._json("voices", action="add", name=name, ref_audio=wire.read(ref_audio), ref_text=ref_text)

    async def remove_voice(self, name: str) -> None:
        await self._json("voices", action="remove", name=name)

    async def _json(self, model: str, **inputs: Any) -> Any:
        try:
            with wire.translated(self._url):
                return json.loads(wire.outputs(await self._ask(model, **inputs))[model])
        except OmnitritonError as error:
            raise await self._explained(error) from None

    async def _explained(self, error: OmnitritonError) -> OmnitritonError:
        if front := unserved.missing_front(error, self._prefix):
            with suppress(OmnitritonError):
                return unserved.refusal(front, await self.status()) or error
        return error

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
