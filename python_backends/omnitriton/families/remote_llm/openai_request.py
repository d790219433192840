"""A chat as the body of a request to OpenAI's `chat/completions`."""

import base64
import json
from typing import Any

from omnitriton.families.remote_llm.llm import given
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Attachment, Chat, Turn
from omnitriton.text.messages import from_turns

KEYS = (
    *("temperature", "top_p", "seed", "stop", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("logprobs", "top_logprobs", "response_format"),
    *("top_k", "repetition_penalty", "min_tokens", "ignore_eos"),  # vLLM's and SGLang's
)
TOOL_KEYS = ("tool_choice", "parallel_tool_calls")  # OpenAI refuses them without tools


def request_body(chat: Chat, model: str, extra: dict[str, Any]) -> dict[str, Any]:
    """The request's own keys win over the operator's `extra`, in which a null removes one of ours."""
    if chat.templated:
        raise RequestError("templated", f"{model} applies its own chat template: send messages")
    parameters = chat.parameters
    body = {"stream_options": {"include_usage": True}} | extra | given(parameters, *KEYS)
    if parameters.max_tokens:
        body["max_tokens" if "max_tokens" in extra else "max_completion_tokens"] = parameters.max_tokens
    if chat.tools:
        body |= {"tools": json.loads(chat.tools)} | given(parameters, *TOOL_KEYS)
    body |= {"model": model, "messages": _messages(chat.turns), "stream": True}
    return {key: value for key, value in body.items() if value is not None}


def _messages(turns: list[Turn]) -> list[dict[str, Any]]:
    """They are as a chat template takes them, but with pictures' data, and with calls' arguments as text."""
    messages = from_turns(turns)
    for message, turn in zip(messages, turns, strict=True):
        message["content"] = _content(turn.parts) or (None if "tool_calls" in message else "")
        for call, asked in zip(message.get("tool_calls", ()), json.loads(turn.tool_calls), strict=True):
            arguments = asked["function"]["arguments"]
            call["function"]["arguments"] = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return messages


def _content(parts: list[str | Attachment]) -> Any:
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return "\n".join(texts)
    return [{"type": "text", "text": part} if isinstance(part, str) else _picture(part) for part in parts if part]


def _picture(file: Attachment) -> dict[str, Any]:
    kind = "png" if file.data.startswith(b"\x89PNG") else "jpeg"
    url = f"data:image/{kind};base64,{base64.b64encode(file.data).decode()}"
    detail = {"detail": file.detail} if file.detail in ("low", "high") else {}
    return {"type": "image_url", "image_url": {"url": url, **detail}}
