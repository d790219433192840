"""Joins the calls that several requests' pipelines make of one denoiser into a batch."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

# Those that treat each sample of a batch on its own, with the inputs that they let be padded along the second axis.
BATCHED: dict[str, tuple[str, ...]] = {
    "ErnieImageTransformer2DModel": ("text_bth",),
    "FluxTransformer2DModel": (),
    "HunyuanVideo15Transformer3DModel": (),
    "LTX2VideoTransformer3DModel": (),
    "SD3Transformer2DModel": (),
    "UNet2DConditionModel": (),
    "WanTransformer3DModel": (),
}
SHARED = ("img_ids", "txt_ids")  # inputs that a whole batch has one of


@dataclass(eq=False)
class DenoiserCall:
    forward: Callable[..., Any]
    padded: tuple[str, ...]  # as in `BATCHED`
    args: tuple[Any, ...]
    named: dict[str, Any]
    result: Any = None  # once it has been answered in a batch

    @property
    def samples(self) -> int:
        return len(self.args[0] if self.args else self.named["hidden_states"])

    def flatten(self) -> tuple[list[Any], Any]:
        """Without the inputs that may be padded."""
        return tree_flatten((self.args, {name: each for name, each in self.named.items() if name not in self.padded}))

    def is_per_sample(self, leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf.shape[:1] in ((), (self.samples,))

    @property
    def signature(self) -> Hashable:
        """Calls with equal ones can share a batch."""
        leaves, structure = self.flatten()
        return self.forward, str(structure), *map(self._leaf_signature, leaves)

    def _leaf_signature(self, leaf: Any) -> Hashable:
        if self.is_per_sample(leaf):
            return leaf.shape[1:], leaf.dtype
        if isinstance(leaf, Tensor) and any(leaf is self.named.get(name) for name in SHARED):
            return leaf.shape, leaf.double().cpu().numpy().tobytes()
        return leaf if isinstance(leaf, str | int | float | None) else id(self)


def answer_together(calls: list[DenoiserCall]) -> int:
    """The number of batches. A call that is like no other gets no result."""
    alike = defaultdict(list)
    for call in calls:
        alike[call.signature].append(call)
    batches = [batch for batch in alike.values() if len(batch) > 1]
    for batch in batches:
        _answer(batch)
    return len(batches)


def _answer(batch: list[DenoiserCall]) -> None:
    first = batch[0]
    columns = zip(*(call.flatten()[0] for call in batch), strict=True)
    args, named = tree_unflatten([_joined(batch, leaves) for leaves in columns], first.flatten()[1])
    for name in first.padded:
        named[name] = pad_sequence([sample for call in batch for sample in call.named[name]], batch_first=True)
    output = first.forward(*args, **named)
    start = 0
    for call in batch:
        call.result = _part(output, slice(start, start + call.samples))
        start += call.samples


def _joined(batch: list[DenoiserCall], leaves: tuple[Any, ...]) -> Any:
    if not batch[0].is_per_sample(leaves[0]):
        return leaves[0]
    return torch.cat([leaf.expand(call.samples, *leaf.shape[1:]) for call, leaf in zip(batch, leaves, strict=True)])


def _part(output: Any, samples: slice) -> Any:
    return tree_map(lambda leaf: leaf[samples] if isinstance(leaf, Tensor) else leaf, output)
