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
import torch.distributed as dist

from omnitriton.layers.device import Device, places
from omnitriton.processes import tied
from omnitriton.settings import Settings

logger = logging.getLogger(__name__)

FOREVER = timedelta(days=3650)  # the others wait for orders however long the server is idle


class Team:
    """Rank 0's side. Make it on a thread that lasts: the others are killed when that thread ends."""

    def __init__(self, settings: Settings, make: Callable[..., Any], *arguments: Any) -> None:
        """Each other rank calls `make(its device, *arguments)`. Both must be picklable."""
        self._closed = False
        # It has no name, so it leaves nothing behind. Later groups meet through it too.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        meeting = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        command = [sys.executable, "-m", __name__, msgspec.json.encode(settings).decode(), meeting]
        command = tied(command, signal.SIGKILL)
        self._others = [subprocess.Popen([*command, str(rank)]) for rank in range(1, settings.ranks)]
        for rank, process in enumerate(self._others, 1):
            threading.Thread(target=self._watch, args=(rank, process), name="ranks", daemon=True).start()
        self._orders = _join(settings, meeting, 0)
        self._send(make, arguments)
        dist.barrier(self._orders)

    def tell(self, method: str, *arguments: Any) -> None:
        """The others call this method of their object. Rank 0 then takes its part in the same collectives."""
        self._send(method, arguments)

    def close(self) -> None:
        self._closed = True
        for process in self._others:
            process.kill()
            process.wait()
        dist.destroy_process_group()

    def _send(self, *order: Any) -> None:
        dist.broadcast_object_list([order], 0, self._orders)

    def _watch(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        status = process.wait()
        if not self._closed:
            logger.error("rank %d stopped with status %d, and the stage stops with it", rank, status)
            os._exit(1)


def _join(settings: Settings, meeting: str, rank: int) -> Any:
    """Starts the default group, for tensors. Returns the one for orders."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    team = places(settings, settings.replica)
    nccl = team[0].type == "cuda" and len(set(team)) == len(team)
    store = dist.FileStore(meeting, len(team))
    dist.init_process_group(
        # By device, since diffusers looks for "cpu" here before it sends sizes without the GPU.
        "cpu:gloo" + (",cuda:nccl" if nccl else ",cuda:gloo" if team[0].type == "cuda" else ""),
        store=store,
        rank=rank,
        world_size=len(team),
        timeout=timedelta(hours=1),
        device_id=team[rank] if nccl else None,
    )
    return dist.new_group(backend="gloo", timeout=FOREVER)


def _follow(settings: Settings, meeting: str, rank: int) -> None:
    def receive() -> Any:
        box = [None]
        dist.broadcast_object_list(box, 0, orders)
        return box[0]

    (device := Device.open(settings, rank)).activate()
    orders = _join(settings, meeting, rank)
    make, arguments = receive()
    own = make(device, *arguments)
    dist.barrier(orders)
    while True:
        method, arguments = receive()
        getattr(own, method)(*arguments)


if __name__ == "__main__":
    _follow(msgspec.json.decode(sys.argv[1], type=Settings), sys.argv[2], int(sys.argv[3]))
