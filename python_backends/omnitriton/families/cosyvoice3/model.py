"""CosyVoice3's talker: a Qwen2 over text and codes, with repetition-aware sampling."""

import math
from typing import Any

import torch
from torch import Tensor

from omnitriton.engine.generation import NEVER, STOP_TOKEN, Generation
from omnitriton.engine.model import Model
from omnitriton.engine.sequence import Row
from omnitriton.families.cosyvoice3.config import Talker
from omnitriton.kernels.operands import SamplerColumn
from omnitriton.layers.decoder import Decoder, DecoderVariant
from omnitriton.layers.weights import Weights
from omnitriton.stages.talker.prompt import NO_TEXT
from omnitriton.stages.talker.recent_codes import RecentCodes

CONTROL_IDS = 200  # after the codes: the start, the stop, the end of the text, and spares
LARGEST_TOP_K = 64  # under which top-p still counts the whole distribution's mass


class TalkerModel(Model):
    """Owns the weights, and each slot's ring of recent codes. The talker's engine thread runs it.

    A row is one id, of a text token or of a code. The table has the text's first.
    """

    def __init__(self, weights: Weights, config: Talker, qwen: Any) -> None:
        own = weights / "llm.model.model"
        codes = config.speech_token_size
        width = qwen.hidden_size
        decoder = Decoder(own, qwen, DecoderVariant(head_norms=False, qkv_bias=True))
        size = codes + CONTROL_IDS
        tables = (
            own.take("embed_tokens.weight", qwen.vocab_size, width),
            weights.take("speech_embedding.weight", size, width),
        )
        head = weights.linear(weights.take("llm_decoder.weight", size, width), norm=decoder.norm)
        bans = torch.zeros(size, dtype=torch.int8)
        bans[codes:] = NEVER
        bans[codes + 1] = STOP_TOKEN
        super().__init__(decoder, torch.cat(tables), head, bans.to(weights.device.place))
        self.codes_at: int = qwen.vocab_size
        self.start = self.codes_at + codes
        self.end_of_text = self.codes_at + codes + 2
        self._window = config.sampling.win_size
        self._repeats = config.sampling.win_size * config.sampling.tau_r

    def next_row(self, conditioning: int, sample: list[int]) -> Row:
        return (self.codes_at + sample[0] if conditioning == NO_TEXT else conditioning,)

    def allocate(self, slots: int) -> None:
        super().allocate(slots)
        self._recent = RecentCodes(self.device, slots, self._window)
        self._unseen = torch.zeros_like(self.seen)

    def admit(self, generation: Generation) -> None:
        super().admit(generation)
        self._recent.admit(generation)

    def sample(self, hidden: Tensor, sampler_rows: Tensor, out: Tensor) -> None:
        """A sample from the nucleus that repeats a recent code gives way to one from all the other codes."""
        ops = self.device.ops
        sampler_rows = sampler_rows[:, 0]
        code = out[:, 0]
        logits = ops.linear(hidden, self.head, "logits")
        other = torch.empty_like(code)
        nucleus = _nucleus(logits, sampler_rows)
        wide = sampler_rows.clone()
        wide[:, SamplerColumn.TOP_K] = 0
        wide.view(torch.float32)[:, SamplerColumn.TOP_P :] = 1
        ops.sample(logits.clone(), nucleus, self.seen, self.bans, code, 0)
        ops.sample(logits.scatter_(1, code[:, None].long(), -math.inf), wide, self._unseen, self.bans, other, 1)
        self._recent.settle(sampler_rows, code, other, self._repeats)


def _nucleus(logits: Tensor, sampler_rows: Tensor) -> Tensor:
    """The sampler's top-p is a share of what top-k leaves. The makers' is a share of everything."""
    top_k = sampler_rows[:, SamplerColumn.TOP_K, None].long()
    sampler_rows = sampler_rows.clone()
    reals = sampler_rows.view(torch.float32)
    top = (logits / reals[:, SamplerColumn.TEMPERATURE, None].clamp(min=1e-5)).softmax(1).topk(LARGEST_TOP_K).values
    mass = top.cumsum(1).gather(1, (top_k - 1).clamp(0, LARGEST_TOP_K - 1))
    reals[:, SamplerColumn.TOP_P, None] /= torch.where((top_k > 0) & (top_k <= LARGEST_TOP_K), mass, 1)
    return sampler_rows
