"""CosyVoice3's code2wav stage: ten Euler steps of a DiT make two frames of each code, and HiFT plays them."""

import hashlib

import torch
import torch.nn.functional as F
from torch import Tensor

from omnitriton.families.cosyvoice3.config import Config
from omnitriton.families.cosyvoice3.hift import PITCH_LOOKAHEAD, Filter, Source, filter_rows
from omnitriton.kernels.operands import Block
from omnitriton.layers.hifigan import convolution, product_dtype
from omnitriton.layers.mel_dit import MelDiT, Reach, Shape, affine
from omnitriton.layers.ode_solver import EULER, Solver
from omnitriton.layers.weights import Weights
from omnitriton.loading.models import in_float32
from omnitriton.protocol.errors import RequestError, SetupError
from omnitriton.protocol.messages import Array, Code2WavRequest, encode
from omnitriton.protocol.parameters import LARGEST
from omnitriton.stages.arrays import to_tensor
from omnitriton.stages.code2wav.flow_codec import Chunking, FlowCodec, Voice

POSITION_TAPS = 31
POSITION_GROUPS = 16
LONGEST_PROMPT = 750  # codes
NOISE_FRAMES = 15_000
SILENCES = frozenset((1, 2, 28, 29, 55, 248, 494, 2241, 2242, 2322, 2323))  # the codes of pauses and breaths
LONGEST_SILENCE = 5


class Token2Wav(FlowCodec):
    """Owns the weights of the DiT and the vocoder, and the initial noise. The code2wav engine thread runs it."""

    def __init__(self, flow: Weights, hift: Weights, config: Config) -> None:
        own = config.flow
        dit = own.decoder.estimator
        self._dtype = flow.device.dtype
        vocoder_dtype = product_dtype(hift.device)
        flow = in_float32(flow)
        hift = in_float32(hift)
        mels = own.output_size
        peek = own.pre_lookahead_layer
        sizes = mels, dit.dim, dit.heads, dit.dim_head, dit.dim * dit.ff_mult, dit.static_chunk_size
        shape = Shape(*sizes, [Reach(LARGEST, 0)] * dit.depth, "ff.ff.0.0", "ff.ff.2")
        estimator = flow / "decoder.estimator"
        solver = Solver(EULER, 10, own.decoder.cfm_params.content.inference_cfg_rate)
        self.device = flow.device
        self.dit = MelDiT(estimator, shape, solver, self._dtype)
        self.source = Source(hift, config.hift)
        self._filter = Filter(hift, config.hift, vocoder_dtype)
        self.codebook = own.vocab_size
        self.frames_per_code = own.token_mel_ratio
        self.features = mels + self.source.hop
        block = dit.static_chunk_size // 2
        delay = PITCH_LOOKAHEAD + config.hift.conv_pre_look_right + 1
        self.chunking = Chunking(
            block // 2, peek.pre_lookahead_len, block, 2 * block, 2 * block, 0, LONGEST_PROMPT, 42, delay, call=1300
        )

        self._codes = flow.take("input_embedding.weight", own.vocab_size, mels)
        layer = flow / "pre_lookahead_layer"
        self._ahead = convolution(layer / "conv1", peek.channels, mels, peek.pre_lookahead_len + 1, True)
        self._behind = convolution(layer / "conv2", mels, peek.channels, 3, True)
        self._speaker = affine(flow / "spk_embed_affine_layer", mels, own.spk_embed_dim)
        matrix, self._free = affine(estimator / "input_embed.proj", dit.dim, 4 * mels)
        self.of_point = matrix[:, :mels].contiguous()
        self._of_conditions = matrix[:, mels:].contiguous()
        layers = (estimator / f"input_embed.conv_pos_embed.conv{at}.0" for at in (1, 2))
        self._positions = [
            (each.weight.mT.contiguous().to(self._dtype), each.bias.to(self._dtype))
            for each in (convolution(own, dit.dim, dit.dim // POSITION_GROUPS, POSITION_TAPS, True) for own in layers)
        ]
        self._mix = self.device.ops.mix_grouped
        if shape.block < POSITION_TAPS - 1:
            raise SetupError(f"a static_chunk_size under {POSITION_TAPS - 1} is not supported")
        self._tails = self._new_tails(1)
        # The makers start every utterance from this one noise.
        self.noise = torch.randn(mels, NOISE_FRAMES, generator=torch.Generator().manual_seed(0)).T.contiguous()

    def voice(self, opening: Code2WavRequest) -> Voice:
        embedding = self._take(opening.speaker, self._speaker[0].shape[1])
        mel = self._take(opening.mel, opening.unplayed * self.frames_per_code, self.dit.shape.mels)
        voice = _Clone(self, F.linear(F.normalize(embedding, dim=0), *self._speaker), mel)
        if opening.unplayed:
            voice.digest = hashlib.sha256(encode([opening.speaker, opening.mel])).digest()
        return voice

    def allocate(self, pages: int) -> None:
        super().allocate(pages)
        self._tails = self._new_tails(pages)

    def _new_tails(self, pages: int) -> Tensor:
        """Each page's last inputs to the convolutions that embed positions, which the next block's reach back to."""
        sizes = len(self.dit.solver.times), len(self._positions), 2, pages, POSITION_TAPS - 1, self.dit.shape.width
        return self.device.zeros(*sizes, dtype=self._dtype)

    def conditions(self, codes: list[int], start: int, end: int, prompt: Tensor, speaker: Tensor) -> Tensor:
        """`start` and `end` count codes here."""
        first = max(0, start - self._behind.before)
        peek = self.chunking.peek
        vectors = self._codes[torch.tensor(codes[first : end + peek]).to(self.device.place, non_blocking=True)]
        vectors = F.pad(vectors, (0, 0, 0, end + peek - first - len(vectors)))
        wide = F.pad(F.leaky_relu(filter_rows(vectors, *self._ahead[:2])), (0, 0, self._behind.before, 0))
        encoded = (filter_rows(wide, *self._behind[:2]) + vectors[: end - first])[start - first :]
        encoded = encoded.repeat_interleave(self.frames_per_code, 0)
        prompt = prompt[start * self.frames_per_code :]
        parts = F.pad(prompt, (0, 0, 0, len(encoded) - len(prompt))), encoded, speaker.expand(len(encoded), -1)
        return F.pad(F.linear(torch.cat(parts, 1), self._of_conditions)[:, None], (0, 0, 0, 1)) + self._free

    def embed(self, point: Tensor, conditions: Tensor, blocks: Tensor, evaluation: int) -> Tensor:
        x = super().embed(point, conditions, blocks, evaluation)
        positions = x.to(self._dtype)
        for layer, tails in zip(self._positions, self._tails[evaluation], strict=True):
            positions = self._mix(_with_history(positions, blocks, tails), *layer)
        return x.add_(positions)

    def vocode(self, features: Tensor, lengths: Tensor) -> Tensor:
        return self._filter(features[..., : self.dit.shape.mels], features[..., self.dit.shape.mels :], lengths)

    def _take(self, array: Array | None, *shape: int) -> Tensor:
        tensor = to_tensor(array) if array else torch.zeros(shape)
        if tensor.shape != shape or not tensor.isfinite().all():
            raise RequestError("in", "the speaker does not fit the decoder")
        return tensor.to(self.device.place, torch.float32)


def _with_history(x: Tensor, blocks: Tensor, tails: Tensor) -> Tensor:
    """Each block after the end of the one before it, which may be in a page. It also writes those that are kept."""
    halves = x.unflatten(0, (2, -1))
    own = halves[:, :, -tails.shape[2] :]
    index = blocks[:, Block.INDEX, None, None]
    follows_page = index == blocks[:, Block.CACHED, None, None]
    before = torch.where(follows_page, tails[:, blocks[:, Block.LAST_PAGE]], own.roll(1, 1))
    tails[:, blocks[:, Block.KEEP]] = own
    return torch.cat([before.masked_fill_(index == 0, 0), halves], 2).flatten(0, 1)


class _Clone(Voice):
    def __init__(self, codec: Token2Wav, speaker: Tensor, prompt: Tensor) -> None:
        self._codec = codec
        self._speaker = speaker
        self._prompt = prompt
        self._turns: Tensor | float = 0.0  # the source's phase before the next frame to be played
        self._silence = 0

    def spoken(self, codes: list[int]) -> list[int]:
        kept = []
        for code in codes:
            self._silence = self._silence + 1 if code in SILENCES else 0
            kept += [code] * (self._silence <= LONGEST_SILENCE)
        return kept

    def conditions(self, codes: list[int], start: int, end: int) -> Tensor:
        rate = self._codec.frames_per_code
        return self._codec.conditions(codes, start // rate, end // rate, self._prompt, self._speaker)

    def noise(self, start: int, end: int) -> Tensor:
        return self._codec.noise[torch.arange(start, end) % NOISE_FRAMES]

    def features(self, mel: Tensor, position: int, played: slice) -> Tensor:
        source = self._codec.source
        pitch = source.pitch(mel)
        turns = source.turns(pitch)
        turns = (turns - turns[played.start] + self._turns) % 1
        self._turns = turns[played.stop]
        return torch.cat([mel, source(pitch, turns[1:], position)], 1)
