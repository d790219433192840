"""Ming-flash-omni's encoders: Qwen3-VL's and Whisper's. Each ends in an MLP whose outputs have unit length."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from omnitriton.families.ming_flash.config import Config, Thinker, Whisper
from omnitriton.kernels.operands import Linear
from omnitriton.layers.encoder import AudioStem, audio_layers, dense, layer_norm
from omnitriton.layers.weights import Weights
from omnitriton.stages.encoder.qwen_vision import QWEN3_VL_SPELLINGS, DeepstackVision
from omnitriton.stages.encoder.towers import Towers
from omnitriton.stages.encoder.whole_clip_tower import WholeClipEncoder

OPENAI_SPELLINGS = {
    "layers.": "blocks.",
    "self_attn_layer_norm": "attn_ln",
    "final_layer_norm": "mlp_ln",
    "self_attn.q_proj": "attn.query",
    "self_attn.k_proj": "attn.key",
    "self_attn.v_proj": "attn.value",
    "self_attn.out_proj": "attn.out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
}


class _WhisperLayers(NamedTuple):
    """As `audio_layers` takes them."""

    d_model: int
    encoder_ffn_dim: int
    encoder_attention_heads: int
    encoder_layers: int
    activation_function: str = "gelu"


class _Projection:
    def __init__(self, weights: Weights, first: Linear, second: str, width: int) -> None:
        self._ops = weights.device.ops
        self._first = first
        self._second = dense(weights / second, width, width)

    def __call__(self, x: Tensor) -> Tensor:
        vectors = self._ops.product(F.gelu(self._ops.product(x, self._first)), self._second)
        return F.normalize(vectors.float(), dim=1).to(x.dtype)


class AudioEncoder(WholeClipEncoder):
    def __init__(self, weights: Weights, config: Whisper, output_width: int) -> None:
        width = config.n_state
        own = weights.spelt(OPENAI_SPELLINGS) / "audio"
        self.device = weights.device
        self.mels = config.n_mels
        self.longest = 2 * config.n_ctx
        self.layers = audio_layers(own, _WhisperLayers(width, 4 * width, config.n_head, config.n_layer), key_bias=False)
        self._stem = AudioStem(own, self.mels, width)
        self._positions = own.take("positional_embedding", config.n_ctx, width)
        self._norm = layer_norm(own / "ln_post", width)
        projection = weights / "linear_proj_audio"
        kernel = projection.take("0.weight", output_width, width, 3).mT.flatten(1)
        convolution = weights.linear(kernel, projection.take("0.bias", output_width))
        self._project = _Projection(projection, convolution, "3", output_width)

    def positions(self, frames: int) -> int:
        return -(-frames // 4)

    def embed(self, features: Tensor) -> Tensor:
        rows = self._stem(features[None])[0]
        return rows + self._positions[: len(rows)]

    def project(self, x: Tensor) -> Tensor:
        """A convolution halves the rows."""
        return self._project(F.pad(self._norm(x), (0, 0, 1, 1)).unfold(0, 3, 2).mT.flatten(1).contiguous())


class VisionEncoder(DeepstackVision):
    def __init__(self, weights: Weights, config: Config) -> None:
        super().__init__(weights.spelt(QWEN3_VL_SPELLINGS) / "vision", config.vision_config)
        width = config.llm_config.hidden_size
        own = weights / "linear_proj"
        project = _Projection(own, dense(own / 0, width, self.output_width), "2", width)
        [(layer, merge)] = self.outputs
        self.outputs = [(layer, lambda x: project(merge(x)))]
        self.output_width = width


class _ThinkerConfig(NamedTuple):
    """What the encoder stage reads of one."""

    text_config: Thinker
    audio_token_id: int
    image_token_id: int
    video_token_id: int


class MingTowers(Towers):
    def __init__(self, weights: Weights, config: Config, placeholders: dict[str, int]) -> None:
        self.config = _ThinkerConfig(config.llm_config, *(placeholders[kind] for kind in ("audio", "image", "video")))
        self.audio = AudioEncoder(weights, config.audio_config.whisper_encoder_config, config.llm_config.hidden_size)
        self.vision = VisionEncoder(weights, config)
