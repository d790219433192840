"""A chat's chunks as a response object, or as its events."""

import itertools
import time
from collections.abc import Callable
from typing import Any

from omnitriton.gateway.errors import ApiError
from omnitriton.gateway.responses.request import NewResponse
from omnitriton.gateway.serialization import Pieces, event, new_id, usage
from omnitriton.gateway.triton_client import Chunks
from omnitriton.sdk import Chunk

Keep = Callable[[dict[str, Any], Chunk], bool]  # stores a finished response, and says whether it could


class Reply:
    """Owns one response's ids and the numbering of its events. The gateway's event loop runs it."""

    def __init__(self, asked: NewResponse, model: str, keep: Keep) -> None:
        self._keep = keep
        self._message_id = new_id("msg_")
        self._numbers = itertools.count()
        self._place = {"item_id": self._message_id, "output_index": 0, "content_index": 0}
        head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": model}
        unfinished: dict[str, Any] = {"status": "in_progress", "output": [], "error": None, "incomplete_details": None}
        self._begun = head | asked.shown() | unfinished

    def finished(self, reply: Chunk) -> dict[str, Any]:
        status = "incomplete" if reply.finish_reason == "length" else "completed"
        said = reply.text or reply.logprobs or not reply.tool_calls
        output = [self._message(status, [_text(reply)])] if said else []
        output += [_call(call) for call in reply.tool_calls]
        counts = usage(reply) | {
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        response = self._begun | {"status": status, "output": output, "usage": counts}
        if status == "completed":
            response["completed_at"] = int(time.time())
        else:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        response["store"] = response["store"] and self._keep(response, reply)
        return response

    async def events(self, chunks: Chunks) -> Pieces:
        seen: list[Chunk] = []
        opened = False
        async for chunk in chunks:
            events = [] if seen else [self._event(step, response=self._begun) for step in ("created", "in_progress")]
            seen.append(chunk)
            if chunk.text or chunk.logprobs:
                events += [] if opened else self._opening()
                opened = True
                events.append(
                    self._event("output_text.delta", **self._place, delta=chunk.text, logprobs=chunk.logprobs)
                )
            if chunk.finish_reason:
                events += self._ending(self.finished(Chunk.join(seen)), opened)
            yield b"".join(events)

    def failure(self, error: ApiError) -> bytes:
        """Some clients look for the first event, and others for the second."""
        failed = self._begun | {"status": "failed", "error": {"code": "server_error", "message": error.detail}}
        events = self._event("failed", response=failed)
        return events + self._named("error", error.error | {"error": error.error})

    def _opening(self) -> list[bytes]:
        return [
            self._event("output_item.added", output_index=0, item=self._message("in_progress", [])),
            self._event("content_part.added", **self._place, part=_text(Chunk())),
        ]

    def _ending(self, response: dict[str, Any], opened: bool) -> list[bytes]:
        events = []
        for at, item in enumerate(response["output"]):
            if item["type"] == "message":
                events += [] if opened else self._opening()
                events += self._text_ending(item["content"][0])
            else:
                events += self._call_events(item, at)
            events.append(self._event("output_item.done", output_index=at, item=item))
        return [*events, self._event(response["status"], response=response)]

    def _text_ending(self, part: dict[str, Any]) -> list[bytes]:
        return [
            self._event("output_text.done", **self._place, text=part["text"], logprobs=part["logprobs"]),
            self._event("content_part.done", **self._place, part=part),
        ]

    def _call_events(self, item: dict[str, Any], at: int) -> list[bytes]:
        place = {"item_id": item["id"], "output_index": at}
        return [
            self._event("output_item.added", output_index=at, item=item | {"arguments": "", "status": "in_progress"}),
            self._event("function_call_arguments.delta", **place, delta=item["arguments"]),
            self._event("function_call_arguments.done", **place, name=item["name"], arguments=item["arguments"]),
        ]

    def _message(self, status: str, content: list[dict[str, Any]]) -> dict[str, Any]:
        return {"id": self._message_id, "type": "message", "role": "assistant", "status": status, "content": content}

    def _event(self, kind: str, **fields: Any) -> bytes:
        return self._named(f"response.{kind}", fields)

    def _named(self, kind: str, fields: dict[str, Any]) -> bytes:
        return f"event: {kind}\n".encode() + event(fields | {"type": kind, "sequence_number": next(self._numbers)})


def _text(reply: Chunk) -> dict[str, Any]:
    logprobs = [
        _with_bytes(each) | {"top_logprobs": [*map(_with_bytes, each["top_logprobs"])]} for each in reply.logprobs
    ]
    return {"type": "output_text", "text": reply.text, "annotations": [], "logprobs": logprobs}


def _with_bytes(token: dict[str, Any]) -> dict[str, Any]:
    """A chat's may be null, and these may not."""
    return token | {"bytes": token.get("bytes") or list(token["token"].encode())}


def _call(call: dict[str, Any]) -> dict[str, Any]:
    ids = {"id": new_id("fc_"), "call_id": call["id"]}
    return {"type": "function_call", **ids, **call["function"], "status": "completed"}
