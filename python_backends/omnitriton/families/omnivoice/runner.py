"""Runs one unmasking step for many passages, laid end to end, from a CUDA graph by total tokens."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from omnitriton.engine.graphs import BucketedGraphs, lengths_up_to
from omnitriton.engine.input_buffers import StepInputs
from omnitriton.engine.scheduler import pages_for
from omnitriton.engine.sequence import Row
from omnitriton.families.omnivoice.model import MaskedModel, schedule
from omnitriton.kernels.operands import PAGE
from omnitriton.ops.noise import uniform_noise

MOST_TOKENS = 6144  # in a step, and so of one passage
SCORE_RANGE = 1e4  # no score is further from zero


@dataclass(eq=False)
class Passage:
    """Its frames go through the model twice: after its prompt, and alone."""

    prompt: list[Row]
    frames: int
    seed: int
    temperature: float  # of the noise on the order in which codes are decided
    slot: int | None = None  # from its first step on
    counts: list[int] = field(default_factory=list)  # of the codes that each step decides
    step: int = 0

    @property
    def tokens(self) -> int:
        return len(self.prompt) + 2 * self.frames

    @property
    def is_done(self) -> bool:
        return self.slot is not None and self.step == len(self.counts)


class Column(IntEnum):
    """Of the int32 row that places one frame in a step."""

    GUIDED = 0  # its token after the prompt
    FREE = 1  # its token without
    HOME = 2  # its row of ids
    FIRST = 3  # its passage's first frame in the step
    LIMIT = 4  # the step's codes of earlier passages, and as many of its own as are to be decided
    SEED = 5
    STEP = 6
    TEMPERATURE = 7  # float32 bits


class MaskedRunner:
    """Owns each slot's ids, the graphs and their buffers. The talker's engine thread runs it.

    A passage's ids stay on the device, so the host reads nothing until its last step. Keys and values last only for a
    layer, so all layers share one cache.
    """

    def __init__(self, model: MaskedModel, slots: int) -> None:
        device = model.device
        self._model = model
        self._device = device
        self._slots = slots
        self.free_slots = list(range(slots))
        self._ids = device.zeros(slots * MOST_TOKENS + 1, model.groups, dtype=torch.int32)  # padding has the last
        self._offsets = torch.tensor(model.offsets, dtype=torch.int32, device=device.place)
        self._tile_tokens = device.ops.tile_tokens(model.decoder.heads)
        tiles = MOST_TOKENS // self._tile_tokens + 2 * slots
        self._pages = np.arange(pages_for(MOST_TOKENS) + 2 * slots, dtype=np.int32)
        heads = model.decoder.heads
        self._cache = [device.zeros(len(self._pages) * PAGE, 2, heads.kv_count, heads.width)] * len(
            model.decoder.layers
        )
        self._inputs = StepInputs(
            device,
            MOST_TOKENS,
            tiles,
            len(self._pages),
            homes=(MOST_TOKENS,),
            positions=(MOST_TOKENS,),
            lengths=(tiles,),
            frames=(MOST_TOKENS // 2, len(Column)),
        )
        self._sent = device.signal()
        self._describe([])
        self._graphs = BucketedGraphs(device, self._step, lengths_up_to(MOST_TOKENS, 64))
        device.synchronize()
        device.release_unused()

    def step(self, passages: list[Passage]) -> None:
        """Together they have at most `MOST_TOKENS`, and there is a free slot for each that is new."""
        self._device.activate()
        for passage in passages:
            if passage.slot is None:
                self._admit(passage)
        self._sent.wait()  # the last step's description has left the host
        self._describe(passages)
        self._sent.queue()
        self._graphs(sum(passage.tokens for passage in passages))
        for passage in passages:
            passage.step += 1

    def codes(self, passage: Passage) -> np.ndarray:
        """int16 [frames, groups]. It waits for the device."""
        first = self._home(passage) + len(passage.prompt)
        return (self._ids[first : first + passage.frames] - self._offsets).short().cpu().numpy()

    def release(self, passage: Passage) -> None:
        if passage.slot is not None:
            self.free_slots.append(passage.slot)
            passage.slot = None

    def _admit(self, passage: Passage) -> None:
        model = self._model
        passage.slot = self.free_slots.pop()
        passage.counts = schedule(passage.frames * model.groups)
        rows = np.array(passage.prompt + model.rows([], [[model.mask] * model.groups]) * passage.frames, np.int32)
        self._ids[self._home(passage) :][: len(rows)] = self._device.upload(torch.from_numpy(rows))

    def _home(self, passage: Passage) -> int:
        assert passage.slot is not None
        return passage.slot * MOST_TOKENS

    def _describe(self, passages: list[Passage]) -> None:
        host = self._inputs.host
        padding = len(self._ids) - 1
        host["homes"][:] = padding
        host["frames"][:] = 0
        host["frames"][:, Column.HOME] = padding
        host["frames"][:, Column.FIRST] = MOST_TOKENS
        runs = []
        lengths: list[int] = []
        token = frame = page = 0
        for passage in passages:
            self._describe_frames(passage, token, frame)
            frame += passage.frames
            for skipped in (0, len(passage.prompt)):
                length = len(passage.prompt) + passage.frames - skipped
                host["positions"][token : token + length] = np.arange(length)
                host["homes"][token : token + length] = np.arange(length) + self._home(passage) + skipped
                runs.append((0, length, page))
                lengths += [length] * -(-length // self._tile_tokens)
                token += length
                page += pages_for(length)
        host["lengths"][: len(lengths)] = lengths
        self._inputs.send(runs, self._pages[:page], self._tile_tokens)

    def _describe_frames(self, passage: Passage, token: int, frame: int) -> None:
        rows = self._inputs.host["frames"][frame : frame + passage.frames]
        after_prompt = len(passage.prompt) + np.arange(passage.frames)
        rows[:, Column.GUIDED] = token + after_prompt
        rows[:, Column.FREE] = token + after_prompt + passage.frames
        rows[:, Column.HOME] = self._home(passage) + after_prompt
        rows[:, Column.FIRST] = frame
        rows[:, Column.LIMIT] = frame * self._model.groups + passage.counts[passage.step]
        rows[:, Column.SEED] = passage.seed
        rows[:, Column.STEP] = passage.step
        rows.view(np.float32)[:, Column.TEMPERATURE] = passage.temperature

    def _step(self, tokens: int) -> None:
        model = self._model
        inputs = self._inputs.device
        layout = self._inputs.layout(tokens, 2 * self._slots, self._tile_tokens)
        x = self._device.ops.embed(self._ids.index_select(0, inputs["homes"][:tokens]), model.table)
        rope = model.decoder.rotary(inputs["positions"][:tokens, None].float().expand(-1, 3))
        model.decoder(x, rope, self._cache, layout)
        frames = inputs["frames"][: tokens // 2]
        codes, scores = model.predict(
            *(x.index_select(0, frames[:, column]) for column in (Column.GUIDED, Column.FREE))
        )
        ids = self._ids.index_select(0, frames[:, Column.HOME])
        chosen = _most_confident(
            scores + _gumbel_noise(frames, model.groups), ids == self._offsets + model.mask, frames
        )
        self._ids[frames[:, Column.HOME].long()] = torch.where(chosen, codes.int() + self._offsets, ids)


def _gumbel_noise(frames: Tensor, groups: int) -> Tensor:
    places = (
        torch.arange(len(frames) * groups, device=frames.device).view(-1, groups)
        - groups * frames[:, Column.FIRST, None]
    )
    uniform = uniform_noise(frames[:, Column.SEED, None], frames[:, Column.STEP, None], places)
    return -(-uniform.log()).log() * frames.view(torch.float32)[:, Column.TEMPERATURE, None]


def _most_confident(scores: Tensor, masked: Tensor, frames: Tensor) -> Tensor:
    """Which codes each passage decides. One sort serves them all: by passage, and within that by score."""
    scores = torch.where(masked, scores.nan_to_num().clamp(1 - SCORE_RANGE, SCORE_RANGE - 1), -SCORE_RANGE)
    order = (frames[:, Column.FIRST, None].double() * (2 * SCORE_RANGE) - scores).flatten().argsort()
    ranks = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return ranks.view(scores.shape) < frames[:, Column.LIMIT, None]
