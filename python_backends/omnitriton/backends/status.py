"""The `status` model. Triton's health endpoints stay green when a stage dies, so this sends an envelope through all."""

import json
from concurrent import futures
from functools import partial
from typing import Any, get_args

import msgspec
import triton_python_backend_utils as pb

from omnitriton import __version__
from omnitriton.backends.transport import triton_utils
from omnitriton.protocol.errors import UNANSWERED
from omnitriton.protocol.messages import Medium, Report
from omnitriton.protocol.topology import SAMPLE_RATE

MEDIA = get_args(Medium)  # the fronts of the image model's stages
PROBE_TIMEOUT = 3.0  # seconds
UNLISTED = ("loras", "thinker_reads", "sample_rate", "frame_seconds", "required_inputs")  # of the capabilities


class StatusFront:
    def initialize(self, args: dict[str, str]) -> None:
        self._settings = triton_utils.configuration(args)[0]
        self._collect_reports = partial(
            triton_utils.collect_reports, triton_utils.name_prefix(args, "status"), self._settings
        )
        self._prober = futures.ThreadPoolExecutor(1)

    def execute(self, requests: list[Any]) -> list[Any]:
        status = json.dumps({"version": __version__, **self._probe()})
        return [pb.InferenceResponse([triton_utils.text_tensor("status", status)]) for _ in requests]

    def _probe(self) -> dict[str, Any]:
        probe = self._prober.submit(self._collect_reports)
        try:
            served = probe.result(PROBE_TIMEOUT)
        except triton_utils.BrokenChain as error:
            return {"healthy": False, "error": str(error)}
        except futures.TimeoutError:
            probe.cancel()
            return {"healthy": False, "error": f"{UNANSWERED} within {PROBE_TIMEOUT:g} s"}
        for reports in served.values():
            models = {report.capabilities.model or "none" for report in reports}
            if len(models) > 1:
                return {"healthy": False, "error": f"the stages hold different models: {', '.join(sorted(models))}"}
        if not served:
            return {"healthy": False, "error": "the stages hold no model"}
        fronts = {setting: reports[0].capabilities.fronts for setting, reports in served.items()}
        if setting := self._settings.unbuilt(fronts):
            return {"healthy": False, "error": f"this repository was not built for that {setting}: build it again"}
        return {"healthy": True, **_renamed(_describe(served), self._settings.served_model_name)}


def _renamed(status: dict[str, Any], name: str | None) -> dict[str, Any]:
    """The first checkpoint may also be the transcriber, or the image model."""
    first = status["model"]
    for holder, key in (status, "model"), (status, "transcriber"), (status["drawing"] or {}, "model"):
        if name and holder.get(key) == first:
            holder[key] = name
    return status


def _describe(served: dict[str, list[Report]]) -> dict[str, Any]:
    """The first checkpoint's capabilities are at the top, with the fronts and stages of all."""
    capabilities = {setting: msgspec.to_builtins(reports[0].capabilities) for setting, reports in served.items()}
    image_model = capabilities.get("image_model")
    return {
        **{key: value for key, value in next(iter(capabilities.values())).items() if key not in UNLISTED},
        "fronts": [
            front
            for setting, each in capabilities.items()
            for front in each["fronts"]
            if (front in MEDIA) == (setting == "image_model")
        ],
        "drawing": image_model
        and {key: image_model[key] for key in ("family", "model", "inputs", "required_inputs", "loras")},
        "sample_rate": SAMPLE_RATE,
        "native_sample_rate": next(iter(capabilities.values()))["sample_rate"],
        "stages": {
            report.stage: {"streams": report.streams, **report.counters}
            for reports in served.values()
            for report in reports
        },
    }
