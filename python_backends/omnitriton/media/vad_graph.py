"""Silero's ONNX graph, rearranged so that each convolution takes all of a recording's frames in one product.

As published, the frames are a batch. onnxruntime convolves those one at a time, which takes three times as long.
"""

from importlib.metadata import distribution

import numpy as np
import onnx
from onnx.helper import make_node
from onnx.numpy_helper import from_array, to_array

FIRST_AXIS = "first_axis"


def published_graph() -> onnx.ModelProto:
    """Found by path, since importing the package would import torch."""
    return onnx.load(str(distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_sequence.onnx")))


def rearranged_graph() -> onnx.ModelProto:
    """Before the LSTM, [frames, channels, samples] becomes [1, channels, samples, frames]."""
    model = published_graph()
    graph = model.graph
    nodes = list(graph.node)
    lstm = [node.op_type for node in nodes].index("LSTM")
    convolutions = [node for node in nodes[:lstm] if node.op_type == "Conv"]
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for convolution in convolutions:
        _add_axis(convolution, weights[convolution.input[1]])
    _move_frames_last(nodes, convolutions[0])
    _move_frames_first(nodes, convolutions[-1])
    graph.initializer.append(from_array(np.array([0]), FIRST_AXIS))
    graph.ClearField("node")
    graph.ClearField("value_info")
    graph.node.extend(nodes)
    return model


def _add_axis(convolution: onnx.NodeProto, weight: onnx.TensorProto) -> None:
    weight.CopyFrom(from_array(to_array(weight)[..., None], weight.name))
    for attribute in convolution.attribute:
        if attribute.name == "pads":
            before, after = attribute.ints
            attribute.ints[:] = [before, 0, after, 0]
        elif attribute.ints:
            attribute.ints.append(1)


def _move_frames_last(nodes: list[onnx.NodeProto], first: onnx.NodeProto) -> None:
    at = nodes.index(first)
    nodes[at:at] = [
        make_node("Transpose", [first.input[0]], ["frames_last"], perm=[1, 2, 0]),
        make_node("Unsqueeze", ["frames_last", FIRST_AXIS], ["one_item"]),
    ]
    first.input[0] = "one_item"


def _move_frames_first(nodes: list[onnx.NodeProto], last: onnx.NodeProto) -> None:
    at = nodes.index(last) + 1
    nodes[at:at] = [
        make_node("Squeeze", ["encoded_item", FIRST_AXIS], ["encoded_frames_last"]),
        make_node("Transpose", ["encoded_frames_last"], [last.output[0]], perm=[2, 0, 1]),
    ]
    last.output[0] = "encoded_item"
