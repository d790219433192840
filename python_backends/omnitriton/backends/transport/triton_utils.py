"""Small helpers over Triton's Python backend utilities."""

import ctypes
import json
import logging
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import triton_python_backend_utils as pb

from omnitriton.protocol import settings
from omnitriton.protocol.errors import RequestError, SetupError
from omnitriton.protocol.messages import Envelope, Report, decode_envelope, encode
from omnitriton.protocol.settings import Settings
from omnitriton.protocol.topology import CHAINS, SETTING_OF, Chain, replica_name

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
M_TRIM_THRESHOLD = -1  # glibc's
M_MMAP_THRESHOLD = -3  # glibc's


class BrokenChain(RuntimeError):
    """An envelope did not make it through its ensemble."""


def configuration(args: dict[str, str], *own: str) -> tuple[Settings, dict[str, str]]:
    """A model's settings, and those of its parameters that are its `own`."""
    check_numpy()
    keep_freed_memory()
    given = json.loads(args["model_config"]).get("parameters", {})
    # Upper-case keys, such as EXECUTION_ENV_PATH, are the Python backend's own.
    parameters = {key: value["string_value"] for key, value in given.items() if not key.isupper()}
    mine = {key: parameters.pop(key) for key in own if key in parameters}
    chosen = settings.parse(parameters | settings.from_environment())
    handler = logging.StreamHandler()
    logger = logging.getLogger("omnitriton")
    handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {args['model_name']}: %(message)s"))
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO if chosen.log_requests else logging.WARNING)
    return chosen, mine


def name_prefix(args: dict[str, str], name: str) -> str:
    """What `omnitriton build --prefix` put before this model's name, and so before the ensembles' names."""
    return args["model_name"].rpartition(name)[0]


def check_numpy() -> None:
    """Some builds of the backend lose a tensor's data under NumPy 2, and raise no error."""
    if pb.Tensor("probe", np.ones(1, np.uint8)).as_numpy().tolist() != [1]:
        raise SetupError(f"this build of Triton cannot use NumPy {np.__version__}: pip install 'numpy<2'")


def keep_freed_memory() -> None:
    """Or each recording's buffers are new pages, and in a virtual machine faulting those in outlasts decoding it."""
    library = ctypes.CDLL(None)
    library.mallopt(M_MMAP_THRESHOLD, 32 << 20)
    library.mallopt(M_TRIM_THRESHOLD, 64 << 20)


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


def send_envelope(ensemble: str, envelope: Envelope) -> Envelope:
    """Sends an envelope through an ensemble."""
    return decode_envelope(pb.get_output_tensor_by_name(call(ensemble, envelope, ["out"]), "out").as_numpy().data)


def collect_reports(prefix: str, chosen: Settings) -> dict[str, list[Report]]:
    """Every stage's report, by its checkpoint's setting. A repository may lack the stages of one that is not set."""
    found: dict[str, dict[str, Report]] = {}
    for setting, chain in _surveyed(chosen).items():
        for index in range(chosen.replicas(chain.stages[0])):
            try:
                envelope = send_envelope(prefix + replica_name(chain.name, index), Envelope("survey", reports=[]))
            except BrokenChain as error:
                if getattr(chosen, setting) or f"'{prefix}{chain.name}' is not ready" not in str(error):
                    raise
            else:
                found.setdefault(setting, {}).update({report.stage: report for report in envelope.reports or []})
    return {
        setting: list(reports.values()) for setting, reports in found.items() if any(map(_serves, reports.values()))
    }


def _surveyed(chosen: Settings) -> dict[str, Chain]:
    """For each setting, the chain that passes all the stages that the repository has."""
    built = [chain for chain in CHAINS if chain.name in chosen.chains.split(",")]
    found: dict[str, Chain] = {}
    for chain in built or CHAINS:
        found.setdefault(SETTING_OF[chain.stages[0]], chain)
    return found


def _serves(report: Report) -> bool:
    return bool(report.capabilities.model)
