"""The tokenizer and media processors of a multimodal thinker: a checkpoint's own, or stand-ins."""

from collections.abc import Callable
from typing import Any, NamedTuple

import transformers

from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.tokenizer import TOKENIZER_FILES, read_tokenizer, stand_in_tokenizer

PICTURE_PIXELS = {"shortest_edge": 3136, "longest_edge": 12_845_056}  # the published processors' limits
MEDIA_TOKENS = {  # the processor's name for each, its text in a stand-in, and the config's name for its id
    "audio_token": ("<|audio_pad|>", "audio_token_id"),
    "audio_bos_token": ("<|audio_start|>", "audio_start_token_id"),
    "audio_eos_token": ("<|audio_end|>", "audio_end_token_id"),
    "image_token": ("<|image_pad|>", "image_token_id"),
    "video_token": ("<|video_pad|>", "video_token_id"),
    "vision_bos_token": ("<|vision_start|>", "vision_start_token_id"),
    "vision_eos_token": ("<|vision_end|>", "vision_end_token_id"),
}


class ChatProcessor(NamedTuple):
    """What the encoder stage reads of a transformers processor, for a checkpoint whose own is in its own code."""

    tokenizer: Any
    chat_template: str
    image_processor: Any
    audio_bos_token: str = ""
    audio_eos_token: str = ""


def read_picture_processor(checkpoint: Checkpoint) -> Any:
    """Qwen2-VL's, with the checkpoint's limits and colours."""
    saved = checkpoint.json("preprocessor_config.json", required=not checkpoint.dummy)
    known = ("size", "min_pixels", "max_pixels", "image_mean", "image_std")
    return transformers.Qwen2VLImageProcessor(
        **{"size": dict(PICTURE_PIXELS)} | {key: saved[key] for key in known if saved.get(key)}
    )


class Processors(NamedTuple):
    """How a family reads them, while a stage loads. It holds no state, and a `config` is the whole checkpoint's."""

    name: str  # of transformers' class
    published: dict[str, int]  # the ids in `MEDIA_TOKENS` that a config may leave out
    turn_tokens: Callable[[Any], dict[str, int]]  # the other ids that a config relies on

    def read_tokenizer(self, checkpoint: Checkpoint, config: Any) -> Any:
        return read_tokenizer(checkpoint, config.thinker_config.text_config.vocab_size, self._fixed_tokens(config))

    def read(self, checkpoint: Checkpoint, config: Any) -> Any:
        if checkpoint.dummy and not (
            checkpoint.has(*TOKENIZER_FILES) and checkpoint.has("preprocessor_config.json", "processor_config.json")
        ):
            return self.stand_in(config)
        return getattr(transformers, self.name).from_pretrained(checkpoint.folder, trust_remote_code=False)

    def stand_in(self, config: Any) -> Any:
        thinker = config.thinker_config
        plain = stand_in_tokenizer(thinker.text_config.vocab_size, self._fixed_tokens(config))
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=plain.backend_tokenizer,
            eos_token="<|im_end|>",
            pad_token="<|im_end|>",
            extra_special_tokens={name: text for name, (text, _) in MEDIA_TOKENS.items()},
        )
        pictures = {
            "patch_size": thinker.vision_config.patch_size,
            "merge_size": thinker.vision_config.spatial_merge_size,
            "temporal_patch_size": thinker.vision_config.temporal_patch_size,
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        }
        return getattr(transformers, self.name)(
            image_processor=transformers.Qwen2VLImageProcessor(size=dict(PICTURE_PIXELS), **pictures),
            video_processor=transformers.Qwen2VLVideoProcessor(**pictures),
            feature_extractor=transformers.WhisperFeatureExtractor(feature_size=thinker.audio_config.num_mel_bins),
            tokenizer=tokenizer,
            chat_template=plain.chat_template,
        )

    def _fixed_tokens(self, config: Any) -> dict[str, int]:
        thinker = config.thinker_config
        media = {text: getattr(thinker, key, None) or self.published[key] for text, key in MEDIA_TOKENS.values()}
        return media | self.turn_tokens(config)
