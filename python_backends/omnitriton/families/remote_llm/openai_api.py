"""An LLM behind OpenAI's `chat/completions`, streamed."""

import io
import uuid
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import cached_property
from typing import Any

import aiohttp
import msgspec
from aiohttp.http_exceptions import HttpProcessingError
from msgspec import Struct

from omnitriton.families.remote_llm import KEY_VARIABLE
from omnitriton.families.remote_llm.llm import LONGEST_COMPLAINT, End, LlmError
from omnitriton.families.remote_llm.openai_request import request_body
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Chat, Text, TokenLogprob
from omnitriton.protocol.settings import Settings

CALLERS_FAULT = (400, 413, 422)
READ_BUFFER = 1 << 20  # bytes, which also bounds an event
IDLE_SECONDS = 60  # for which a connection is kept, so that a call's next turn needs no handshake


class _Function(Struct):
    name: str | None = None
    arguments: str | None = None


class _CallDelta(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Delta(Struct):
    content: str | None = None
    refusal: str | None = None
    tool_calls: list[_CallDelta] | None = None


class _Logprobs(Struct):
    content: list[TokenLogprob] | None = None


class _Choice(Struct):
    delta: _Delta | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class OpenAiLlm:
    """Owns the key and the connections. The thinker's event loop runs it. No error of its holds the key."""

    def __init__(self, settings: Settings, key: str) -> None:
        self._url = f"{(settings.llm_url or '').rstrip('/')}/chat/completions"
        self._model = settings.llm_model or ""
        self._extra = settings.llm_extra
        self._key = key
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})

    async def reply(self, chat: Chat) -> AsyncGenerator[Text | End]:
        body = msgspec.json.encode(request_body(chat, self._model, self._extra))
        reply = _Reply()
        try:
            async with self._session.post(
                self._url, data=io.BytesIO(body), headers=self._headers, allow_redirects=False
            ) as response:
                await self._check(response, chat.field)
                async for line in response.content:
                    if chunk := self._parse(line, reply):
                        yield reply.add(chunk)
        except aiohttp.ClientConnectorError as error:
            raise LlmError(f"the LLM cannot be reached: {self._safe(error)}") from None
        except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
            raise LlmError(f"the connection to the LLM broke ({type(error).__name__})") from None
        yield reply.end()

    async def close(self) -> None:
        await self._session.close()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """The fronts limit the streams, and the thinker their silences."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            read_bufsize=READ_BUFFER,
            trust_env=True,
        )

    async def _check(self, response: aiohttp.ClientResponse, field: str) -> None:
        status = response.status
        if status in (401, 403):  # the body may quote a part of the key
            raise LlmError(f"the LLM answered {status}: check {KEY_VARIABLE} and llm_model")
        if status != 200:
            complaint = self._safe(_complaint(await response.text(errors="replace")))
            if status in CALLERS_FAULT:
                raise RequestError(field, f"the LLM refused the request: {complaint}")
            raise LlmError(f"the LLM answered {status}: {complaint}")
        if response.content_type != "text/event-stream":
            raise LlmError(f"the LLM answered with {self._safe(response.content_type)}, not a stream: check llm_url")

    def _parse(self, line: bytes, reply: "_Reply") -> _Chunk | None:
        """Other lines, such as the comments that keep a connection open, are no sign of work."""
        name, _, data = line.partition(b":")
        if name != b"data" or not data.strip():
            return None
        if data.strip() == b"[DONE]":
            reply.reason = reply.reason or "stop"
            return None
        try:
            chunk = msgspec.json.decode(data, type=_Chunk)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise LlmError(f"the LLM sent an event that is not OpenAI's: {self._safe(error)}") from None
        if chunk.error:
            raise LlmError(f"the LLM failed: {self._safe(_complaint(data.decode(errors='replace')))}")
        return chunk

    def _safe(self, said: object) -> str:
        text = str(said).replace(self._key, "[key]") if self._key else str(said)
        return " ".join(text.split())[:LONGEST_COMPLAINT]


class _Reply:
    """What a stream's chunks add up to."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self._usage = _Usage()
        self._calls: list[dict[str, Any]] = []
        self._by_index: dict[int | None, dict[str, Any]] = {}

    def add(self, chunk: _Chunk) -> Text:
        choice = chunk.choices[0] if chunk.choices else _Choice()
        delta = choice.delta or _Delta()
        self._usage = chunk.usage or self._usage
        self.reason = choice.finish_reason or self.reason
        for call in delta.tool_calls or ():
            self._add_call(call)
        logprobs = choice.logprobs.content if choice.logprobs else None
        return Text(delta.content or delta.refusal or "", logprobs=logprobs or [])

    def end(self) -> End:
        if self.reason in (None, "abort", "error"):
            raise LlmError("the LLM's reply broke off before its end")
        usage = self._usage.prompt_tokens or 0, self._usage.completion_tokens or 0
        if self.reason in ("length", "content_filter"):
            return End("length", usage, [])  # a call that was cut must not be run
        for call in self._calls:
            call["function"]["arguments"] = call["function"]["arguments"] or "{}"
        return End("stop", usage, self._calls)

    def _add_call(self, delta: _CallDelta) -> None:
        """Some servers number every call alike, and tell them apart only by their ids."""
        call = self._by_index.get(delta.index)
        function = delta.function or _Function()
        if not call or (function.name and delta.id and delta.id != call["id"]):
            call_id = delta.id or f"call_{uuid.uuid4().hex[:24]}"
            call = {"id": call_id, "type": "function", "function": {"name": "", "arguments": ""}}
            self._by_index[delta.index] = call
            self._calls.append(call)
        call["function"]["name"] = function.name or call["function"]["name"]
        call["function"]["arguments"] += function.arguments or ""


def _complaint(body: str) -> str:
    """The message, if the body has OpenAI's shape."""
    with suppress(ValueError, TypeError, LookupError):
        return str(msgspec.json.decode(body)["error"]["message"])
    return body
