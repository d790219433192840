"""A checkpoint's `quantization_config`: which library wrote it, and whether we can read that. It needs no weights."""

from collections.abc import Container
from typing import Any, Literal, NamedTuple

import msgspec

from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.quantisation import Encoding, Scheme

SUPPORTED = "FP8, 4-bit AWQ, and 4 or 8 bits by GPTQ or compressed-tensors"
SCALES = ("scales", "weight_scale", "weight_scale_inv")
INTEGERS: dict[int, Encoding] = {4: "int4", 8: "int8"}
COMPRESSED_FORMATS = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "mixed-precision")

Layout = Literal["awq", "gptq", "gptq_v2", "scaled"]  # the last has each weight's rows as they were


class QuantizationConfig(NamedTuple):
    layout: Layout
    scheme: Scheme  # the widest, if its layers differ
    spans: tuple[int, ...] = ()  # the sizes of its groups and blocks
    reorders: bool = False  # a group's columns may not be neighbours
    group_bytes: int = 3  # of a scale and its zero point
    plain: frozenset[str] = frozenset()  # the tensors that are known to be left as they were


class _UnsupportedError(Exception):
    pass


class _Grouped(msgspec.Struct):
    """AWQ's and GPTQ's."""

    bits: int = 4
    group_size: int = 128
    version: str | None = None
    format: str | None = None
    checkpoint_format: str | None = None
    pack_dtype: str | None = None
    zero_point: bool = True
    desc_act: bool = False
    static_groups: bool = False

    @property
    def group(self) -> int | None:
        return self.group_size if self.group_size > 0 else None


class _Fp8(msgspec.Struct):
    fmt: str = "e4m3"
    weight_block_size: tuple[int, int] | None = None


class _WeightArgs(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None
    symmetric: bool = True
    actorder: str | bool | None = None


class _ConfigGroup(msgspec.Struct):
    weights: _WeightArgs | None = None
    format: str | None = None


class _CompressedTensors(msgspec.Struct):
    format: str = "dense"
    config_groups: dict[str, _ConfigGroup] = {}
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


def read_quantization_config(checkpoint: Checkpoint) -> QuantizationConfig | None:
    """None for a checkpoint of plain weights."""
    try:
        config = checkpoint.json("config.json")
    except SetupError:  # a family that needs one says so itself
        return None
    parts = (config, config.get("text_config"), config.get("thinker_config"))
    given = next(filter(None, (part.get("quantization_config") for part in parts if isinstance(part, dict))), None)
    if not isinstance(given, dict):
        return None
    method = str(given.get("quant_method", "an unnamed method"))
    try:
        if method not in READERS:
            raise _UnsupportedError
        found = READERS[method](given)
        if found.reorders and "moe" in str(config.get("model_type")):
            raise _UnsupportedError("with experts in the order of their activations (desc_act)")
    except _UnsupportedError as error:
        kind = " ".join([method, *error.args])
        raise SetupError(f"{checkpoint.name} is quantised by {kind}, and the supported kinds are {SUPPORTED}") from None
    except msgspec.ValidationError as error:
        raise SetupError(f"{checkpoint.name} has a bad quantization_config: {error}") from None
    return found._replace(plain=_plain_tensors(checkpoint))


def _plain_tensors(checkpoint: Checkpoint) -> frozenset[str]:
    """Only a checkpoint of several files lists its tensors apart from its weights."""
    names = checkpoint.json("model.safetensors.index.json", required=False).get("weight_map", {})
    return frozenset(name for name in names if not has_scales(name, names))


def has_scales(name: str, saved: Container[str]) -> bool:
    """Whether this is the usual name of a matrix that is saved quantised."""
    layer = name.removesuffix("weight")
    return layer != name and any(layer + scales in saved for scales in SCALES)


def _awq(given: dict[str, Any]) -> QuantizationConfig:
    own = msgspec.convert(given, _Grouped)
    packing = (own.format or own.version or "gemm").lower()
    if packing != "gemm":
        raise _UnsupportedError(f"with {packing} packing")
    if own.bits != 4 or not own.zero_point:
        raise _UnsupportedError(f"in {own.bits} bits" + " with no zero points" * (not own.zero_point))
    return QuantizationConfig("awq", _scheme("int4", own.group), (own.group_size,))


def _gptq(given: dict[str, Any]) -> QuantizationConfig:
    own = msgspec.convert(given, _Grouped)
    packing = (own.checkpoint_format or own.format or "gptq").lower()
    if packing not in ("gptq", "gptq_v2") or own.pack_dtype not in (None, "int32"):
        raise _UnsupportedError(f"with {packing} packing in {own.pack_dtype or 'int32'}")
    if own.bits not in INTEGERS:
        raise _UnsupportedError(f"in {own.bits} bits")
    reorders = own.desc_act and bool(own.group) and not own.static_groups
    layout: Layout = "gptq" if packing == "gptq" else "gptq_v2"
    return QuantizationConfig(layout, _scheme(INTEGERS[own.bits], own.group), (own.group_size,), reorders)


def _fp8(given: dict[str, Any]) -> QuantizationConfig:
    own = msgspec.convert(given, _Fp8)
    if own.fmt != "e4m3":
        raise _UnsupportedError(f"in {own.fmt}")
    block = own.weight_block_size
    return QuantizationConfig("scaled", _scheme("fp8", block[1] if block else None), block or (), group_bytes=4)


def _compressed_tensors(given: dict[str, Any]) -> QuantizationConfig:
    own = msgspec.convert(given, _CompressedTensors)
    for packing in (own.format, *(group.format for group in own.config_groups.values() if group.format)):
        if packing not in COMPRESSED_FORMATS:
            raise _UnsupportedError(f"in the format {packing}")
    if own.transform_config:
        raise _UnsupportedError("with transforms")
    if (own.sparsity_config or {}).get("format", "dense") != "dense":
        raise _UnsupportedError("with sparse matrices")
    groups = [group.weights for group in own.config_groups.values() if group.weights]
    if not groups:
        raise _UnsupportedError("with no group of weights")
    schemes = [_compressed_scheme(weights) for weights in groups]
    spans = tuple(span for each in groups for span in each.block_structure or [each.group_size] if span)
    reorders = any(weights.actorder in (True, "group", "dynamic") for weights in groups)
    widest = min(schemes, key=lambda scheme: scheme.encoding == "int4")
    group_bytes = 2 if all(weights.symmetric for weights in groups) else 3
    return QuantizationConfig("scaled", widest, spans, reorders, group_bytes)


def _compressed_scheme(weights: _WeightArgs) -> Scheme:
    encodings: dict[int, Encoding] = {8: "fp8"} if weights.type == "float" else INTEGERS
    if weights.num_bits not in encodings:
        raise _UnsupportedError(f"in {weights.num_bits}-bit {weights.type}")
    group = weights.block_structure[1] if weights.block_structure else weights.group_size
    return _scheme(encodings[weights.num_bits], group if group and group > 0 else None)


def _scheme(encoding: Encoding, group: int | None) -> Scheme:
    if group is not None and (group < 8 or group & (group - 1)):
        raise _UnsupportedError(f"in groups of {group}")
    return Scheme(encoding, group)


READERS = {"awq": _awq, "gptq": _gptq, "fp8": _fp8, "fbgemm_fp8": _fp8, "compressed-tensors": _compressed_tensors}
