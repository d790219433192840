"""One client request in a front: it turns the stages' chunks into Triton responses, and knows when all have ended."""

import base64
import time
from typing import Any

import numpy as np
import triton_python_backend_utils as pb

from omnitriton.backends import edge
from omnitriton.backends.link import Link
from omnitriton.messages import Audio, Body, Done, Files, Progress, Text, ToolCalls
from omnitriton.timing import Timing
from omnitriton.topology import SAMPLE_RATE


class StreamingCall:
    """Sends each chunk as it comes."""

    def __init__(self, sender: Any, link: Link, outputs: tuple[str, ...], timing: Timing) -> None:
        self.sender, self.link, self.timing = sender, link, timing
        self._outputs = outputs
        self._done: dict[str, Done] = {}
        self._results: list[Any] = []  # tensors for the last response

    def add(self, stage: str, body: Body) -> None:
        if isinstance(body, Done):
            self._done[stage] = body
        elif isinstance(body, ToolCalls):
            self._results.append(edge.text_tensor("tool_calls", body.json))
        elif isinstance(body, Files):
            encoded = [base64.b64encode(file) for file in body.files]
            self._results.append(pb.Tensor(f"{body.medium}_output", np.array(encoded, dtype=object)))
        elif isinstance(body, Text | Audio):
            self._add_chunk(body)
            self.timing.notice(time.monotonic(), isinstance(body, Text), _seconds(body))
        elif isinstance(body, Progress) and "progress" in self._outputs:
            self.sender.send(pb.InferenceResponse([pb.Tensor("progress", np.array([body.fraction], np.float32))]))

    @property
    def complete(self) -> bool:
        """Whether every stage that had the stream has ended it. They may do so in any order."""
        for stage in self.link.stages:
            if stage not in self._done:
                return False
            if self._done[stage].last:
                break
        return True

    @property
    def reason(self) -> str:
        return max((end.reason for end in self._done.values()), key=["stop", "tool_calls", "length"].index)

    def last_response(self) -> Any:
        ends = [self._done[stage] for stage in self.link.stages if stage in self._done]
        usage = next((end.usage for end in ends if end.usage), (0, 0))
        tensors = [
            edge.text_tensor("finish_reason", self.reason),
            pb.Tensor("num_input_tokens", np.array(usage[:1], np.uint32)),
            pb.Tensor("num_output_tokens", np.array(usage[1:], np.uint32)),
        ]
        return pb.InferenceResponse(tensors + self._results + [_tensor(chunk) for chunk in self._held_back()])

    def _add_chunk(self, chunk: Text | Audio) -> None:
        self.sender.send(pb.InferenceResponse([_tensor(chunk)]))

    def _held_back(self) -> list[Text | Audio]:
        return []


class UnaryCall(StreamingCall):
    """Keeps the chunks, and gives them joined in the one response."""

    def __init__(self, sender: Any, link: Link, outputs: tuple[str, ...], timing: Timing) -> None:
        super().__init__(sender, link, outputs, timing)
        self._chunks: list[Text | Audio] = []

    def _add_chunk(self, chunk: Text | Audio) -> None:
        self._chunks.append(chunk)

    def _held_back(self) -> list[Text | Audio]:
        joined: dict[str, Text | Audio] = {
            "text_output": Text("".join(chunk.text for chunk in self._chunks if isinstance(chunk, Text))),
            "audio_output": Audio(b"".join(chunk.pcm for chunk in self._chunks if isinstance(chunk, Audio))),
        }
        return [chunk for name, chunk in joined.items() if name in self._outputs]


def _seconds(chunk: Text | Audio) -> float:
    return len(chunk.pcm) / 2 / SAMPLE_RATE if isinstance(chunk, Audio) else 0.0


def _tensor(chunk: Text | Audio) -> Any:
    if isinstance(chunk, Text):
        return edge.text_tensor("text_output", chunk.text)
    return pb.Tensor("audio_output", np.frombuffer(chunk.pcm, np.int16))
