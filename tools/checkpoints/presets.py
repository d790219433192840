"""Configs at the published shapes, and tiny ones with the same structure and special ids."""

import json
from pathlib import Path
from typing import Any

import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from tools.checkpoints.tts_presets import qwen3_tts, tiny_codec, transformer

MEDIA_IDS = {
    "audio_start_token_id": 151669,
    "audio_end_token_id": 151670,
    "audio_token_id": 151675,
    "vision_start_token_id": 151652,
    "vision_end_token_id": 151653,
    "image_token_id": 151655,
    "video_token_id": 151656,
    "position_id_per_seconds": 13,
}
CODEC_IDS = {
    "codec_pad_id": 2148,
    "codec_bos_id": 2149,
    "codec_eos_token_id": 2150,
    "codec_nothink_id": 2155,
    "codec_think_bos_id": 2156,
    "codec_think_eos_id": 2157,
    "speaker_id": {"chelsie": 2301, "ethan": 2302, "aiden": 2303},
}
WHISPER_VOCABULARY = 51866
WHISPER_END = 50257
WHISPER_START = 50258  # the languages follow it
QUESTION_TOKENS = 20


def _sparse(head: int, sections: list[int], experts: int, chosen: int, inner: int) -> dict[str, Any]:
    return {
        "head_dim": head,
        "max_position_embeddings": 65536,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections, "interleaved": True},
        "num_experts": experts,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": inner,
        "norm_topk_prob": True,
    }


def qwen3_omni(tiny: bool = False) -> Any:
    def size(published: Any, small: Any) -> Any:
        return small if tiny else published

    head, sections, width = size((128, [24, 20, 20], 2048), (16, [3, 3, 2], 48))
    thinker = transformer(*size((48, width, 768, 32, 4), (5, width, 24, 4, 2))) | {"vocab_size": 152064}
    talker = transformer(*size((20, 1024, 2048, 16, 2), (2, 32, 40, 4, 1))) | {"vocab_size": 3072}
    predictor = transformer(*size((5, 1024, 3072, 16, 8), (2, 32, 40, 4, 2))) | {"vocab_size": 2048}
    codec = transformer(*size((8, 1024, 3072, 16, 16), (2, 32, 40, 2, 2)))
    audio = {
        "d_model": size(1280, 32),
        "encoder_layers": size(32, 2),
        "encoder_attention_heads": size(20, 2),
        "encoder_ffn_dim": size(5120, 48),
        "downsample_hidden_size": size(480, 8),
        "n_window": 50,
        "n_window_infer": 800,
        "output_dim": width,
    }
    vision = {
        "depth": size(27, 4),
        "deepstack_visual_indexes": size([8, 16, 24], [0, 1, 2]),
        "hidden_size": size(1152, 32),
        "intermediate_size": size(4304, 48),
        "num_heads": size(16, 2),
        "num_position_embeddings": 2304,
        "out_hidden_size": width,
    }
    return transformers.Qwen3OmniMoeConfig(
        architectures=["Qwen3OmniMoeForConditionalGeneration"],
        thinker_config=MEDIA_IDS
        | {
            "text_config": thinker | _sparse(head, sections, *size((128, 8, 768), (8, 2, 24))),
            "audio_config": audio,
            "vision_config": vision,
        },
        talker_config=MEDIA_IDS
        | CODEC_IDS
        | {
            "text_config": talker
            | _sparse(head, sections, *size((128, 6, 384), (8, 3, 16)))
            | {"shared_expert_intermediate_size": size(768, 24)},
            "code_predictor_config": predictor
            | {"head_dim": head, "num_code_groups": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
            "accept_hidden_layer": size(24, 3),
            "num_code_groups": 16,
            "spatial_merge_size": 2,
            "thinker_hidden_size": width,
        },
        code2wav_config=codec | {"decoder_dim": size(1536, 64), "sliding_window": size(72, 20)},
    )


def write_omni(folder: Path, thinker_layers: int = 48) -> Path:
    """The published shape as a config alone, for `--load-format dummy`."""
    config = qwen3_omni()
    config.thinker_config.text_config.num_hidden_layers = thinker_layers
    config.talker_config.accept_hidden_layer = thinker_layers // 2
    config.save_pretrained(folder)
    return folder


def write_tts(folder: Path, kind: str = "custom_voice", tiny: bool = False) -> Path:
    """Qwen3-TTS 1.7B. The kind that clones is `base`."""
    _write_json(folder / "config.json", qwen3_tts(kind, tiny))
    if tiny:
        _write_json(folder / "speech_tokenizer/config.json", tiny_codec())
    return folder


def write_qwen3(folder: Path, tiny: bool = False) -> Path:
    """Qwen3-8B."""
    transformers.Qwen3Config(
        **(transformer(2, 32, 40, 4, 2) if tiny else transformer(36, 4096, 12288, 32, 8)),
        architectures=["Qwen3ForCausalLM"],
        head_dim=16 if tiny else 128,
        vocab_size=151936,
        max_position_embeddings=40960,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        tie_word_embeddings=False,
        bos_token_id=151643,
        eos_token_id=151645,
    ).save_pretrained(folder)
    return folder


def write_whisper(folder: Path, tiny: bool = False) -> Path:
    """whisper-large-v3-turbo. Random weights never end a transcript, so a window's is cut to a question's length."""
    heads = 2 if tiny else 20
    inner = 48 if tiny else 5120
    markers = {
        "decoder_start_token_id": WHISPER_START,
        "bos_token_id": WHISPER_END,
        "eos_token_id": WHISPER_END,
        "pad_token_id": WHISPER_END,
    }
    transformers.WhisperConfig(
        **markers,
        architectures=["WhisperForConditionalGeneration"],
        vocab_size=WHISPER_VOCABULARY,
        num_mel_bins=128,
        d_model=32 if tiny else 1280,
        encoder_layers=2 if tiny else 32,
        decoder_layers=2 if tiny else 4,
        encoder_attention_heads=heads,
        decoder_attention_heads=heads,
        encoder_ffn_dim=inner,
        decoder_ffn_dim=inner,
    ).save_pretrained(folder)
    languages = {f"<|{code}|>": token for token, code in enumerate(LANGUAGES, WHISPER_START + 1)}
    generation = {
        "is_multilingual": True,
        "lang_to_id": languages,
        "task_to_id": {"translate": 50359, "transcribe": 50360},
        "no_timestamps_token_id": 50364,
        "suppress_tokens": sorted(set(range(WHISPER_START, WHISPER_VOCABULARY)) - set(languages.values())),
        "begin_suppress_tokens": [220, WHISPER_END],
        "max_new_tokens": QUESTION_TOKENS,
    }
    _write_json(folder / "generation_config.json", markers | generation)
    return folder


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(content))
