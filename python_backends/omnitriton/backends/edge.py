"""Small helpers over Triton's Python backend utilities."""

import json
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import triton_python_backend_utils as pb

from omnitriton.errors import RequestError, SetupError
from omnitriton.messages import Envelope, decode_envelope, encode

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class BrokenChain(RuntimeError):
    """An envelope did not make it through its ensemble."""


def config_parameters(args: dict[str, str]) -> dict[str, str]:
    parameters = json.loads(args["model_config"]).get("parameters", {})
    # Upper-case keys, such as EXECUTION_ENV_PATH, are the Python backend's own.
    return {key: value["string_value"] for key, value in parameters.items() if not key.isupper()}


def name_prefix(args: dict[str, str], name: str) -> str:
    """What `omnitriton build --prefix` put before this model's name, and so before the ensembles' names."""
    return args["model_name"].rpartition(name)[0]


def check_numpy() -> None:
    """Some builds of the backend lose a tensor's data under NumPy 2, and raise no error."""
    if pb.Tensor("probe", np.ones(1, np.uint8)).as_numpy().tolist() != [1]:
        raise SetupError(f"this build of Triton cannot use NumPy {np.__version__}: pip install 'numpy<2'")


def spawn(name: str, target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name=name, daemon=True)
    thread.start()
    return thread


def text_tensor(name: str, text: str) -> Any:
    return pb.Tensor(name, np.array([text.encode()], dtype=object))


def envelope_tensor(name: str, envelope: Envelope) -> Any:
    return pb.Tensor(name, np.frombuffer(encode(envelope), np.uint8))


def error_response(message: str, code: str = "INTERNAL") -> Any:
    return pb.InferenceResponse(error=pb.TritonError(message, getattr(pb.TritonError, code)))


def refusal(error: RequestError) -> Any:
    return error_response(str(error), "INVALID_ARG")


def input_values(request: Any) -> dict[str, list[bytes]]:
    return {tensor.name(): tensor.as_numpy().ravel().tolist() for tensor in request.inputs()}


def trip(ensemble: str, envelope: Envelope) -> Envelope:
    """Sends an envelope through an ensemble. Always unary: decoupled BLS from several threads deadlocks."""
    inputs = [envelope_tensor("in", envelope)]
    try:
        response = pb.InferenceRequest(model_name=ensemble, requested_output_names=["out"], inputs=inputs).exec()
    except pb.TritonModelException as error:
        raise BrokenChain(str(error)) from error
    if response.has_error():
        raise BrokenChain(response.error().message())
    return decode_envelope(pb.get_output_tensor_by_name(response, "out").as_numpy().data)
