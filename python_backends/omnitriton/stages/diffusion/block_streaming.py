"""A DiT's blocks on a card that cannot hold them all. Some wait on the host, and arrive while others run."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, nn

from omnitriton.loading.memory import STREAMING_SLOTS
from omnitriton.ops.device import Device

ALIGNMENT = 256  # bytes


def block_bytes(block: nn.Module) -> int:
    return sum(map(_aligned, block.parameters()))


def stream_blocks(model: nn.Module, blocks: Sequence[nn.Module], device: Device, room: int) -> int:
    """Puts `model` on the device, but for those of its `blocks` that do not fit in `room` bytes. Returns what is left.

    Those are spread evenly, so that each one's copy has the others' arithmetic to hide behind.
    """
    sizes = [*map(block_bytes, blocks)]
    for count in range(len(blocks) + 1):
        chosen = [(2 * at + 1) * len(blocks) // (2 * count) for at in range(count)]
        resident = sum(sizes) - sum(sizes[at] for at in chosen)
        if resident <= room:
            break
    for first in range(min(STREAMING_SLOTS, len(chosen))):
        _Slot([blocks[at] for at in chosen[first::STREAMING_SLOTS]], device)
    model.to(device.place)
    return room - resident


class _Slot:
    """Owns some memory of the device, and the host's copies of the blocks that take turns in it.

    Their parameters all point into that memory. Whichever thread runs the blocks runs its hooks, one at a time.
    """

    def __init__(self, blocks: Sequence[nn.Module], device: Device) -> None:
        self._memory = device.empty(max(map(block_bytes, blocks)), dtype=torch.uint8)
        self._copier = device.copier()
        self._holder: int | None = None
        self._saved = [self._adopt(block, device) for block in blocks]
        for index, block in enumerate(blocks):
            block.register_forward_pre_hook(partial(self._arrive, index))
            block.register_forward_hook(partial(self._leave, index))

    def _adopt(self, block: nn.Module, device: Device) -> Tensor:
        saved = device.pinned(block_bytes(block), dtype=torch.uint8)
        parameters = list(block.parameters())
        starts = accumulate(map(_aligned, parameters), initial=0)
        for parameter, start in zip(parameters, starts, strict=False):
            _view(saved, start, parameter).copy_(parameter.detach())
            parameter.data = _view(self._memory, start, parameter)
        return saved

    def _arrive(self, index: int, *_: object) -> None:
        self._fetch(index)  # it is on its way already, unless blocks were skipped or a pass failed
        self._copier.wait()

    def _leave(self, index: int, *_: object) -> None:
        self._fetch((index + 1) % len(self._saved))

    def _fetch(self, index: int) -> None:
        if self._holder != index:
            saved = self._saved[index]
            self._copier.copy(saved, self._memory[: len(saved)])
            self._holder = index


def _aligned(parameter: Tensor) -> int:
    return parameter.nbytes + -parameter.nbytes % ALIGNMENT


def _view(memory: Tensor, start: int, like: Tensor) -> Tensor:
    return memory[start : start + like.nbytes].view(like.dtype).view(like.shape)
