"""umT5 through transformers' class, from the file that Wan's makers saved under their own names."""

from typing import Any

import torch
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from msgspec.structs import asdict
from torch import Tensor
from transformers import UMT5Config, UMT5EncoderModel

from omnitriton.families.dreamid.config import TEXT_TOKENS, Config
from omnitriton.layers.weights import Weights
from omnitriton.protocol.errors import RequestError

SPELLINGS = {
    "block.": "blocks.",
    "embed_tokens": "token_embedding",
    "final_layer_norm": "norm",
    "layer.0.SelfAttention.relative_attention_bias": "pos_embedding.embedding",
    "layer.0.SelfAttention": "attn",
    "layer.0.layer_norm": "norm1",
    "layer.1.layer_norm": "norm2",
    "layer.1.DenseReluDense.wi_0": "ffn.gate.0",
    "layer.1.DenseReluDense.wi_1": "ffn.fc1",
    "layer.1.DenseReluDense.wo": "ffn.fc2",
}


class TextEncoder:
    def __init__(self, weights: Weights, config: Config) -> None:
        self._place = weights.device.place
        with torch.device("meta"):
            self._model = UMT5EncoderModel(UMT5Config(**asdict(config.text_encoder))).encoder.eval()
        weights.spelt(SPELLINGS).assign(self._model)

    def __call__(self, tokens: list[int]) -> Tensor:
        """[tokens, width]"""
        return self._model(torch.tensor([tokens], device=self._place)).last_hidden_state[0]


def tokenize(tokenizer: Any, field: str, text: str) -> list[int]:
    tokens = tokenizer(prompt_clean(text), split_special_tokens=True).input_ids
    if len(tokens) > TEXT_TOKENS:
        raise RequestError(field, f"the text has {len(tokens)} tokens, and this model reads {TEXT_TOKENS} at most")
    return tokens
