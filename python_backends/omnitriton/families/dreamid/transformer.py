"""Two of Wan's DiTs, side by side. In each block, each also attends to the other's rows. Any sizes share a pass."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.families.dreamid.config import AUDIO_CHANNELS, TEXT_TOKENS, VIDEO_CHANNELS, Config, Dit
from omnitriton.kernels.packing import GATE, SCALE
from omnitriton.layers.blocks import Block, chain, linear
from omnitriton.layers.encoder import layer_norm
from omnitriton.layers.timesteps import time_embedder
from omnitriton.layers.weights import Weights

EPS = 1e-6
AUDIO_TAPS = 7
Rotation = tuple[Tensor, Tensor]


class Side(NamedTuple):
    """One sequence's video or its sound."""

    x: Tensor  # [rows, width], from `Tower.embed`
    angles: Tensor
    text: Tensor  # from `Tower.context`


class Pair(NamedTuple):
    video: Side
    audio: Side
    time: float  # the noise level, in thousandths


class _Rows:
    """One tower's rows of a pass, end to end."""

    def __init__(self, sides: Sequence[Side]) -> None:
        self.x = torch.cat([side.x for side in sides])
        self.counts = [len(side.x) for side in sides]
        self.texts = torch.cat([side.text for side in sides])
        self.groups = torch.arange(len(sides)).repeat_interleave(torch.tensor(self.counts)).int().to(self.x.device)
        angles = torch.cat([side.angles for side in sides]).repeat_interleave(2, 1)[None, :, None]
        self.rotation = angles.cos(), angles.sin()


class _Attention:
    def __init__(self, weights: Weights, shape: Dit) -> None:
        self._ops = weights.device.ops
        self._heads = shape.num_heads
        self.q, self.k, self.v, self.out = (linear(weights / name, shape.dim, shape.dim) for name in "qkvo")
        self.q_gain, self.k_gain = (weights.take(f"norm_{name}.weight", shape.dim) for name in "qk")

    def normed(self, x: Tensor, gain: Tensor, rotation: Rotation | None = None) -> Tensor:
        """In place."""
        self._ops.row_norm_rope(x, gain, EPS, rotation)
        return x

    def mix(self, q: Tensor, k: Tensor, v: Tensor, queries: list[int], keys: list[int]) -> Tensor:
        """`queries` and `keys` count each sequence's."""
        mixed = []
        for own in zip(q.split(queries), k.split(keys), v.split(keys), strict=True):
            by_head = (each.unflatten(1, (self._heads, -1)).transpose(0, 1)[None] for each in own)
            mixed.append(F.scaled_dot_product_attention(*by_head)[0].transpose(0, 1).flatten(1))
        return mixed[0].contiguous() if len(mixed) == 1 else torch.cat(mixed)


class _Block:
    """`modulate` takes a block of two halves. This has three, and the middle one has a plain norm and no gate."""

    def __init__(self, weights: Weights, shape: Dit) -> None:
        width = shape.dim
        cross = weights / "cross_attn"
        self._ops = weights.device.ops
        self._table = weights.take("modulation.modulation", 1, 6, width).float()
        self._own = _Attention(weights / "self_attn", shape)
        self._cross = _Attention(cross, shape)
        self._cross_gain, self._cross_bias = (weights.take(f"norm3.{name}", width) for name in ("weight", "bias"))
        self._twin_norm = layer_norm(cross / "pre_attn_norm_fusion", width, EPS)
        self._twin_k, self._twin_v = (linear(cross / f"{name}_fusion", width, width) for name in "kv")
        self._twin_gain = cross.take("norm_k_fusion.weight", width)
        self._up = (weights / "ffn.0").affine(shape.ffn_dim, width)
        self._down = linear(weights / "ffn.2", shape.ffn_dim, width)

    def attend_to_itself(self, rows: _Rows, modulations: Tensor) -> Tensor:
        """Moves `rows.x` on, and gives the input for `finish`."""
        own = self._own
        mods = self._table + modulations
        mods[:, 3] = self._cross_bias
        mods[:, 3 + SCALE] = self._cross_gain.float() - 1
        _, normed = self._ops.modulate(rows.x, None, mods, 0, rows.groups, EPS)
        q = own.normed(own.q(normed), own.q_gain, rows.rotation)
        k = own.normed(own.k(normed), own.k_gain, rows.rotation)
        mixed = own.mix(q, k, own.v(normed), rows.counts, rows.counts)
        rows.x, normed = self._ops.modulate(rows.x, own.out(mixed), mods, 1, rows.groups, EPS)
        return normed

    def finish(self, rows: _Rows, normed: Tensor, twin: _Rows, modulations: Tensor) -> Tensor:
        """Attention to the text and to the other tower's rows, and the MLP. It gives the next `rows.x`."""
        mods = self._table + modulations
        mods[:, GATE] = 1
        x, normed = self._ops.modulate(rows.x, self._attend_across(rows, normed, twin), mods, 1, rows.groups, EPS)
        branch = self._down(self._ops.gelu_product(normed, self._up, tanh=True))
        return self._ops.modulate(x, branch, mods, 2, rows.groups, EPS)[0]

    def _attend_across(self, rows: _Rows, normed: Tensor, twin: _Rows) -> Tensor:
        cross = self._cross
        q = cross.q(normed)
        turned = cross.normed(q.clone(), cross.q_gain, rows.rotation)
        keys = cross.normed(cross.k(rows.texts), cross.k_gain)
        texts = [TEXT_TOKENS] * len(rows.counts)
        mixed = cross.mix(cross.normed(q, cross.q_gain), keys, cross.v(rows.texts), rows.counts, texts)
        other = self._twin_norm(twin.x)
        keys = cross.normed(self._twin_k(other), self._twin_gain, twin.rotation)
        return cross.out(mixed.add_(cross.mix(turned, keys, self._twin_v(other), rows.counts, twin.counts)))


class Tower:
    """One of the DiTs. `embed` takes tokens of latents to its rows."""

    def __init__(self, weights: Weights, config: Config, embed: Block, channels: int) -> None:
        width = config.dit.dim
        text = weights / "text_embedding"
        self.embed = embed
        self.blocks = [_Block(weights / "blocks" / at, config.dit) for at in range(config.dit.num_layers)]
        self.time = time_embedder((weights / "time_embedding").spelt({"embedding.mlp.": "embedding."}), width, F.silu)
        self._modulations = linear(weights / "time_projection.1", width, 6 * width)
        self._text = linear(text / 0, config.text_encoder.d_model, width), linear(text / 2, width, width)
        self._head_table = weights.take("head.modulation", 1, 2, width)[0]
        self._head = linear(weights / "head.head", width, channels)

    def context(self, states: Tensor) -> Tensor:
        """The padding is attended to, as it was in training."""
        first, second = self._text
        return second(F.gelu(first(F.pad(states, (0, 0, 0, TEXT_TOKENS - len(states)))), approximate="tanh"))

    def modulations(self, time: Tensor) -> Tensor:
        return self._modulations(F.silu(time)).unflatten(1, (6, -1)).float()

    def flow(self, x: Tensor, time: Tensor) -> Tensor:
        shift, scale = self._head_table + time
        return self._head(F.layer_norm(x, scale.shape, 1 + scale, shift, EPS)).float()


class Transformer:
    """Owns both DiTs' weights, and no request's state."""

    def __init__(self, weights: Weights, config: Config) -> None:
        video = weights / "video_model"
        audio = weights / "audio_model"
        width = config.dit.dim
        self._place = weights.device.place
        self.video = Tower(video, config, _video_embedder(video / "patch_embedding", width), 4 * VIDEO_CHANNELS)
        self.audio = Tower(audio, config, _audio_embedder(audio / "patch_embedding", width), AUDIO_CHANNELS)

    def __call__(self, pairs: list[Pair]) -> list[tuple[Tensor, Tensor]]:
        """Each one's flows, for all the video's rows and all the sound's, in float32."""
        towers = self.video, self.audio
        video = _Rows([pair.video for pair in pairs])
        audio = _Rows([pair.audio for pair in pairs])
        levels = torch.tensor([pair.time for pair in pairs], device=self._place)
        times = [tower.time(levels) for tower in towers]
        video_mods, audio_mods = (tower.modulations(time) for tower, time in zip(towers, times, strict=True))
        for video_block, audio_block in zip(self.video.blocks, self.audio.blocks, strict=True):
            video_normed = video_block.attend_to_itself(video, video_mods)
            audio_normed = audio_block.attend_to_itself(audio, audio_mods)
            sound = audio_block.finish(audio, audio_normed, video, audio_mods)
            video.x = video_block.finish(video, video_normed, audio, video_mods)
            audio.x = sound
        flows = [
            map(tower.flow, rows.x.split(rows.counts), time)
            for tower, rows, time in zip(towers, (video, audio), times, strict=True)
        ]
        return list(zip(*flows, strict=True))


def _video_embedder(weights: Weights, width: int) -> Block:
    """For tokens whose channels come last."""
    kernel = weights.take("weight", width, VIDEO_CHANNELS, 1, 2, 2).movedim(1, -1).flatten(1)
    bias = weights.take("bias", width)
    return lambda tokens: F.linear(tokens, kernel, bias)


def _audio_embedder(weights: Weights, width: int) -> Block:
    inner = 8 * width // 3
    inner += -inner % 256
    first = chain([_over_time(weights / 0, AUDIO_CHANNELS, width, weights.take("0.bias", width)), F.silu])
    gate, up = (_over_time(weights / f"2.w{at}", width, inner) for at in (1, 3))
    down = _over_time(weights / "2.w2", inner, width)
    return chain([first, lambda x: down(F.silu(gate(x)) * up(x))])


def _over_time(weights: Weights, inputs: int, outputs: int, bias: Tensor | None = None) -> Block:
    """A convolution of [times, channels], as a product."""
    kernel = weights.take("weight", outputs, inputs, AUDIO_TAPS).flatten(1)
    margin = AUDIO_TAPS // 2
    return lambda x: F.linear(F.pad(x, (0, 0, margin, margin)).unfold(0, AUDIO_TAPS, 1).flatten(1), kernel, bias)
