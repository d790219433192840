"""Whisper's encoder and decoder, from the tensor names of the published checkpoints."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.engine.generation import NEVER, STOP_TOKEN
from omnitriton.engine.graphs import SlicedGraphs
from omnitriton.engine.input_buffers import InputBuffer
from omnitriton.engine.model import Model
from omnitriton.engine.sequence import Row
from omnitriton.families.whisper.alignment import affinity, alignment_heads
from omnitriton.kernels.operands import Heads, Layout, Linear, Segments
from omnitriton.layers import spectrogram
from omnitriton.layers.decoder import Decoder
from omnitriton.layers.encoder import (
    AudioStem,
    Norm,
    audio_layers,
    dense,
    joined,
    layer_norm,
    run_layers,
    segment_tiles,
)
from omnitriton.layers.weights import Weights

QUEUED_STEPS = 8


class WhisperEncoder:
    def __init__(self, weights: Weights, config: Any) -> None:
        self.device = weights.device
        self.rows: int = config.max_source_positions
        self.frames = 2 * self.rows
        self._log_mel = spectrogram.LogMel(config.num_mel_bins, self.device.place)
        self._stem = AudioStem(weights, config.num_mel_bins, config.d_model)
        self._positions = weights.take("embed_positions.weight", self.rows, config.d_model)
        self._layers = audio_layers(weights, config, key_bias=False)
        self.norm = layer_norm(weights / "layer_norm", config.d_model)

    def embed(self, samples: Tensor) -> Tensor:
        """Windows of `spectrogram.centred` samples, to their rows end to end."""
        logs = self._log_mel(samples)
        features = spectrogram.normalised(logs, logs.amax(2).amax(1)).to(self.device.dtype)
        return (self._stem(features) + self._positions).flatten(0, 1)

    def run(self, x: Tensor, segments: Segments) -> Iterator[float]:
        return run_layers(self._layers, x, segments, self.rows)


class _Layer(NamedTuple):
    self_norm: Norm
    qkv: Linear
    self_out: Linear
    cross_norm: Norm
    cross_query: Linear
    cross_kv: Linear
    cross_out: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear


class WhisperDecoder(Decoder):
    """Owns the layers' weights, and `cross_cache` with a slot for each window. The engine thread runs it.

    Its self-attention's keys and values are in the engine's pages.
    """

    def __init__(self, weights: Weights, config: Any, slots: int, aligned: list[tuple[int, int]]) -> None:
        self.device = weights.device
        self.aligned = aligned  # the layer and head of each that follows the sound
        self.aligned_queries: list[Tensor] = []  # theirs, in the latest step
        self.width = config.d_model
        count = config.decoder_attention_heads
        self.heads = Heads(count, count, self.width // count)
        self.layers: list[Any] = [_layer(weights / "layers" / at, config) for at in range(config.decoder_layers)]
        self.layer_norm = layer_norm(weights / "layer_norm", self.width)
        self._rows = config.max_source_positions
        self.cross_cache = self.device.empty(len(self.layers), 2, count, slots, self._rows, self.heads.width)
        self._identity_rope = self.device.zeros(1, 2, self.heads.width, dtype=torch.float32)
        self._identity_rope[:, 0] = 1
        self.rotary = self._rotary

    def _rotary(self, positions: Tensor) -> Tensor:
        """Its positions are in its input, so attention's rotation is by no angle."""
        return self._identity_rope.expand(len(positions), -1, -1).contiguous()

    def write_cross_cache(self, encoded: Tensor, slots: Tensor) -> None:
        """Keeps the keys and values of windows [count * rows, width] in these slots."""
        for layer, kept in zip(self.layers, self.cross_cache, strict=True):
            pairs = self.device.ops.product(encoded, layer.cross_kv).view(
                len(slots), self._rows, 2, self.heads.count, -1
            )
            kept.index_copy_(2, slots, pairs.permute(2, 3, 0, 1, 4))

    def run_layer(
        self, index: int, x: Tensor, rope: Tensor, cache: list[Tensor], layout: Layout, normed: Tensor | None = None
    ) -> None:
        ops = self.device.ops
        layer = self.layers[index]
        mixed = ops.attention(ops.linear(layer.self_norm(x), layer.qkv), self.heads, rope, cache[index], layout)
        ops.linear(mixed, layer.self_out, "add", x)
        queries = ops.linear(layer.cross_norm(x), layer.cross_query).view(len(x), self.heads.count, -1)
        earlier = self.aligned_queries if index else []
        self.aligned_queries = earlier + [queries[:, head] for own, head in self.aligned if own == index]
        keys, values = self.cross_cache[index].flatten(2, 3).transpose(1, 2)
        ops.linear(ops.segment_attention(queries, keys, values, self._segments(layout)), layer.cross_out, "add", x)
        ops.linear(F.gelu(ops.linear(layer.mlp_norm(x), layer.up)), layer.down, "add", x)

    def _segments(self, layout: Layout) -> Segments:
        if "cross_segments" not in layout.memo:
            assert layout.encoder_slots is not None
            tiles = layout.tiles.clone()
            tiles[:, 2] = layout.encoder_slots * self._rows
            tiles[:, 3].fill_(self._rows)
            layout.memo["cross_segments"] = Segments(tiles, layout.tile_tokens)
        return layout.memo["cross_segments"]


def _layer(weights: Weights, config: Any) -> _Layer:
    width = config.d_model
    inner = config.decoder_ffn_dim
    cross = weights / "encoder_attn"
    return _Layer(
        layer_norm(weights / "self_attn_layer_norm", width),
        joined(weights / "self_attn", ("q_proj", "k_proj", "v_proj"), width, "k_proj"),
        dense(weights / "self_attn.out_proj", width, width),
        layer_norm(weights / "encoder_attn_layer_norm", width),
        dense(cross / "q_proj", width, width),
        joined(cross, ("k_proj", "v_proj"), width, "k_proj"),
        dense(cross / "out_proj", width, width),
        layer_norm(weights / "final_layer_norm", width),
        dense(weights / "fc1", inner, width),
        dense(weights / "fc2", width, inner),
    )


class WhisperModel(Model):
    """Owns the decoder and its tables, on the engine thread. `generation` is the checkpoint's generation config.

    A row is a position and a token, as ids into one table. Its state is the last layer's output and the alignment
    heads' queries, so probabilities and times need no second pass, and cost a step two copies.
    """

    parts = 2
    cross_attends = True
    decoder: WhisperDecoder

    def __init__(self, weights: Weights, config: Any, generation: dict[str, Any], slots: int) -> None:
        own = weights / "model.decoder"
        width = config.d_model
        self._vocabulary: int = config.vocab_size
        tokens = own.take("embed_tokens.weight", self._vocabulary, width)
        self.steps = QUEUED_STEPS if weights.device.queues else 1
        positions = own.take("embed_positions.weight", config.max_target_positions, width)
        table = torch.cat([tokens, F.pad(positions, (0, 0, 0, self.steps))])  # a run of steps may pass the last
        tied = getattr(config, "tie_word_embeddings", True)
        head = table[: self._vocabulary] if tied else weights.take("proj_out.weight", self._vocabulary, width)
        bans = torch.zeros(self._vocabulary, dtype=torch.int8)
        bans[[*(generation.get("begin_suppress_tokens") or ()), config.eos_token_id]] = STOP_TOKEN
        bans[generation.get("suppress_tokens") or []] = NEVER
        decoder = WhisperDecoder(own, config, slots, alignment_heads(config, generation))
        super().__init__(decoder, table, weights.linear(head), bans.to(weights.device.place))
        self.state_width = width + len(decoder.aligned) * decoder.heads.width

    def next_row(self, conditioning: int, sample: list[int]) -> Row:
        """The conditioning is the position."""
        return (self._vocabulary + conditioning, *sample)

    def advance(self, rows: Tensor, samples: Tensor) -> None:
        rows[:, 0].add_(1)
        rows[:, 1:] = samples

    def sample(self, hidden: Tensor, sampler_rows: Tensor, out: Tensor) -> None:
        super().sample(self.decoder.layer_norm(hidden), sampler_rows, out)

    def state(self, ids: Tensor, hidden: Tensor) -> Tensor:
        return torch.cat([hidden, *self.decoder.aligned_queries], 1)

    def first_logprobs(self, states: Tensor, tokens: range) -> np.ndarray:
        """Of special tokens after each of these start tokens, where none is banned."""
        return self._logits(states).log_softmax(1)[:, tokens.start : tokens.stop].cpu().numpy()

    def logprobs(self, states: Tensor, tokens: list[int]) -> list[float]:
        """Of the token that each row gave."""
        logits = self._logits(states).masked_fill_(self.bans == NEVER, -torch.inf)
        return F.cross_entropy(logits, self.device.upload(torch.tensor(tokens)), reduction="none").neg_().tolist()

    def affinities(self, states: Tensor, slot: int, rows: int) -> np.ndarray:
        """Of these rows' tokens to the first `rows` of the window in `slot`."""
        decoder = self.decoder
        queries = states[:, decoder.width :].unflatten(1, (-1, decoder.heads.width)).transpose(0, 1)
        keys = torch.stack([decoder.cross_cache[layer, 0, head, slot] for layer, head in decoder.aligned])
        return affinity(queries, keys, rows).cpu().numpy()

    def _logits(self, states: Tensor) -> Tensor:
        """By torch and the matrix library, since a kernel of ours might be compiled anew for a number of rows."""
        _, gain, bias, eps = self.decoder.layer_norm
        normed = F.layer_norm(states[:, : self.decoder.width], gain.shape, gain, bias, eps)
        return self.device.ops.product(normed, self.head).float()


class Window(NamedTuple):
    samples: np.ndarray  # as `spectrogram.centred` gives them, without the zeros that follow
    slot: int
    size: int = 1


class WindowEncoder:
    """Encodes windows of any recordings together, from a graph by their number, into the decoder's slots."""

    def __init__(self, encoder: WhisperEncoder, decoder: WhisperDecoder, capacity: int) -> None:
        device = encoder.device
        self._encoder = encoder
        self._decoder = decoder
        self._samples = InputBuffer(device, capacity, spectrogram.span(encoder.frames), dtype=torch.float32)
        self._slots = InputBuffer(device, capacity, dtype=torch.int64)
        self._tile_rows = device.ops.segment_rows(encoder.rows)
        runs = [(at * encoder.rows, encoder.rows) for at in range(capacity)]
        self._tiles = (
            torch.from_numpy(segment_tiles(runs, self._tile_rows)).to(device.place).unflatten(0, (capacity, -1))
        )
        self._graphs = SlicedGraphs(device, self._forward, list(range(1, capacity + 1)))

    def __call__(self, windows: list[Window]) -> Iterator[float]:
        """It does not wait for the device, since the decoder's steps are queued behind it."""
        self._samples.send_ragged([window.samples for window in windows])
        self._slots.send([np.array([window.slot for window in windows])])
        return self._graphs.slices(len(windows))

    def _forward(self, count: int) -> Iterator[float]:
        x = self._encoder.embed(self._samples.device[:count])
        yield from self._encoder.run(x, Segments(self._tiles[:count].flatten(0, 1), self._tile_rows))
        self._decoder.write_cross_cache(self._encoder.norm(x), self._slots.device[:count])
