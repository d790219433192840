"""Noise that depends on nothing but its arguments, so a seed's result is the same in any batch. Graphs can hold it."""

import math

import torch
from torch import Tensor

from omnitriton.kernels.operands import SamplerColumn

WORD = 0xFFFFFFFF
ODD_STEP = 0x9E3779B1  # its multiples spread evenly over a word


def uniform_noise(seeds: Tensor, steps: Tensor, indices: Tensor) -> Tensor:
    """float32, between 0 and 1. The three are integers, and are broadcast together."""
    keys = _mix(seeds + steps.long() * ODD_STEP)
    bits = _mix(keys ^ (indices.long() * ODD_STEP))
    return ((bits >> 9) + 0.5) / (1 << 23)


def normal_noise(sampler_rows: Tensor, count: int) -> Tensor:
    """float32 [rows, count], by each row's seed and step, with its temperature as the deviation."""
    indices = torch.arange(2 * count, device=sampler_rows.device).view(2, 1, count)
    seeds = sampler_rows[:, SamplerColumn.SEED, None]
    radius, turn = uniform_noise(seeds, sampler_rows[:, SamplerColumn.STEP, None], indices)
    temperature = sampler_rows.view(torch.float32)[:, SamplerColumn.TEMPERATURE, None]
    return (-2 * radius.log()).sqrt() * (2 * math.pi * turn).cos() * temperature


def _mix(x: Tensor) -> Tensor:
    """The sampler's hash of a word, in int64."""
    x = x & WORD
    x = (x ^ (x >> 16)) * 0x7FEB352D & WORD
    x = (x ^ (x >> 15)) * 0x846CA68B & WORD
    return x ^ (x >> 16)
