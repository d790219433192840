"""Weights that several stages hold once."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch
from safetensors.torch import save_file

from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.shared_weights import load_shared
from omnitriton.loading.weights import SavedWeights
from omnitriton.ops.device import Device
from omnitriton.ops.plain import PlainOps

HELD = []


def table(weights, rows):
    return weights.kept(weights.take("table", rows, 3))


def write(folder, value):
    save_file({"table": torch.full((5, 3), value)}, folder / "new")
    (folder / "new").rename(folder / "model.safetensors")


def load(folder):
    checkpoint = Checkpoint(str(folder))
    weights = SavedWeights(Device(torch.device("cpu"), torch.float32, PlainOps()), checkpoint.weight_files())
    HELD.append(load_shared(checkpoint, weights, table, 5))


def first_value():
    return HELD[-1][0, 0].item()


def mark(value):
    HELD[-1][0, 0] = value


def test_a_stage_that_comes_after_the_first_has_gone_joins_the_others(tmp_path):
    write(tmp_path, 1.0)
    first, second, third = (ProcessPoolExecutor(1, multiprocessing.get_context("fork")) for _ in range(3))
    with second, third:
        with first:
            for loading in [stage.submit(load, tmp_path) for stage in (first, second)]:
                loading.result()
            first.submit(mark, 7).result()
        assert second.submit(first_value).result() == 7
        third.submit(load, tmp_path).result()
        third.submit(mark, 9).result()
        assert second.submit(first_value).result() == 9


def test_weights_that_were_replaced_on_disk_leave_those_in_use_alone(tmp_path):
    for value in 1.0, 2.0:
        write(tmp_path, value)
        load(tmp_path)
    assert [each[0, 0].item() for each in HELD[-2:]] == [1, 2]
