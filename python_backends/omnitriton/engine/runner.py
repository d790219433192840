"""Runs a planned step on the device, from a CUDA graph where there is one for its size."""

from array import array
from collections.abc import Callable, Iterable
from functools import partial
from itertools import cycle
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from omnitriton.engine.generation import NEVER, Generation
from omnitriton.engine.graphs import BucketedGraphs, buckets, fit
from omnitriton.engine.injection import InjectionBuffer
from omnitriton.engine.input_buffers import StepInputs
from omnitriton.engine.model import Model
from omnitriton.engine.ruled_sampler import RuledSampler, StepLogprobs
from omnitriton.engine.scheduler import pages_for
from omnitriton.engine.sequence import Span
from omnitriton.engine.tensor_parallel import Leader, Shape, SingleRank
from omnitriton.kernels.operands import PAGE, Layout, SamplerColumn
from omnitriton.ops.device import Event
from omnitriton.protocol.settings import Settings

LONG_HISTORY = 768  # positions, from which attention is split
TAP_ROWS = 4096  # that are read at a time, which bounds the memory for it


class Capacity(NamedTuple):
    pages: int
    sequences: int  # running at once
    tokens: int  # in one step
    context: int  # positions in one sequence
    steps: int = 1  # see `Model.steps`


class PendingStep(NamedTuple):
    """A launched step."""

    generations: list[Generation]  # that it samples
    samples: Tensor  # on the host, once it is done
    done: Event
    states: list[tuple[Generation, Tensor]]  # likewise on the host
    logprobs: StepLogprobs | None = None

    def read(self) -> list[list[int]]:
        self.done.wait()
        return self.samples.numpy()[: len(self.generations)].tolist()


class StepGraphs(NamedTuple):
    """Each takes a count of sequences."""

    decode: Callable[[int], None]
    decode_long: Callable[[int], None]
    after_prefill: Callable[[int], None]


class Runner:
    """Owns the KV cache, the input buffers, the graphs and the other ranks. The stage's engine thread runs it.

    A step in which every sequence has one token is one graph, from the embedding to the last sample. A few sequences
    with a long history have a graph of their own, which splits attention.

    A step with prompts is two: the layers, by token count, and the sampling, by sequence count.

    So is a step in which a generation has `rules`, since its sampling must wait for the step before to be read.
    """

    group = 1  # sequences that are always in a step together

    def __init__(self, model: Model, capacity: Capacity, settings: Settings) -> None:
        self._model = model
        self._device = model.device
        self._capacity = capacity
        device = model.device
        pages, sequences, tokens, context, steps = capacity
        self._tile_tokens = device.ops.tile_tokens(model.decoder.heads)
        tiles = tokens // self._tile_tokens + sequences
        self._step_inputs = StepInputs(
            device,
            tokens,
            tiles=tiles,
            pages=sequences * pages_for(context + steps - 1) + 1,
            rows=(tokens, model.parts),
            sources=(tokens,),
            positions=(tokens, 3),
            last=(sequences,),
            sampler_rows=(sequences, model.samplers, len(SamplerColumn)),
            **({"encoder_slots": (tiles,)} if model.cross_attends else {}),
            **({"routers": (tokens,)} if model.has_routers else {}),
        )
        model.allocate(sequences)
        model.allocate_cache(pages * PAGE)
        self._cache = model.decoder.new_cache(pages * PAGE)
        self.ranks = SingleRank(model.decoder, self._cache)
        if device.split.size > 1:
            self.ranks = Leader(settings, model.decoder, self._cache, self._step_inputs)
        # Padding writes to the last row of these two.
        self._tapped = device.empty(0 if model.tap is None else pages * PAGE + 1, model.decoder.width)
        self._states = device.empty(pages * PAGE + 1, model.state_width)
        self._injections = InjectionBuffer(device, tokens, model.injection_depth, model.decoder.width)
        self._vectors = device.zeros(tokens * model.takes_vectors, model.decoder.width)
        self._vector_source = device.pinned(*self._vectors.shape, dtype=device.dtype)
        self._hidden = device.zeros(sequences, model.hidden_width)
        # Each token's row gets one of these added: the sample that it was missing, or the last, which stays zero.
        self._carried = device.zeros(sequences + 1, model.parts, dtype=torch.int32)
        self._sampled = self._carried[:sequences, -model.outputs :]
        self._host_outputs = cycle(
            [(device.pinned(sequences + 1, model.parts, dtype=torch.int32), device.signal()) for _ in range(2)]
        )
        self._sampler_rows = np.zeros_like(self._step_inputs.host["sampler_rows"])  # by slot
        self._sent = device.signal()
        self._sequence_sizes = [self.group * size for size in buckets(sequences // self.group)]
        self._token_sizes = buckets(tokens, 32)
        self._parts = partial(device.ops.history_parts, model.decoder.heads)
        self._split_sizes = [size for size in self._sequence_sizes if self._parts(size) > 1 and context > LONG_HISTORY]
        self.graphed_steps = 0

    def warm_up(self) -> None:
        """Compiles the kernels and captures the graphs, on steps that are all padding."""
        self._describe([], [], 1)
        graphs = partial(BucketedGraphs, self._device, wrap=self.ranks.paired)
        self._prefill_graphs = graphs(self._prefill, self._token_sizes)
        self._whole_graphs = StepGraphs(
            graphs(self._decode, self._sequence_sizes),
            graphs(self._decode_long, self._split_sizes),
            graphs(self._sample, self._sequence_sizes),
        )
        if not self._device.graphs:
            self._decode(self.group)
        if self._model.tap is not None:
            for rows in (64, TAP_ROWS):
                self._model.tap_output(self._device.zeros(rows, self._model.decoder.width))
        self._device.synchronize()
        self._device.release_unused()

    def allow_rules(self) -> None:
        """As `warm_up`, for `launch_layers` and `launch_sampling`."""
        self._describe([], [], 1)
        graphs = partial(BucketedGraphs, self._device, wrap=self.ranks.paired)
        self._layer_graphs = StepGraphs(
            graphs(self._decode_layers, self._sequence_sizes),
            graphs(self._decode_long_layers, self._split_sizes),
            lambda size: None,
        )
        sampler_rows = self._step_inputs.device["sampler_rows"]
        self._ruled = RuledSampler(self._model, self._hidden, sampler_rows, self._sampled, self._sequence_sizes)
        self._device.synchronize()
        self._device.release_unused()

    def admit(self, generation: Generation) -> None:
        generation.sampler_rows[:, SamplerColumn.SLOT] = generation.slot
        self._sampler_rows[generation.slot] = generation.sampler_rows
        self._model.admit(generation)

    def launch(self, spans: list[Span]) -> PendingStep:
        """It samples each span that reaches its sequence's last row. At most two steps may be unread."""
        return self._send_back(self._launch(spans, self._whole_graphs))

    def launch_layers(self, spans: list[Span]) -> list[Generation]:
        """The first half of `launch`. It gives the generations for the second."""
        return self._launch(spans, self._layer_graphs)

    def launch_sampling(self, generations: list[Generation]) -> PendingStep:
        """Every earlier step must have been read."""
        return self._send_back(generations, self._ruled.launch([each.rules for each in generations]))

    def _launch(self, spans: list[Span], graphs: StepGraphs) -> list[Generation]:
        tokens = sum([end - start for _, start, end in spans])
        sampling = cast(list[Generation], [sequence for sequence, _, end in spans if end == len(sequence.rows)])
        self._sent.wait()  # the last step's description has left the host
        injected = self._injections.send(spans) if self._model.injection_depth else False
        decoding = tokens == len(sampling) and not injected
        self._describe(spans, sampling, 1 if decoding else self._tile_tokens)
        if decoding and tokens <= max(self._split_sizes, default=0) and max(span.end for span in spans) > LONG_HISTORY:
            graphs.decode_long(tokens)
        elif decoding:
            graphs.decode(tokens)
        else:
            self._prefill_graphs(tokens)
            if sampling:
                graphs.after_prefill(len(sampling))
        self.graphed_steps += self._device.graphs
        return sampling

    def _send_back(self, generations: list[Generation], logprobs: StepLogprobs | None = None) -> PendingStep:
        host_output, done = next(self._host_outputs)
        host_output.copy_(self._carried, non_blocking=True)
        states = self._read_states([each for each in generations if each.wants_states])
        for generation in generations:
            if not generation.samples_launched:
                generation.tapped = [self._read_tap(generation, positions) for positions in generation.taps]
        done.queue()
        return PendingStep(generations, host_output[:, -self._model.outputs :], done, states, logprobs)

    def _read_states(self, generations: list[Generation]) -> list[tuple[Generation, Tensor]]:
        """Like the tapped ones, they live in the pages."""
        if not generations:
            return []
        rows = {each: range(each.answered, len(each.rows)) for each in generations}
        slots = torch.tensor([each.pages[at // PAGE] * PAGE + at % PAGE for each in rows for at in rows[each]])
        states = self._states[slots.to(self._device.place, non_blocking=True)].to("cpu", non_blocking=True)
        return list(zip(rows, states.split([*map(len, rows.values())]), strict=True))

    def _read_tap(self, generation: Generation, positions: range) -> Tensor:
        """The tapped hidden states live in the pages, so a reused prefix has them too."""
        slots = self._device.upload(cache_slots(generation, positions))
        outputs = [self._model.tap_output(self._tapped[some]) for some in slots.split(TAP_ROWS)]
        return torch.cat(outputs).to("cpu", non_blocking=True)

    def states(self, rows: Iterable[tuple[Generation, int]]) -> Tensor:
        slots = torch.cat([cache_slots(generation, range(count)) for generation, count in rows])
        return self._states[self._device.upload(slots)]

    def _describe(self, spans: list[Span], sampling: list[Generation], tile_tokens: int) -> None:
        host = self._step_inputs.host
        pages = array("i")
        runs = []
        last = []
        ids: list[int] = []
        positions: list[float] = []
        for sequence, start, end in cast(list[tuple[Generation, int, int]], spans):
            runs.append((start, end, len(pages)))
            pages += sequence.pages
            for row in sequence.rows[start:end]:
                ids += row
            positions += sequence.rotary(start, end)
            if end == len(sequence.rows):
                last.append(len(positions) // 3 - 1)
        host["sources"][:] = self._capacity.sequences
        sources = [each.in_flight for each in sampling]
        host["sources"][last] = [self._capacity.sequences if source is None else source for source in sources]
        host["rows"].ravel()[: len(ids)] = np.maximum(np.frombuffer(array("q", ids), np.int64), -1)
        host["positions"].view(np.float32).ravel()[: len(positions)] = positions
        host["rows"][len(positions) // 3 : fit(len(positions) // 3, self._token_sizes)] = -1
        host["last"][:] = last + [0] * (self._capacity.sequences - len(last))
        self._describe_sampling(sampling)
        if self._model.cross_attends:
            owners = [span.sequence for span in spans for _ in range(span.start, span.end, tile_tokens)]
            slots = [cast(Generation, owner).encoder_slot for owner in owners]
            host["encoder_slots"][: len(slots)] = slots
        if self._model.has_routers:
            self._describe_routers(spans)
        self._step_inputs.send(runs, np.frombuffer(pages, np.int32), tile_tokens)
        if self._model.takes_vectors:
            self._send_vectors(spans)
        self._sent.queue()

    def _describe_routers(self, spans: list[Span]) -> None:
        routers = self._step_inputs.host["routers"]
        routers[:] = 0
        first = 0
        for generation, start, end in cast(list[tuple[Generation, int, int]], spans):
            if generation.routers is not None and start < len(generation.routers):
                own = generation.routers[start:end]
                routers[first : first + len(own)] = own
            first += end - start

    def _send_vectors(self, spans: list[Span]) -> None:
        given = [cast(Generation, each).vectors[row[0]] for each, start, end in spans for row in each.rows[start:end]]
        source = self._vector_source[: len(given)]
        source.view(torch.uint8).numpy().ravel()[:] = np.frombuffer(b"".join(given), np.uint8)
        self._vectors[: len(given)].copy_(source, non_blocking=True)

    def _describe_sampling(self, generations: list[Generation]) -> None:
        sampler_rows = self._step_inputs.host["sampler_rows"]
        count = len(generations)
        sampler_rows[count:] = 0
        sampler_rows[count:, :, SamplerColumn.SLOT] = self._capacity.sequences
        sampler_rows[count:, :, SamplerColumn.BAN] = NEVER
        sampler_rows.view(np.float32)[count:, :, SamplerColumn.PENALTY] = 1
        if generations:
            sampler_rows[:count] = self._sampler_rows[np.array([each.slot for each in generations])]
            sampler_rows[:count, :, SamplerColumn.STEP].T[:] = [each.samples_launched for each in generations]
            sampler_rows[:count, 0, SamplerColumn.BAN] = [each.ban for each in generations]

    def _decode(self, size: int, parts: int = 1) -> None:
        hidden = self._layers(Shape(size, size, 1, parts))
        self._model.sample_step(hidden, self._step_inputs.device["sampler_rows"][:size], self._sampled[:size])

    def _decode_long(self, size: int) -> None:
        self._decode(size, self._parts(size))

    def _decode_layers(self, size: int, parts: int = 1) -> None:
        # The count of sequences does not change this layout. Other ranks know their graphs by shape, so it differs.
        self._hidden[:size] = self._layers(Shape(size, 0, 1, parts))

    def _decode_long_layers(self, size: int) -> None:
        self._decode_layers(size, self._parts(size))

    def _prefill(self, tokens: int) -> None:
        shape = Shape(tokens, self._capacity.sequences, self._tile_tokens)
        hidden = self._layers(shape, self._model.injection_depth, self._model.tap)
        torch.index_select(hidden, 0, self._step_inputs.device["last"], out=self._hidden)

    def _sample(self, size: int) -> None:
        self._model.sample_step(
            self._hidden[:size], self._step_inputs.device["sampler_rows"][:size], self._sampled[:size]
        )

    def _layers(self, shape: Shape, depth: int = 0, tap: int | None = None) -> Tensor:
        inputs = self._step_inputs.device
        tokens = shape.tokens
        layout = self._step_inputs.layout(*shape)
        self.ranks.begin(shape, depth)
        rope = self._model.decoder.rotary(inputs["positions"][:tokens].view(torch.float32))
        ids = inputs["rows"][:tokens] + self._carried.index_select(0, inputs["sources"][:tokens])
        x = self._model.forward(ids, partial(self._run_decoder, rope, layout, depth, tap), rope, layout)
        if self._model.state_width:
            self._states[layout.slots] = self._model.state(ids, x)
        return x

    def _run_decoder(self, rope: Tensor, layout: Layout, depth: int, tap: int | None, x: Tensor) -> Tensor:
        """Injected vectors join the first `depth` layers' inputs."""
        decoder = self._model.decoder
        tokens = len(x)
        normed = None
        if self._model.takes_vectors:
            x += self._vectors[:tokens]
        if depth:
            x += self._injections.vectors[:tokens, 0]
        for done in range(len(decoder.layers) + 1):
            if done == tap:  # like transformers' hidden_states[tap]
                self._tapped[layout.slots] = x if done < len(decoder.layers) else decoder.final_norm(x)
            if 0 < done < depth:
                x += self._injections.vectors[:tokens, done]
                normed = None
            if done < len(decoder.layers):
                if done < max(depth, 1):
                    self.ranks.share(x)
                normed = decoder.run_layer(done, x, rope, self._cache, layout, normed)
        return x


def cache_slots(generation: Generation, positions: range) -> Tensor:
    indices = np.arange(positions.start, positions.stop)
    return torch.from_numpy(np.array(generation.pages)[indices // PAGE] * PAGE + indices % PAGE)
