"""Qwen2.5-Omni's code2wav stage: 36 evaluations of a DiT make two frames of each code, and BigVGAN plays them."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import ECAPA_TimeDelayNet

from omnitriton.families.qwen2_5_omni.files import Speaker
from omnitriton.families.qwen2_5_omni.vocoder import Vocoder
from omnitriton.layers.hifigan import product_dtype
from omnitriton.layers.mel_dit import MelDiT, Reach, Shape, affine
from omnitriton.layers.ode_solver import THREE_EIGHTHS, Solver
from omnitriton.layers.weights import Weights
from omnitriton.loading.models import in_float32
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Code2WavRequest
from omnitriton.stages.code2wav.flow_codec import Chunking, FlowCodec, Voice


def sample_noise(seed: int, start: int, end: int, block: int, mels: int) -> Tensor:
    """Each block has a random stream of its own, since one that is solved twice must start the same both times."""
    blocks = [
        np.random.default_rng([seed % 2**64, at // block]).standard_normal((block, mels), np.float32)
        for at in range(start, end, block)
    ]
    return torch.from_numpy(np.concatenate(blocks)[: end - start])


class Token2Wav(FlowCodec):
    """Owns the weights of the DiT and the vocoder, and the preset voices. The code2wav engine thread runs it.

    The DiT's input layer is linear, so each code and each speaker goes through it once, here.
    """

    def __init__(self, weights: Weights, config: Any, speakers: dict[str, Speaker]) -> None:
        dit = config.dit_config
        dtype = weights.device.dtype
        vocoder_dtype = product_dtype(weights.device)
        weights = in_float32(weights)
        own = weights / "code2wav_dit_model"
        layers = range(dit.num_hidden_layers)
        block = dit.block_size // dit.repeats
        reaches = [Reach(int(at in dit.look_backward_layers), int(at in dit.look_ahead_layers)) for at in layers]
        sizes = dit.mel_dim, dit.hidden_size, dit.num_attention_heads, dit.head_dim, dit.hidden_size * dit.ff_mult
        shape = Shape(*sizes, dit.block_size, reaches, "ff.ff.0", "ff.ff.3")
        self.device = weights.device
        self.dit = MelDiT(own, shape, Solver(THREE_EIGHTHS, 9, 0.5), dtype)
        self.codebook = dit.num_embeds + 1
        self.frames_per_code = dit.repeats
        self.features = dit.mel_dim
        history, ahead = (block * sum(blocks) for blocks in zip(*reaches, strict=True))
        self.chunking = Chunking(2 * block, 0, 2 * block, 8 * block, history, ahead, 0, 36, 12, call=800)
        self._vocoder = Vocoder(weights / "code2wav_bigvgan_model", config.bigvgan_config, vocoder_dtype)

        widths = [dit.mel_dim, dit.enc_dim, dit.emb_dim, dit.enc_emb_dim]
        matrix, bias = affine(own / "input_embed.proj", dit.hidden_size, sum(widths))
        self.of_point, of_recording, of_code, of_speaker = (part.contiguous() for part in matrix.split(widths, 1))
        self.codes = F.linear(own.take("text_embed.codec_embed.weight", self.codebook, dit.emb_dim), of_code, bias)
        with self.device.place:
            speaker_encoder = ECAPA_TimeDelayNet(dit).float().eval().requires_grad_(False)
        (own / "input_embed.spk_encoder").fill(speaker_encoder)
        self._voices = {}
        for name, (_, embedding, mel) in speakers.items():
            cond, uncond = speaker_encoder(torch.cat([mel, torch.zeros_like(mel)]).to(matrix)) @ of_recording.T
            self._voices[name] = torch.stack([cond + embedding.to(matrix)[0] @ of_speaker.T, uncond + self.codes[0]])

    def voice(self, opening: Code2WavRequest) -> Voice:
        name = opening.voice or next(iter(self._voices))
        if name not in self._voices:
            raise RequestError("in", "the decoder has no such voice")
        return _Preset(self, self._voices[name], opening.seed)

    def vocode(self, features: Tensor, lengths: Tensor) -> Tensor:
        return self._vocoder(features, lengths)


class _Preset(Voice):
    def __init__(self, codec: Token2Wav, speaker: Tensor, seed: int) -> None:
        self._codec = codec
        self._speaker = speaker
        self._seed = seed

    def conditions(self, codes: list[int], start: int, end: int) -> Tensor:
        rate = self._codec.frames_per_code
        table = self._codec.codes
        ids = torch.tensor(codes[start // rate : end // rate]).repeat_interleave(rate)
        return F.pad(table[ids.to(table.device, non_blocking=True), None], (0, 0, 0, 1)) + self._speaker

    def noise(self, start: int, end: int) -> Tensor:
        shape = self._codec.dit.shape
        return sample_noise(self._seed, start, end, shape.block, shape.mels)
