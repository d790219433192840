"""Qwen3-Omni's tokenizer and media processors: the checkpoint's own, or stand-ins for a config alone."""

from typing import Any

import transformers

from omnitriton.families.chat_format import TOKENIZER_FILES, read_tokenizer
from omnitriton.families.checkpoint import Checkpoint
from omnitriton.families.stand_in import stand_in_tokenizer

MEDIA_TOKENS = {  # the processor's name for each, its text, and the config's name and published value for its id
    "audio_token": ("<|audio_pad|>", "audio_token_id", 151675),
    "audio_bos_token": ("<|audio_start|>", "audio_start_token_id", 151669),
    "audio_eos_token": ("<|audio_end|>", "audio_end_token_id", 151670),
    "image_token": ("<|image_pad|>", "image_token_id", 151655),
    "video_token": ("<|video_pad|>", "video_token_id", 151656),
    "vision_bos_token": ("<|vision_start|>", "vision_start_token_id", 151652),
    "vision_eos_token": ("<|vision_end|>", "vision_end_token_id", 151653),
}


def _fixed_tokens(config: Any) -> dict[str, int]:
    return {text: getattr(config.thinker_config, key, usual) for text, key, usual in MEDIA_TOKENS.values()} | {
        "<|im_start|>": config.im_start_token_id,
        "<|im_end|>": config.im_end_token_id,
        "system": config.system_token_id,
        "user": config.user_token_id,
        "assistant": config.assistant_token_id,
    }


def read_omni_tokenizer(checkpoint: Checkpoint, config: Any) -> Any:
    return read_tokenizer(checkpoint, config.thinker_config.text_config.vocab_size, _fixed_tokens(config))


def read_processor(checkpoint: Checkpoint, config: Any) -> Any:
    if checkpoint.dummy and not (
        checkpoint.has(*TOKENIZER_FILES) and checkpoint.has("preprocessor_config.json", "processor_config.json")
    ):
        return stand_in_processor(config)
    return transformers.Qwen3OmniMoeProcessor.from_pretrained(checkpoint.folder, trust_remote_code=False)


def stand_in_processor(config: Any) -> Any:
    thinker = config.thinker_config
    plain = stand_in_tokenizer(thinker.text_config.vocab_size, _fixed_tokens(config))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain.backend_tokenizer,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        extra_special_tokens={name: text for name, (text, _, _) in MEDIA_TOKENS.items()},
    )
    pictures = {
        "patch_size": thinker.vision_config.patch_size,
        "merge_size": thinker.vision_config.spatial_merge_size,
        "temporal_patch_size": thinker.vision_config.temporal_patch_size,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    return transformers.Qwen3OmniMoeProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**pictures),
        video_processor=transformers.Qwen2VLVideoProcessor(**pictures),
        feature_extractor=transformers.WhisperFeatureExtractor(feature_size=thinker.audio_config.num_mel_bins),
        tokenizer=tokenizer,
        chat_template=plain.chat_template,
    )
