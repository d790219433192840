"""A request's own copy of a checkpoint's diffusers scheduler."""

import copy
from typing import Any

from omnitriton.protocol.parameters import DiffusionParameters

RESPACINGS = ("use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas")


def shift_key(scheduler: Any) -> str | None:
    """What its config calls `flow_shift`, if it has a use for one."""
    config = scheduler.config
    if type(scheduler).__name__.startswith("FlowMatch") and "shift" in config:
        return "shift"
    shifts = config.get("use_flow_sigmas") and "flow_shift" in config and not any(map(config.get, RESPACINGS))
    return "flow_shift" if shifts else None


def scheduler_for(shared: Any, given: DiffusionParameters) -> Any:
    changes: dict[str, Any] = {}
    if given.flow_shift and (key := shift_key(shared)):
        changes[key] = given.flow_shift
        if shared.config.get("use_dynamic_shifting"):  # by the picture's size
            changes["use_dynamic_shifting"] = False
    if given.num_inference_steps == 1 and shared.config.get("shift_terminal"):
        changes["shift_terminal"] = None  # a lone step starts at pure noise, and stretching it divides zero by zero
    return type(shared).from_config(shared.config, **changes) if changes else copy.deepcopy(shared)
