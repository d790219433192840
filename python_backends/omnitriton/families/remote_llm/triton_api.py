"""An LLM in a Triton, this one or another, by the tensors of its vLLM or TensorRT-LLM backend.

It is called on a gRPC stream. A decoupled BLS call cannot do the job: it deadlocks beside others, loses any error after
its first response, and before release 25.04 cannot be cancelled.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from tritonclient.grpc import aio
from tritonclient.utils import InferenceServerException

from omnitriton.families.remote_llm.llm import LONGEST_COMPLAINT, End, LlmError
from omnitriton.families.remote_llm.triton_request import request_tensors
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.tokenizer import read_tokenizer, stand_in_tokenizer
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.messages import Chat, Text
from omnitriton.protocol.proxies import proxy_options
from omnitriton.protocol.settings import Settings
from omnitriton.stages.thinker.worker import default_sampling
from omnitriton.text.chat_template import ChatTemplate
from omnitriton.text.detokenizer import Detokenizer

MAX_TOKENS = 1024  # as on our own engine. The vLLM backend's default is 16
CHANNEL = [("grpc.max_send_message_length", -1), ("grpc.max_reconnect_backoff_ms", 1000)]


class _TextTemplate(ChatTemplate):
    """Its prompts stay text, since the backend has a tokenizer of its own."""

    def markup(self, text: str) -> Any:
        return text


class TritonLlm:
    """Owns the chat template and the channel. The thinker's event loop runs it."""

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        tokenizer = read_tokenizer(checkpoint, 0, {})
        template = checkpoint.json("chat_template.json", required=False).get("chat_template")
        if not (template or tokenizer.chat_template):
            raise SetupError(f"llm_tokenizer: {checkpoint.name} has no chat template")
        self._address = urlsplit(settings.llm_url or "").netloc
        self._model = settings.llm_model or ""
        self._extra = settings.llm_extra
        self._template = _TextTemplate(tokenizer, template)
        self._added_start = tokenizer.decode(tokenizer("")["input_ids"][:1])  # the backend would add a second
        self._defaults = default_sampling(checkpoint, MAX_TOKENS)
        self._bytes = stand_in_tokenizer(256, {}).backend_tokenizer

    async def reply(self, chat: Chat) -> AsyncGenerator[Text | End]:
        prompt = str(await asyncio.to_thread(self._template.prompt, chat)).removeprefix(self._added_start)
        sampling = chat.parameters.over(self._defaults)
        try:
            config = (await self._client.get_model_config(self._model)).config
            tensors = request_tensors(config, chat, prompt, sampling, self._extra)
            reply = _Reply(chat, self._bytes, _repeats_itself(config))
            responses = self._client.stream_infer(_one({"model_name": self._model, "inputs": tensors}))
            try:
                async for result, error in responses:
                    if error:
                        raise error
                    yield reply.add(result)
                    if reply.stopped:
                        break
            finally:
                responses.cancel()
        except InferenceServerException as error:
            raise LlmError(f"the LLM {self._model} failed: {str(error)[:LONGEST_COMPLAINT]}") from None
        for piece in reply.end(sampling.max_tokens or MAX_TOKENS):
            yield piece

    async def close(self) -> None:
        await self._client.close()

    @cached_property
    def _client(self) -> aio.InferenceServerClient:
        return aio.InferenceServerClient(self._address, channel_args=CHANNEL + proxy_options(self._address))


class _Reply:
    """What a stream's responses add up to. Its text passes a detokenizer byte by byte, which finds stop texts and
    tool calls as it does for our own engine.
    """

    def __init__(self, chat: Chat, byte_tokenizer: Any, cumulative: bool) -> None:
        parameters = chat.parameters
        offered = json.loads(parameters.offered_tools or "[]")
        names = [] if parameters.wants_json else [tool["function"]["name"] for tool in offered]
        self._detokenizer = Detokenizer(byte_tokenizer, parameters.stop_texts, bool(offered), names)
        self._bytes = byte_tokenizer
        self._single_call = parameters.parallel_tool_calls is False
        self._cumulative = cumulative
        self._read = 0  # characters
        self._reason: str | None = None
        self._input_tokens = 0
        self._output_tokens = 0

    @property
    def stopped(self) -> bool:
        return self._detokenizer.stopped

    def add(self, result: Any) -> Text:
        text = _first(result, "text_output", b"").decode(errors="replace")
        if self._cumulative:
            text = text.rstrip("\N{REPLACEMENT CHARACTER}")[self._read :]  # half a character is written again
            self._read += len(text)
        self._reason = _first(result, "finish_reason", b"").decode() or self._reason
        self._input_tokens = int(_first(result, "num_input_tokens", self._input_tokens))
        self._output_tokens += int(_first(result, "num_output_tokens", 1))
        tokens = self._bytes.encode(text).ids
        return Text("".join(self._detokenizer.push(token).text for token in tokens if not self.stopped))

    def end(self, max_tokens: int) -> tuple[Text, End]:
        """TensorRT-LLM gives no reason."""
        if not self.stopped and self._reason not in (None, "stop", "length"):
            raise LlmError("the LLM's reply broke off before its end")
        cut = not self.stopped and (self._reason == "length" if self._reason else self._output_tokens >= max_tokens)
        rest, calls = self._detokenizer.end()
        usage = self._input_tokens, self._output_tokens
        return Text(rest.text), End("length" if cut else "stop", usage, calls[:1] if self._single_call else calls)


def _first(result: Any, name: str, otherwise: Any) -> Any:
    values = result.as_numpy(name)
    return otherwise if values is None or not values.size else values.flat[0]


def _repeats_itself(config: Any) -> bool:
    """Whether each response holds all the text so far."""
    return config.parameters["accumulate_tokens"].string_value.lower() in ("true", "yes", "1", "t")


async def _one(request: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
    yield request
