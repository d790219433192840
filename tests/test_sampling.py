"""The sampler draws from the distribution that transformers' logits processors define."""

import numpy as np
import pytest
import torch
import transformers

from omnitriton.engine.generation import draw_settings
from omnitriton.kernels.operands import Draw
from omnitriton.layers.plain import PlainOps
from omnitriton.parameters import Sampling


@pytest.mark.parametrize("varied", [Draw.SEED, Draw.STEP])
def test_frequencies_match(varied):
    count, logits = 4000, torch.randn(1, 40, generator=torch.Generator().manual_seed(0)) * 2
    history, scores = logits.topk(3).indices, logits.clone()
    for processor in (
        transformers.RepetitionPenaltyLogitsProcessor(1.5),
        transformers.TemperatureLogitsWarper(1.3),
        transformers.TopKLogitsWarper(12),
        transformers.TopPLogitsWarper(0.8),
    ):
        scores = processor(history, scores)
    draws = np.tile(
        draw_settings(Sampling(temperature=1.3, top_k=12, top_p=0.8, repetition_penalty=1.5), 0, ""), (count, 1)
    )
    draws[:, Draw.SLOT] = draws[:, varied] = np.arange(count)
    seen, out = torch.zeros(count, 40, dtype=torch.int8), torch.zeros(count, dtype=torch.int32)
    seen[:, history[0]] = 1
    PlainOps().sample(logits.repeat(count, 1), torch.from_numpy(draws), seen, None, out, 0)
    frequencies, odds = out.bincount(minlength=40) / count, scores[0].softmax(0)
    assert torch.equal(frequencies > 0, odds > 0)
    assert (frequencies - odds).abs().max() < 0.025
