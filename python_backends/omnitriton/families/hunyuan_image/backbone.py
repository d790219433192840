"""The expert model that both stages hold, on the shared decoder."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from omnitriton.families.hunyuan_image.config import Config
from omnitriton.kernels.operands import Linear
from omnitriton.layers.decoder import Decoder, DecoderVariant
from omnitriton.layers.weights import ALL, Part, Weights
from omnitriton.ops.device import Device

VARIANT = DecoderVariant(gains_last=True, shared_expert=True)
RENAMED = {
    "model.norm.": "model.ln_f.",
    ".q_norm.": ".query_layernorm.",
    ".k_norm.": ".key_layernorm.",
    ".mlp.gate.": ".mlp.gate.wg.",
    ".shared_expert.": ".shared_mlp.",
}


def load_decoder(weights: Weights, config: Config) -> Decoder:
    return Decoder(Translated(weights, config) / "model", config, VARIANT)


def load_table(weights: Weights, config: Config) -> Tensor:
    return weights.take("model.wte.weight", config.vocab_size, config.hidden_size)


def load_head(weights: Weights, config: Config, decoder: Decoder) -> Linear:
    return weights.linear(weights.take("lm_head.weight", config.vocab_size, config.hidden_size), norm=decoder.norm)


class Translated(Weights):
    """Gives the tensors that `Decoder` asks for, out of the published ones. A rank still reads only its share.

    The decoder weighs a shared expert by a sigmoid, and this one has no gate: a zero gate halves it, so it is doubled.
    It owns no tensor, and is used only by the thread that loads the model.
    """

    def __init__(self, source: Weights, config: Config) -> None:
        super().__init__(source.device)
        self._source = source
        self._config = config

    def on(self, device: Device) -> Weights:
        moved = Translated(self._source.on(device), self._config)
        moved._prefix = self._prefix
        return moved

    def _get(self, names: Sequence[str], shape: tuple[int, ...], part: Part) -> Tensor:
        for ours, theirs in RENAMED.items():
            names = [name.replace(ours, theirs) for name in names]
        which, rows, *_ = *part, ALL, ALL
        match names[0].split(".")[-2]:
            case "shared_expert_gate":
                return self.device.zeros(1, *shape)
            case "q_proj" | "k_proj" | "v_proj" as kind:
                return self._heads(names[0].replace(kind, "qkv_proj"), kind[0], range(shape[0])[rows])
            case "gate_proj" | "up_proj" as kind:  # up's rows come first
                own = range(2 * shape[0])[shape[0] * (kind == "gate_proj") :][: shape[0]][rows]
                fused = [re.sub(r"\w+_proj", "gate_and_up_proj", name) for name in names]
                return self._source._get(fused, (2 * shape[0], shape[1]), (which, slice(own.start, own.stop)))
        tensor = self._source._get(names, shape, part)
        return tensor * 2 if ".shared_mlp." in names[0] else tensor

    def _heads(self, name: str, kind: str, rows: range) -> Tensor:
        """On disk, each KV head has a group of rows: its query heads, its key and its value."""
        config = self._config
        head = config.head_dim
        queries = config.num_attention_heads // config.num_key_value_heads
        offset, count = {"q": (0, queries), "k": (queries, 1), "v": (queries + 1, 1)}[kind]
        wanted = range(rows.start // head, rows.stop // head)
        starts = [(at // count * (queries + 2) + offset + at % count) * head for at in wanted]
        shape = config.num_key_value_heads * (queries + 2) * head, config.hidden_size
        span = self._source._get([name], shape, (ALL, slice(starts[0], starts[-1] + head)))
        return torch.cat([span[:, start - starts[0] :][:, :head] for start in starts], 1)
