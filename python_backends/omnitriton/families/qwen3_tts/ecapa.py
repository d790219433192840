"""ECAPA-TDNN, from a spectrogram to a speaker's embedding, for a padded batch. Activations are [count, time, channels].

Convolutions mirror each clip at its own end, and averages weigh its padding as nothing.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.families.qwen3_tts.config import SpeakerEncoder
from omnitriton.layers.weights import Weights
from omnitriton.stages.talker.spectrogram import reflect


class EcapaTdnn:
    """Holds only weights. A call reads nothing on the host, so a graph can record it."""

    def __init__(self, weights: Weights, config: SpeakerEncoder) -> None:
        channels = config.enc_channels
        taps = config.enc_kernel_sizes
        dilations = config.enc_dilations
        self._dtype = weights.device.dtype
        self._first = _Tdnn(weights / "blocks.0", config.mel_dim, channels[0], taps[0], dilations[0])
        self._blocks = [_SERes2Block(weights / "blocks" / at, config, at) for at in range(1, len(channels) - 1)]
        self._aggregate = _Tdnn(weights / "mfa", channels[-1], channels[-1], taps[-1], dilations[-1])
        self._pool = _AttentivePooling(weights / "asp", channels[-1], config.enc_attention_channels)
        self._project = _Dense(weights / "fc", 2 * channels[-1], config.enc_dim)

    def __call__(self, mel: Tensor, lengths: Tensor) -> Tensor:
        batch = _Batch(lengths, mel.shape[1])
        x = self._first(mel.to(self._dtype), batch)
        outputs = []
        for block in self._blocks:
            x = block(x, batch)
            outputs.append(x)
        x = self._aggregate(torch.cat(outputs, 2), batch)
        return self._project(self._pool(x, batch))


class _Batch:
    """Where each clip of one call ends."""

    def __init__(self, lengths: Tensor, time: int) -> None:
        self._lengths = lengths
        self._time = time
        self._sources: dict[tuple[int, int], Tensor] = {}
        inside = torch.arange(time, device=lengths.device) < lengths[:, None]
        self.padding = ~inside  # [count, time]
        self.shares = inside / lengths[:, None]  # of each frame in its clip's mean

    def windows(self, x: Tensor, taps: int, dilation: int) -> Tensor:
        """Each frame's inputs side by side."""
        if (taps, dilation) not in self._sources:
            span = (taps - 1) * dilation
            positions = torch.arange(-(span // 2), self._time + span - span // 2, device=x.device)
            sources = reflect(positions, self._lengths).unfold(1, span + 1, 1)[..., ::dilation]
            self._sources[taps, dilation] = sources.reshape(len(x), -1, 1)
        return x.gather(1, self._sources[taps, dilation].expand(-1, -1, x.shape[2])).view(len(x), self._time, -1)


class _Dense:
    """A convolution's weights, for inputs whose taps lie side by side."""

    def __init__(self, weights: Weights, inputs: int, outputs: int, taps: int = 1) -> None:
        self.weight = weights.take("weight", outputs, inputs, taps).mT.flatten(1)
        self.bias = weights.take("bias", outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class _Tdnn:
    def __init__(self, weights: Weights, inputs: int, outputs: int, taps: int = 1, dilation: int = 1) -> None:
        self._dense = _Dense(weights / "conv", inputs, outputs, taps)
        self._taps = taps
        self._dilation = dilation

    def __call__(self, x: Tensor, batch: _Batch) -> Tensor:
        if self._taps > 1:
            x = batch.windows(x, self._taps, self._dilation)
        return self._dense(x).relu_()


class _SERes2Block:
    def __init__(self, weights: Weights, config: SpeakerEncoder, at: int) -> None:
        channels = config.enc_channels[at]
        part = channels // config.enc_res2net_scale
        self._before = _Tdnn(weights / "tdnn1", config.enc_channels[at - 1], channels)
        self._res2net = [
            _Tdnn(
                weights / "res2net_block.blocks" / each,
                part,
                part,
                config.enc_kernel_sizes[at],
                config.enc_dilations[at],
            )
            for each in range(config.enc_res2net_scale - 1)
        ]
        self._after = _Tdnn(weights / "tdnn2", channels, channels)
        self._squeeze = _Dense(weights / "se_block.conv1", channels, config.enc_se_channels)
        self._excite = _Dense(weights / "se_block.conv2", config.enc_se_channels, channels)

    def __call__(self, x: Tensor, batch: _Batch) -> Tensor:
        first, *parts = self._before(x, batch).chunk(len(self._res2net) + 1, 2)
        outputs: list[Tensor] = []
        for layer, part in zip(self._res2net, parts, strict=True):
            outputs.append(layer(part + outputs[-1] if outputs else part, batch))
        y = self._after(torch.cat([first, *outputs], 2), batch)
        mean = (batch.shares[:, None] @ y.float()).to(y.dtype)
        gate = self._excite(self._squeeze(mean).relu_()).sigmoid_()
        return torch.addcmul(x, y, gate)


class _AttentivePooling:
    """Each channel's mean and deviation over time, weighted by an attention that sees the unweighted ones too."""

    def __init__(self, weights: Weights, channels: int, inner: int) -> None:
        hidden = _Dense(weights / "tdnn.conv", 3 * channels, inner)
        self._of_frame = hidden.weight[:, :channels].contiguous()
        self._of_clip = hidden.weight[:, channels:].contiguous()
        self._bias = hidden.bias
        self._score = _Dense(weights / "conv", inner, channels).weight  # a softmax over time cancels its bias

    def __call__(self, x: Tensor, batch: _Batch) -> Tensor:
        series = x.mT.contiguous().float()  # time last, where sums and softmax are fast
        overall = _statistics(series, batch.shares[:, None]).to(x.dtype)
        hidden = F.linear(x, self._of_frame) + F.linear(overall, self._of_clip, self._bias)[:, None]
        scores = torch.bmm(self._score.expand(len(x), -1, -1), hidden.relu_().tanh_().mT)
        attention = scores.masked_fill_(batch.padding[:, None], -torch.inf).softmax(2, dtype=torch.float32)
        return _statistics(series, attention).to(x.dtype)


def _statistics(series: Tensor, shares: Tensor) -> Tensor:
    mean = (series * shares).sum(2)
    variance = (series - mean[..., None]).square_().mul_(shares).sum(2)
    return torch.cat([mean, variance.clamp_(min=1e-12).sqrt_()], 1)
