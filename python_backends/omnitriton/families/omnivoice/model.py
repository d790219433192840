"""OmniVoice's Qwen3, from the tensor names of the published checkpoint, and the rule by which it unmasks codes."""

import math
from itertools import pairwise
from operator import add

import torch
from torch import Tensor
from transformers import Qwen3Config

from omnitriton.engine.sequence import Row
from omnitriton.families.omnivoice.config import Config
from omnitriton.layers.decoder import Decoder, DecoderVariant
from omnitriton.layers.weights import Weights
from omnitriton.stages.talker.prompt import Codes

STEPS = 32
GUIDANCE = 2.0
TIME_SHIFT = 0.1  # under 1, so that the first steps decide few codes
GROUP_PENALTY = 5.0  # off a code's confidence for each group before its own, so that the first groups are decided first
_EVEN = torch.linspace(0, 1, STEPS + 1)
TIMES = (TIME_SHIFT * _EVEN / (1 + (TIME_SHIFT - 1) * _EVEN)).tolist()


def schedule(codes: int) -> list[int]:
    """How many of a passage's codes each step decides."""
    counts: list[int] = []
    for start, end in pairwise(TIMES[:-1]):
        counts.append(min(math.ceil(codes * (end - start)), codes - sum(counts)))
    return [*counts, codes - sum(counts)]


class MaskedModel:
    """Owns the weights. A row of input is a frame's codes or one text token, as ids into one table."""

    bytes_per_position = 0  # it keeps no cache

    def __init__(self, weights: Weights, config: Config) -> None:
        llm = Qwen3Config(**config.llm_config)
        self.device = weights.device
        self.decoder = Decoder(weights / "llm", llm, DecoderVariant())
        self.groups = config.num_audio_codebook
        self.mask = config.audio_mask_id
        self.vocabulary = llm.vocab_size
        self._words_at = self.groups * config.audio_vocab_size
        self.offsets = list(range(0, self._words_at, config.audio_vocab_size))
        codes = weights.take("audio_embeddings.weight", self._words_at, llm.hidden_size)
        self.table = torch.cat([codes, weights.take("llm.embed_tokens.weight", llm.vocab_size, llm.hidden_size)])
        self._heads = (weights / "audio_heads").affine(self._words_at, llm.hidden_size, bias=False)
        self._penalties = GROUP_PENALTY * torch.arange(self.groups, device=weights.device.place)

    def rows(self, tokens: list[int], frames: Codes) -> list[Row]:
        nothing = (-1,) * (self.groups - 1)
        return [(self._words_at + token, *nothing) for token in tokens] + [
            tuple(map(add, frame, self.offsets)) for frame in frames
        ]

    def predict(self, guided: Tensor, free: Tensor) -> tuple[Tensor, Tensor]:
        """From frames' last hidden states with the prompt and without, each one's likeliest codes and their scores.

        Guidance mixes log probabilities. The heads are linear, so mixing their inputs does the same in one product.
        """
        normalise = self.decoder.final_norm
        mixed = torch.lerp(normalise(free).float(), normalise(guided).float(), 1 + GUIDANCE)
        logits = self.device.ops.linear(mixed.to(guided.dtype), self._heads, "logits").view(
            len(guided), self.groups, -1
        )
        confidences, codes = logits.log_softmax(2)[..., : self.mask].max(2)
        return codes, confidences - self._penalties
