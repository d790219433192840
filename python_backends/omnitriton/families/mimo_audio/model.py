"""MiMo-Audio on the engine. The thinker only writes, and the talker also samples patches. They share the backbone."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from omnitriton.engine.generation import NEVER, STOP_TOKEN
from omnitriton.engine.model import Model
from omnitriton.engine.sequence import Row
from omnitriton.families.mimo_audio.config import Config
from omnitriton.families.mimo_audio.patches import QWEN2, PatchDecoder, PatchEncoder
from omnitriton.families.mimo_audio.template import Marks
from omnitriton.kernels.operands import Layout, Linear, SamplerColumn
from omnitriton.layers.decoder import Decoder
from omnitriton.layers.weights import Weights
from omnitriton.stages.talker.prompt import NO_TEXT, Codes

TURN = 5  # tokens, and then as many patches


class Backbone(NamedTuple):
    decoder: Decoder
    table: Tensor
    head: Linear


def backbone(weights: Weights, config: Config) -> Backbone:
    decoder = Decoder(weights / "model", config.backbone, QWEN2)
    table = weights.kept(weights.take("model.embed_tokens.weight", config.vocab_size, config.hidden_size))
    head = (weights / "lm_head").affine(config.vocab_size, config.hidden_size, bias=False, norm=decoder.norm)
    return Backbone(decoder, table, head)


class ThinkerModel(Model):
    injection_depth = 1

    def __init__(self, parts: Backbone, marks: Marks) -> None:
        super().__init__(*parts, parts.decoder.device.zeros(len(parts.table), dtype=torch.int8))
        self.bans[marks.ends_of_turn] = STOP_TOKEN
        self.bans[[marks.patch, marks.end_of_speech]] = NEVER


class TalkerModel(Model):
    """A sample is a token and a patch's codes, which are zeros unless the token is `marks.patch`.

    A row is a sample after one more id: a token that is read in place of the sample's text, or `NO_TEXT`.
    """

    samplers = 2
    injection_depth = 1

    def __init__(self, weights: Weights, config: Config, parts: Backbone, marks: Marks) -> None:
        super().__init__(*parts, weights.device.zeros(config.vocab_size, dtype=torch.int8))
        self.bans[[*marks.ends_of_turn, marks.end_of_speech]] = STOP_TOKEN
        self.marks = marks
        self.patch_frames = config.group_size
        self.outputs = 1 + config.patch_codes
        self.parts = 1 + self.outputs
        self._patch_encoder = PatchEncoder(weights, config)
        self._patch_decoder = PatchDecoder(weights, config, self.decoder, self._patch_encoder)

    def text_rows(self, tokens: list[int]) -> list[Row]:
        no_codes = (0,) * (self.outputs - 1)
        return [(NO_TEXT, token, *no_codes) for token in tokens]

    def patch_rows(self, patches: Codes) -> list[Row]:
        return [(NO_TEXT, self.marks.patch, *patch) for patch in patches]

    def next_row(self, conditioning: int, sample: list[int]) -> Row:
        return (conditioning, *sample)

    def allocate(self, slots: int) -> None:
        super().allocate(slots)
        self._patch_decoder.allocate(slots)

    def forward(self, ids: Tensor, layers: Callable[[Tensor], Tensor], rope: Tensor, layout: Layout) -> Tensor:
        imposed, sampled, codes = ids.split([1, 1, self.outputs - 1], 1)
        words = self.device.ops.embed(torch.where(imposed == NO_TEXT, sampled, imposed), self.table)
        return layers(torch.where(sampled == self.marks.patch, self._patch_encoder(codes), words))

    def sample_step(self, hidden: Tensor, sampler_rows: Tensor, out: Tensor) -> None:
        self.sample(hidden, sampler_rows, out)
        self.seen[:, self.marks.patch].zero_()  # a repetition penalty is for the words
        self._patch_decoder(hidden, sampler_rows[:, 1], out[:, 1:], self.nearly_done)
        out[:, 1:].mul_(out[:, :1] == self.marks.patch)


class DummyTalkerModel(TalkerModel):
    """Random weights would hardly ever speak, so this takes turns between text and patches as a trained model does."""

    def sample(self, hidden: Tensor, sampler_rows: Tensor, out: Tensor) -> None:
        super().sample(hidden, sampler_rows, out)
        out[:, 0].masked_fill_(sampler_rows[:, 0, SamplerColumn.STEP] % (2 * TURN) >= TURN, self.marks.patch)
