"""Times the ways to run each published matrix and convolution shape, and writes the best to kernels/plans_h100.json.

    python -m tools.tuning.tune [FILE [WORD]]

Each way is timed as a graph of dependent launches over weights that do not fit the L2 cache, as in a real step.
With WORD, only the keys that hold it are measured again.
"""

import itertools
import json
import multiprocessing
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import triton

from omnitriton.kernels import conv, linear, plans
from omnitriton.kernels.launch import AFTER_WAIT, AT_ONCE, block
from omnitriton.kernels.operands import Conv, Epilogue, Linear
from omnitriton.kernels.plans import Plan
from omnitriton.ops.fused import FusedOps
from omnitriton.ops.plain import PlainOps

Shape = tuple[int, int, Epilogue]
SHAPES: list[Shape] = [
    *[(5120, 2048, "store"), (2048, 4096, "add"), (128, 2048, "logits")],  # Qwen3-Omni's thinker
    *[(2560, 1024, "store"), (129, 1024, "logits"), (3072, 1024, "store")],  # its talker and its codec
    *[(4096, 1024, "store"), (1024, 2048, "add"), (6144, 1024, "swiglu"), (1024, 3072, "add")],  # the code predictor
    *[(2048, 1024, "logits"), (1024, 1024, "add")],
    *[(4096, 2048, "store"), (2048, 2048, "add"), (12288, 2048, "swiglu"), (2048, 6144, "add")],  # Qwen3-TTS 1.7B
]
SHAPES += [(3072, 512, "store"), (512, 1024, "add"), (2048, 512, "swiglu")]  # its codec
SHAPES += [(2560, 2048, "store"), (8192, 1024, "swiglu"), (1024, 4096, "add")]  # VoxCPM2, and its DiT
SHAPES += [(6144, 2560, "store"), (2560, 4096, "add"), (19456, 2560, "swiglu"), (2560, 9728, "add")]  # Fish Speech
SHAPES += [(6144, 3072, "store"), (3072, 4096, "add"), (18432, 3072, "swiglu"), (3072, 9216, "add")]  # Voxtral
# Outputs, taps, inputs, and rows a frame.
CONVS = [
    (2048, 1, 1024, 1),
    (1024, 7, 1024, 2),
    (4096, 1, 1024, 2),
    (1024, 1, 4096, 2),
    (1536, 7, 1024, 4),
    (1, 7, 96, 1920),
]
for inputs, stride, rate in ((1536, 8, 4), (768, 5, 32), (384, 4, 160), (192, 3, 640)):
    CONVS += [
        (inputs // 2 * stride, 2, inputs, rate),
        *((inputs // 2, taps, inputs // 2, rate * stride) for taps in (7, 1)),
    ]
UNITS = [(192, 640), (96, 1920)]  # a residual unit's channels, and its rows a frame
LAUNCHES = 24
MULTIPROCESSORS = 132


class Case(NamedTuple):
    key: str
    plans: list[Plan]  # the first is the rule of thumb
    build: Callable[[int], Callable[[Plan], None]]  # makes operands, and a function that does that many launches


def candidates(m: int, n: int, k: int, epilogue: Epilogue) -> Iterator[Plan]:
    yield plans.by_rule(m, n, k, 2, 200_000)
    whole = block(k)
    if m <= 2:
        for columns, warps, pdl in itertools.product((2, 4, 8, 16), (2, 4, 8), (AFTER_WAIT, AT_ONCE)):
            if 32 <= columns * whole // (32 * warps) <= 128:
                yield Plan("resident", 1, columns, whole, warps, pdl=pdl)
    if 2 <= m <= 16:
        for columns, warps, pdl in itertools.product((8, 16, 32), (4, 8, 16), (AFTER_WAIT, AT_ONCE)):
            if (8 + columns) * k <= 100_000 and 16 <= (8 + columns) * k // (64 * warps) <= 170:  # registers
                yield Plan("resident", 8, columns, whole, warps, pdl=pdl)
    is_large = n * k >= 1 << 23
    if m >= 128 or is_large:
        yield Plan("library")
    if is_large and 2 <= m <= 8:
        yield from streaming_candidates(n, k, epilogue)
    splits = (1, 2, 4, 8) if epilogue == "add" else (1,)
    for rows, columns, split in itertools.product((16, 32, 64, 128), (16, 32, 64, 128), splits) if m >= 4 else ():
        programs = triton.cdiv(m, rows) * triton.cdiv(n, columns) * split
        if (
            rows > max(m, 16)
            or rows * 4 < m
            or programs > max(400, 1.2 * m)
            or (programs < 64 and (columns > 16 or n > 256))
        ):
            continue
        usual = 256 if rows + columns <= 32 and k // split % 256 == 0 else 128 if rows + columns <= 128 else 64
        depths = (usual, 2 * usual) if rows == 16 and is_large else (usual,)
        aheads = (2048, 256) if is_large else (2048,)
        for depth, stages, pdl, ahead in itertools.product(depths, (3, 5), (AFTER_WAIT, AT_ONCE), aheads):
            whole_blocks = split == 1 or k % (split * depth) == 0  # or a part's last would reach into the next part
            if whole_blocks and 2 * (rows + columns) * depth * stages <= 220_000:
                yield Plan("tiled", rows, columns, depth, 4, stages, pdl, split, ahead)


def streaming_candidates(n: int, k: int, epilogue: Epilogue) -> Iterator[Plan]:
    """For a few rows and a large matrix: all programs run at once, and L2 is asked for the start of each row."""
    splits = (1, 2, 3, 4, 6, 8) if epilogue == "add" else (1,)
    for columns, split, depth, stages in itertools.product((16, 32, 64, 128), splits, (128, 256, 512), (3, 4, 6)):
        programs = triton.cdiv(n, columns) * split
        shared = triton.cdiv(programs, MULTIPROCESSORS) * 2 * (16 + columns) * depth * stages
        fits = 90 <= programs <= 600 and 90_000 <= shared <= 220_000
        if fits and k % (split * depth) == 0 and (split == 1 or columns >= 64):
            for megabytes in (8, 20):
                ahead = megabytes * 2**20 // (2 * n * split) // 64 * 64
                yield Plan("tiled", 16, columns, depth, 4, stages, AT_ONCE, split, ahead)


def conv_candidates(m: int, n: int, taps: int, c: int) -> Iterator[Plan]:
    yield plans.conv_by_rule(m, n, taps, c)
    for rows, columns in itertools.product((16, 64, 128, 256), (16, 32, 64, 128, 256)):
        programs = triton.cdiv(m, rows) * triton.cdiv(n, columns)
        area = rows * columns
        if rows > max(m, 16) or columns > block(n) or area > 1 << 15 or (programs < 48 and area > 256):
            continue
        if programs > 2000 and area < min(8192, 128 * block(n)):
            continue
        depth = min(c & -c, 256 if area <= 512 else 128 if area <= 2048 else 64)
        for warps, stages in ((8, 3), (8, 4)) if area > 1 << 14 else ((4, 3), (8, 4)) if area > 1 << 12 else ((4, 5),):
            yield Plan("tiled", rows, columns, depth, warps, stages, AFTER_WAIT)


def unit_candidates(m: int) -> Iterator[Plan]:
    yield Plan("library")  # two convolutions
    for rows, warps in ((16, 4), (32, 4), (64, 4), (128, 4), (128, 8), (256, 8)):
        if 16 <= m // rows <= 40 * rows:
            yield from (Plan("tiled", rows, warps=warps, stages=stages, pdl=AFTER_WAIT) for stages in (2, 3, 4))


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def products(m: int, n: int, k: int, epilogue: Epilogue, launches: int) -> Callable[[Plan], None]:
    x = random(m, k)
    into = random(m, n) if epilogue == "add" else None
    layers = [Linear(weight, None, None if epilogue == "add" else 1e-6) for weight in random(launches, n, k)]

    def run(plan: Plan) -> None:
        for layer in layers:
            if plan.kernel == "library":
                PlainOps.linear(FusedOps(), x, layer, epilogue, into)
            else:
                linear.linear(x, layer, epilogue, into, plan)

    return run


def frame_rows(frames: int) -> torch.Tensor:
    rows = [(at // 16, at % 16, 99, at % 16 == 15) for at in range(frames)]
    return torch.tensor(rows, dtype=torch.int32, device="cuda")


def residual_units(frames: int, c: int, rate: int, launches: int) -> Callable[[Plan], None]:
    x, residual = random(2, frames * rate, c)
    rows = frame_rows(frames)

    def layer(taps: int) -> Conv:
        return Conv(
            random(c, taps, c), random(c).float(), random(frames, 3 * (taps - 1), c), 3, 0, random(2, c).float()
        )

    units = [(layer(7), layer(1)) for _ in range(launches)]

    def run(plan: Plan) -> None:
        for wide, mix in units:
            if plan.kernel == "library":
                PlainOps.residual_unit(FusedOps(), x, wide, mix, rows, residual)
            else:
                conv.residual_unit(x, wide, mix, rows, residual, plan)

    return run


def convolutions(frames: int, n: int, taps: int, c: int, rate: int, launches: int) -> Callable[[Plan], None]:
    x = random(frames * rate, c)
    state = random(frames, taps - 1, c)
    rows = frame_rows(frames)
    snake = random(2, n).float() if n > 1 else None
    kept = random(len(x), n) if taps < 7 else None
    layers = [Conv(weight, random(n).float(), state, snake=snake) for weight in random(launches, n, taps, c)]

    def run(plan: Plan) -> None:
        for layer in layers:
            conv.conv(x, layer, rows, kept if taps == 1 else None, kept, plan)

    return run


def product_cases(shapes: Iterable[Shape], rows: Iterable[int]) -> Iterator[Case]:
    for shape, m in itertools.product(shapes, rows):
        yield Case(plans.key(m, *shape), [*dict.fromkeys(candidates(m, *shape))], partial(products, m, *shape))


def cases() -> Iterator[Case]:
    yield from product_cases(SHAPES, plans.TUNED_ROWS)
    for (*shape, rate), frames in itertools.product(CONVS, (1 << bit for bit in range(9))):
        ways = [*dict.fromkeys(conv_candidates(frames * rate, *shape))]
        yield Case(plans.conv_key(frames * rate, *shape), ways, partial(convolutions, frames, *shape, rate))
    for (c, rate), frames in itertools.product(UNITS, (1 << bit for bit in range(9))):
        ways = [*unit_candidates(frames * rate)]
        yield Case(plans.unit_key(frames * rate, c), ways, partial(residual_units, frames, c, rate))


def compile_one(job: tuple[Case, Plan]) -> None:
    job[0].build(1)(job[1])


def compile_all(pool: ProcessPoolExecutor, wanted: Iterable[Case]) -> None:
    jobs = {(case.key.rpartition(" ")[0], plan): (case, plan) for case in wanted for plan in case.plans}
    list(pool.map(compile_one, jobs.values(), chunksize=4))


def replay_microseconds(work: Callable[[], object]) -> float:
    """Its kernels must have been compiled."""
    graph = torch.cuda.CUDAGraph()
    start = torch.cuda.Event(True)
    end = torch.cuda.Event(True)
    graph.capture_begin()
    work()
    graph.capture_end()
    graph.replay()
    start.record()
    for _ in range(5):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / 5


def microseconds(case: Case) -> dict[Plan, float]:
    run = case.build(LAUNCHES)
    once = case.build(1)
    times = {}
    for plan in case.plans:
        once(plan)
        times[plan] = replay_microseconds(partial(run, plan)) / LAUNCHES
    return times


def save(table: dict[str, Plan], target: Path) -> None:
    target.write_text("{\n" + ",\n".join(f'  "{key}": {json.dumps(plan)}' for key, plan in table.items()) + "\n}\n")


def main(target: Path = plans.TUNED_FILE, word: str = "") -> None:
    wanted = [case for case in cases() if word in case.key]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        compile_all(pool, wanted)
    table = dict(plans.tuned())
    with torch.cuda.stream(torch.cuda.Stream()):
        for shape, group in itertools.groupby(wanted, lambda case: case.key.rpartition(" ")[0]):
            timed = {case.key: microseconds(case) for case in group}
            table |= {key: min(times, key=times.__getitem__) for key, times in timed.items()}
            print(shape, *(f"{min(times.values()):.1f}/{next(iter(times.values())):.1f}" for times in timed.values()))
            torch.cuda.empty_cache()
    save(table, target)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:2]), *sys.argv[2:])
