"""A reference clip to its codes, through the codec's two encoders: a DAC's, and a HuBERT with a few convolutions."""

from collections.abc import Callable
from functools import partial

import numpy as np
import soxr
import torch
import torch.nn.functional as F
from msgspec.structs import asdict
from torch import Tensor
from transformers import DacConfig, HubertConfig, HubertModel
from transformers.models.dac.modeling_dac import DacEncoder

from omnitriton.families.omnivoice.code2wav import code_vectors
from omnitriton.families.omnivoice.config import CodecConfig
from omnitriton.families.omnivoice.prompt import Reference
from omnitriton.layers.hifigan import convolution
from omnitriton.layers.weights import Weights
from omnitriton.stages.talker.reference_audio import SerialClipEncoder

QUIETEST = 0.1  # the RMS that a quieter clip is brought up to
HUBERT_PADDING = 160  # samples at each end


class ReferenceEncoder(SerialClipEncoder[Reference]):
    """In float32, as the makers run it. It looks ahead, so takes no padding. Only the clip encoder thread calls it."""

    def __init__(self, weights: Weights, config: CodecConfig, groups: int) -> None:
        super().__init__(weights.device, config.sample_rate, config.hop)
        weights = weights.in_plain_ops(torch.float32)
        self._config = config
        self._ops = weights.device.ops
        dac = DacConfig(
            **{
                key: list(value) if isinstance(value, tuple) else value
                for key, value in asdict(config.acoustic_model_config).items()
            }
        )
        self._acoustic = _loaded(weights / "acoustic_encoder", partial(DacEncoder, dac))
        self._hubert = _loaded(
            weights / "semantic_model", partial(HubertModel, HubertConfig(**config.semantic_model_config))
        )
        self._semantic = _SemanticEncoder(weights / "encoder_semantic", config)
        self._joining = (weights / "fc").affine(config.width, config.width)
        self._quantisers = [
            (
                (weights / "quantizer.quantizers" / group / "project_in").affine(config.codebook_dim, config.width),
                weights.take(f"quantizer.quantizers.{group}.codebook.embed", config.codebook_size, config.codebook_dim),
                code_vectors(weights, config, group),
            )
            for group in range(groups)
        ]

    @torch.no_grad()
    def encode_one(self, clip: np.ndarray) -> Reference:
        gain = min(1.0, max(float(np.sqrt(np.mean(clip**2))), 1e-6) / QUIETEST)
        clip = clip[: len(clip) - len(clip) % self.hop] / np.float32(gain)
        ops = self._ops
        acoustic = self._acoustic(torch.from_numpy(clip).to(self.device.place)[None, None])
        x = ops.linear(torch.cat([acoustic, self._semantic(self._hubert_states(clip))], 1)[0].T, self._joining)
        codes = []
        for narrowing, codebook, vectors in self._quantisers:
            codes.append(torch.cdist(ops.linear(x, narrowing), codebook).argmin(1))
            x = x - vectors[codes[-1]]
        return Reference(torch.stack(codes, 1).short().cpu().numpy(), gain)

    def _hubert_states(self, clip: np.ndarray) -> Tensor:
        """[1, width, frames]: the mean of every layer's."""
        config = self._config
        slower = np.pad(soxr.resample(clip, config.sample_rate, config.semantic_sample_rate), HUBERT_PADDING)
        states = self._hubert(
            torch.from_numpy(slower).to(self.device.place)[None], output_hidden_states=True
        ).hidden_states
        stride = config.hop * config.semantic_sample_rate // config.sample_rate // config.downsample_factor
        return torch.stack(states).mean(0)[:, ::stride].mT


def _loaded(weights: Weights, build: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    with torch.device("meta"):
        module = build().eval().requires_grad_(False)
    weights.fill(
        module.to_empty(device=weights.device.place), lambda name: None if name == "masked_spec_embed" else name
    )
    return module


class _SemanticEncoder:
    def __init__(self, weights: Weights, config: CodecConfig) -> None:
        width = config.semantic_width
        self._dilations = config.block_dilations
        self._first = weights.take("conv.weight", width, width, config.kernel_size)
        self._blocks = []
        for at in range(len(config.strides)):
            block = weights / "conv_blocks" / at
            wide = block.stack("res_units.{}.conv1.weight", len(self._dilations), width, width, config.unit_kernel_size)
            mix = block.stack("res_units.{}.conv2.weight", len(self._dilations), width, width, 1)
            self._blocks.append((wide, mix, convolution(block / "conv", width, width, 3, causal=False)))

    def __call__(self, x: Tensor) -> Tensor:
        x = F.conv1d(x, self._first, padding="same")
        for wides, mixes, last in self._blocks:
            for wide, mix, dilation in zip(wides, mixes, self._dilations, strict=True):
                x = x + F.conv1d(F.elu(F.conv1d(F.elu(x), wide, padding="same", dilation=dilation)), mix)
            x = last(x)
        return x
