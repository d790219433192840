"""A request's noise levels: even ones that are shifted, or its own copy of a checkpoint's diffusers scheduler."""

import copy
from typing import Any

import torch
from torch import Tensor

from omnitriton.protocol.parameters import DiffusionParameters

RESPACINGS = ("use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas")


def shifted_sigmas(steps: int, shift: float) -> Tensor:
    """[steps + 1], from 1 to 0. A larger `shift` keeps more of them where there is much noise."""
    even = torch.linspace(1, 0, steps + 1)
    return shift * even / (1 + (shift - 1) * even)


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
