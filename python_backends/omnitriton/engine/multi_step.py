"""Several decoding steps in one graph, for a model whose step takes the GPU less time than it takes the host.

On a GPU that other stages keep busy, each wait for the host also costs a turn of all the others.
"""

from typing import cast

import torch

from omnitriton.engine.engine import Engine
from omnitriton.engine.generation import Generation
from omnitriton.engine.graphs import BucketedGraphs
from omnitriton.engine.model import Model
from omnitriton.engine.runner import Capacity, Runner
from omnitriton.engine.sequence import Span
from omnitriton.kernels.operands import PAGE, SamplerColumn
from omnitriton.protocol.settings import Settings


class MultiStepRunner(Runner):
    """Between the steps, the device itself moves the step's description on by one position."""

    def __init__(self, model: Model, capacity: Capacity, settings: Settings) -> None:
        super().__init__(model, capacity, settings)
        self._samples = self._device.zeros(capacity.sequences, capacity.steps, model.outputs, dtype=torch.int32)
        self._received = self._device.pinned(*self._samples.shape, dtype=torch.int32)

    def warm_up(self) -> None:
        super().warm_up()
        self._multi_step_graphs = BucketedGraphs(self._device, self._decode_steps, self._sequence_sizes)

    def run(self, spans: list[Span]) -> list[list[list[int]]]:
        """Each span's samples. Every span is one token, with pages for all the steps."""
        self._sent.wait()
        self._describe(spans, [cast(Generation, span.sequence) for span in spans], 1)
        self._multi_step_graphs(len(spans))
        self.graphed_steps += self._device.graphs * self._capacity.steps
        self._received.copy_(self._samples, non_blocking=True)
        self._device.synchronize()
        return self._received[: len(spans)].tolist()

    def _decode_steps(self, size: int) -> None:
        inputs = self._step_inputs.device
        slots = inputs["slots"][:size]
        tiles = inputs["tiles"][:size]
        for step in range(self._capacity.steps):
            if step:
                index = tiles[:, 2].add_(1)
                following = inputs["pages"][tiles[:, 3] + index // PAGE] * PAGE + index % PAGE
                torch.where(slots >= 0, following, slots, out=slots)
                inputs["sampler_rows"][:size, :, SamplerColumn.STEP].add_(1)
                self._model.advance(inputs["rows"][:size], self._sampled[:size])
            self._decode(size)
            self._samples[:size, step] = self._sampled[:size]


class MultiStepEngine(Engine):
    """For a model that has `advance`, takes no rotary positions and shares no prefixes. No step is launched ahead.

    A generation's samples may go on past its stop. Its owner passes over those.
    """

    runner_type = MultiStepRunner
    overlaps = False

    def _run(self, spans: list[Span]) -> list[tuple[Generation, list[int]]]:
        generations = [cast(Generation, span.sequence) for span in spans]
        if not all(map(self._can_multi_step, spans)) or all(
            each.samples_launched + 1 == each.max_samples for each in generations
        ):
            return super()._run(spans)
        self.steps += self.model.steps
        sampled = []
        for generation, samples in zip(generations, cast(MultiStepRunner, self._runner).run(spans), strict=True):
            for step, sample in enumerate(samples[: generation.max_samples - generation.samples_launched]):
                if step:
                    generation.rows.append(self.model.next_row(generation.conditioning() or 0, generation.latest))
                generation.samples += 1
                generation.samples_launched = generation.samples
                generation.latest = sample
                generation.history.append(sample[0])
                sampled.append((generation, sample))
        self._scheduler.record([Span(each, start, len(each.rows)) for each, start, _ in spans])
        return sampled

    def _can_multi_step(self, span: Span) -> bool:
        """It is decoding, it has the pages, and its bans stay as they are."""
        generation = cast(Generation, span.sequence)
        steps = self.model.steps
        decoding = span.samples and span.end == span.start + 1
        ban_ends = (
            generation.samples_launched
            < generation.min_samples
            < min(generation.samples_launched + steps, generation.max_samples)
        )
        return decoding and span.start + steps <= len(generation.pages) * PAGE and not ban_ends
