"""The thinker stage for a remote LLM, whose text goes to the front and to the talker as it comes."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import aclosing

from omnitriton.families.remote_llm import api_key
from omnitriton.families.remote_llm.llm import End, Llm, LlmError
from omnitriton.protocol.lazy import lazy
from omnitriton.protocol.messages import Chat, Open, Speech, Text, ToolCalls
from omnitriton.stages.context import StageContext
from omnitriton.stages.worker import Job, Port, Worker

OpenAiLlm = lazy("omnitriton.families.remote_llm.openai_api:OpenAiLlm")
TritonLlm = lazy("omnitriton.families.remote_llm.triton_api:TritonLlm")


class RemoteThinker(Worker):
    """Owns the LLM's client, and the event loop on which every reply is a task. The engine thread only starts and
    cancels them, so no state of the LLM's can make the stage unhealthy.
    """

    def __init__(self, llm: Llm, timeout: float) -> None:
        self._llm = llm
        self._timeout = timeout
        self._requests = 0
        self._failures = 0
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="llm", daemon=True).start()

    def open(self, port: Port, opening: Open) -> Job:
        if not isinstance(opening, Chat):
            raise self.refusal()
        self._requests += 1
        return _Call(asyncio.run_coroutine_threadsafe(self._relay(port, opening), self._loop))

    def counters(self) -> dict[str, int]:
        return {"llm_requests": self._requests, "llm_failures": self._failures}

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._llm.close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _relay(self, port: Port, chat: Chat) -> None:
        with port.guard():
            async with aclosing(self._llm.reply(chat)) as pieces:
                piece = await self._next(pieces)
                if chat.voice:
                    port.forward(Speech("", chat.parameters, live=True, voice=chat.voice))
                while isinstance(piece, Text):
                    _send(port, chat, piece)
                    piece = await self._next(pieces)
            if piece.calls:
                port.reply(ToolCalls(json.dumps(piece.calls)))
            port.finish("tool_calls" if piece.calls and piece.reason == "stop" else piece.reason, piece.usage)

    async def _next(self, pieces: AsyncIterator[Text | End]) -> Text | End:
        try:
            async with asyncio.timeout(self._timeout):
                return await anext(pieces)
        except asyncio.TimeoutError:
            cause = f"the LLM wrote nothing for {self._timeout:g} s (llm_timeout)"
        except LlmError as error:
            cause = str(error)
        self._failures += 1
        raise LlmError(cause)  # with no context for the log to show


class _Call(Job):
    def __init__(self, task: Future[None]) -> None:
        self._task = task

    def release(self) -> None:
        self._task.cancel()


def _send(port: Port, chat: Chat, piece: Text) -> None:
    if chat.voice and piece.text:
        port.forward(Text(piece.text))
    if "text" in (chat.parameters.modalities or ["text"]) and (piece.text or piece.logprobs):
        port.reply(piece)


def thinker(context: StageContext) -> RemoteThinker:
    settings = context.settings
    llm = TritonLlm(settings, context.checkpoint) if settings.llm_in_triton else OpenAiLlm(settings, api_key())
    return RemoteThinker(llm, settings.llm_timeout)
