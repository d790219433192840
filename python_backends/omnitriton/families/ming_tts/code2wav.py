"""Ming's VAE decoder, streamed exactly: latents are interpolated, go through a Qwen2, and become spectra to overlap."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.engine.codec_runner import Codec
from omnitriton.families.ming_tts.config import Vae
from omnitriton.layers.decoder import Decoder, DecoderVariant
from omnitriton.layers.history import History, Places
from omnitriton.layers.weights import Weights
from omnitriton.protocol.messages import Array, Body, Close, Code2WavRequest
from omnitriton.stages.code2wav.codec import CodecJob, CodecWorker
from omnitriton.stages.code2wav.worker import read_latents
from omnitriton.stages.worker import Port

OVERLAP = 4  # hops in a spectrum's window
DELAY = 2  # rows by which samples follow their own, since a window is centred on its hop
LARGEST_MAGNITUDE = 100


class VaeDecoder(Codec):
    """Its frame is a row of 20 ms: an interpolated latent, and then 1. Silent rows of zeros end a stream."""

    def __init__(self, weights: Weights, config: Vae, slots: int) -> None:
        weights = weights / "audio.decoder"
        own = config.dec_kwargs
        width = own.backbone.hidden_size
        hop = own.output_dim
        self.device = weights.device
        self.groups = own.latent_dim + 1
        self.samples_per_frame = hop
        self.skip = DELAY * hop
        variant = DecoderVariant(head_norms=False, qkv_bias=True, window=own.backbone.sliding_window)
        self.transformer = Decoder(weights / "decoder", own.backbone.decoder, variant)
        self._into = (weights / "fc1").affine(width, own.latent_dim)
        self._out_of = (weights / "head.out").affine(OVERLAP * hop + 2, width, norm=self.transformer.norm)
        self._window = torch.hann_window(OVERLAP * hop, device=weights.device.place)
        self._envelopes = self._in_hops(self._window.square()).view(-1, hop).flip(0)
        self._history = History(
            weights.device, slots, self.longest_chunk + OVERLAP, (OVERLAP + 1) * hop + 1, torch.float32
        )
        self.slot_bytes = self._history.slot_bytes

    def embed(self, codes: Tensor, frames: Tensor) -> Tensor:
        return self.device.ops.product(codes.view(torch.float32)[:, :-1].to(self.device.dtype), self._into)

    def synthesise(self, hidden: Tensor, codes: Tensor, frames: Tensor) -> Tensor:
        magnitude, phase = self.device.ops.linear(hidden, self._out_of, "logits").chunk(2, 1)
        magnitude = magnitude.exp().clamp(max=LARGEST_MAGNITUDE)
        waves = torch.fft.irfft(torch.complex(magnitude * phase.cos(), magnitude * phase.sin())) * self._window
        sounds = codes.view(torch.float32)[:, -1:]
        places = Places(frames, 1)
        wanted = places.reaching(OVERLAP)
        latest = self._history(torch.cat([self._in_hops(waves) * sounds, sounds], 1), places, wanted)
        latest = torch.where(wanted[..., None] >= 0, latest, 0)
        pieces = latest[..., :-1].flip(1).unflatten(2, (OVERLAP + 1, -1)).diagonal(dim1=1, dim2=2)
        return pieces.sum(2) / (latest[..., -1] @ self._envelopes).clamp(min=1e-11)

    def _in_hops(self, waves: Tensor) -> Tensor:
        """A window, padded to begin and end where a row's samples do."""
        hop = self.samples_per_frame
        return F.pad(waves, (hop - (hop * (OVERLAP - 1) // 2) % hop, (hop * (OVERLAP - 1) // 2) % hop))


class VaeWorker(CodecWorker):
    def __init__(self, codec: VaeDecoder, slots: int, config: Vae) -> None:
        super().__init__(codec, slots, config.sample_rate)
        self._config = config

    def new_job(self, port: Port, opening: Code2WavRequest) -> CodecJob:
        return _InterpolatingJob(self, port, opening, self._config)


class _InterpolatingJob(CodecJob):
    """A latent's last rows lie between it and the next, so they wait for that or for the stream's end."""

    def __init__(self, worker: CodecWorker, port: Port, opening: Code2WavRequest, config: Vae) -> None:
        super().__init__(worker, port, opening)
        self._config = config
        self._last_latent: np.ndarray | None = None
        self._latents = 0

    @property
    def length(self) -> int:
        return self._latents * self._config.hop

    def add_frames(self, frames: Array) -> None:
        latents = read_latents(frames).reshape(-1, self._config.dec_kwargs.latent_dim)
        rate = self._config.patch_size
        is_first = self._last_latent is None
        before = np.concatenate([latents[:1] if self._last_latent is None else self._last_latent, latents[:-1]])
        fractions = (np.arange(rate, dtype=np.float32)[:, None] + 0.5) / rate
        rows = np.concatenate(before[:, None] + fractions * (latents - before)[:, None])
        self._add_rows(rows[is_first * rate // 2 :])
        self._last_latent = latents[-1:]
        self._latents += len(latents)

    def feed(self, body: Body) -> None:
        if isinstance(body, Close) and self._last_latent is not None:
            self._add_rows(self._last_latent.repeat(self._config.patch_size // 2, 0), silent=DELAY)
        super().feed(body)

    def _add_rows(self, latents: np.ndarray, silent: int = 0) -> None:
        rows = np.pad(np.pad(latents, ((0, 0), (0, 1)), constant_values=1), ((0, silent), (0, 0)))
        self.codes = np.concatenate([self.codes, rows.view(np.int32)])
