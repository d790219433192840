"""How to run a matrix product or a convolution: as the tuner found best on an H100, or else by rules of thumb."""

import json
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from omnitriton.kernels.launch import AFTER_WAIT, AT_ONCE, block, overlaps, shared_memory
from omnitriton.kernels.operands import Conv, Epilogue, Linear

TUNED_FILE = Path(__file__).with_name("plans_h100.json")
TUNED_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 384, 512)
WIDE = 16_384  # outputs
LONGEST_AXIS = 65_535  # of a grid, after its first


class Plan(NamedTuple):
    kernel: Literal["resident", "tiled", "library"]
    rows: int = 0  # of a block
    columns: int = 0
    depth: int = 0
    warps: int = 4
    stages: int = 1
    pdl: int = AT_ONCE
    split: int = 1  # parts of the inner axis; only for a plain product that is added to something
    ahead: int = 2048  # of each row of weights, what a tiled product asks L2 for. All of a large one's would not fit

    def grid(self, m: int, n: int) -> tuple[int, int, int]:
        return -(-m // self.rows), -(-n // self.columns), self.split

    @property
    def blocks(self) -> tuple[int, int, int]:
        return self.rows, self.columns, self.depth

    @property
    def launch(self) -> dict[str, int]:
        return {"warps": self.warps, "stages": self.stages, "pdl": self.pdl}


def key(m: int, n: int, k: int, epilogue: Epilogue) -> str:
    return f"{n}x{k} {'add' if epilogue == 'add' else 'norm'} {m}"


@cache
def tuned() -> dict[str, Plan]:
    return {name: Plan(*values) for name, values in json.loads(TUNED_FILE.read_text()).items()}


def conv_key(m: int, n: int, taps: int, c: int) -> str:
    return f"{n}x{taps}x{c} conv 2^{(m - 1).bit_length()}"


def unit_key(m: int, c: int) -> str:
    return f"{c} unit 2^{(m - 1).bit_length()}"


def _look_up(x: torch.Tensor, name: str) -> Plan | None:
    like_h100 = overlaps(x.device) and shared_memory(x.device) > 200_000
    return tuned().get(name) if like_h100 and x.element_size() == 2 else None


def choose(x: torch.Tensor, layer: Linear, epilogue: Epilogue) -> Plan:
    m = len(x)
    (n, k) = layer.weight.shape
    if m > TUNED_ROWS[-1]:
        return Plan("library")
    found = _look_up(x, key(next(rows for rows in TUNED_ROWS if rows >= m), n, k, epilogue))
    if found and (found.split == 1 or (layer.bias is None and layer.eps is None)):
        return found
    return by_rule(m, n, k, x.element_size(), shared_memory(x.device))


def choose_conv(x: torch.Tensor, layer: Conv) -> Plan:
    n, taps, c = layer.weight.shape
    return _look_up(x, conv_key(len(x), n, taps, c)) or conv_by_rule(len(x), n, taps, c)


def choose_unit(x: torch.Tensor) -> Plan | None:
    """None unless one kernel was found to be quicker than two."""
    plan = _look_up(x, unit_key(*x.shape))
    return plan if plan and plan.kernel == "tiled" else None


def conv_by_rule(m: int, n: int, taps: int, c: int) -> Plan:
    whole = max(32, min(c & -c, 256))  # the largest block that divides the channels
    if n == 1:
        return Plan("tiled", 128, 16, min(whole, 64), 4, 3, AFTER_WAIT)
    if m * n >= 132 * 128 * 96:
        return Plan("tiled", 128, 64 if taps == 1 and c < 768 else 128, min(whole, 64), 4, 3, AFTER_WAIT)
    if m * n >= 100 * 64 * 32:
        return Plan("tiled", 64, 64, min(whole, 64), 4, 5, AFTER_WAIT)
    return Plan("tiled", 16, 16, whole, 2, 5, AFTER_WAIT)


def by_rule(m: int, n: int, k: int, element_size: int, shared_bytes: int) -> Plan:
    if m > 128 or k > 8192:  # such a row would not fit a program's registers
        return Plan("library")
    if m == 1:
        fewest = 1 << ((n - 1) // LONGEST_AXIS).bit_length()
        best = 8 if n * k >= 1 << 23 and k <= 2048 else 4 if k <= 3072 else 2
        return Plan("resident", 1, max(best, fewest), block(k), warps=max(4, fewest))
    if m <= 8 and k > 2048 and n >= WIDE:  # so many narrow programs, each reading all the input, take thrice as long
        return Plan("library")
    columns = 16 if k <= 2048 else 8
    whole = max(block(k), 128)
    if m <= 8 and (8 + columns) * whole * element_size <= shared_bytes:
        return Plan("resident", 8, columns, whole, warps=8)
    rows = 16 if m <= 16 else 32 if m <= 64 else 64
    depth = block(k, 256 // element_size)
    return Plan("tiled", rows, 64 if n >= 4096 else 32, depth, stages=3)
