"""The cascade's thinker stage: the chat model on our engine."""

import math
from dataclasses import replace
from typing import Any

from omnitriton.engine.model import Model
from omnitriton.families.base import Family
from omnitriton.families.cascade.architectures import NESTED, fit_context, variant_of
from omnitriton.layers.weights import Weights
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.memory import MemoryNeed
from omnitriton.loading.models import model_need, read_config
from omnitriton.loading.tokenizer import read_tokenizer
from omnitriton.ops.device import Device
from omnitriton.protocol.errors import SetupError
from omnitriton.stages.context import StageContext
from omnitriton.stages.thinker.worker import ThinkerWorker, default_sampling, language_model


def chat_tokenizer(checkpoint: Checkpoint, config: Any) -> Any:
    size = config.get_text_config().vocab_size
    tokenizer = read_tokenizer(checkpoint, size, {"<|im_start|>": size - 2, "<|im_end|>": size - 1})
    if not tokenizer.chat_template:
        raise SetupError(f"{checkpoint.name} has no chat template: use a chat or instruct checkpoint")
    return tokenizer


def chat_model(weights: Weights, config: Any, stops: set[int]) -> Model:
    text = config.get_text_config()
    model = language_model(weights.renamed(*NESTED.get(config.model_type, ("", ""))), text, variant_of(text), stops)
    if text.model_type == "gemma3_text":
        model.table.mul_(math.sqrt(text.hidden_size))
    return model


def thinker(context: StageContext) -> ThinkerWorker:
    checkpoint = context.checkpoint
    config = read_config(checkpoint)
    weights = context.open_weights()
    if context.settings.dtype == "auto":
        weights = weights.on(replace(weights.device, ops=weights.device.ops.with_half_weights()))
    tokenizer = chat_tokenizer(checkpoint, config)
    text = config.get_text_config()
    usual = getattr(config, "eos_token_id", None) or text.eos_token_id
    named = checkpoint.json("generation_config.json", required=False).get("eos_token_id", usual)
    stops = {
        token
        for token in [*(named if isinstance(named, list) else [named]), tokenizer.eos_token_id]
        if token is not None
    }
    positions = fit_context(text, context.settings)
    model = chat_model(weights, config, stops)
    model.injection_depth = int("image" in context.family.capabilities.inputs)
    engine = context.open_engine(model, positions, elastic=True)
    return ThinkerWorker(engine, tokenizer, default_sampling(checkpoint, 1024))


def thinker_need(family: Family, device: Device) -> MemoryNeed:
    """A tied head is saved once and held twice, since the final norm is folded into it."""
    config = read_config(family.checkpoint)
    text = config.get_text_config()
    need = model_need(lambda weights: chat_model(weights, config, set()), device, family.checkpoint)
    copied = text.vocab_size * text.hidden_size if getattr(text, "tie_word_embeddings", False) else 0
    return need._replace(fixed=need.fixed + copied * device.dtype.itemsize)
