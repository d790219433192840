"""vLLM-Omni's `sampling_params_list`, which has an object for each stage, as our sampling parameters."""

from collections.abc import Mapping, Sequence
from typing import Any

WIRING = ("detokenize", "stop_token_ids")  # what its stages need to be told, and ours know


def from_stages(stages: Sequence[Mapping[str, Any]], front: str) -> dict[str, Any]:
    """The stage after a talker samples nothing, so its object is passed over. A request has one seed: the first."""
    kept = [{key: value for key, value in stage.items() if key not in WIRING} for stage in stages]
    if front in ("image", "video"):
        return {key: value for stage in reversed(kept) for key, value in stage.items()}
    thinker, talker, *_ = [*kept, {}, {}] if front == "chat" else [{}, *kept, {}]
    seed = {"seed": talker.pop("seed")} if "seed" in talker else {}
    return seed | thinker | ({"talker": talker} if talker else {})
