"""DreamID-Omni's files and shapes. The defaults are the published ones, which no file of the checkpoint gives."""

from msgspec import Struct

DIT_FILES = ("dreamid_omni.safetensors", "DreamID_Omni/dreamid_omni.safetensors")
SIZES_FILE = "dreamid_omni.json"  # ours: for other sizes, and to mark a folder that has no weights
TEXT_ENCODER_FILE = "models_t5_umt5-xxl-enc-bf16.pth"
TOKENIZER_FOLDER = "google/umt5-xxl"
VIDEO_VAE_FILE = "Wan2.2_VAE.pth"
AUDIO_VAE_FILE = "ext_weights/v1-16.pth"
VOCODER_FILE = "ext_weights/best_netG.pt"

# It was trained on one length.
FRAMES = 121
FPS = 24
VIDEO_LATENTS = 31
AUDIO_LATENTS = 157
SOUND_RATE = 16_000

TEXT_TOKENS = 512
VIDEO_CHANNELS = 48
AUDIO_CHANNELS = 20
MELS = 80
VAE_SCALE = 16  # pixels along a latent's side
# Of Wan2.2's latents.
MEANS = (
    -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891,
    0.157, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
    -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.123, -0.0313, -0.1649, 0.0117, 0.0723,
    -0.2839, -0.2083, -0.052, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
)  # fmt: skip
DEVIATIONS = (
    0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.499, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901,
    0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
    0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944,
    0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.06, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
)  # fmt: skip


class Dit(Struct, frozen=True):
    """Each of the two."""

    dim: int = 3072
    ffn_dim: int = 14_336
    num_heads: int = 24
    num_layers: int = 30


class TextEncoder(Struct, frozen=True):
    """umT5-XXL, under transformers' names."""

    vocab_size: int = 256_384
    d_model: int = 4096
    d_kv: int = 64
    d_ff: int = 10_240
    num_heads: int = 64
    num_layers: int = 24


class Vocoder(Struct, frozen=True):
    upsample_initial_channel: int = 1536
    upsample_rates: tuple[int, ...] = (4, 4, 2, 2, 2, 2)
    upsample_kernel_sizes: tuple[int, ...] = (8, 8, 4, 4, 4, 4)
    resblock_kernel_sizes: tuple[int, ...] = (3, 7, 11)
    resblock_dilation_sizes: tuple[tuple[int, ...], ...] = ((1, 3, 5),) * 3
    mel_dim: int = MELS


class Config(Struct, frozen=True, forbid_unknown_fields=True):
    dit: Dit = Dit()
    text_encoder: TextEncoder = TextEncoder()
    video_encoder_width: int = 160
    video_decoder_width: int = 256
    audio_vae_width: int = 384
    vocoder: Vocoder = Vocoder()
