"""Cuts a Piper voice's ONNX graph in two: phonemes to latent frames, and latent frames to samples."""

import os
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from onnx.utils import Extractor

from omnitriton.families.piper.voices import Voice

NOISE = 262_147  # numbers in the `noise` input. A prime, so that wrapping round never repeats a row.
HOP = 256  # samples in a latent frame


def front_half(voice: Voice) -> Any:
    """Takes the graph's own inputs and `noise`, and gives latents [1, width, frames]."""
    model, cut = _load(voice)
    graph = model.graph
    nodes = []
    for index, node in enumerate(graph.node):
        nodes += _seeded(node, index) if node.op_type == "RandomNormalLike" else [node]
    graph.ClearField("node")
    graph.node.extend(nodes)
    graph.input.append(helper.make_tensor_value_info("noise", TensorProto.FLOAT, [NOISE]))
    return _session(model, [value.name for value in graph.input], cut)


def back_half(voice: Voice) -> Any:
    model, cut = _load(voice)
    return _session(model, [cut], model.graph.output[0].name)


def _load(voice: Voice) -> tuple[Any, str]:
    model = onnx.load(voice.graph)
    cut = next(node for node in model.graph.node if node.name.startswith("/dec/")).input[0]
    model.graph.value_info.append(helper.make_tensor_value_info(cut, TensorProto.FLOAT, [1, "width", "frames"]))
    return model, cut


def _seeded(node: Any, index: int) -> list[Any]:
    """Nodes that read the same shape out of `noise`, so that the request's seed decides the voice's variation."""
    first, one, modulus, size, end, counted, wrapped, flat, shape = (f"noise/{index}/{at}" for at in range(9))
    constants = {first: index * 1009, one: 1, modulus: NOISE}
    return [
        *(
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(value, np.int64)))
            for name, value in constants.items()
        ),
        helper.make_node("Size", node.input, [size]),
        helper.make_node("Add", [first, size], [end]),
        helper.make_node("Range", [first, end, one], [counted]),
        helper.make_node("Mod", [counted, modulus], [wrapped]),
        helper.make_node("Gather", ["noise", wrapped], [flat]),
        helper.make_node("Shape", node.input, [shape]),
        helper.make_node("Reshape", [flat, shape], node.output),
    ]


def _session(model: Any, inputs: list[str], output: str) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = min(4, max(1, len(os.sched_getaffinity(0)) // 2))  # the thinker needs cores too
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    half = Extractor(model).extract_model(inputs, [output])
    return onnxruntime.InferenceSession(half.SerializeToString(), options, ["CPUExecutionProvider"])
