"""Tensor and expert parallelism: the other ranks run their share of the decoder's layers, and nothing else.

Rank 0 schedules, embeds and samples. For each step it tells the others the step's shape, and sends its description
and its input on the device, inside the graph.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from omnitriton.engine.staging import Staging
from omnitriton.layers.decoder import Decoder, Variant
from omnitriton.layers.device import Device
from omnitriton.layers.ranks import Team
from omnitriton.layers.weights import Weights
from omnitriton.settings import Settings


class Shape(NamedTuple):
    """Of a step: the arguments of `Staging.layout`."""

    tokens: int
    sequences: int
    tile_tokens: int
    parts: int = 1


class Alone:
    """A stage of one rank."""

    def begin(self, shape: Shape, injected: bool) -> None:
        """Before the first layer."""

    def share(self, x: torch.Tensor) -> None:
        """The input of the first layer, and in a step with injected vectors that of every layer."""

    def paired(self, replay: Callable[[], None]) -> Callable[[], None]:
        """The graph that was just recorded, made to start the others' too."""
        return replay

    def call(self, function: Callable[..., Any], *arguments: Any) -> None:
        """The others run `function(decoder, cache, *arguments)`."""


class Leader(Alone):
    def __init__(self, settings: Settings, decoder: Decoder, staging: Staging, slots: int) -> None:
        self.team = Team(settings, _Follower, *decoder.recipe, staging.sizes, slots)
        self._device, self._staging = decoder.device, staging
        self._recorded: Shape | None = None

    def begin(self, shape: Shape, injected: bool) -> None:
        if self._device.recording:
            self.team.tell("record", shape)
            self._recorded = shape
        else:
            self.team.tell("run", shape, injected)
        dist.broadcast(self._staging.whole, 0)

    def share(self, x: torch.Tensor) -> None:
        dist.broadcast(x, 0)

    def paired(self, replay: Callable[[], None]) -> Callable[[], None]:
        shape, self._recorded = self._recorded, None

        def together() -> None:
            self.team.tell("replay", shape)
            replay()

        return together if shape else replay

    def call(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.team.tell("call", function, *arguments)


class _Follower:
    def __init__(
        self, device: Device, weights: Weights, config: Any, variant: Variant, sizes: dict[str, Any], slots: int
    ) -> None:
        self._device, self._decoder = device, Decoder(weights.on(device), config, variant)
        self._staging, self._cache = Staging(device, **sizes), self._decoder.new_cache(slots)
        self._graphs: dict[Shape, Callable[[], None]] = {}

    def run(self, shape: Shape, injected: bool = False) -> None:
        dist.broadcast(self._staging.whole, 0)
        decoder, layout = self._decoder, self._staging.layout(*shape)
        rope = decoder.rotary(self._staging.device["positions"][: shape.tokens].view(torch.float32))
        x = self._device.empty(shape.tokens, decoder.width)
        for index in range(len(decoder.layers)):
            if injected or not index:
                dist.broadcast(x, 0)
            decoder.run_layer(index, x, rope, self._cache, layout)

    def call(self, function: Callable[..., Any], *arguments: Any) -> None:
        function(self._decoder, self._cache, *arguments)

    def record(self, shape: Shape) -> None:
        self._graphs[shape] = self._device.record(partial(self.run, shape), compiled=True)

    def replay(self, shape: Shape) -> None:
        self._graphs[shape]()
