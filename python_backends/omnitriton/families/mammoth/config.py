"""MammothModa2's shapes, for Preview, which is built on Qwen2.5-VL, and Dev, on Qwen3-VL. Defaults are the makers'."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from omnitriton.layers.decoder_config import SavedDecoder

VOCABULARY_FILES = ("mammothu.tiktoken", "mammothu_vision_tokens.txt")
CHAT_SAMPLING_FILE = "und_generation_config.json"
PICTURE_SAMPLING_FILE = "t2i_generation_config.json"
PATCH = 2  # latents along the side of a DiT's token
VAE_SCALE = 8  # pixels along a latent's side

MoeType = Annotated[str, Meta(pattern=r"^ffn(-\d+:\d+)?$")]  # which layers have an MLP for picture tokens


class RopeOnThreeAxes(Struct, frozen=True):
    mrope_section: tuple[int, int, int]
    rope_type: Literal["default", "mrope"] = "default"


class Text(SavedDecoder, frozen=True, kw_only=True):
    rope_scaling: RopeOnThreeAxes
    attention_bias: Literal[False] = False
    use_sliding_window: Literal[False] = False
    moe_type: MoeType | None = None

    @property
    def rope_parameters(self) -> dict[str, Any]:
        return {"rope_theta": self.rope_theta, "mrope_section": self.rope_scaling.mrope_section}


class Vision(Struct, frozen=True):
    depth: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    out_hidden_size: int
    patch_size: int
    hidden_act: str
    spatial_merge_size: int = 2
    temporal_patch_size: int = 2
    window_size: int = 112  # this and the next are Preview's, and the last two Dev's
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)
    num_position_embeddings: int = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)


class LanguageModel(Struct, frozen=True):
    model_type: Literal["mammothmoda2_qwen2_5_vl", "mammothmoda2_qwen3_vl"]
    text_config: Text
    vision_config: Vision
    image_token_id: int = 151_655
    extra_gen_vocab: Literal[True] = True
    gen_vocab_size: int = 32_800
    gen_vocab_start_index: int | None = 152_064
    moe_type: MoeType = "ffn"

    @property
    def first_picture_token(self) -> int:
        return self.gen_vocab_start_index or self.text_config.vocab_size

    @property
    def expert_layers(self) -> range:
        bounds = [*map(int, re.findall(r"\d+", self.text_config.moe_type or self.moe_type))]
        layers = range(self.text_config.num_hidden_layers)
        return layers[slice(*bounds)] if bounds else layers


class Dit(Struct, frozen=True):
    hidden_size: int
    num_layers: int
    num_attention_heads: int
    num_kv_heads: int
    axes_dim_rope: tuple[int, int, int]
    patch_size: Literal[2] = 2
    in_channels: int = 16
    num_refiner_layers: int = 2
    multiple_of: int = 256
    ffn_dim_multiplier: float | None = None
    norm_eps: float = 1e-5
    timestep_scale: float = 1.0

    @property
    def time_width(self) -> int:
        return min(self.hidden_size, 1024)

    @property
    def inner_width(self) -> int:
        return rounded_up(int((self.ffn_dim_multiplier or 1) * 4 * self.hidden_size), self.multiple_of)


class QFormer(Struct, frozen=True):
    num_queries: int = 128
    num_layers: int = 2
    num_heads: int | None = None
    norm_eps: float = 1e-5


class Config(Struct, frozen=True):
    llm_config: LanguageModel
    gen_dit_config: Dit
    gen_vae_config: dict[str, Any]  # of diffusers' AutoencoderKL
    gen_image_condition_refiner_config: QFormer
    gen_condition_mode: Literal["image", "text_image"] = "image"  # this is Preview's, and the next two are Dev's
    gen_condition_layers: tuple[int, ...] | None = None
    gen_text_condition_with_answer: bool = False

    @property
    def on_qwen3(self) -> bool:
        return self.llm_config.model_type.endswith("qwen3_vl")

    @property
    def condition_layers(self) -> tuple[int, ...]:
        """The DiT reads the mean of these hidden states, of which the embeddings are the first."""
        return (self.gen_condition_layers or (-2, -5, -8, -11, -14, -17)) if self.on_qwen3 else (-1,)

    @property
    def conditions_on_text(self) -> bool:
        return self.on_qwen3 or self.gen_condition_mode == "text_image"


class PictureTokens(Struct, frozen=True):
    """The defaults are the published ones."""

    eol_token_id: int = 152_064
    visual_token_start_id: int = 152_072
    visual_token_end_id: int = 168_456  # the one after the codebook's last


def rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple
