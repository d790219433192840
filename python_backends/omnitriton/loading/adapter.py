"""A LoRA adapter as PEFT saves it, which is merged into a checkpoint's tensors as they are read."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.errors import SetupError

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
DOWN = ".lora_A.weight"
UP = ".lora_B.weight"
# With any of these, an adapter is more than a sum with the checkpoint's weights.
VARIANTS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication", "target_parameters")
CHANGES_THE_BASE = re.compile("pissa|olora|corda|loftq")

Shapes = Mapping[str, list[int]]


class AdapterConfig(msgspec.Struct):
    lora_alpha: float
    use_rslora: bool = False
    alpha_pattern: dict[str, float] | None = None

    def scale(self, module: str, rank: int) -> float:
        own = (alpha for key, alpha in (self.alpha_pattern or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module))
        return next(own, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


class Change(NamedTuple):
    """Of one tensor, by the names in the adapter's file."""

    shape: list[int]
    replacement: str | None = None
    factors: tuple[str, str] | None = None  # up and down
    scale: float = 1.0


class Adapter:
    """Owns the adapter's config. It never changes, so any thread may use it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        given = checkpoint.json(CONFIG)
        if unsupported := _unsupported(given):
            raise SetupError(f"{checkpoint.name} is not a plain LoRA adapter ({unsupported}): merge it with PEFT first")
        try:
            self._config = msgspec.convert(given, AdapterConfig)
        except msgspec.ValidationError as error:
            raise SetupError(f"{checkpoint.name} has a bad {CONFIG}: {error}") from None

    def changes(self, saved: Shapes, own: Shapes) -> dict[str, Change]:
        """By the checkpoint's names. An adapter that was trained on one part of it, such as its talker, names the
        tensors from there on.
        """
        changes = self._by_own_name(own)
        first = next(iter(changes))
        prefixes = [name.removesuffix(first) for name in saved if f".{name}".endswith(f".{first}")]

        def misfit(prefix: str) -> str | None:
            return next((name for name, change in changes.items() if saved.get(prefix + name) != change.shape), None)

        fitting = [prefix for prefix in prefixes if not misfit(prefix)]
        if not fitting:
            name = misfit(min(prefixes, key=len, default="")) or first
            raise self._error(f"the checkpoint has no {name} of the shape {changes[name].shape}")
        if len(fitting) > 1 and "" not in fitting:
            raise self._error(f"it fits both {fitting[0]}{first} and {fitting[1]}{first}")
        return {min(fitting, key=len) + name: change for name, change in changes.items()}

    def _by_own_name(self, own: Shapes) -> dict[str, Change]:
        changes = {_plain(name): Change(own[name], name) for name in own if not name.endswith((DOWN, UP))}
        for stem in sorted({name.rsplit(".", 2)[0] for name in own if name.endswith((DOWN, UP))}):
            down = own.get(stem + DOWN, [])
            up = own.get(stem + UP, [])
            if len(down) != 2 or up[1:] != down[:1]:
                raise self._error(f"{stem} has no pair of matrices")
            name = _plain(f"{stem}.weight")
            replacement = changes[name].replacement if name in changes else None
            scale = self._config.scale(_plain(stem), down[0])
            changes[name] = Change([up[0], down[1]], replacement, (stem + UP, stem + DOWN), scale)
        if not changes:
            raise self._error("it holds no tensor")
        return changes

    def _error(self, cause: str) -> SetupError:
        return SetupError(f"the adapter {self.checkpoint.name} cannot be merged: {cause}")


def _plain(name: str) -> str:
    return name.removeprefix(PEFT_PREFIX).replace(".base_layer.", ".")


def _unsupported(config: dict[str, Any]) -> str | None:
    if config.get("peft_type") != "LORA":
        return f"its peft_type is {config.get('peft_type')}"
    if CHANGES_THE_BASE.match(str(config.get("init_lora_weights"))):
        return f"its init_lora_weights is {config['init_lora_weights']}"
    return next((f"it has {key}" for key in VARIANTS if config.get(key)), None)
