"""Blocks that take turns in a device's memory give what resident ones do."""

import copy

import pytest
import torch
from torch import nn

from omnitriton.ops.device import Device
from omnitriton.protocol.settings import Settings
from omnitriton.stages.diffusion.block_streaming import block_bytes, stream_blocks

DEVICE = Device.open(Settings(dtype="float32"))


def streamed_and_plain(resident):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(8, 8 + 40 * (at % 2)), nn.Tanh(), nn.LazyLinear(8)) for at in range(7)]
    model = nn.Sequential(*blocks)
    model(torch.zeros(8))
    plain = copy.deepcopy(model).to(DEVICE.place)
    room = sum(map(block_bytes, blocks[:resident]))
    left = stream_blocks(model, blocks, DEVICE, room)
    return model, plain, room - left


@pytest.mark.parametrize("resident", [0, 2, 5, 6, 7])
@torch.no_grad()
def test_every_pass_is_exact_and_the_rest_of_the_blocks_share_two_slots(resident):
    model, plain, used = streamed_and_plain(resident)
    for x in torch.randn(3, 8, device=DEVICE.place):
        assert model(x).equal(plain(x))
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in model.parameters()}
    assert used <= sum(map(block_bytes, plain[:resident]))
    assert sum(storages.values()) <= used + 2 * block_bytes(plain[1])


@torch.no_grad()
def test_blocks_may_be_skipped_as_a_step_cache_does_and_a_pass_may_fail():
    model, plain, _ = streamed_and_plain(0)
    x = torch.randn(8, device=DEVICE.place)
    with pytest.raises(RuntimeError):
        model[2](x[:3])
    for at in (0, 1, 6, 0, 4, 4, 2):
        assert model[at](x).equal(plain[at](x))
