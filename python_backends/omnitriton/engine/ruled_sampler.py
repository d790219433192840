"""Sampling for steps in which some reply has a grammar, penalties, a bias, or wants log probabilities.

The host prepares these from every earlier token, while the device runs the step's layers.
"""

import os
from typing import NamedTuple

import numpy as np
import torch
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par, get_bitmask_shape
from torch import Tensor

from omnitriton.engine.graphs import BucketedGraphs
from omnitriton.engine.logits_rules import LogitsRules, Logprobs
from omnitriton.engine.model import Model

MOST_THREADS = 8  # that compute masks


class StepLogprobs(NamedTuple):
    """On the host, once the step is done. Each has a row for each generation that it sampled."""

    sampled: Tensor
    top_tokens: Tensor
    top: Tensor

    def row(self, row: int, count: int) -> Logprobs:
        top = zip(self.top_tokens[row, :count].tolist(), self.top[row, :count].tolist(), strict=True)
        return Logprobs(self.sampled[row].item(), list(top))


class RuledSampler:
    """Owns the masks' buffers, the threads that fill them, and their graphs. The stage's engine thread runs it.

    A step that needs only masks is a graph. Offsets and log probabilities have no fixed size, so with those the same
    few kernels are launched one by one, behind the layers that are still running.
    """

    def __init__(self, model: Model, hidden: Tensor, sampler_rows: Tensor, out: Tensor, sizes: list[int]) -> None:
        """The tensors are the runner's, as `Model.sample_step` takes them, and must describe only padding."""
        device = model.device
        shape = get_bitmask_shape(len(hidden), len(model.bans))
        self._model = model
        self._hidden = hidden
        self._sampler_rows = sampler_rows
        self._out = out
        self._masks = device.zeros(*shape, dtype=torch.int32)
        self._host_masks = device.pinned(*shape, dtype=torch.int32)
        self._mask_of = device.zeros(len(hidden), dtype=torch.int32).fill_(-1)  # for each row
        self._host_mask_of = device.pinned(len(hidden), dtype=torch.int32)
        self._executor = LLExecutor(min(MOST_THREADS, len(os.sched_getaffinity(0))))
        self._graphs = BucketedGraphs(device, self._sample_masked, sizes)
        if device.is_cuda:
            self.launch([LogitsRules(None, {0: 0}, 0, 0, 1)])  # loads the other kernels

    def launch(self, rows: list[LogitsRules | None]) -> StepLogprobs | None:
        """Every earlier step must be done, and its samples accepted."""
        ruled = {row: rules for row, rules in enumerate(rows) if rules}
        self._send_masks({row: rules.matcher for row, rules in ruled.items() if rules.matcher})
        shifted = {row: rules for row, rules in ruled.items() if rules.tokens}
        tops = [rules.top_logprobs for rules in ruled.values() if rules.top_logprobs is not None]
        if not shifted and not tops:
            self._graphs(len(rows))
            return None
        logits = self._logits(self._graphs.padded(len(rows)))
        logprobs = logits[: len(rows)].log_softmax(1) if tops else None
        if shifted:
            self._shift(logits, shifted)
        self._sample(logits)
        return None if logprobs is None else self._read(logprobs, max(tops))

    def _send_masks(self, matchers: dict[int, LLMatcher]) -> None:
        count = len(matchers)
        mask_of = self._host_mask_of.numpy()
        mask_of[:] = -1
        if matchers:
            mask_of[list(matchers)] = range(count)
            places = [(matcher, place) for place, matcher in enumerate(matchers.values())]
            fill_next_token_bitmask_par(self._executor, places, self._host_masks.numpy())
            self._masks[:count].copy_(self._host_masks[:count], non_blocking=True)
        self._mask_of.copy_(self._host_mask_of, non_blocking=True)

    def _sample_masked(self, size: int) -> None:
        self._sample(self._logits(size))

    def _logits(self, size: int) -> Tensor:
        self._model.nearly_done.queue()
        return self._model.logits(self._hidden[:size])

    def _shift(self, logits: Tensor, shifted: dict[int, LogitsRules]) -> None:
        upload = self._model.device.upload
        places = np.concatenate([np.add(rules.tokens, row * logits.shape[1]) for row, rules in shifted.items()])
        offsets = np.concatenate([rules.offsets for rules in shifted.values()])
        logits.view(-1).index_add_(0, upload(torch.from_numpy(places)), upload(torch.from_numpy(offsets)))

    def _sample(self, logits: Tensor) -> None:
        model = self._model
        size = len(logits)
        model.device.ops.mask_logits(logits, self._masks, self._mask_of[:size])
        model.device.ops.sample(logits, self._sampler_rows[:size, 0], model.seen, model.bans, self._out[:size, 0], 0)

    def _read(self, logprobs: Tensor, count: int) -> StepLogprobs:
        sampled = logprobs.gather(1, self._out[: len(logprobs)].long())
        top = logprobs.topk(min(count, logprobs.shape[1]))
        return StepLogprobs(*(each.to("cpu", non_blocking=True) for each in (sampled, top.indices, top.values)))
