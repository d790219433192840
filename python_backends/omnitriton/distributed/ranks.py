"""A stage of several processes, on torch.distributed. The stage's own is rank 0, and tells the others what to do.

They hold one object each, and know nothing of streams. They die with the stage, and the stage dies with any of them.
"""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from omnitriton.distributed.processes import tied
from omnitriton.ops.device import Device, places
from omnitriton.protocol.settings import Settings

logger = logging.getLogger(__name__)

FOREVER = timedelta(days=3650)  # the others wait for a call however long the server is idle


class RankGroup:
    """Rank 0's side of the RPC. It owns the other ranks' processes, and with one rank it only calls `local`.

    One thread at a time may call it. Make it on a thread that lasts: the others are killed when that thread ends.
    """

    def __init__(self, settings: Settings, local: Any, make: Callable[..., Any], *arguments: Any) -> None:
        """Each other rank's object is `make(its device, *arguments)`. Both must be picklable."""
        self.size = settings.ranks
        self._local = local
        if self.size == 1:
            return
        self._place = places(settings, settings.replica)[0]
        self._closed = False
        # It has no name, so it leaves nothing behind. Later groups meet through it too.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        rendezvous = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        command = [sys.executable, "-m", __name__, msgspec.json.encode(settings).decode(), rendezvous]
        command = tied(command, signal.SIGKILL)
        self._others = [subprocess.Popen([*command, str(rank)]) for rank in range(1, self.size)]
        for rank, process in enumerate(self._others, 1):
            threading.Thread(target=self._watch, args=(rank, process), name="ranks", daemon=True).start()
        self._control_group = _join(settings, rendezvous, 0)
        self._send(make, arguments)
        dist.barrier(self._control_group)

    def call(self, method: str, *arguments: Any) -> Any:
        """Calls a method on every rank, and gives rank 0's result. Tensors, at any depth, go from device to device."""
        if self.size == 1:
            return getattr(self._local, method)(*arguments)
        try:
            self._send(method, tree_map_only(Tensor, lambda each: each.to("meta"), arguments))
            tree_map_only(Tensor, lambda each: dist.broadcast(each.to(self._place).contiguous(), 0), arguments)
            return getattr(self._local, method)(*arguments)
        except Exception:
            logger.exception("rank 0 left the others in the middle of an exchange, so the stage stops")
            os._exit(1)

    def notify(self, method: str, *arguments: Any) -> None:
        """Only the others call it, with no tensor. Rank 0 then takes its part in the same collectives."""
        self._send(method, arguments)

    def close(self) -> None:
        self._closed = True
        for process in self._others:
            process.kill()
            process.wait()
        dist.destroy_process_group()

    def _send(self, *message: Any) -> None:
        dist.broadcast_object_list([message], 0, self._control_group)

    def _watch(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        status = process.wait()
        if not self._closed:
            logger.error("rank %d stopped with status %d, and the stage stops with it", rank, status)
            os._exit(1)


def _join(settings: Settings, rendezvous: str, rank: int) -> Any:
    """Starts the default group, for tensors. Returns the control group, for calls."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    devices = places(settings, settings.replica)
    nccl = devices[0].type == "cuda" and len(set(devices)) == len(devices)
    store = dist.FileStore(rendezvous, len(devices))
    dist.init_process_group(
        # By device, since diffusers looks for "cpu" here before it sends sizes without the GPU.
        "cpu:gloo" + (",cuda:nccl" if nccl else ",cuda:gloo" if devices[0].type == "cuda" else ""),
        store=store,
        rank=rank,
        world_size=len(devices),
        timeout=timedelta(hours=1),
        device_id=devices[rank] if nccl else None,
    )
    return dist.new_group(backend="gloo", timeout=FOREVER)


@torch.no_grad()
def _follow(settings: Settings, rendezvous: str, rank: int) -> None:
    def receive() -> Any:
        box = [None]
        dist.broadcast_object_list(box, 0, control_group)
        return box[0]

    def receive_tensor(meta: Tensor) -> Tensor:
        tensor = device.empty(*meta.shape, dtype=meta.dtype)
        dist.broadcast(tensor, 0)
        return tensor

    device = Device.open(settings, rank)
    device.activate()
    control_group = _join(settings, rendezvous, rank)
    make, arguments = receive()
    local_object = make(device, *arguments)
    device.release_unused()
    dist.barrier(control_group)
    while True:
        method, arguments = receive()
        getattr(local_object, method)(*tree_map_only(Tensor, receive_tensor, arguments))


if __name__ == "__main__":
    _follow(msgspec.json.decode(sys.argv[1], type=Settings), sys.argv[2], int(sys.argv[3]))
