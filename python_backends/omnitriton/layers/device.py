"""The accelerator. Everything that is particular to CUDA, apart from the kernels, is here."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from omnitriton.errors import SetupError
from omnitriton.layers.plain import PackedOps, PlainOps
from omnitriton.settings import Settings


@dataclass(frozen=True)
class Signal:
    """Lets the host wait for a point in the device's queue."""

    event: Any

    def queue(self) -> None:
        if self.event:
            self.event.record()

    def wait(self) -> None:
        if self.event:
            self.event.synchronize()


@dataclass(frozen=True)
class Device:
    place: torch.device
    dtype: torch.dtype
    ops: PlainOps
    graphs: bool = False
    queues: bool = False  # work runs while the host goes on

    @classmethod
    def open(cls, settings: Settings) -> "Device":
        place = _place(settings.device)
        default = "float32" if place.type == "cpu" else "bfloat16"
        dtype = getattr(torch, default if settings.dtype == "auto" else settings.dtype)
        if place.type == "cuda":
            from omnitriton.layers.fused import FusedOps

            torch.backends.cudnn.allow_tf32 = dtype != torch.float32  # float32 means float32
            torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan again for every new length
            return cls(place, dtype, FusedOps(), graphs=not settings.enforce_eager, queues=True)
        packed = place.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available()
        return cls(place, dtype, PackedOps() if packed else PlainOps())

    @property
    def is_cuda(self) -> bool:
        return self.place.type == "cuda"

    @property
    def memory(self) -> int | None:
        """All of the card's bytes, free or not. None where the stages use the host's memory."""
        return torch.cuda.get_device_properties(self.place).total_memory if self.is_cuda else None

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.place)

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype or self.dtype, device=self.place)

    def staging(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        """Host memory that the device can copy to and from without the host's help."""
        return torch.zeros(shape, dtype=dtype, pin_memory=self.is_cuda)

    def activate(self) -> None:
        """Makes this the calling thread's device."""
        if self.is_cuda:
            torch.cuda.set_device(self.place)

    def step_aside(self) -> None:
        """As `activate`, for a thread whose work the engine's steps must not wait for."""
        self.activate()
        if self.is_cuda:
            self.synchronize()
            torch.cuda.set_stream(torch.cuda.Stream(self.place))

    def synchronize(self) -> None:
        if self.is_cuda:
            torch.cuda.current_stream(self.place).synchronize()

    def signal(self, in_graphs: bool = False) -> "Signal":
        return Signal(torch.cuda.Event(external=in_graphs) if self.is_cuda else None)

    def release_unused(self) -> None:
        """Gives memory that loading or one large job needed back to the other stages on the card."""
        if self.is_cuda:
            torch.cuda.empty_cache()

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Runs `work`, and returns a graph's replay of it. Replays must not overlap: they share scratch memory."""
        pool, stream = self._recording
        stream.wait_stream(torch.cuda.current_stream(self.place))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            work()  # compiles the kernels, which cannot be done while recording
            stream.synchronize()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            work()
            graph.capture_end()
        return graph.replay

    @cached_property
    def _recording(self) -> tuple[Any, Any]:
        return torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.place)


def _place(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        place = torch.device(name)
    except RuntimeError:
        raise SetupError(f"device: expected auto, cpu or cuda:N, not {name!r}") from None
    if place.type != "cuda":
        return place
    if (place.index or 0) >= torch.cuda.device_count():
        raise SetupError(f"device: there is no {name}; this machine has {torch.cuda.device_count()} CUDA devices")
    return torch.device("cuda", place.index or 0)
