"""cosyvoice3.yaml. Its makers run it, to build their classes; here it is only read, for their arguments."""

import math
import re
from typing import Any, Literal

import msgspec
import yaml
from msgspec import Struct

from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.errors import SetupError

CONFIG_FILE = "cosyvoice3.yaml"
TEXT_FOLDER = "CosyVoice-BlankEN"  # the tokenizer, and the Qwen2's config
WEIGHT_FILES = ("llm.pt", "flow.pt", "hift.pt")
CLIP_ENCODERS = ("speech_tokenizer_v3.onnx", "campplus.onnx")


class SamplingConfig(Struct):
    top_p: float
    top_k: int
    win_size: int
    tau_r: float


class Talker(Struct):
    speech_token_size: int
    sampling: SamplingConfig
    mix_ratio: tuple[int, int] = (5, 15)


class Lookahead(Struct):
    channels: int
    pre_lookahead_len: int


class Estimator(Struct):
    dim: int
    depth: int
    heads: int
    dim_head: int
    ff_mult: int
    static_chunk_size: int


class Solving(Struct):
    inference_cfg_rate: float
    t_scheduler: Literal["cosine"]


class Wrapped(Struct):
    content: Solving


class FlowDecoder(Struct):
    cfm_params: Wrapped
    estimator: Estimator


class Flow(Struct):
    output_size: int
    spk_embed_dim: int
    vocab_size: int
    token_mel_ratio: Literal[2]
    pre_lookahead_layer: Lookahead
    decoder: FlowDecoder


class Transform(Struct):
    n_fft: int
    hop_len: int


class Pitch(Struct):
    cond_channels: int


class Hift(Struct):
    in_channels: int
    base_channels: int
    nb_harmonics: int
    nsf_alpha: float
    nsf_sigma: float
    nsf_voiced_threshold: float
    upsample_rates: list[int]
    upsample_kernel_sizes: list[int]
    istft_params: Transform
    resblock_kernel_sizes: list[int]
    resblock_dilation_sizes: list[list[int]]
    source_resblock_kernel_sizes: list[int]
    source_resblock_dilation_sizes: list[list[int]]
    lrelu_slope: float
    audio_limit: float
    f0_predictor: Pitch
    conv_pre_look_right: int = 4


class Spectrogram(Struct):
    n_fft: int
    num_mels: int
    hop_size: Literal[480]
    fmax: float | None


class Config(Struct):
    sample_rate: Literal[24000]
    llm: Talker
    flow: Flow
    hift: Hift
    feat_extractor: Spectrogram


def read_config(checkpoint: Checkpoint) -> Config:
    try:
        root: Any = yaml.compose((checkpoint.folder / CONFIG_FILE).read_bytes(), yaml.SafeLoader)
        top = {key.value: node for key, node in root.value}
        return msgspec.convert({key: _plain(top[key], top) for key in Config.__struct_fields__}, Config, strict=False)
    except KeyError as error:
        raise SetupError(f"{checkpoint.name}'s {CONFIG_FILE} lacks {error}") from None
    except (OSError, yaml.YAMLError, AttributeError, TypeError, ValueError, RecursionError) as error:
        raise SetupError(f"{checkpoint.name} has no {CONFIG_FILE} that is supported: {error}") from None


def _plain(node: Any, top: dict[str, Any]) -> Any:
    """Tags are passed over, except that `!ref` takes a top-level value or a product of them."""
    if isinstance(node, yaml.MappingNode):
        return {key.value: _plain(value, top) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_plain(value, top) for value in node.value]
    if node.tag != "!ref":
        return node.value
    values = [_plain(top[name], top) for name in re.findall(r"<(\w+)>", node.value)]
    return values[0] if len(values) == 1 else math.prod(map(int, values))
