"""Which part of a decoder's matrices a rank holds: some heads, and some of each MLP or some of the experts."""

from typing import Any

from omnitriton.layers.weights import ALL
from omnitriton.ops.device import Sharding
from omnitriton.protocol.errors import SetupError


def share(count: int, split: Sharding, each: int = 1) -> slice:
    """Of `count` things with `each` rows. Ranks that outnumber the KV heads hold copies."""
    if split.size == 1:
        return ALL
    first = count * split.rank // split.size
    return slice(first * each, (first + max(1, count // split.size)) * each)


def check_split(config: Any, split: Sharding, shared_expert: bool) -> None:
    experts = getattr(config, "num_experts", 0)
    kv_heads = config.num_key_value_heads
    if split.by_expert and not experts:
        raise SetupError("enable_expert_parallel: this model has no experts; tensor_parallel_size alone splits it")
    counts = {"attention heads": config.num_attention_heads}
    if not experts or getattr(config, "mlp_only_layers", None) or getattr(config, "decoder_sparse_step", 1) > 1:
        counts["MLP rows"] = config.intermediate_size
    if experts:
        counts |= {"experts": experts} if split.by_expert else {"rows of an expert": config.moe_intermediate_size}
    if shared_expert:
        counts["rows of the shared expert"] = config.shared_expert_intermediate_size

    def misfits(size: int) -> list[str]:
        uneven = [f"{count} {name}" for name, count in counts.items() if count % size]
        return uneven + [f"{kv_heads} KV heads"] * bool(kv_heads % size and size % kv_heads)

    if wrong := misfits(split.size):
        sizes = ", ".join(str(size) for size in range(1, config.num_attention_heads + 1) if not misfits(size))
        raise SetupError(f"tensor_parallel_size: {split.size} does not divide the {wrong[0]}; choose from {sizes}")
