"""Tensor and expert parallelism: the other ranks run their share of the decoder's layers, and nothing else.

Rank 0 schedules, embeds and samples. For each step it tells the others the step's shape, and sends its description
and its input on the device, inside the graph.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from omnitriton.distributed.ranks import RankGroup
from omnitriton.engine.graphs import Graphs
from omnitriton.engine.input_buffers import StepInputs
from omnitriton.layers.decoder import Decoder, DecoderVariant
from omnitriton.layers.weights import Weights
from omnitriton.ops.device import Device
from omnitriton.protocol.settings import Settings


class Shape(NamedTuple):
    """Of a step: the arguments of `StepInputs.layout`."""

    tokens: int
    sequences: int
    tile_tokens: int
    parts: int = 1


class SingleRank:
    """A stage of one rank."""

    def __init__(self, decoder: Decoder, cache: list[torch.Tensor]) -> None:
        self._decoder = decoder
        self._cache = cache

    def begin(self, shape: Shape, depth: int) -> None:
        """Before the first layer. Vectors are injected before the first `depth` layers."""

    def share(self, x: torch.Tensor) -> None:
        """The input of the first layer, and of each that vectors are injected before."""

    def paired(self, replay: Callable[[], None]) -> Callable[[], None]:
        """The graph that was just captured, made to start the others' too."""
        return replay

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Every rank runs `function(decoder, cache, *arguments)`, which must all be picklable."""
        self._decoder.device.activate()
        return function(self._decoder, self._cache, *arguments)


class Leader(SingleRank):
    def __init__(
        self, settings: Settings, decoder: Decoder, cache: list[torch.Tensor], step_inputs: StepInputs
    ) -> None:
        self.group = RankGroup(
            settings, SingleRank(decoder, cache), _Follower, *decoder.init_args, step_inputs.sizes, len(cache[0])
        )
        self._device = decoder.device
        self._step_inputs = step_inputs
        self._captured: tuple[Shape, int] | None = None

    def begin(self, shape: Shape, depth: int) -> None:
        if self._device.capturing:
            self.group.notify("capture", shape, depth)
            self._captured = shape, depth
        else:
            self.group.notify("run", shape, depth)
        dist.broadcast(self._step_inputs.whole, 0)

    def share(self, x: torch.Tensor) -> None:
        dist.broadcast(x, 0)

    def paired(self, replay: Callable[[], None]) -> Callable[[], None]:
        step = self._captured
        self._captured = None

        def together() -> None:
            self.group.notify("replay", step)
            replay()

        return together if step else replay

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._device.activate()
        return self.group.call("apply", function, *arguments)


class _Follower(SingleRank):
    def __init__(
        self, device: Device, weights: Weights, config: Any, variant: DecoderVariant, sizes: dict[str, Any], slots: int
    ) -> None:
        decoder = Decoder(weights.on(device), config, variant)
        super().__init__(decoder, decoder.new_cache(slots))
        self._device = device
        self._step_inputs = StepInputs(device, **sizes)
        self.replay = Graphs[tuple[Shape, int]](device, lambda step: self.run(*step))

    def run(self, shape: Shape, depth: int) -> None:
        dist.broadcast(self._step_inputs.whole, 0)
        decoder = self._decoder
        layout = self._step_inputs.layout(*shape)
        rope = decoder.rotary(self._step_inputs.device["positions"][: shape.tokens].view(torch.float32))
        x = self._device.empty(shape.tokens, decoder.width)
        for index in range(len(decoder.layers)):
            if index < max(depth, 1):
                dist.broadcast(x, 0)
            decoder.run_layer(index, x, rope, self._cache, layout)

    def capture(self, shape: Shape, depth: int) -> None:
        self.replay.capture((shape, depth), compiled=True)
