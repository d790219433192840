"""CosyVoice3's talker: a Qwen2 over text and codes, with repetition-aware sampling."""

import math
from typing import Any

import torch
from torch import Tensor

from omnitriton.engine.generation import NEVER, STOP_TOKEN, Generation
from omnitriton.engine.model import Model
from omnitriton.engine.sequence import Row
from omnitriton.families.cosyvoice3.config import Talker
from omnitriton.kernels.operands import Draw
from omnitriton.layers.decoder import Decoder, Variant
from omnitriton.layers.weights import Weights

CONTROL_IDS = 200  # after the codes: the start, the stop, the end of the text, and spares
NO_TEXT = -1
LIKELIEST = 64  # the largest top-k under which top-p still counts the whole distribution's mass


class TalkerModel(Model):
    """A row is one id, of a text token or of a code. The table has the text's first."""

    def __init__(self, weights: Weights, config: Talker, qwen: Any) -> None:
        own, codes, width = weights / "llm.model.model", config.speech_token_size, qwen.hidden_size
        decoder, size = Decoder(own, qwen, Variant(head_norms=False, qkv_bias=True)), codes + CONTROL_IDS
        tables = (
            own.take("embed_tokens.weight", qwen.vocab_size, width),
            weights.take("speech_embedding.weight", size, width),
        )
        head = weights.linear(weights.take("llm_decoder.weight", size, width), norm=decoder.norm)
        bans = torch.zeros(size, dtype=torch.int8)
        bans[codes:], bans[codes + 1] = NEVER, STOP_TOKEN
        super().__init__(decoder, torch.cat(tables), head, bans.to(weights.device.place))
        self.codes_at: int = qwen.vocab_size
        self.start, self.end_of_text = self.codes_at + codes, self.codes_at + codes + 2
        self._window, self._repeats = config.sampling.win_size, config.sampling.win_size * config.sampling.tau_r

    def next_row(self, cue: int, sample: list[int]) -> Row:
        return (self.codes_at + sample[0] if cue == NO_TEXT else cue,)

    def allocate(self, slots: int) -> None:
        super().allocate(slots)
        self._recent = self.device.zeros(slots + 1, self._window, dtype=torch.int32)  # a ring, by step
        self._unseen = torch.zeros_like(self.seen)

    def admit(self, generation: Generation) -> None:
        super().admit(generation)
        recent = [-1] * self._window
        for step in range(len(generation.history))[-self._window :]:
            recent[step % self._window] = generation.history[step]
        self._recent[generation.slot].copy_(torch.tensor(recent, dtype=torch.int32), non_blocking=True)

    def sample(self, hidden: Tensor, draws: Tensor, out: Tensor) -> None:
        """A draw from the nucleus that repeats a recent code gives way to one from all the other codes."""
        ops, draws, code = self.device.ops, draws[:, 0], out[:, 0]
        logits, slots, other = (
            ops.linear(hidden, self.head, "logits"),
            draws[:, Draw.SLOT].long(),
            torch.empty_like(code),
        )
        nucleus, wide = _nucleus(logits, draws), draws.clone()
        wide[:, Draw.TOP_K] = 0
        wide.view(torch.float32)[:, Draw.TOP_P :] = 1
        ops.sample(logits.clone(), nucleus, self.seen, self.bans, code, 0)
        ops.sample(logits.scatter_(1, code[:, None].long(), -math.inf), wide, self._unseen, self.bans, other, 1)
        repeated = (self._recent[slots] == code[:, None]).sum(1) >= self._repeats
        code.copy_(torch.where(repeated & (draws[:, Draw.TEMPERATURE] != 0), other, code))
        self._recent[slots, draws[:, Draw.STEP].long() % self._window] = code


def _nucleus(logits: Tensor, draws: Tensor) -> Tensor:
    """The sampler's top-p is a share of what top-k leaves. The makers' is a share of everything."""
    draws, top_k = draws.clone(), draws[:, Draw.TOP_K, None].long()
    reals = draws.view(torch.float32)
    likeliest = (logits / reals[:, Draw.TEMPERATURE, None].clamp(min=1e-5)).softmax(1).topk(LIKELIEST).values
    mass = likeliest.cumsum(1).gather(1, (top_k - 1).clamp(0, LIKELIEST - 1))
    reals[:, Draw.TOP_P, None] /= torch.where((top_k > 0) & (top_k <= LIKELIEST), mass, 1)
    return draws
