"""Launching a kernel, with programmatic dependent launch where the GPU has it."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

AFTER_WAIT = 1  # when a kernel lets the next one start
AT_ONCE = 2


@cache
def overlaps(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


@cache
def shared_memory(device: torch.device) -> int:
    """The bytes that one program may use."""
    if device.type != "cuda":  # the interpreter
        return 1 << 18
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]


def launch(
    kernel: Any, grid: tuple[int, ...], *args: Any, warps: int = 4, stages: int = 1, pdl: int = AT_ONCE, **known: Any
) -> None:
    """The first argument is a tensor. `known` are compile-time constants."""
    pdl = pdl if overlaps(args[0].device) else 0
    if "WARPS" in kernel.arg_names:
        known["WARPS"] = warps
    kernel[grid](*args, PDL=pdl, num_warps=warps, num_stages=stages, launch_pdl=pdl > 0, **known)


def block(size: int, largest: int = 1 << 20) -> int:
    """The power of two that covers `size`, from the 16 that a tensor core needs up to `largest`."""
    return max(16, min(triton.next_power_of_2(size), largest))


def depth(tensor: torch.Tensor, size: int, largest: int) -> int:
    """A block along a product's inner axis. Wider elements get a shorter one, to fit the same shared memory."""
    return block(size, largest * 2 // tensor.element_size())


@triton.jit
def begin(PDL: tl.constexpr):
    if PDL == 2:
        gdc_launch_dependents()


@triton.jit
def wait(PDL: tl.constexpr):
    if PDL > 0:
        gdc_wait()
    if PDL == 1:
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers, sizes):
    """Asks L2 for `sizes` bytes at each pointer, one pair a thread. Hopper only; both are multiples of 16."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
        "=r,l,r",
        [pointers, sizes],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def load_columns(pointers, columns, LIMIT: tl.constexpr, EVEN: tl.constexpr):
    """Loads with zeros from column LIMIT on. With EVEN there is no such column, and no mask."""
    if EVEN:
        return tl.load(pointers)
    else:
        return tl.load(pointers, columns < LIMIT, 0.0)


@triton.jit
def swiglu(pairs, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    gate, up = tl.split(tl.reshape(pairs, (ROWS, COLUMNS // 2, 2)))
    return gate * tl.sigmoid(gate) * up


@triton.jit
def gelu(x):
    """Its tanh form, written as a sigmoid."""
    return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))


@triton.jit
def geglu(pairs, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    gate, up = tl.split(tl.reshape(pairs, (ROWS, COLUMNS // 2, 2)))
    return gelu(gate) * up


@triton.jit
def sine(x, FAST: tl.constexpr):
    if FAST:
        return tl.inline_asm_elementwise("sin.approx.f32 $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1)
    else:
        return tl.sin(x)
