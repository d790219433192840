"""BAGEL's shapes. What its folder does not say is as its makers' code has it."""

from typing import Literal

from msgspec import Struct

from omnitriton.layers.decoder_config import SavedDecoder
from omnitriton.loading.checkpoint import Checkpoint

CONFIG_FILES = ("llm_config.json", "vit_config.json")
WEIGHT_FILE = "ema.safetensors"
VAE_FILE = "ae.safetensors"
PATCH = 2  # latents along a token's side
LATENT_SIDE = 64  # tokens along the side of the table of positions. The published config.json says 32, wrongly
VIT_SIDE = 70  # likewise, for the vision encoder's outputs


class LanguageModel(SavedDecoder, frozen=True):
    rope_scaling: None = None


class Vit(Struct, frozen=True):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int  # of SigLIP, whose last is left out
    num_attention_heads: int
    image_size: Literal[980]
    patch_size: Literal[14]
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6


class Vae(Struct, frozen=True):
    """FLUX's."""

    ch: int = 128
    ch_mult: tuple[int, int, int, int] = (1, 2, 4, 4)
    num_res_blocks: int = 2
    downsample: Literal[8] = 8
    z_channels: int = 16
    scale_factor: float = 0.3611
    shift_factor: float = 0.1159


class _Description(Struct, frozen=True):
    vae_config: Vae = Vae()


class Config(Struct, frozen=True):
    llm: LanguageModel
    vit: Vit
    vae: Vae

    @property
    def token_pixels(self) -> int:
        """Along the side of a token of latents."""
        return self.vae.downsample * PATCH

    @property
    def token_channels(self) -> int:
        return self.vae.z_channels * PATCH**2


def read_config(checkpoint: Checkpoint) -> Config:
    llm_file, vit_file = CONFIG_FILES
    description = checkpoint.config(_Description) if checkpoint.has("config.json") else _Description()
    return Config(checkpoint.config(LanguageModel, llm_file), checkpoint.config(Vit, vit_file), description.vae_config)
