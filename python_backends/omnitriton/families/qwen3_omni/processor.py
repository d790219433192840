"""Qwen3-Omni's tokenizer and media processors."""

from typing import Any

from omnitriton.loading.processors import Processors

PUBLISHED = {
    "audio_token_id": 151675,
    "audio_start_token_id": 151669,
    "audio_end_token_id": 151670,
    "image_token_id": 151655,
    "video_token_id": 151656,
    "vision_start_token_id": 151652,
    "vision_end_token_id": 151653,
}


def _turn_tokens(config: Any) -> dict[str, int]:
    return {
        "<|im_start|>": config.im_start_token_id,
        "<|im_end|>": config.im_end_token_id,
        "system": config.system_token_id,
        "user": config.user_token_id,
        "assistant": config.assistant_token_id,
    }


PROCESSORS = Processors("Qwen3OmniMoeProcessor", PUBLISHED, _turn_tokens)
stand_in_processor = PROCESSORS.stand_in
