"""Runs a planned step on the device, from a CUDA graph where there is one for its size."""

from array import array
from collections.abc import Callable
from functools import partial
from itertools import chain, cycle
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from omnitriton.engine.generation import NEVER, STOP_TOKEN, Generation
from omnitriton.engine.model import Model
from omnitriton.engine.parallel import Alone, Leader, Shape
from omnitriton.engine.scheduler import pages_for
from omnitriton.engine.sequence import Span
from omnitriton.engine.staging import Staging, buckets, fit
from omnitriton.kernels.operands import PAGE, Draw
from omnitriton.layers.device import Signal
from omnitriton.settings import Settings

LONG_HISTORY = 768  # positions, from which attention is split


class Capacity(NamedTuple):
    pages: int
    sequences: int  # running at once
    tokens: int  # in one step
    context: int  # positions in one sequence


class Flight(NamedTuple):
    """A launched step."""

    generations: list[Generation]  # that it samples
    samples: Tensor  # on the host, once it is done
    done: Signal
    states: list[tuple[Generation, Tensor]]  # likewise on the host

    def read(self) -> list[list[int]]:
        self.done.wait()
        return self.samples[: len(self.generations)].tolist()


class _Injected(NamedTuple):
    tokens: Tensor
    vectors: Tensor  # [tokens, depth, width]


class Runner:
    """A step in which every sequence has one token is one graph, from the embedding to the last sample. A few
    sequences with a long history have a graph of their own, which splits attention.

    A step with prompts is two: the layers, by token count, and the draw, by sequence count. One with media runs
    the same kernels without a graph.
    """

    def __init__(self, model: Model, capacity: Capacity, settings: Settings) -> None:
        self._model, self._device, self._capacity = model, model.device, capacity
        device, (pages, sequences, tokens, context) = model.device, capacity
        self._tile_tokens = device.ops.tile_tokens(model.decoder.heads)
        self._staging = Staging(
            device,
            tokens,
            tiles=tokens // self._tile_tokens + sequences,
            pages=sequences * pages_for(context) + 1,
            rows=(tokens, model.parts),
            sources=(tokens,),
            positions=(tokens, 3),
            last=(sequences,),
            draws=(sequences, model.samplers, len(Draw)),
        )
        model.allocate(sequences)
        self._cache = model.decoder.new_cache(pages * PAGE)
        self.ranks = Leader(settings, model.decoder, self._staging, pages * PAGE) if device.split.size > 1 else Alone()
        self._tapped = device.empty(0 if model.tap is None else pages * PAGE, model.decoder.width)
        self._states = device.empty(pages * PAGE + 1, model.state_width)  # padding writes to the last
        self._vectors = device.zeros(tokens * model.takes_vectors, model.decoder.width)
        self._vector_source = device.staging(*self._vectors.shape, dtype=device.dtype)
        self._hidden = device.zeros(sequences, model.decoder.width)
        # Each token's row gets one of these added: the sample that it was missing, or the last, which stays zero.
        self._carried = device.zeros(sequences + 1, model.parts, dtype=torch.int32)
        self._drawn = self._carried[:sequences, -model.outputs :]
        self._landings = cycle(
            [(device.staging(sequences + 1, model.parts, dtype=torch.int32), device.signal()) for _ in range(2)]
        )
        self._sent = device.signal()
        self._sequence_sizes, self._token_sizes = buckets(sequences), buckets(tokens, 32)
        self._parts = partial(device.ops.history_parts, model.decoder.heads)
        self._split_sizes = [size for size in self._sequence_sizes if self._parts(size) > 1 and context > LONG_HISTORY]
        self._graphs: dict[tuple[str, int], Callable[[], None]] = {}
        self.graphed_steps = 0

    def warm_up(self) -> None:
        """Compiles the kernels and records the graphs, on steps that are all padding."""
        self._describe([], [], 1)
        if self._device.graphs:
            for work, sizes in (
                (self._prefill, self._token_sizes),
                (self._decode, self._sequence_sizes),
                (self._decode_long, self._split_sizes),
                (self._draw, self._sequence_sizes),
            ):
                for size in reversed(sizes):  # the largest first, so that the others fit in its scratch memory
                    self._graphs[work.__name__, size] = self.ranks.paired(self._device.record(partial(work, size)))
        else:
            self._decode(1)
        self._device.synchronize()
        self._device.release_unused()

    def admit(self, generation: Generation) -> None:
        generation.draws[:, Draw.SLOT] = generation.slot
        self._model.admit(generation)

    def on_every_rank(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Rank 0's result of `function(decoder, cache, *arguments)`, which must all be picklable."""
        self._device.activate()
        self.ranks.call(function, *arguments)
        return function(self._model.decoder, self._cache, *arguments)

    def launch(self, spans: list[Span]) -> Flight:
        """It samples each span that reaches its sequence's last row. At most two flights may be unread."""
        tokens, sampling = sum(span.end - span.start for span in spans), [span for span in spans if span.samples]
        injected = self._injected(spans)
        decoding = tokens == len(sampling) and not injected
        self._describe(spans, sampling, 1 if decoding else self._tile_tokens)
        if decoding and tokens <= max(self._split_sizes, default=0) and max(span.end for span in spans) > LONG_HISTORY:
            self._launch(self._decode_long, tokens, self._split_sizes)
        elif decoding:
            self._launch(self._decode, tokens, self._sequence_sizes)
        else:
            if injected:
                self._prefill(self._padded(tokens, self._token_sizes), injected)
            else:
                self._launch(self._prefill, tokens, self._token_sizes)
            if sampling:
                self._launch(self._draw, len(sampling), self._sequence_sizes)
        self.graphed_steps += bool(self._graphs) and not injected
        (landing, done), generations = next(self._landings), [cast(Generation, span.sequence) for span in sampling]
        landing.copy_(self._carried, non_blocking=True)
        states = self._read_states([each for each in generations if each.wants_states])
        done.queue()
        for generation in generations:
            if generation.injections and self._model.tap is not None and not generation.asked:
                generation.tapped = [
                    self._read_tap(generation, at, len(vectors)) for at, vectors in generation.injections
                ]
        return Flight(generations, landing[:, -self._model.outputs :], done, states)

    def _read_states(self, generations: list[Generation]) -> list[tuple[Generation, Tensor]]:
        """Like the tapped ones, they live in the pages."""
        if not generations:
            return []
        rows = {each: range(each.answered, len(each.rows)) for each in generations}
        slots = torch.tensor([each.pages[at // PAGE] * PAGE + at % PAGE for each in rows for at in rows[each]])
        states = self._states[slots.to(self._device.place, non_blocking=True)].to("cpu", non_blocking=True)
        return list(zip(rows, states.split([*map(len, rows.values())]), strict=True))

    def _read_tap(self, generation: Generation, start: int, count: int) -> Tensor:
        """The tapped hidden states live in the pages, so a reused prefix has them too."""
        indices = np.arange(start, start + count)
        slots = np.array(generation.pages)[indices // PAGE] * PAGE + indices % PAGE
        return self._tapped[torch.from_numpy(slots).to(self._device.place)]

    def _padded(self, size: int, sizes: list[int]) -> int:
        return fit(size, sizes) if self._device.ops.graphable else size

    def _launch(self, work: Callable[[int], None], size: int, sizes: list[int]) -> None:
        size = self._padded(size, sizes)
        self._graphs.get((work.__name__, size), partial(work, size))()

    def _describe(self, spans: list[Span], sampling: list[Span], tile_tokens: int) -> None:
        host, pages, runs, last = self._staging.host, array("i"), [], []
        ids: list[int] = []
        positions: list[float] = []
        for sequence, start, end in spans:
            runs.append((start, end, len(pages)))
            pages += sequence.pages
            ids += chain.from_iterable(sequence.rows[start:end])
            positions += cast(Generation, sequence).rotary(start, end)
            if end == len(sequence.rows):
                last.append(len(positions) // 3 - 1)
        self._sent.wait()  # the last step's description has left the host
        host["sources"][:] = self._capacity.sequences
        sources = [cast(Generation, span.sequence).in_flight for span in sampling]
        host["sources"][last] = [self._capacity.sequences if source is None else source for source in sources]
        host["rows"].ravel()[: len(ids)] = np.maximum(np.array(ids, np.int64), -1)
        host["positions"].view(np.float32).ravel()[: len(positions)] = positions
        host["rows"][len(positions) // 3 : fit(len(positions) // 3, self._token_sizes)] = -1
        host["last"][:] = last + [0] * (self._capacity.sequences - len(last))
        self._describe_draws([cast(Generation, span.sequence) for span in sampling])
        self._staging.send(runs, np.array(pages, np.int32), tile_tokens)
        if self._model.takes_vectors:
            self._send_vectors(spans)
        self._sent.queue()

    def _send_vectors(self, spans: list[Span]) -> None:
        given = [cast(Generation, each).vectors[row[0]] for each, start, end in spans for row in each.rows[start:end]]
        source = self._vector_source[: len(given)]
        source.view(torch.uint8).numpy().ravel()[:] = np.frombuffer(b"".join(given), np.uint8)
        self._vectors[: len(given)].copy_(source, non_blocking=True)

    def _describe_draws(self, generations: list[Generation]) -> None:
        draws, count = self._staging.host["draws"], len(generations)
        draws[count:] = 0
        draws[count:, :, Draw.SLOT], draws[count:, :, Draw.BAN] = self._capacity.sequences, NEVER
        draws.view(np.float32)[count:, :, Draw.PENALTY] = 1
        if generations:
            draws[:count] = [each.draws for each in generations]
            draws[:count, :, Draw.STEP] = [[each.asked] for each in generations]
            draws[:count, 0, Draw.BAN] = [
                STOP_TOKEN if each.asked < each.min_samples else NEVER for each in generations
            ]

    def _injected(self, spans: list[Span]) -> list[_Injected]:
        injected, first, place = [], 0, self._device.place
        for sequence, start, end in spans:
            for at, vectors in cast(Generation, sequence).injections:
                if (low := max(start, at)) < (high := min(end, at + len(vectors))):
                    tokens = torch.arange(first + low - start, first + high - start, device=place)
                    injected.append(_Injected(tokens, vectors[low - at : high - at].to(place, self._device.dtype)))
            first += end - start
        return injected

    def _decode(self, size: int, parts: int = 1) -> None:
        hidden = self._layers(Shape(size, size, 1, parts), [])
        self._model.draw(hidden, self._staging.device["draws"][:size], self._drawn[:size])

    def _decode_long(self, size: int) -> None:
        self._decode(size, self._parts(size))

    def _prefill(self, tokens: int, injected: list[_Injected] | None = None) -> None:
        hidden = self._layers(Shape(tokens, self._capacity.sequences, self._tile_tokens), injected or [])
        torch.index_select(hidden, 0, self._staging.device["last"], out=self._hidden)

    def _draw(self, size: int) -> None:
        self._model.draw(self._hidden[:size], self._staging.device["draws"][:size], self._drawn[:size])

    def _layers(self, shape: Shape, injected: list[_Injected]) -> Tensor:
        decoder, inputs, tap, tokens = self._model.decoder, self._staging.device, self._model.tap, shape.tokens
        layout = self._staging.layout(*shape)
        self.ranks.begin(shape, bool(injected))
        rope = decoder.rotary(inputs["positions"][:tokens].view(torch.float32))
        ids = inputs["rows"][:tokens] + self._carried.index_select(0, inputs["sources"][:tokens])
        x, normed = self._device.ops.embed(ids, self._model.table), None
        if self._model.takes_vectors:
            x += self._vectors[:tokens]
        for done in range(len(decoder.layers) + 1):
            for rows, vectors in injected:
                if done == 0:
                    x[rows] = vectors[:, 0]
                if done == tap:  # like transformers' hidden_states[tap]
                    self._tapped[layout.slots[rows]] = (
                        x[rows] if done < len(decoder.layers) else decoder.final_norm(x[rows])
                    )
                if 0 < done < vectors.shape[1]:
                    x[rows] += vectors[:, done]
            if done < len(decoder.layers):
                if injected or not done:
                    self.ranks.share(x)
                normed = decoder.run_layer(done, x, rope, self._cache, layout, None if injected else normed)
        if self._model.state_width:
            self._states[layout.slots] = self._model.state(ids, x)
        return x
