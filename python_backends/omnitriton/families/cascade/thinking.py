"""The cascade's thinker stage: the chat model on our engine."""

from typing import Any

from omnitriton.engine import memory
from omnitriton.engine.engine import Engine
from omnitriton.engine.model import Model
from omnitriton.errors import SetupError
from omnitriton.families.chat_format import read_tokenizer
from omnitriton.families.checkpoint import Checkpoint
from omnitriton.families.family import Family
from omnitriton.families.loading import model_need, open_weights, read_config
from omnitriton.families.thinker import ThinkerWorker, default_sampling, language_model
from omnitriton.layers.decoder import Variant
from omnitriton.layers.device import Device
from omnitriton.layers.weights import Weights

WHISPER = memory.Need(4 * memory.GIB)  # room for the largest one


def chat_tokenizer(checkpoint: Checkpoint, config: Any) -> Any:
    last = config.vocab_size - 1
    tokenizer = read_tokenizer(checkpoint, config.vocab_size, {"<|im_start|>": last - 1, "<|im_end|>": last})
    if not tokenizer.chat_template:
        raise SetupError(f"{checkpoint.name} has no chat template: use a chat or instruct checkpoint")
    return tokenizer


def chat_model(weights: Weights, config: Any, stops: set[int]) -> Model:
    if getattr(config, "use_sliding_window", False) or getattr(config, "mlp_bias", False):
        raise SetupError("chat models with use_sliding_window or mlp_bias are not supported")
    variant = Variant(head_norms=config.model_type.startswith("qwen3"), qkv_bias=config.model_type == "qwen2")
    return language_model(weights, config, variant, stops)


def thinker(family: Family) -> ThinkerWorker:
    checkpoint = family.checkpoint
    config, weights = read_config(checkpoint), open_weights(checkpoint, family.settings)
    tokenizer, cache = chat_tokenizer(checkpoint, config), family.cache_bytes("thinker", weights.device)
    named = checkpoint.json("generation_config.json", required=False).get("eos_token_id", config.eos_token_id)
    stops = {
        token
        for token in [*(named if isinstance(named, list) else [named]), tokenizer.eos_token_id]
        if token is not None
    }
    engine = Engine(chat_model(weights, config, stops), family.settings, config.max_position_embeddings, cache)
    return ThinkerWorker(engine, tokenizer, default_sampling(checkpoint, 1024))


def needs(family: Family, device: Device) -> dict[str, memory.Need]:
    config = read_config(family.checkpoint)
    return {"encoder": WHISPER, "thinker": model_need(lambda weights: chat_model(weights, config, set()), device)}
