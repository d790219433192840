"""The configs of VoxCPM, Ming-omni-tts, OmniVoice, Fish Speech and Voxtral TTS: at the published shapes, and tiny.

Each function gives a checkpoint's JSON files by name. docs/models.md says where the published shapes come from.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

Files = dict[str, dict[str, Any]]


def _named(names: str, *values: Any) -> dict[str, Any]:
    return dict(zip(names.split(), values, strict=True))


def _llama(*values: int) -> dict[str, Any]:
    return _named("hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads", *values)


def voxcpm(tiny: bool, second: bool = True) -> Files:
    """The tiny ones also scale their branches and stretch their rotation, which the published ones could."""
    head = 16 if tiny else 128 if second else 64
    shape = (48, 80, 2, 4, 2) if tiny else (2048, 6144, 28, 16, 2) if second else (1024, 4096, 24, 16, 2)
    factors = {
        name: [1 + at / step for at in range(head // 2)] for name, step in (("long_factor", 4), ("short_factor", 9))
    }
    lm = _llama(*shape) | {"kv_channels": head, "vocab_size": 512 if tiny else 73_448, "use_mup": tiny and not second}
    lm |= {"bos_token_id": 1, "eos_token_id": 2, "rms_norm_eps": 1e-5, "rope_theta": 10_000}
    lm |= {"scale_emb": 12, "dim_model_base": 256, "scale_depth": 1.4, "max_position_embeddings": 32_768}
    trained = 4096 if tiny and not second else 32_768
    lm["rope_scaling"] = factors | {"type": "longrope", "original_max_position_embeddings": trained}
    sizes = (32, 48, 4, 2) if tiny else (1024, 4096, 16, 12 if second else 4)
    stack = _named("hidden_dim ffn_dim num_heads num_layers kv_channels", *sizes, head)
    config = {"lm_config": lm, "encoder_config": stack, "dit_config": stack | {"cfm_config": {}}}
    if second:
        config |= {"architecture": "voxcpm2", "residual_lm_no_rope": True}
    if tiny:
        config |= {"feat_dim": 8, "residual_lm_num_layers": 2, "scalar_quantization_latent_dim": 8, "dtype": "float32"}
        config["audio_vae_config"] = {"encoder_dim": 4, "latent_dim": 8, "decoder_dim": 128 if second else 64}
    return {"config.json": config}


def ming(tiny: bool, experts: bool = False) -> Files:
    qwen = {"model_type": "qwen2", "rms_norm_eps": 1e-6, "rope_theta": 1e6}
    llm = qwen | _llama(*(48, 80, 2, 4, 2) if tiny else (896, 4864, 24, 14, 2)) | {"tie_word_embeddings": True}
    llm["vocab_size"] = 512 if tiny else 151_936
    if experts:
        llm = _llama(*(48, 80, 2, 2, 1) if tiny else (2048, 5632, 28, 16, 4)) | {"head_dim": 128, "multi_gate": True}
        llm |= _named("num_experts num_experts_per_tok moe_intermediate_size", *(6, 2, 16) if tiny else (64, 6, 1408))
        llm |= {"num_shared_experts": 2, "use_bias": False, "rms_norm_eps": 1e-6, "rope_theta": 600_000}
        llm |= {
            "vocab_size": 512 if tiny else 126_464,
            "pad_token_id": 0,
            "rope_scaling": {"type": "3D", "factor": None},
        }
    backbone = qwen | _llama(*(32, 48, 5, 2, 1) if tiny else (896, 4864, 24, 14, 2)) | {"vocab_size": 1}
    backbone |= {"use_sliding_window": True, "sliding_window": 24 if tiny else 64, "max_window_layers": 0}
    latents = {"backbone": backbone, "latent_dim": 8 if tiny else 64}
    vae = {"enc_kwargs": latents | {"input_dim": 882, "hop_size": 882}, "dec_kwargs": latents | {"output_dim": 882}}
    blocks = _named("hidden_size depth num_heads mlp_ratio", *(32, 2, 2, 2) if tiny else (1024, 8, 16, 4))
    config = {"model_type": "bailingmm" if experts else "dense", "llm_config": llm, "aggregator_config": blocks}
    config["audio_tokenizer_config"] = vae | {"sample_rate": 44_100, "patch_size": 4, "semantic_module_kwargs": None}
    config["ditar_config"] = blocks | {"patch_size": 4, "history_patch_size": 10 if tiny else 32}
    return {"config.json": config}


def omnivoice(tiny: bool) -> Files:
    llm = _llama(*(48, 80, 2, 4, 2) if tiny else (1024, 3072, 28, 16, 8)) | {"head_dim": 16 if tiny else 128}
    llm |= {"model_type": "qwen3", "vocab_size": 512 if tiny else 151_676}
    llm["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6}
    size = 32 if tiny else 1024
    dac = {"model_type": "dac", "downsampling_ratios": [8, 5, 4, 2, 3], "upsampling_ratios": [8, 5, 4, 2, 3]}
    dac |= _named("encoder_hidden_size decoder_hidden_size hidden_size", *(2, 128, 16) if tiny else (64, 1024, 256))
    hubert: dict[str, Any] = {"model_type": "hubert", "mask_time_prob": 0.0}
    if tiny:
        hubert |= _named("hidden_size intermediate_size num_hidden_layers num_attention_heads", 32, 48, 2, 2)
        hubert |= {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    codec = {"model_type": "higgs_audio_v2_tokenizer", "acoustic_model_config": dac, "semantic_model_config": hubert}
    codec |= {"codebook_size": size, "codebook_dim": 8 if tiny else 64, "target_bandwidths": [1.0 if tiny else 2.0]}
    return {
        "config.json": {
            "model_type": "omnivoice",
            "llm_config": llm,
            "audio_vocab_size": size + 1,
            "audio_mask_id": size,
        },
        "audio_tokenizer/config.json": codec,
        "audio_tokenizer/preprocessor_config.json": {
            "feature_extractor_type": "DacFeatureExtractor",
            "sampling_rate": 24_000,
        },
    }


def fish(tiny: bool) -> Files:
    sizes = (48, 80, 4, 2, 16) if tiny else (2560, 9728, 32, 8, 128)
    both = _named("dim intermediate_size n_head n_local_heads head_dim", *sizes) | {"rope_base": 1e6, "norm_eps": 1e-6}
    codes = 48 if tiny else 4096
    first = 400 if tiny else 151_678
    slow = both | {"n_layer": 2 if tiny else 36, "vocab_size": first + codes + 2, "attention_qk_norm": True}
    fast = both | {"n_layer": 2 if tiny else 4, "vocab_size": codes, "attention_qk_norm": False, "num_codebooks": 10}
    config = {
        "model_type": "fish_qwen3_omni",
        "text_config": slow | {"max_seq_len": 4096},
        "audio_decoder_config": fast,
    }
    config |= {"semantic_start_token_id": first, "semantic_end_token_id": first + codes - 1}
    config["eos_token_id"] = 301 if tiny else 151_645
    if tiny:
        config["codec_config"] = {"encoder_dim": 4, "decoder_dim": 64, "codebook_size": 32, "encoder_layers": 1}
        config["codec_config"] |= {"quantizer_layers": 2, "quantizer_window": 20}
    return {"config.json": config}


def voxtral(tiny: bool) -> Files:
    names = "dim hidden_dim n_heads n_kv_heads head_dim"
    shape = _named(names, *(48, 80, 4, 2, 16) if tiny else (3072, 9216, 32, 8, 128))
    codes = {"semantic_codebook_size": 64 if tiny else 8192, "acoustic_codebook_size": 21}
    flow = shape | {"n_layers": 2 if tiny else 3, "input_dim": shape["dim"]}
    audio = codes | {"n_acoustic_codebook": 6 if tiny else 36, "acoustic_transformer_args": flow}
    codec = codes | _named(names, *(32, 48, 4, 4, 16) if tiny else (1024, 4096, 8, 8, 128))
    codec |= {"semantic_dim": 16 if tiny else 256, "acoustic_dim": audio["n_acoustic_codebook"], "norm_eps": 0.01}
    codec["voice"] = {"casual_male": 0, "fr_female": 1, "neutral_female": 2}
    params = shape | {"n_layers": 2 if tiny else 26, "vocab_size": 512 if tiny else 131_072, "rope_theta": 1e6}
    return {"params.json": params | {"multimodal": {"audio_model_args": audio, "audio_tokenizer_args": codec}}}


PRESETS: dict[str, Callable[[bool], Files]] = {
    "voxcpm2": voxcpm,
    "voxcpm": partial(voxcpm, second=False),
    "ming": ming,
    "ming_moe": partial(ming, experts=True),
    "omnivoice": omnivoice,
    "fish": fish,
    "voxtral": voxtral,
}


def describe(folder: Path, kind: str, tiny: bool = False) -> Path:
    """Enough for `--load-format dummy`."""
    for name, config in PRESETS[kind](tiny).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(config))
    return folder
