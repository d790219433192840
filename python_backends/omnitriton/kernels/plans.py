"""How to run a matrix product: as `tools/tune.py` found best on an H100, or else by rules of thumb."""

import json
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from omnitriton.kernels.launch import AT_ONCE, block, overlaps, shared_memory
from omnitriton.kernels.operands import Epilogue, Linear

TUNED_FILE = Path(__file__).with_name("plans_h100.json")
TUNED_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Plan(NamedTuple):
    kernel: Literal["resident", "tiled", "library"]
    rows: int = 0  # of a block
    columns: int = 0
    depth: int = 0
    warps: int = 4
    stages: int = 1
    pdl: int = AT_ONCE
    split: int = 1  # parts of the inner axis; only for a plain product that is added to something
    norm_first: bool = False  # in a kernel of its own, which is cheaper than many blocks each summing the squares

    @property
    def launch(self) -> dict[str, int]:
        return {"warps": self.warps, "stages": self.stages, "pdl": self.pdl}


def key(m: int, n: int, k: int, epilogue: Epilogue) -> str:
    return f"{n}x{k} {'add' if epilogue == 'add' else 'norm'} {m}"


@cache
def _tuned() -> dict[str, Plan]:
    return {name: Plan(*values) for name, values in json.loads(TUNED_FILE.read_text()).items()}


def choose(x: torch.Tensor, layer: Linear, epilogue: Epilogue) -> Plan:
    m, (n, k), size = len(x), layer.weight.shape, x.element_size()
    if m > TUNED_ROWS[-1]:
        return Plan("library")
    if size == 2 and layer.bias is None and overlaps(x.device) and shared_memory(x.device) > 200_000:
        rows = next(rows for rows in TUNED_ROWS if rows >= m)
        if plan := _tuned().get(key(rows, n, k, epilogue)):
            return plan
    return by_rule(m, n, k, size, shared_memory(x.device))


def by_rule(m: int, n: int, k: int, element_size: int, shared_bytes: int) -> Plan:
    if m == 1:
        return Plan("resident", 1, 8 if n * k >= 1 << 23 and k <= 2048 else 4 if k <= 3072 else 2, block(k))
    columns, whole = 16 if k <= 2048 else 8, max(block(k), 128)
    if m <= 8 and (8 + columns) * whole * element_size <= shared_bytes:
        return Plan("resident", 8, columns, whole, warps=8)
    rows, depth = 16 if m <= 16 else 32 if m <= 64 else 64, block(k, 256 // element_size)
    return Plan("tiled", rows, 64 if n >= 4096 else 32, depth, stages=3, norm_first=m > 16)
