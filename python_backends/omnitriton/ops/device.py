"""The accelerator. Everything that is particular to CUDA, apart from the kernels, is here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from omnitriton.ops.dispatch import select_ops
from omnitriton.ops.plain import PlainOps
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.quantisation import Scheme
from omnitriton.protocol.settings import Settings

OLDEST_CARD = (8, 0)  # Ampere: the kernels need its bfloat16 tensor cores and its shared memory


@dataclass(frozen=True)
class Event:
    """Lets the host wait for a point in the device's queue."""

    event: Any

    def queue(self) -> None:
        if self.event:
            self.event.record()

    def wait(self) -> None:
        if self.event:
            self.event.synchronize()

    @property
    def reached(self) -> bool:
        return not self.event or self.event.query()


@dataclass(frozen=True)
class Copier:
    """Copies to the device beside its arithmetic."""

    stream: Any

    def copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        """It begins once the work that this thread has queued so far is done."""
        if self.stream:
            self.stream.wait_stream(torch.cuda.current_stream(target.device))
        with torch.cuda.stream(self.stream) if self.stream else nullcontext():
            target.copy_(source, non_blocking=True)

    def wait(self) -> None:
        """What this thread queues from now on follows every copy."""
        if self.stream:
            torch.cuda.current_stream(self.stream.device).wait_stream(self.stream)


class Sharding(NamedTuple):
    """This process's part in a stage's decoder."""

    rank: int = 0
    size: int = 1
    by_expert: bool = False  # each rank has some experts whole, and not a slice of every one


@dataclass(frozen=True)
class Device:
    """One rank's device, dtype and operations. It owns the memory pool that its CUDA graphs share.

    Any thread may use it, after `activate` or `use_side_stream`.
    """

    place: torch.device
    dtype: torch.dtype
    ops: PlainOps
    graphs: bool = False
    queues: bool = False  # work runs while the host goes on
    split: Sharding = Sharding()  # noqa: RUF009
    quantisation: Scheme | None = None  # of a decoder's matrices, as they load

    @classmethod
    def open(cls, settings: Settings, rank: int = 0) -> "Device":
        devices = places(settings, settings.replica)
        place = devices[rank]
        device = cls._described(settings, place, rank)
        if device.is_cuda:
            check_card(place)
        device = replace(device, ops=select_ops(place, device.dtype))
        if not device.is_cuda:
            return device
        torch.backends.cudnn.allow_tf32 = device.dtype != torch.float32  # float32 means float32
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan again for every new length
        graphs = not settings.enforce_eager and len(set(devices)) == len(devices)  # ranks on one GPU use Gloo
        return replace(device, graphs=graphs, queues=True)

    @classmethod
    def assumed(cls, settings: Settings) -> "Device":
        """Rank 0's on a machine with GPUs, which this need not be. It serves only to size a model."""
        return cls._described(settings, places(settings, 0, assumed=True)[0], 0)

    @classmethod
    def _described(cls, settings: Settings, place: torch.device, rank: int) -> "Device":
        split = Sharding(rank, settings.tensor_parallel_size, settings.enable_expert_parallel)
        default = "float32" if place.type == "cpu" else "bfloat16"
        dtype = getattr(torch, default if settings.dtype == "auto" else settings.dtype)
        scheme = None if settings.quantization == "none" else Scheme(settings.quantization)
        return cls(place, dtype, PlainOps(), split=split, quantisation=scheme)

    @property
    def is_cuda(self) -> bool:
        return self.place.type == "cuda"

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.place)

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype or self.dtype, device=self.place)

    def pinned(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        """Host memory that the device can copy to and from without the host's help."""
        return torch.zeros(shape, dtype=dtype, pin_memory=self.is_cuda)

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy that does not wait for the work that is queued, as one from ordinary memory would."""
        return tensor.pin_memory().to(self.place, non_blocking=True) if self.is_cuda else tensor

    def activate(self) -> None:
        """Makes this the calling thread's device."""
        if self.is_cuda:
            torch.cuda.set_device(self.place)

    def use_side_stream(self) -> None:
        """As `activate`, for a thread whose work the engine's steps must not wait for."""
        self.activate()
        if self.is_cuda:
            self.synchronize()
            torch.cuda.set_stream(torch.cuda.Stream(self.place))

    def synchronize(self) -> None:
        if self.is_cuda:
            torch.cuda.current_stream(self.place).synchronize()

    def signal(self, in_graphs: bool = False) -> Event:
        return Event(torch.cuda.Event(external=in_graphs) if self.is_cuda else None)

    def copier(self) -> Copier:
        return Copier(torch.cuda.Stream(self.place) if self.is_cuda else None)

    def release_unused(self) -> None:
        """Gives memory that loading or one large job needed back to the other stages on the GPU."""
        if self.is_cuda:
            torch.cuda.empty_cache()

    def held_bytes(self) -> int:
        """Of a card, by this process's tensors and graphs."""
        self.release_unused()
        return torch.cuda.memory_reserved(self.place)

    def limit(self, allowance: int) -> None:
        """From now on, all of this process's tensors run out of memory at that many bytes of a card."""
        before = torch.cuda.get_per_process_memory_fraction(self.place)
        torch.cuda.set_per_process_memory_fraction(min(before, allowance / gpu_sizes()[self.place.index]), self.place)

    @contextmanager
    def limited_to(self, allowance: int | None) -> Iterator[None]:
        """`limit`, for a while."""
        if allowance is None or not self.is_cuda:
            yield
            return
        before = torch.cuda.get_per_process_memory_fraction(self.place)
        self.limit(allowance)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(before, self.place)

    @property
    def capturing(self) -> bool:
        return self.is_cuda and torch.cuda.is_current_stream_capturing()

    def capture(self, work: Callable[[], None], compiled: bool = False) -> Callable[[], None]:
        """Returns a graph's replay of `work`. Replays must not overlap: they share scratch memory."""
        pool, stream = self._capture_pool
        stream.wait_stream(torch.cuda.current_stream(self.place))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            if not compiled:
                work()  # compiles the kernels, which cannot be done while capturing
            stream.synchronize()
            torch.cuda.empty_cache()  # or the first run's scratch memory stays beside the graph's
            graph.capture_begin(pool, capture_error_mode="thread_local")
            work()
            graph.capture_end()
        return graph.replay

    @cached_property
    def _capture_pool(self) -> tuple[Any, Any]:
        return torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.place)


def gpu_sizes() -> list[int]:
    """Each GPU's bytes."""
    return [torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count())]


def check_card(place: torch.device) -> None:
    capability = torch.cuda.get_device_capability(place)
    if capability < OLDEST_CARD:
        found, oldest = ("{}.{}".format(*each) for each in (capability, OLDEST_CARD))
        raise SetupError(
            f"{place} is a {torch.cuda.get_device_name(place)}, of compute capability {found}, and the kernels need "
            f"{oldest} or later (an A10, an L4, an RTX 30 or newer): use another card, or set device to cpu"
        )


def places(settings: Settings, replica: int, assumed: bool = False) -> list[torch.device]:
    """Of each rank in one copy of a stage. Copies take the listed devices in turn, and share them if there are few.

    With `assumed`, the machine is taken to have whichever GPUs they ask for.
    """
    name = settings.device
    ranks = settings.ranks
    if name == "auto":
        name = "cuda" if assumed or settings.devices or torch.cuda.is_available() else "cpu"
    try:
        place = torch.device(name)
    except RuntimeError:
        raise SetupError(f"device: expected auto, cpu or cuda:N, not {name!r}") from None
    if place.type != "cuda":
        return [place] * ranks
    first = place.index or 0
    listed = [*map(int, settings.devices.split(","))] if settings.devices else [*range(first, first + ranks)]
    if len(listed) < ranks:
        raise SetupError(f"devices: a stage of {ranks} ranks needs {ranks} devices, and has only {settings.devices}")
    if not assumed and max(listed) >= (count := torch.cuda.device_count()):
        usable = f"use 0 to {count - 1}" if count else "set device to cpu"
        raise SetupError(f"device: there is no cuda:{max(listed)}; this machine has {count} CUDA devices: {usable}")
    return [torch.device("cuda", listed[(replica * ranks + rank) % len(listed)]) for rank in range(ranks)]
