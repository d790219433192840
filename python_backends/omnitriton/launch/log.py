"""Triton's output, on its way to ours. While the server starts it is held back, since one line may say it all."""

import os
import re
import sys
import threading
from collections import deque

from omnitriton.protocol.errors import SetupError

CAUSE = re.compile(rb"\b(?:SetupError|OutOfMemoryError): (.+?)(?:\\n|$)")  # a quoted log line escapes its line ends
ABOUT_NO_GPU = re.compile(  # what Triton itself says on a machine that has none
    rb"Error: Failed to initialize NVML"
    rb"|[EW]\d{4} [\d:.]+ +\d+ (pinned_memory_manager\.cc|cuda_memory_manager\.cc"
    rb"|\w+\.cc:\d+\] .?(CudaDriverHelper has not|unable to create stream for|DCGM unable to start))"
)


class Log:
    """Owns the pipe that Triton writes to, and a thread that reads it. The supervisor calls in from the main thread."""

    def __init__(self, has_gpu: bool = True) -> None:
        self._has_gpu = has_gpu
        self._source, sink = os.pipe()
        self.sink = os.fdopen(sink, "wb")
        self._held: deque[bytes] | None = deque(maxlen=2000)
        self._cause: str | None = None
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._relay, name="log", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Raises what a model gave as its reason for not loading."""
        if self._cause:
            raise SetupError(self._cause)

    def release(self) -> None:
        with self._lock:
            _show(b"".join(self._held or ()))
            self._held = None

    def close(self) -> None:
        """After the server has ended."""
        self.sink.close()
        self._thread.join(5)
        if not self._cause:
            self.release()

    def _relay(self) -> None:
        with os.fdopen(self._source, "rb") as source:
            for line in source:
                if not self._has_gpu and ABOUT_NO_GPU.match(line):
                    continue
                with self._lock:
                    if self._held is None:
                        _show(line)
                        continue
                    self._held.append(line)
                    if not self._cause and (found := CAUSE.search(line)):
                        self._cause = found[1].decode(errors="replace").strip()


def _show(text: bytes) -> None:
    print(text.decode(errors="replace"), end="", file=sys.stderr, flush=True)
