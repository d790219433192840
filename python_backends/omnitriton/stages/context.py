"""What a stage's factory is given."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

from msgspec.structs import replace

from omnitriton.loading.adapter import Adapter
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.memory_plan import MemoryPlan
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.lazy import lazy
from omnitriton.protocol.settings import Settings

if TYPE_CHECKING:
    from omnitriton.engine.engine import Engine
    from omnitriton.engine.model import Model
    from omnitriton.layers.weights import Weights
    from omnitriton.ops.device import Device

_engine = lazy("omnitriton.engine.engine")
_models = lazy("omnitriton.loading.models")

F = TypeVar("F")


@dataclass(frozen=True)
class StageContext(Generic[F]):
    family: F
    settings: Settings  # with this stage's own values in force
    checkpoint: Checkpoint
    plan: MemoryPlan
    cache_bytes: int  # this stage's share of the device, for its KV cache
    adapter: Adapter | None = None  # of the weights at the checkpoint's top

    def open_device(self) -> "Device":
        """The stage's own, which becomes this thread's."""
        return _models.open_device(self.settings)

    def open_weights(self, subfolder: str = "") -> "Weights":
        """Each tensor is read onto the stage's device when it is asked for."""
        return _models.open_weights(self.checkpoint, self.settings, subfolder, None if subfolder else self.adapter)

    def open_engine(
        self,
        model: "Model",
        max_positions: int,
        *,
        elastic: bool = False,
        sequences: int | None = None,
        max_cache_bytes: int | None = None,
        kind: "type[Engine] | None" = None,
    ) -> "Engine":
        """`sequences` run at once, unless the operator sets `max_num_seqs`. For `elastic`, see `step_budget`."""
        settings = replace(self.settings, max_num_seqs=self.settings.max_num_seqs or sequences)
        asked = (settings.max_cache_tokens or 0) * model.bytes_per_position
        if settings.gpu_memory and model.device.is_cuda and asked > self.cache_bytes:
            most = self.cache_bytes // model.bytes_per_position
            raise SetupError(
                f"max_cache_tokens: gpu_memory leaves room for {most}, and not {settings.max_cache_tokens}"
            )
        cache_bytes = min(self.cache_bytes, max_cache_bytes or self.cache_bytes)
        return (kind or _engine.Engine)(model, settings, max_positions, cache_bytes, elastic)
