"""Fish Speech S2's talker, from the tensor names of the published checkpoint."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.engine.generation import STOP_TOKEN, Generation
from omnitriton.families.fish_speech.config import Config, Transformer
from omnitriton.kernels.operands import SamplerColumn
from omnitriton.layers.code_predictor import CodePredictor
from omnitriton.layers.decoder import LLAMA_SPELLINGS, Decoder, DecoderVariant
from omnitriton.layers.weights import Weights
from omnitriton.stages.talker.frame_model import FrameModel
from omnitriton.stages.talker.recent_codes import RecentCodes

REPETITION_WINDOW = 10  # frames
AFTER_A_REPETITION = {SamplerColumn.TEMPERATURE: 1.0, SamplerColumn.TOP_P: 0.9}
SECOND_DRAW = 63  # the sampler's group for it, which no codebook has


class TalkerModel(FrameModel):
    """Owns the two decoders, and each slot's recent codes. The talker's engine thread runs it.

    A first code is also a token of the text's vocabulary. Only those and the stop may be sampled, so the head has only
    their rows, with the stop's last.
    """

    def __init__(self, weights: Weights, config: Config) -> None:
        weights = weights.spelt(LLAMA_SPELLINGS)
        slow = weights / "text_model.model"
        fast = weights.unsplit() / "audio_decoder"
        width = config.text_config.dim
        groups = config.audio_decoder_config.num_codebooks
        size = config.audio_decoder_config.vocab_size
        decoder = Decoder(slow, config.text_config.decoder, _variant(config.text_config))
        words = slow.take("embeddings.weight", config.text_config.vocab_size, width)
        first_codes = words[config.semantic_start_token_id :][:size]
        head = weights.linear(torch.cat([first_codes, words[config.eos_token_id, None]]), norm=decoder.norm)
        codebooks = fast.take("codebook_embeddings.weight", groups * size, width).view(groups, size, width)
        codebooks[0] += first_codes
        bans = F.pad(torch.zeros(size, dtype=torch.int8), (0, 1), value=STOP_TOKEN)
        super().__init__(decoder, [*codebooks.div_(math.sqrt(groups + 1))], words, head, bans)
        self._predictor = _predictor(fast, config, decoder)

    def allocate(self, slots: int) -> None:
        super().allocate(slots)
        self._predictor.allocate(slots)
        self._recent = RecentCodes(self.device, slots, REPETITION_WINDOW, first=1)
        self._unseen = torch.zeros_like(self.seen)

    def admit(self, generation: Generation) -> None:
        super().admit(generation)
        self._recent.admit(generation)

    def sample_step(self, hidden: Tensor, sampler_rows: Tensor, out: Tensor) -> None:
        self.sample(hidden, sampler_rows, out)
        self._predictor(hidden, sampler_rows[:, 1], out, self.nearly_done)

    def sample(self, hidden: Tensor, sampler_rows: Tensor, out: Tensor) -> None:
        """A first code that repeats a recent one gives way to a second, warmer draw."""
        ops = self.device.ops
        usual = sampler_rows[:, 0]
        warmer = usual.clone()
        for column, value in {**AFTER_A_REPETITION, SamplerColumn.PENALTY: 1.0}.items():
            warmer.view(torch.float32)[:, column] = value
        logits = self.logits(hidden)
        code = out[:, 0]
        other = torch.empty_like(code)
        ops.sample(logits.clone(), warmer, self._unseen, self.bans, other, SECOND_DRAW, nucleus_first=True)
        ops.sample(logits, usual, self.seen, self.bans, code, 0, nucleus_first=True)
        self._recent.settle(usual, code, other, repeats=1)


def _variant(config: Transformer) -> DecoderVariant:
    return DecoderVariant(head_norms=config.attention_qk_norm, joined_qkv=True, adjacent_pairs=True)


def _predictor(weights: Weights, config: Config, slow: Decoder) -> CodePredictor:
    """Every group has the same table and head. The makers give it the slow decoder's rotation and epsilon."""
    own = config.audio_decoder_config
    text = config.text_config.decoder
    shape = replace(own.decoder, rope_parameters=text.rope_parameters, rms_norm_eps=text.rms_norm_eps)
    decoder = Decoder(weights, shape, _variant(own))
    table = F.pad(weights.take("embeddings.weight", own.vocab_size, own.dim), (0, 0, 0, 1))  # with a row for the stop
    head = (weights / "output").affine(own.vocab_size, own.dim, bias=False, norm=decoder.norm)
    groups = own.num_codebooks
    return CodePredictor(decoder, [table] * groups, [head] * (groups - 1), slow.final_norm, nucleus_first=True)
