"""One client request in a front: it turns the stages' chunks into Triton responses, and knows when all have ended."""

import base64
import time
from typing import Any

import msgspec
import numpy as np
import triton_python_backend_utils as pb

from omnitriton.backends.fronts.sent_files import RequestFiles
from omnitriton.backends.transport import triton_utils
from omnitriton.backends.transport.chain_client import ChainClient
from omnitriton.protocol.messages import Audio, Body, Done, Files, Progress, RecordingInfo, Text, TimedText, ToolCalls
from omnitriton.protocol.spans import Span
from omnitriton.protocol.timing import Timing

TEXT_INTERVAL = 0.1  # seconds between pieces of text

Chunk = Text | Audio | TimedText


class StreamingCall:
    """Owns one admitted request's sender, timing, span and files, and sends each chunk as it comes. Only the front's
    reply thread uses it.
    """

    def __init__(
        self,
        sender: Any,
        chain_client: ChainClient,
        outputs: tuple[str, ...],
        timing: Timing,
        span: Span,
        files: RequestFiles | None,
        sample_rate: int,
    ) -> None:
        self.sender = sender
        self.chain_client = chain_client
        self.timing = timing
        self.span = span
        self.files = files
        self._outputs = outputs
        self._sample_rate = sample_rate
        self._done: dict[str, Done] = {}
        self._results: list[Any] = []  # tensors for the last response

    def add(self, stage: str, body: Body) -> None:
        if isinstance(body, Done):
            self._done[stage] = body
            if stage == self.chain_client.stages[0]:
                self.files = None
        elif isinstance(body, ToolCalls):
            self._results.append(triton_utils.text_tensor("tool_calls", body.json))
        elif isinstance(body, Files):
            encoded = [base64.b64encode(file) for file in body.files]
            self._results.append(pb.Tensor(f"{body.medium}_output", np.array(encoded, dtype=object)))
        elif isinstance(body, Audio) or (isinstance(body, Text) and "text_output" in self._outputs):
            self._add_chunk(body)
            self.timing.notice(time.monotonic(), isinstance(body, Text), _seconds(body, self._sample_rate))
        elif isinstance(body, TimedText):
            self._add_chunk(body)
        elif isinstance(body, RecordingInfo) and "duration" in self._outputs:
            self._results.append(pb.Tensor("duration", np.array([body.seconds], np.float64)))
            self._results.append(triton_utils.text_tensor("detected_language", body.language or ""))
        elif isinstance(body, Progress) and "progress" in self._outputs:
            self.sender.send(pb.InferenceResponse([pb.Tensor("progress", np.array([body.fraction], np.float32))]))

    @property
    def due(self) -> float:
        """When its caller needs more: at once for the first chunk, and a listener before a reader."""
        timing = self.timing
        if timing.first_audio is None and timing.first_text is not None and "code2wav" not in self.chain_client.stages:
            return timing.start + timing.seconds + TEXT_INTERVAL
        return timing.runs_dry

    @property
    def complete(self) -> bool:
        """Whether every stage that had the stream has ended it. They may do so in any order."""
        for stage in self.chain_client.stages:
            if stage not in self._done:
                return False
            if self._done[stage].last:
                break
        return True

    @property
    def reason(self) -> str:
        return max((end.reason for end in self._done.values()), key=["stop", "tool_calls", "length"].index)

    def last_response(self) -> Any:
        ends = [self._done[stage] for stage in self.chain_client.stages if stage in self._done]
        usage = next((end.usage for end in ends if end.usage), (0, 0))
        tensors = [
            triton_utils.text_tensor("finish_reason", self.reason),
            pb.Tensor("num_input_tokens", np.array(usage[:1], np.uint32)),
            pb.Tensor("num_output_tokens", np.array(usage[1:], np.uint32)),
        ]
        held_back = [tensor for chunk in self._held_back() for tensor in _tensors(chunk)]
        return pb.InferenceResponse(tensors + self._results + held_back)

    def _add_chunk(self, chunk: Chunk) -> None:
        self.sender.send(pb.InferenceResponse(_tensors(chunk)))

    def _held_back(self) -> list[Chunk]:
        return []


class UnaryCall(StreamingCall):
    """Keeps the chunks, and gives them joined in the one response."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._chunks: list[Chunk] = []

    def _add_chunk(self, chunk: Chunk) -> None:
        self._chunks.append(chunk)

    def _held_back(self) -> list[Chunk]:
        texts = [chunk for chunk in self._chunks if isinstance(chunk, Text)]
        logprobs = [each for chunk in texts for each in chunk.logprobs]
        joined: dict[str, Chunk] = {
            "text_output": Text("".join(chunk.text for chunk in texts), logprobs=logprobs),
            "audio_output": Audio(b"".join(chunk.pcm for chunk in self._chunks if isinstance(chunk, Audio))),
            "segments": TimedText(
                [each for chunk in self._chunks if isinstance(chunk, TimedText) for each in chunk.segments]
            ),
        }
        return [chunk for name, chunk in joined.items() if name in self._outputs]


def _seconds(chunk: Text | Audio, sample_rate: int) -> float:
    return len(chunk.pcm) / 2 / sample_rate if isinstance(chunk, Audio) else 0.0


def _tensors(chunk: Chunk) -> list[Any]:
    if isinstance(chunk, Text):
        text = triton_utils.text_tensor("text_output", chunk.text)
        return [text, _json_tensor("logprobs", chunk.logprobs)] if chunk.logprobs else [text]
    if isinstance(chunk, TimedText):
        return [_json_tensor("segments", chunk.segments)]
    return [pb.Tensor("audio_output", np.frombuffer(chunk.pcm, np.int16))]


def _json_tensor(name: str, value: object) -> Any:
    return triton_utils.text_tensor(name, msgspec.json.encode(value).decode())
