"""The sampler draws from the distribution that transformers' logits processors define."""

import numpy as np
import pytest
import torch
import transformers

from omnitriton.engine.generation import pack_sampling
from omnitriton.kernels.operands import SamplerColumn
from omnitriton.ops.plain import PlainOps
from omnitriton.protocol.parameters import Sampling


@pytest.mark.parametrize("varied", [SamplerColumn.SEED, SamplerColumn.STEP])
def test_frequencies_match(varied):
    count = 4000
    logits = torch.randn(1, 40, generator=torch.Generator().manual_seed(0)) * 2
    history = logits.topk(3).indices
    scores = logits.clone()
    for processor in (
        transformers.RepetitionPenaltyLogitsProcessor(1.5),
        transformers.TemperatureLogitsWarper(1.3),
        transformers.TopKLogitsWarper(12),
        transformers.TopPLogitsWarper(0.8),
    ):
        scores = processor(history, scores)
    sampler_rows = np.tile(
        pack_sampling(Sampling(temperature=1.3, top_k=12, top_p=0.8, repetition_penalty=1.5), 0, ""), (count, 1)
    )
    sampler_rows[:, SamplerColumn.SLOT] = sampler_rows[:, varied] = np.arange(count)
    seen = torch.zeros(count, 40, dtype=torch.int8)
    out = torch.zeros(count, dtype=torch.int32)
    seen[:, history[0]] = 1
    PlainOps().sample(logits.repeat(count, 1), torch.from_numpy(sampler_rows), seen, None, out, 0)
    frequencies = out.bincount(minlength=40) / count
    odds = scores[0].softmax(0)
    assert torch.equal(frequencies > 0, odds > 0)
    assert (frequencies - odds).abs().max() < 0.025
