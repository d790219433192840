"""Quantised checkpoints that their formats' own libraries pack, each beside the twin that the library unpacks.

python -m tests.support.quantisers FOLDER

It runs in a process of its own, since those libraries are kept apart from the server's.
"""

import importlib
import json
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from torch import nn

ROOT = Path(__file__).parents[2]
LIBRARIES = Path(sys.prefix, "quantisers")
SIZES = {"hidden_size": 64, "intermediate_size": 96}
MODELS = {
    "dense": ("qwen2", SIZES | {"tie_word_embeddings": False}),
    "joined": ("phi3", SIZES | {"num_attention_heads": 8, "num_key_value_heads": 4}),
    "experts": ("qwen3_moe", SIZES | {"moe_intermediate_size": 64}),
}
PROJECTIONS = r"model\.layers\..*_proj\.weight"


def write(folder):
    subprocess.run([sys.executable, "-m", "tests.support.quantisers", folder], cwd=ROOT, check=True)
    return folder


def library(name):
    """A module of AutoAWQ or AutoGPTQ, without the package's own imports, which need an older transformers."""
    package = name.partition(".")[0]
    sys.modules.setdefault(package, ModuleType(package)).__path__ = [str(LIBRARIES / package)]
    return importlib.import_module(name)


def linear(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype)
    layer.weight.data = weight.clone()
    return layer


def rounded(weight, bits, groups):
    """The weight on its grid, with the scales and the zero points [outputs, groups]. `groups` has each column's."""
    members = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    low = torch.stack([each.amin(1) for each in members], 1)
    high = torch.stack([each.amax(1) for each in members], 1)
    top = (1 << bits) - 1
    scales = ((high - low) / top).half().float()
    zeros = (-low / scales).round().clamp(1, top)
    levels = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return (levels - zeros[:, groups]) * scales[:, groups], scales, zeros


def awq(weights):
    gemm = library("awq.modules.linear.gemm")
    packed = {}
    twins = {}
    for name, weight in weights.items():
        grid, scales, zeros = rounded(weight, 4, torch.arange(weight.shape[1]) // 32)
        layer = gemm.WQLinear_GEMM.from_linear(linear(grid), 4, 32, scales=scales.T, zeros=zeros.T)
        packed |= layer.state_dict(prefix=name.removesuffix("weight"))
        twins[name] = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32).T
    return packed, twins, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}


def gptq(weights, bits, group_size, desc_act=False):
    cuda = library("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    packed = {}
    twins = {}
    for name, weight in weights.items():
        outputs, inputs = weight.shape
        columns = torch.randperm(inputs, generator=torch.Generator().manual_seed(0)) if desc_act else range(inputs)
        groups = torch.as_tensor(columns, dtype=torch.int32) // (group_size if group_size > 0 else inputs)
        grid, scales, zeros = rounded(weight, bits, groups)
        layer = cuda.QuantLinear(bits, group_size, inputs, outputs, False, weight_dtype=torch.float32)
        layer.pack(linear(grid), scales, zeros, groups)
        packed |= layer.state_dict(prefix=name.removesuffix("weight"))
        twins[name] = layer(torch.eye(inputs)).T
    return packed, twins, {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": desc_act}


def fp8_blocks(weights):
    fp8 = importlib.import_module("transformers.integrations.finegrained_fp8")
    config = importlib.import_module("transformers").FineGrainedFP8Config(weight_block_size=(16, 32))
    quantizer = SimpleNamespace(quantization_config=config)
    packed = fp8.Fp8Quantize(quantizer).convert({name: [weight] for name, weight in weights.items()})
    unpack = fp8.Fp8Dequantize(quantizer)._dequantize_one
    twins = {name: unpack(packed[name], packed[f"{name}_scale_inv"], torch.float32) for name in weights}
    return packed, twins, config.to_dict()


def compressed(weights, **arguments):
    compressors = importlib.import_module("compressed_tensors.compressors")
    quantization = importlib.import_module("compressed_tensors.quantization")
    model = nn.ModuleList(map(linear, weights.values()))
    group = quantization.QuantizationScheme(targets=["Linear"], weights=quantization.QuantizationArgs(**arguments))
    quantization.apply_quantization_config(model, quantization.QuantizationConfig(config_groups={"group_0": group}))
    for layer in model:
        outputs, inputs = layer.weight.shape
        rows, columns = group.weights.block_structure or (1, group.weights.group_size or inputs)
        rows = outputs if group.weights.strategy == "tensor" else rows
        blocks = [[block.aminmax() for block in band.split(columns, 1)] for band in layer.weight.data.split(rows)]
        scales, zeros = quantization.utils.calculate_qparams(*torch.tensor(blocks).unbind(2), group.weights)
        layer.weight_scale.data = scales.reshape(layer.weight_scale.shape)
        layer.weight_zero_point.data = zeros.reshape(layer.weight_scale.shape)
    compressor = compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    config = compressor.quantization_config.model_dump(mode="json")
    packed = {}
    for name, layer in zip(weights, model, strict=True):
        packed |= {key: each.clone() for key, each in layer.state_dict(prefix=name.removesuffix("weight")).items()}
    compressor.decompress_model(model)
    return packed, {name: layer.weight.data for name, layer in zip(weights, model, strict=True)}, config


FORMATS = {
    "awq": awq,
    "gptq": partial(gptq, bits=4, group_size=32),
    "gptq-8": partial(gptq, bits=8, group_size=-1),
    "gptq-desc-act": partial(gptq, bits=4, group_size=32, desc_act=True),
    "fp8-blocks": fp8_blocks,
    "w4a16": partial(compressed, num_bits=4, strategy="group", group_size=32),
    "w4a16-asymmetric": partial(compressed, num_bits=4, strategy="group", group_size=16, symmetric=False),
    "w8a16": partial(compressed, num_bits=8, strategy="channel"),
    "fp8-channel": partial(compressed, num_bits=8, type="float", strategy="channel"),
    "fp8-tensor": partial(compressed, num_bits=8, type="float", strategy="tensor"),
    "fp8-ragged-blocks": partial(compressed, num_bits=8, type="float", strategy="block", block_structure=[64, 64]),
}
CASES = [
    *((name, "dense") for name in FORMATS),
    *((name, "experts") for name in ("awq", "gptq", "fp8-blocks", "w4a16", "fp8-channel")),
    *((name, "joined") for name in ("awq", "fp8-blocks")),
    ("w4a16", "omni"),
]


def write_pair(folder, source, quantise, pattern):
    tensors = {name: each for shard in source.glob("*.safetensors") for name, each in load_file(shard).items()}
    chosen = {name: tensors.pop(name) for name in list(tensors) if re.fullmatch(pattern, name)}
    packed, twins, quantization_config = quantise(chosen)
    for kind, own in (("quantised", packed), ("twin", twins)):
        shutil.copytree(source, folder / kind, ignore=shutil.ignore_patterns("*.safetensors*"))
        contiguous = {name: tensor.contiguous() for name, tensor in own.items()}
        save_file(tensors | contiguous, folder / kind / "model.safetensors", {"format": "pt"})
    config = folder / "quantised/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": quantization_config}))


def main(folder):
    sys.path.append(str(LIBRARIES))
    write_chat_model = importlib.import_module("tests.support.chat_models").write_chat_model
    for name, (kind, sizes) in MODELS.items():
        write_chat_model(folder / name, kind, **sizes)
    importlib.import_module("tools.checkpoints.tiny_omni").write(folder / "omni")
    for name, model in CASES:
        quantise = FORMATS[name]
        pattern = PROJECTIONS + r"|lm_head\.weight" * (name == "w8a16")
        if model == "omni":  # whose matrices are narrow
            quantise = partial(quantise, group_size=8)
            pattern = rf"(thinker|talker)\.{PROJECTIONS}"
        write_pair(folder / f"{name} {model}", folder / model, quantise, pattern)


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
