"""Qwen2.5-Omni's published shapes, and a tiny checkpoint in its format.

python -m tools.checkpoints.tiny_qwen2_5_omni FOLDER
"""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from omnitriton.families.qwen2_5_omni import SPEAKERS_FILE
from omnitriton.families.qwen2_5_omni.files import END_OF_TURN, PROCESSORS
from tools.checkpoints.random_weights import randomise
from tools.checkpoints.tts_presets import transformer

SHAPES = {  # the thinker, its vocabulary and rotary sections; the talker, its head width and rotary sections
    "7B": ((28, 3584, 18944, 28, 4), 152064, [16, 24, 24], (24, 896, 18944, 12, 4), 128, [16, 24, 24]),
    "3B": ((36, 2048, 11008, 16, 2), 151936, [16, 24, 24], (24, 896, 4864, 14, 2), 64, [16, 16, 0]),
    "tiny": ((2, 32, 40, 2, 1), 151936, [2, 3, 3], (2, 24, 40, 3, 1), 16, [4, 4, 0]),
}
TINY_AUDIO = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}
TINY_VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "fullatt_block_indexes": [1]}
TINY_DIT = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "head_dim": 16,
    "emb_dim": 16,
    "look_ahead_layers": [1],
    "look_backward_layers": [0, 2],
    "enc_dim": 8,
    "enc_channels": [8, 8, 8, 8, 24],
    "enc_attention_channels": 8,
    "enc_se_channels": 8,
}
TINY_BIGVGAN = {
    "upsample_initial_channel": 32,
    "upsample_rates": [5, 6, 8],
    "upsample_kernel_sizes": [11, 12, 16],
    "resblock_kernel_sizes": [3, 11],
    "resblock_dilation_sizes": [[1, 3, 5], [1, 3, 5]],
}


def config(size: str) -> Any:
    """transformers' defaults are the published encoders and token2wav."""
    thinker, vocabulary, sections, talker, head, talker_sections = SHAPES[size]
    width = thinker[1]
    tiny = size == "tiny"

    def rotary(sections: list[int]) -> dict[str, Any]:
        return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections}}

    text = transformer(*thinker) | rotary(sections) | {"vocab_size": vocabulary, "tie_word_embeddings": False}
    return transformers.Qwen2_5OmniConfig(
        thinker_config={
            "text_config": text,
            "audio_config": (TINY_AUDIO if tiny else {}) | {"output_dim": width},
            "vision_config": (TINY_VISION if tiny else {"hidden_size": 1280}) | {"out_hidden_size": width},
            "vision_start_token_id": 151652,
            "vision_end_token_id": 151653,
            "eos_token_id": END_OF_TURN,
        },
        talker_config=transformer(*talker) | rotary(talker_sections) | {"head_dim": head, "embedding_size": width},
        token2wav_config={"dit_config": TINY_DIT if tiny else {}, "bigvgan_config": TINY_BIGVGAN if tiny else {}},
    )


def speakers() -> dict[str, dict[str, Any]]:
    draw = torch.Generator().manual_seed(0)
    return {
        name: {
            "bos_token": token,
            "cond": torch.randn(1, 192, generator=draw),
            "ref_mel": torch.randn(1, 40, 80, generator=draw),
        }
        for name, token in (("Ethan", 151870), ("Chelsie", 151872))
    }


def write(folder: Path) -> Path:
    tiny = config("tiny")
    model = transformers.Qwen2_5OmniForConditionalGeneration(tiny)
    randomise(model)
    dit = model.token2wav.code2wav_dit_model
    vocoder = model.token2wav.code2wav_bigvgan_model
    with torch.no_grad():
        model.talker.codec_head.weight[8194:] *= 0.01  # transformers lets its talker draw ids that its DiT lacks
        dit.proj_out.weight *= 2
        dit.proj_out.bias -= 4  # the middle of the range that the vocoder keeps
        dit.text_embed.codec_embed.weight *= 8
        vocoder.conv_post.weight *= 0.1
    model.save_pretrained(folder)
    PROCESSORS.stand_in(tiny).save_pretrained(folder)
    torch.save(speakers(), folder / SPEAKERS_FILE)
    return folder


if __name__ == "__main__":
    write(Path(sys.argv[1]))
