"""A prompt and its parameters as the tensors of Triton's vLLM or TensorRT-LLM backend."""

import base64
import json
from typing import Any

import numpy as np
from tritonclient.grpc import InferInput, model_config_pb2
from tritonclient.utils import triton_to_np_dtype

from omnitriton.families.remote_llm.llm import LlmError, given
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Attachment, Chat
from omnitriton.protocol.parameters import JsonSchema, Parameters, Sampling

IF_TAKEN = ("exclude_input_in_output", "return_finish_reason", "return_num_input_tokens", "return_num_output_tokens")
OLDER_NAMES = {"seed": "random_seed", "min_tokens": "min_length"}  # TensorRT-LLM's
SCOPE = "sampling_parameters"


def request_tensors(config: Any, chat: Chat, prompt: str, sampling: Sampling, extra: dict[str, Any]) -> list[Any]:
    """`config` is the model's. Only vLLM takes its parameters as JSON."""
    specs = {spec.name: spec for spec in config.input}
    if not {"text_input", "stream"} <= specs.keys():
        raise LlmError(f"{config.name} lacks text_input or stream: name vLLM's model or TensorRT-LLM's ensemble")
    parameters = chat.parameters
    unable = f"{config.name} cannot do that through its tensors"
    parameters.refuse(("logprobs", "logit_bias", *["tool_choice"] * parameters.requires_call), unable)
    values = _for_vllm(chat, sampling, extra) if SCOPE in specs else _for_tensorrt(parameters, sampling, extra, specs)
    if files := [part for turn in chat.turns for part in turn.parts if isinstance(part, Attachment)]:
        if "image" not in specs:
            raise RequestError(files[0].field, f"{config.name} has no input for a picture's file")
        values["image"] = [base64.b64encode(file.data) for file in files]
    values |= {"text_input": prompt, "stream": True} | dict.fromkeys(specs.keys() & IF_TAKEN, True)
    return [_tensor(specs[name], value, config.max_batch_size > 0) for name, value in values.items()]


def _sampled(parameters: Parameters, sampling: Sampling) -> dict[str, Any]:
    values = {key: getattr(sampling, key) for key in Sampling.__struct_fields__ if getattr(sampling, key)}
    if values.get("top_k") == -1:
        del values["top_k"]
    return (
        values | given(parameters, "presence_penalty", "frequency_penalty") | {"seed": (parameters.seed or 0) % 2**63}
    )


def _schema(parameters: Parameters) -> str:
    asked = parameters.response_format
    return json.dumps((isinstance(asked, JsonSchema) and asked.json_schema.schema) or {"type": "object"})


def _for_vllm(chat: Chat, sampling: Sampling, extra: dict[str, Any]) -> dict[str, Any]:
    values = {"temperature": 0} | extra | _sampled(chat.parameters, sampling)
    if chat.tools:
        values["skip_special_tokens"] = False  # a call may open with one
    if chat.parameters.wants_json:
        values["structured_outputs"] = json.dumps({"json": _schema(chat.parameters)})
    return {SCOPE: json.dumps(values)}


def _for_tensorrt(
    parameters: Parameters, sampling: Sampling, extra: dict[str, Any], specs: dict[str, Any]
) -> dict[str, Any]:
    """It is greedy unless it has a top-k or a top-p, and it takes no temperature of 0."""
    if unknown := extra.keys() - specs:
        raise LlmError(f"llm_extra_body: the LLM has no input {unknown.pop()}")
    asked = _sampled(parameters, sampling)
    asked = {"top_p": 1.0} | asked if sampling.temperature else asked | {"top_k": 1}
    values = dict(extra)
    for key, value in asked.items():
        name = key if key in specs else OLDER_NAMES.get(key)
        if name not in specs:
            raise RequestError(f"{SCOPE}.{key}", "the LLM has no input for it")
        values[name] = value
    if parameters.wants_json:
        if "guided_decoding_guide" not in specs:
            raise RequestError(f"{SCOPE}.response_format", "the LLM has no input for it")
        values |= {"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": _schema(parameters)}
    return values


def _tensor(spec: Any, value: Any, batched: bool) -> Any:
    kind = model_config_pb2.DataType.Name(spec.data_type).removeprefix("TYPE_").replace("STRING", "BYTES")
    items = value if isinstance(value, list) else [value]
    encoded = [item.encode() if isinstance(item, str) else item for item in items]
    array = np.array([encoded] if batched else encoded, triton_to_np_dtype(kind))
    return InferInput(spec.name, array.shape, kind).set_data_from_numpy(array)
