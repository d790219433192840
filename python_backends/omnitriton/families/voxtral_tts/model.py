"""Voxtral TTS's talker, from the tensor names of the published checkpoint."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.engine.generation import NEVER, STOP_TOKEN
from omnitriton.families.voxtral_tts.config import END_OF_AUDIO, SPECIAL_CODES, AudioModel, Config
from omnitriton.layers.decoder import LLAMA_SPELLINGS, Decoder, DecoderVariant
from omnitriton.layers.uncached import ShortTransformer
from omnitriton.layers.weights import Weights
from omnitriton.stages.talker.frame_model import FrameModel

GUIDANCE = 1.2
PADDED_TO = 128  # rows, in the tables of codes


class TalkerModel(FrameModel):
    """Owns the weights. The talker's engine thread runs it. A voice's vectors are injected."""

    injection_depth = 1

    def __init__(self, weights: Weights, config: Config) -> None:
        weights = weights.spelt(LLAMA_SPELLINGS)
        audio = config.multimodal.audio_model_args
        decoder = Decoder(
            weights, config.decoder(config.n_layers), DecoderVariant(head_norms=False, adjacent_pairs=True)
        )
        semantic = SPECIAL_CODES + audio.semantic_codebook_size
        sizes = [semantic, *[SPECIAL_CODES + audio.acoustic_codebook_size] * audio.n_acoustic_codebook]
        embeddings = weights / "mm_audio_embeddings"
        codes = embeddings.take("audio_codebook_embeddings.embeddings.weight", _padded(sum(sizes)), config.dim)
        words = embeddings.take("tok_embeddings.weight", config.vocab_size, config.dim)
        own = weights / "acoustic_transformer"
        head = own.take("semantic_codebook_output.weight", _padded(semantic), config.dim)[:semantic]
        bans = torch.zeros(semantic, dtype=torch.int8)
        bans[:SPECIAL_CODES] = NEVER
        bans[END_OF_AUDIO] = STOP_TOKEN
        super().__init__(
            decoder, [*codes[: sum(sizes)].split(sizes)], words, weights.linear(head, norm=decoder.norm), bans
        )
        self._levels = audio.acoustic_codebook_size
        self._flow = _Flow(own, audio, decoder)

    def sample_step(self, hidden: Tensor, sampler_rows: Tensor, out: Tensor) -> None:
        super().sample_step(hidden, sampler_rows, out)
        values = self._flow(hidden, self.device.ops.normal_noise(sampler_rows[:, 1], self.outputs - 1))
        levels = (values.nan_to_num().clamp(-1, 1) + 1) * ((self._levels - 1) / 2)
        out[:, 1:] = levels.round() + SPECIAL_CODES


class _Flow:
    """Guided Euler steps from time 0 to 1. Its transformer reads the noisy values, the time and the condition."""

    def __init__(self, weights: Weights, config: AudioModel, language_model: Decoder) -> None:
        own = config.acoustic_transformer_args
        width = own.dim
        count = config.n_acoustic_codebook
        self._ops = weights.device.ops
        self._layers = ShortTransformer(
            weights, own.decoder(own.n_layers), DecoderVariant(head_norms=False), 3, rotates=False
        )
        self._into = (weights / "input_projection").affine(width, count, bias=False)
        self._condition = (weights / "llm_projection").affine(width, language_model.width, False, language_model.norm)
        self._out_of = (weights / "acoustic_codebook_output").affine(count, width, False, self._layers.norm)
        rates = torch.exp(torch.arange(width // 2) * (-math.log(10_000) / (width // 2)))
        angles = (torch.arange(own.steps) / own.steps)[:, None] * rates
        projection = weights.take("time_projection.weight", width, width)
        self._times = F.linear(torch.cat([angles.cos(), angles.sin()], 1).to(projection), projection)

    def __call__(self, hidden: Tensor, x: Tensor) -> Tensor:
        ops = self._ops
        steps, width = self._times.shape
        every_step = hidden.new_zeros(steps, 2, len(x), 3, width)
        every_step[:, :, :, 1] = self._times[:, None, None]
        every_step[:, 0, :, 2] = ops.linear(hidden, self._condition)
        for tokens in every_step:
            tokens[:, :, 0] = ops.product(x.to(tokens.dtype), self._into)
            guided, free = ops.linear(self._layers(tokens, slice(1)), self._out_of, "logits").chunk(2)
            x = x.add(torch.lerp(free, guided, GUIDANCE), alpha=1 / steps)
        return x


def _padded(rows: int) -> int:
    return -(-rows // PADDED_TO) * PADDED_TO
