"""What each kind of chat model leaves out of its config, and where its checkpoints keep the decoder."""

from dataclasses import replace
from typing import Any

from omnitriton.layers.decoder import DecoderVariant
from omnitriton.layers.rotary import FULL_ATTENTION
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.settings import Settings

LLAMA = DecoderVariant(head_norms=False)
VARIANTS = {  # by the text model's `model_type`
    "llama": LLAMA,
    "mistral": LLAMA,
    "qwen2": replace(LLAMA, qkv_bias=True),
    "qwen3": DecoderVariant(),
    "qwen3_moe": DecoderVariant(),
    "phi3": replace(LLAMA, joined_projections=True),
    "gemma3_text": DecoderVariant(gate="geglu", gains_from_one=True, branch_norms=True),
}
NESTED = {  # by the checkpoint's: the start of a tensor's usual name, and of its name there
    "gemma3": ("", "language_model."),
    "idefics3": ("model.", "model.text_model."),
    "smolvlm": ("model.", "model.text_model."),
}
UNSUPPORTED = ("mlp_bias", "final_logit_softcapping", "use_bidirectional_attention")


def variant_of(text: Any) -> DecoderVariant:
    if text.model_type not in VARIANTS:
        raise SetupError(f"the text model is a {text.model_type}; the supported ones are {', '.join(VARIANTS)}")
    if used := [key for key in UNSUPPORTED if getattr(text, key, None)]:
        raise SetupError(f"chat models with {used[0]} are not supported")
    variant = VARIANTS[text.model_type]
    window = None if text.model_type == "llama" else text.sliding_window
    if not window or window >= text.max_position_embeddings:
        return variant
    kinds = getattr(text, "layer_types", None) or ()
    return replace(
        variant, window=window, full_layers=tuple(at for at, kind in enumerate(kinds) if kind == FULL_ATTENTION)
    )


def fit_context(text: Any, settings: Settings) -> int:
    """The most positions. It settles which of LongRoPE's two sets of rates the config gives.

    transformers changes sets when a sequence outgrows the original context, and computes it again. A shared cache
    needs one set, so the long one is used only if the operator asks for a longer context.
    """
    rope = text.rope_parameters
    if rope.get("rope_type") != "longrope":
        return text.max_position_embeddings
    original = rope["original_max_position_embeddings"]
    if settings.max_model_len <= original or settings.max_model_len == Settings().max_model_len:
        return original
    rope["short_factor"] = rope["long_factor"]
    return text.max_position_embeddings
