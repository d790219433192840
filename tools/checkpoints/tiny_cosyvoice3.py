"""CosyVoice3's published shape, and a tiny checkpoint in its format: python -m tools.checkpoints.tiny_cosyvoice3 FOLDER

The tests' recorded outputs come from exactly these weights, which depend on nothing but each tensor's name and shape.
"""

import json
import re
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
from tokenizers.pre_tokenizers import ByteLevel

from omnitriton.families import registry
from omnitriton.families.cosyvoice3.config import CLIP_ENCODERS, CONFIG_FILE, TEXT_FOLDER, WEIGHT_FILES
from omnitriton.families.cosyvoice3.files import QWEN_TOKENS
from omnitriton.families.cosyvoice3.stages import talker_model
from omnitriton.families.cosyvoice3.token2wav import Token2Wav
from omnitriton.loading.weights import MetaWeights
from omnitriton.protocol.lazy import lazy
from omnitriton.protocol.settings import Settings
from tools.checkpoints.tts_presets import transformer

onnx = lazy("onnx")  # a host that only runs benchmarks lacks it


YAML = """\
sample_rate: 24000
chunk_size: 25
token_mel_ratio: 2
qwen_pretrain_path: ''
allowed_special: all
get_tokenizer: !name:cosyvoice.tokenizer.tokenizer.get_qwen_tokenizer
  {{token_path: !ref <qwen_pretrain_path>, skip_special_tokens: true, version: cosyvoice3}}
feat_extractor: !name:matcha.utils.audio.mel_spectrogram
  {{n_fft: 1920, num_mels: 80, sampling_rate: 24000, hop_size: 480, win_size: 1920, fmin: 0, fmax: null}}
llm: !new:cosyvoice.llm.llm.CosyVoice3LM
  llm_input_size: {text}
  llm_output_size: {text}
  speech_token_size: 6561
  llm: !new:cosyvoice.llm.llm.Qwen2Encoder {{pretrain_path: !ref <qwen_pretrain_path>}}
  sampling: !name:cosyvoice.utils.common.ras_sampling {{top_p: 0.8, top_k: 25, win_size: 10, tau_r: 0.1}}
flow: !new:cosyvoice.flow.flow.CausalMaskedDiffWithDiT
  input_size: 80
  output_size: 80
  spk_embed_dim: 192
  vocab_size: 6561
  token_mel_ratio: !ref <token_mel_ratio>
  pre_lookahead_layer: !new:cosyvoice.transformer.upsample_encoder.PreLookaheadLayer
    {{in_channels: 80, channels: {dit}, pre_lookahead_len: 3}}
  decoder: !new:cosyvoice.flow.flow_matching.CausalConditionalCFM
    in_channels: 240
    cfm_params: !new:omegaconf.DictConfig
      content: {{solver: euler, t_scheduler: cosine, training_cfg_rate: 0.2, inference_cfg_rate: 0.7}}
    estimator: !new:cosyvoice.flow.DiT.dit.DiT
      dim: {dit}
      depth: {depth}
      heads: {heads}
      dim_head: {head}
      ff_mult: 2
      spk_dim: 80
      static_chunk_size: !ref <chunk_size> * <token_mel_ratio>
hift: !new:cosyvoice.hifigan.generator.CausalHiFTGenerator
  in_channels: 80
  base_channels: {hift}
  sampling_rate: !ref <sample_rate>
  nb_harmonics: 8
  nsf_alpha: 0.1
  nsf_sigma: 0.003
  nsf_voiced_threshold: 10
  upsample_rates: [8, 5, 3]
  upsample_kernel_sizes: [16, 11, 7]
  istft_params: {{n_fft: 16, hop_len: 4}}
  resblock_kernel_sizes: {taps}
  resblock_dilation_sizes: {dilations}
  source_resblock_kernel_sizes: [7, 7, 11]
  source_resblock_dilation_sizes: [[1, 3, 5], [1, 3, 5], [1, 3, 5]]
  lrelu_slope: 0.1
  audio_limit: 0.99
  f0_predictor: !new:cosyvoice.hifigan.f0_predictor.CausalConvRNNF0Predictor {{cond_channels: {hift}}}
"""
PUBLISHED = {"text": 896, "dit": 1024, "depth": 22, "heads": 16, "head": 64, "hift": 512, "taps": [3, 7, 11]}
TINY = {"text": 32, "dit": 32, "depth": 2, "heads": 2, "head": 16, "hift": 32, "taps": [3, 11]}
GAINS = {"classifier": 30, "conv_post": 0.35, "convs2": 0.5, "l_linear": 2}  # voiced and unvoiced, and never clipped


def describe(folder: Path, tiny: bool = False) -> Path:
    """The configs alone, for `--load-format dummy`."""
    sizes, qwen = (TINY, (2, 32, 48, 2, 1)) if tiny else (PUBLISHED, (24, 896, 4864, 14, 2))
    config = transformer(*qwen) | {"model_type": "qwen2", "vocab_size": 151936, "rope_theta": 1e6}
    (folder / TEXT_FOLDER).mkdir(parents=True, exist_ok=True)
    (folder / TEXT_FOLDER / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    (folder / CONFIG_FILE).write_text(YAML.format(dilations=[[1, 3, 5]] * len(sizes["taps"]), **sizes))
    (folder / "config.json").touch()
    return folder


def saved_shapes(folder: Path) -> dict[str, dict[str, tuple[int, ...]]]:
    """What the loader reads of each file, under the names on disk, and the two tensors that it has no use for."""
    family = registry.load(Settings(str(folder)))
    (llm, flow, hift) = (MetaWeights(torch.float32) for _ in range(3))
    talker_model(family, llm), Token2Wav(flow, hift, family.config)
    llm.shapes["llm.model.lm_head.weight"] = llm.shapes["llm.model.model.embed_tokens.weight"]
    flow.shapes["decoder.estimator.rotary_embed.inv_freq"] = (family.config.flow.decoder.estimator.dim_head // 2,)
    for name, shape in list(hift.shapes.items()):
        if len(shape) == 3 and not name.startswith("source_downs"):
            stem = name.replace(".weight", ".parametrizations.weight.original")
            hift.shapes |= {f"{stem}0": (shape[0], 1, 1), f"{stem}1": hift.shapes.pop(name)}
    return dict(zip(WEIGHT_FILES, (llm.shapes, flow.shapes, hift.shapes), strict=True))


def _tensor(name: str, shape: tuple[int, ...]) -> np.ndarray:
    if name.endswith("inv_freq"):
        return 10_000 ** -(np.arange(shape[0], dtype=np.float32) / shape[0])
    normal = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape).astype(np.float32)
    gain = next((gain for part, gain in GAINS.items() if part in name), 1)
    if re.search(r"(norm\.weight|alpha|original0)$", name):
        return (1 + 0.1 * normal) * gain
    if len(shape) == 1:
        return 0.05 * normal
    if name == "llm_decoder.weight":
        normal[[6561, *range(6563, shape[0])]] = 0  # the makers' code ends a passage, or fails, on these
    return normal if "embed_tokens" in name or "embedding" in name else normal * gain / float(np.sqrt(normal[0].size))


def _write_tokenizer(folder: Path) -> None:
    """A token for each byte, and fillers up to Qwen's special tokens."""
    letters = sorted(ByteLevel.alphabet())
    words = letters + [f"<{token}>" for token in range(len(letters), min(QWEN_TOKENS.values()))]
    added = {token: {"content": text, "special": True} for text, token in QWEN_TOKENS.items()}
    config = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added}
    (folder / "vocab.json").write_text(json.dumps({word: token for token, word in enumerate(words)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_clip_encoders(folder: Path, wanted: tuple[str, ...] = CLIP_ENCODERS) -> None:
    graphs = [
        """(float[1, 128, T] feats, int32[1] length) => (int64[1, N] codes) {
            scores = Conv<strides = [4], pads = [1, 1]>(feats, weight)
            codes = ArgMax<axis = 1, keepdims = 0>(scores) }""",
        """(float[1, T, 80] bank) => (float[1, 192] embedding) {
            peaks = ReduceMax<axes = [1], keepdims = 0>(bank)
            embedding = MatMul(peaks, weight) }""",
    ]
    for name, graph, shape in zip(CLIP_ENCODERS, graphs, [(500, 128, 3), (80, 192)], strict=True):
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> tiny {graph}')
        model.graph.initializer.append(onnx.numpy_helper.from_array(_tensor(name, shape), "weight"))
        if name in wanted:
            onnx.save(model, folder / name)


def write(folder: Path) -> Path:
    for file, shapes in saved_shapes(describe(folder, tiny=True)).items():
        tensors = {
            name: torch.from_numpy(_tensor(name.replace("lm_head", "model.embed_tokens"), shape))
            for name, shape in shapes.items()
        }
        torch.save(tensors, folder / file)
    _write_tokenizer(folder / TEXT_FOLDER)
    write_clip_encoders(folder)
    return folder


if __name__ == "__main__":
    write(Path(sys.argv[1]))
