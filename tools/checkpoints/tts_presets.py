"""Qwen3-TTS configs: the published 1.7B shape, and a tiny one with the same structure and special ids."""

from typing import Any

SPEAKERS = {"serena": 3066, "ryan": 3061, "eric": 2875}
CODEC_IDS = {
    "codec_pad_id": 2148,
    "codec_bos_id": 2149,
    "codec_eos_token_id": 2150,
    "codec_think_id": 2154,
    "codec_nothink_id": 2155,
    "codec_think_bos_id": 2156,
    "codec_think_eos_id": 2157,
    "codec_language_id": {"english": 2050, "german": 2053, "chinese": 2055, "sichuan_dialect": 2062},
}


def transformer(layers: int, width: int, inner: int, heads: int, kv_heads: int) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads}


def qwen3_tts(kind: str, tiny: bool = False) -> dict[str, Any]:
    """Like the 0.6B checkpoints, the tiny Base has a talker as wide as its predictor."""
    width = (32 if kind == "base" else 48) if tiny else 2048
    common = {"head_dim": 16 if tiny else 128, "rope_theta": 1e6, "num_code_groups": 16}
    talker = transformer(*((2, width, 40, 4, 2) if tiny else (28, width, 6144, 16, 8))) | common | CODEC_IDS
    predictor = transformer(*((1, 32, 40, 4, 2) if tiny else (5, 1024, 3072, 16, 8))) | common
    speakers = SPEAKERS if kind == "custom_voice" else {}
    talker |= {
        "vocab_size": 3072,
        "text_hidden_size": 24 if tiny else 2048,
        "text_vocab_size": 151936,
        "rope_scaling": {
            "rope_type": "default",
            "interleaved": True,
            "mrope_section": [3, 3, 2] if tiny else [24, 20, 20],
        },
        "code_predictor_config": predictor | {"vocab_size": 2048},
        "spk_id": speakers,
        "spk_is_dialect": {name: name == "eric" and "sichuan_dialect" for name in speakers},
    }
    small_speaker = {"enc_channels": [16, 16, 16, 16, 48], "enc_attention_channels": 8, "enc_se_channels": 8}
    return {
        "model_type": "qwen3_tts",
        "tokenizer_type": "qwen3_tts_tokenizer_12hz",
        "tts_model_size": "1b7",
        "tts_model_type": kind,
        "talker_config": talker,
        "speaker_encoder_config": {"enc_dim": width} | (small_speaker if tiny else {}),
    }


def tiny_codec() -> dict[str, Any]:
    decoder = transformer(2, 24, 40, 2, 2) | {"head_dim": 16, "sliding_window": 20}
    encoder = transformer(2, 32, 40, 2, 2) | {
        "head_dim": 16,
        "sliding_window": 50,
        "num_filters": 4,
        "upsample_groups": 32,
    }
    return {
        "decoder_config": decoder | {"latent_dim": 32, "codebook_dim": 16, "decoder_dim": 64},
        "encoder_config": encoder | {"codebook_dim": 8, "vector_quantization_hidden_dimension": 8},
    }
