"""Times the ways to run each published matrix shape, and writes the best to kernels/plans_h100.json.

    python -m tools.tune [FILE]

Each way is timed as a graph of dependent launches over weights that do not fit the L2 cache, as in a real step.
"""

import itertools
import json
import multiprocessing
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import triton

from omnitriton.kernels import linear, plans
from omnitriton.kernels.launch import AFTER_WAIT, AT_ONCE, block
from omnitriton.kernels.operands import Epilogue, Linear
from omnitriton.kernels.plans import Plan
from omnitriton.layers.plain import PlainOps

Shape = tuple[int, int, Epilogue]
SHAPES: list[Shape] = [
    *[(5120, 2048, "store"), (2048, 4096, "add"), (128, 2048, "logits")],  # Qwen3-Omni's thinker
    *[(2560, 1024, "store"), (129, 1024, "logits"), (3072, 1024, "store")],  # its talker and its codec
    *[(4096, 1024, "store"), (1024, 2048, "add"), (6144, 1024, "swiglu"), (1024, 3072, "add")],  # the code predictor
    *[(2048, 1024, "logits"), (1024, 1024, "add")],
    *[(4096, 2048, "store"), (2048, 2048, "add"), (12288, 2048, "swiglu"), (2048, 6144, "add")],  # Qwen3-TTS 1.7B
]
LAUNCHES = 24


def candidates(m: int, n: int, k: int, epilogue: Epilogue) -> Iterator[Plan]:
    yield plans.by_rule(m, n, k, 2, 200_000)
    whole = block(k)
    if m <= 2:
        for columns, warps, pdl in itertools.product((2, 4, 8, 16), (2, 4, 8), (AFTER_WAIT, AT_ONCE)):
            if 32 <= columns * whole // (32 * warps) <= 128:
                yield Plan("resident", 1, columns, whole, warps, pdl=pdl)
    if 2 <= m <= 16:
        for columns, pdl in itertools.product((8, 16, 32), (AFTER_WAIT, AT_ONCE)):
            if (8 + columns) * whole <= 100_000:
                yield Plan("resident", 8, columns, whole, 8, pdl=pdl)
    if m >= 128:
        yield Plan("library")
    splits = (1, 2, 4, 8) if epilogue == "add" else (1,)
    for rows, columns, split in itertools.product((16, 32, 64, 128), (16, 32, 64, 128), splits) if m >= 4 else ():
        programs = triton.cdiv(m, rows) * triton.cdiv(n, columns) * split
        if rows > max(m, 16) or rows * 4 < m or programs > 400 or (programs < 64 and (columns > 16 or n > 256)):
            continue
        depth = 256 if rows + columns <= 32 and k // split % 256 == 0 else 128 if rows + columns <= 128 else 64
        for norm_first in (False,) if epilogue == "add" else (True,) if rows > 16 else (False, True):
            yield Plan("tiled", rows, columns, depth, 4, 4 if programs > 132 else 5, AT_ONCE, split, norm_first)


def operands(m: int, shape: Shape, copies: int) -> tuple[torch.Tensor, list[Linear], torch.Tensor | None]:
    n, k, epilogue = shape
    x, weights, y = (
        torch.randn(size, device="cuda", dtype=torch.bfloat16) for size in ((m, k), (copies, n, k), (m, n))
    )
    adds = epilogue == "add"
    return x, [Linear(weight, None, None if adds else 1e-6) for weight in weights], y if adds else None


def run(plan: Plan, x: torch.Tensor, layer: Linear, epilogue: Epilogue, into: torch.Tensor | None) -> torch.Tensor:
    if plan.kernel == "library":
        return PlainOps().linear(x, layer, epilogue, into)
    return linear.linear(x, layer, epilogue, into, plan)


def compile_one(job: tuple[Shape, Plan]) -> None:
    x, (layer,), into = operands(16, job[0], 1)
    run(job[1], x, layer, job[0][2], into)


def best(m: int, shape: Shape) -> tuple[Plan, list[float]]:
    """The fastest plan, and the microseconds of it and of the rule of thumb."""
    (x, layers, into), times = operands(m, shape, LAUNCHES), {}
    for plan in dict.fromkeys(candidates(m, *shape)):
        run(plan, x, layers[0], shape[2], into)
        graph, start, end = torch.cuda.CUDAGraph(), torch.cuda.Event(True), torch.cuda.Event(True)
        graph.capture_begin()
        for layer in layers:
            run(plan, x, layer, shape[2], into)
        graph.capture_end()
        graph.replay()
        start.record()
        for _ in range(5):
            graph.replay()
        end.record()
        end.synchronize()
        times[plan] = start.elapsed_time(end) * 1e3 / (5 * LAUNCHES)
    return min(times, key=times.__getitem__), [min(times.values()), next(iter(times.values()))]


def main(target: Path) -> None:
    jobs = {(shape, plan) for shape in SHAPES for m in plans.TUNED_ROWS for plan in candidates(m, *shape)}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_one, jobs, chunksize=4))
    lines = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for shape in SHAPES:
            found = {m: best(m, shape) for m in plans.TUNED_ROWS}
            lines += [f'  "{plans.key(m, *shape)}": {json.dumps(plan)}' for m, (plan, _) in found.items()]
            print(*shape, *(f"{m}: {us[0]:.1f}/{us[1]:.1f}" for m, (_, us) in found.items()), flush=True)
    target.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else plans.TUNED_FILE)
