"""One response: a chat's chunks as events."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
import soundfile

from omnitriton.gateway.realtime.config import Config
from omnitriton.gateway.realtime.conversation import Conversation, Item, Part
from omnitriton.gateway.serialization import b64, new_id, usage
from omnitriton.sdk import Chunk


class Response:
    """Owns one response's output items, and emits their events on the gateway's event loop. With no `conversation` it
    is out of band, and its items join none.
    """

    def __init__(
        self, config: Config, metadata: Any, conversation: Conversation | None, emit: Callable[..., None]
    ) -> None:
        self.id = new_id("resp_")
        self.config = config
        self._metadata = metadata
        self._conversation = conversation
        self._emit = emit
        self._output: list[Item] = []
        self._message: Item | None = None  # while it is open
        self._last = Chunk()
        self.spoken_ms = 0.0
        self._kind = "audio" if config.speaks else "text"
        self._text_key = "transcript" if config.speaks else "text"
        self._text_event = "response.output_audio_transcript" if config.speaks else "response.output_text"
        emit("response.created", response=self._shown("in_progress"))

    @property
    def begun(self) -> bool:
        return bool(self._output)

    def add(self, chunk: Chunk, pcm: bytes) -> None:
        self._last = chunk
        if not (chunk.text or pcm):
            return
        message = self._message or self._open_message()
        if chunk.text:
            part = (message.content or [])[0]
            setattr(part, self._text_key, getattr(part, self._text_key) + chunk.text)
            self._emit_for_item(f"{self._text_event}.delta", delta=chunk.text)
        if pcm:
            milliseconds = len(pcm) * 500 / self.config.audio.output.format.rate
            self.spoken_ms += milliseconds
            message.spoke(milliseconds)
            self._emit_for_item("response.output_audio.delta", delta=b64(self._encoded(pcm)))

    def finish(self) -> None:
        self._close_message("incomplete" if self._last.finish_reason == "length" else "completed")
        for call in self._last.tool_calls:
            self._call(call["id"], **call["function"])
        if self._last.finish_reason == "length":
            self.end("incomplete", reason="max_output_tokens")
        else:
            self.end("completed")

    def end(self, status: str, **details: Any) -> None:
        self._close_message("incomplete")
        counts: dict[str, Any] = usage(self._last) | {"input_token_details": {}, "output_token_details": {}}
        more = {"usage": counts, "status_details": {"type": status, **details} if details else None}
        self._emit("response.done", response=self._shown(status) | more)

    def _open_message(self) -> Item:
        self._message = self._open(Item(type="message", role="assistant", content=[], status="in_progress"))
        self._message.content = [Part.model_validate({"type": f"output_{self._kind}", self._text_key: ""})]
        self._emit_for_item("response.content_part.added", part={"type": self._kind, self._text_key: ""})
        return self._message

    def _close_message(self, status: Any) -> None:
        if not self._message:
            return
        words = {self._text_key: getattr((self._message.content or [])[0], self._text_key)}
        if self.config.speaks:
            self._emit_for_item("response.output_audio.done")
        self._emit_for_item(f"{self._text_event}.done", **words)
        self._emit_for_item("response.content_part.done", part={"type": self._kind, **words})
        self._close(self._message, status)
        self._message = None

    def _call(self, call_id: str, name: str, arguments: str) -> None:
        item = self._open(Item(type="function_call", call_id=call_id, name=name, arguments="", status="in_progress"))
        item.arguments = arguments
        self._emit_for_item("response.function_call_arguments.delta", call_id=call_id, delta=arguments)
        self._emit_for_item("response.function_call_arguments.done", call_id=call_id, name=name, arguments=arguments)
        self._close(item, "completed")

    def _open(self, item: Item) -> Item:
        self._output.append(item)
        if self._conversation:
            self._conversation.add(item)
        self._announce("added", item)
        return item

    def _close(self, item: Item, status: Any) -> None:
        item.status = status
        self._announce("done", item)

    def _announce(self, step: str, item: Item) -> None:
        shown = item.shown()
        self._emit(f"response.output_item.{step}", response_id=self.id, output_index=len(self._output) - 1, item=shown)
        if self._conversation:
            self._emit(f"conversation.item.{step}", previous_item_id=self._conversation.before(item), item=shown)

    def _emit_for_item(self, kind: str, **fields: Any) -> None:
        """An event about the newest item."""
        place = {"item_id": self._output[-1].id, "output_index": len(self._output) - 1, "content_index": 0}
        self._emit(kind, response_id=self.id, **place, **fields)

    def _encoded(self, pcm: bytes) -> bytes:
        if not (law := self.config.audio.output.format.law):
            return pcm
        file = io.BytesIO()
        soundfile.write(file, np.frombuffer(pcm, np.int16), 8000, law, format="RAW")
        return file.getvalue()

    def _shown(self, status: str) -> dict[str, Any]:
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "conversation_id": self._conversation and self._conversation.id,
            "output": [item.shown() for item in self._output],
            "output_modalities": [self._kind],
            "metadata": self._metadata,
        }
