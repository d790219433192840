"""VoxCPM's talker, from the tensor names of the published checkpoints."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.families.voxcpm.config import Config, Stack
from omnitriton.kernels.operands import Layout
from omnitriton.layers.decoder import Decoder, DecoderVariant
from omnitriton.layers.decoder_config import DecoderConfig
from omnitriton.layers.timesteps import embed_times
from omnitriton.layers.uncached import ShortTransformer
from omnitriton.layers.weights import Weights
from omnitriton.stages.talker.latent_model import LatentModel

STEPS = 10
GUIDANCE = 2.0


class TalkerModel(LatentModel):
    """Owns the weights, and the residual language model's KV cache. The talker's engine thread runs it.

    The base model's output, quantised where its input was a patch, says when to stop. It is also the input of the
    residual model, which adds the sound's detail. `forward` gives the two side by side.
    """

    def __init__(self, weights: Weights, config: Config) -> None:
        lm = config.lm_config
        width = lm.hidden_size
        decoder = Decoder(weights / "base_lm", *_shape(config, lm.stack(lm.num_hidden_layers)))
        words = weights.take("base_lm.embed_tokens.weight", lm.vocab_size, width).mul_(
            lm.scale_emb if lm.use_mup else 1
        )
        stop_head = (weights / "stop_head").affine(2, width, bias=False)
        super().__init__(decoder, words, stop_head, config.patch_size, config.feat_dim, config.patch_size)
        self._config = config
        self._before_stop = (weights / "stop_proj").affine(width, width)
        self._residual = Decoder(
            weights.unsplit() / "residual_lm", *_shape(config, lm.stack(config.residual_lm_num_layers))
        )
        self._encoder = _PatchEncoder(weights, config)
        self._flow = _Flow(weights / "feat_decoder.estimator", config)
        inner = config.scalar_quantization_latent_dim
        self._to_levels = (weights / "fsq_layer.in_proj").affine(inner, width)
        self._from_levels = (weights / "fsq_layer.out_proj").affine(width, inner)
        self._fusion = (weights / "fusion_concat_proj").affine(width, 2 * width) if config.is_second else None
        flow_width = config.dit_config.hidden_dim
        self._semantic_out = (weights / "lm_to_dit_proj").affine(flow_width, width)
        self._acoustic_out = (weights / "res_to_dit_proj").affine(flow_width, width, norm=self._residual.norm)
        self._no_rotation = torch.tensor([[1.0], [0.0]], device=weights.device.place)

    @property
    def bytes_per_position(self) -> int:
        return super().bytes_per_position + self._residual.bytes_per_position

    @property
    def hidden_width(self) -> int:
        return 2 * self.decoder.width

    def allocate_cache(self, positions: int) -> None:
        self._residual_cache = self._residual.new_cache(positions)

    def forward(self, ids: Tensor, layers: Callable[[Tensor], Tensor], rope: Tensor, layout: Layout) -> Tensor:
        ops = self.device.ops
        is_patch = self.is_patch(ids)
        heard = self._encoder(self.patches(ids)) * is_patch
        semantic = self.decoder.final_norm(layers(ops.embed(ids[:, :1], self.table) + heard))
        semantic = torch.where(is_patch, self._quantised(semantic), semantic)
        acoustic = ops.linear(torch.cat([semantic, heard], 1), self._fusion) if self._fusion else semantic + heard
        if self._config.residual_lm_no_rope:
            rope = self._no_rotation.expand_as(rope).contiguous()
        return torch.cat([semantic, self._residual(acoustic, rope, self._residual_cache, layout)], 1)

    def logits(self, hidden: Tensor) -> Tensor:
        semantic = hidden[:, : self.decoder.width].contiguous()
        return super().logits(F.silu(self.device.ops.linear(semantic, self._before_stop)))

    def solve(self, hidden: Tensor, history: Tensor, noise: Tensor) -> Tensor:
        linear = self.device.ops.linear
        semantic, acoustic = (half.contiguous() for half in hidden.chunk(2, 1))
        conditions = torch.stack([linear(semantic, self._semantic_out), linear(acoustic, self._acoustic_out)], 1)
        return self._flow(conditions, history, noise)

    def _quantised(self, x: Tensor) -> Tensor:
        levels = self._config.scalar_quantization_scale
        bounded = self.device.ops.linear(x, self._to_levels, "logits").tanh_()
        return self.device.ops.linear(bounded.mul_(levels).round_().div_(levels).to(x.dtype), self._from_levels)


class _PatchEncoder:
    """Patches [rows, frames, channels] to the language model's inputs."""

    def __init__(self, weights: Weights, config: Config) -> None:
        own = weights / "feat_encoder"
        width = config.encoder_config.hidden_dim
        self._ops = weights.device.ops
        self._summary = own.take("special_token", 1, 1, 1, width)[0]
        self._into = (own / "in_proj").affine(width, config.feat_dim)
        self._layers = ShortTransformer(own / "encoder", *_shape(config, config.encoder_config), 1 + config.patch_size)
        self._out_of = (weights / "enc_to_lm_proj").affine(config.lm_config.hidden_size, width, norm=self._layers.norm)

    def __call__(self, patches: Tensor) -> Tensor:
        x = torch.cat([self._summary.expand(len(patches), -1, -1), self._ops.product(patches, self._into)], 1)
        return self._ops.linear(self._layers(x, slice(1)), self._out_of)


class _Flow:
    """Euler steps from time 1 to 0, with CFG-Zero*: the first step stands still, and the unguided velocity is scaled
    to the guided one's projection on it.

    The DiT reads the conditions, the time, the patch before and the noisy patch. The first version sums the first two.
    """

    def __init__(self, weights: Weights, config: Config) -> None:
        width = config.dit_config.hidden_dim
        self._device = weights.device
        self._is_second = config.is_second
        self._patch = config.patch_size
        length = (3 if config.is_second else 1) + 2 * config.patch_size
        self._layers = ShortTransformer(weights / "decoder", *_shape(config, config.dit_config), length)
        self._noisy_in = (weights / "in_proj").affine(width, config.feat_dim)
        self._history_in = (weights / "cond_proj").affine(width, config.feat_dim)
        self._out_of = (weights / "out_proj").affine(config.feat_dim, width, norm=self._layers.norm)
        even = [1 - step / STEPS for step in range(1, STEPS + 1)]
        times = [2 * time - 1 + math.cos(math.pi / 2 * time) for time in even]
        self._sizes = [start - end for start, end in pairwise(times)]
        embedded = [
            embed_times(each, weights / name / "linear_1", weights / name / "linear_2", width, width)
            for name, each in (("time_mlp", times[:-1]), ("delta_time_mlp", [0]))
        ]
        self._times = torch.add(*embedded).to(weights.device.dtype)

    def __call__(self, conditions: Tensor, history: Tensor, x: Tensor) -> Tensor:
        """`conditions` is [rows, 2, width]."""
        ops = self._device.ops
        conditions = F.pad(conditions, (0, 0, 0, 1)) if self._is_second else conditions.sum(1, keepdim=True)
        timed = conditions.shape[1] - 1
        before = ops.product(history, self._history_in)
        template = torch.stack(
            [torch.cat([each, before, before], 1) for each in (conditions, torch.zeros_like(conditions))]
        )
        for time, size in zip(self._times, self._sizes, strict=True):
            tokens = template.clone()
            tokens[:, :, timed] += time
            tokens[:, :, -self._patch :] = ops.product(x.to(tokens.dtype), self._noisy_in)
            hidden = self._layers(tokens, slice(-self._patch, None))
            velocities = ops.linear(hidden, self._out_of, "logits").view(2, len(x), -1)
            guided, free = velocities
            along, squared = (velocities * free).sum(2, keepdim=True)
            velocity = torch.lerp(free * (along / (squared + 1e-8)), guided, GUIDANCE)
            x = x.sub(velocity.view(x.shape), alpha=size)
        return x


def _shape(config: Config, stack: Stack) -> tuple[DecoderConfig, DecoderVariant]:
    lm = config.lm_config
    return lm.decoder(stack), DecoderVariant(head_norms=False, branch_scale=lm.branch_scale(stack))
