"""Small helpers over Triton's Python backend utilities."""

import json
import logging
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import triton_python_backend_utils as pb

from omnitriton import settings
from omnitriton.errors import RequestError, SetupError
from omnitriton.messages import Envelope, Report, decode_envelope, encode
from omnitriton.settings import Settings
from omnitriton.topology import LINES, replica_name

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class BrokenChain(RuntimeError):
    """An envelope did not make it through its ensemble."""


def configuration(args: dict[str, str], *own: str) -> tuple[Settings, dict[str, str]]:
    """A model's settings, and those of its parameters that are its `own`."""
    check_numpy()
    given = json.loads(args["model_config"]).get("parameters", {})
    # Upper-case keys, such as EXECUTION_ENV_PATH, are the Python backend's own.
    parameters = {key: value["string_value"] for key, value in given.items() if not key.isupper()}
    mine = {key: parameters.pop(key) for key in own if key in parameters}
    chosen = settings.parse(parameters | settings.from_environment())
    handler, logger = logging.StreamHandler(), logging.getLogger("omnitriton")
    handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {args['model_name']}: %(message)s"))
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO if chosen.log_requests else logging.WARNING)
    return chosen, mine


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


def packed_tensor(name: str, message: object) -> Any:
    return pb.Tensor(name, np.frombuffer(encode(message), np.uint8))


def error_response(message: str, code: str = "INTERNAL") -> Any:
    return pb.InferenceResponse(error=pb.TritonError(message, getattr(pb.TritonError, code)))


def refusal(error: RequestError) -> Any:
    return error_response(str(error), "INVALID_ARG")


def input_values(request: Any) -> dict[str, list[bytes]]:
    return {tensor.name(): tensor.as_numpy().ravel().tolist() for tensor in request.inputs()}


def call(model: str, message: object, outputs: list[str]) -> Any:
    """Always unary: decoupled BLS from several threads deadlocks."""
    inputs = [packed_tensor("in", message)]
    try:
        response = pb.InferenceRequest(model_name=model, requested_output_names=outputs, inputs=inputs).exec()
    except pb.TritonModelException as error:
        raise BrokenChain(str(error)) from error
    if response.has_error():
        raise BrokenChain(response.error().message())
    return response


def trip(ensemble: str, envelope: Envelope) -> Envelope:
    """Sends an envelope through an ensemble."""
    return decode_envelope(pb.get_output_tensor_by_name(call(ensemble, envelope, ["out"]), "out").as_numpy().data)


def survey(prefix: str, chosen: Settings) -> dict[str, list[Report]]:
    """Every stage's report, by its line. A repository may lack the models of a line that it does not serve."""
    found: dict[str, dict[str, Report]] = {}
    for line, chain in LINES.items():
        for index in range(chosen.replicas(chain.stages[0])):
            try:
                envelope = trip(prefix + replica_name(chain.name, index), Envelope("survey", reports=[]))
            except BrokenChain as error:
                if getattr(chosen, line) or f"'{prefix}{chain.name}' is not ready" not in str(error):
                    raise
            else:
                found.setdefault(line, {}).update({report.stage: report for report in envelope.reports or []})
    return {line: list(reports.values()) for line, reports in found.items() if any(map(_serves, reports.values()))}


def _serves(report: Report) -> bool:
    return bool(report.capabilities.model)
