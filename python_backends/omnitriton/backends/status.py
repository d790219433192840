"""The `status` model. Triton's health endpoints stay green when a stage dies, so this sends an envelope through all."""

import json
from concurrent import futures
from functools import partial
from typing import Any

import msgspec
import triton_python_backend_utils as pb

from omnitriton import __version__
from omnitriton.backends import edge
from omnitriton.errors import UNANSWERED
from omnitriton.messages import Report
from omnitriton.topology import SAMPLE_RATE

PATIENCE = 3.0  # seconds


class StatusFront:
    def initialize(self, args: dict[str, str]) -> None:
        self._survey = partial(edge.survey, edge.name_prefix(args, "status"), edge.configuration(args)[0])
        self._prober = futures.ThreadPoolExecutor(1)

    def execute(self, requests: list[Any]) -> list[Any]:
        status = json.dumps({"version": __version__, **self._probe()})
        return [pb.InferenceResponse([edge.text_tensor("status", status)]) for _ in requests]

    def _probe(self) -> dict[str, Any]:
        probe = self._prober.submit(self._survey)
        try:
            lines = probe.result(PATIENCE)
        except edge.BrokenChain as error:
            return {"healthy": False, "error": str(error)}
        except futures.TimeoutError:
            probe.cancel()
            return {"healthy": False, "error": f"{UNANSWERED} within {PATIENCE:g} s"}
        for reports in lines.values():
            if len(models := {report.capabilities.model or "none" for report in reports}) > 1:
                return {"healthy": False, "error": f"the stages hold different models: {', '.join(sorted(models))}"}
        if not lines:
            return {"healthy": False, "error": "the stages hold no model"}
        return {"healthy": True, **_describe(lines)}


def _describe(served: dict[str, list[Report]]) -> dict[str, Any]:
    """The first line's capabilities are at the top, with the fronts and stages of all."""
    able = {line: msgspec.to_builtins(reports[0].capabilities) for line, reports in served.items()}
    drawing = able.get("image_model")
    return {
        **{key: value for key, value in next(iter(able.values())).items() if key not in ("loras", "thinker_reads")},
        "fronts": [front for each in able.values() for front in each["fronts"]],
        "drawing": drawing and {key: drawing[key] for key in ("family", "model", "inputs", "loras")},
        "sample_rate": SAMPLE_RATE,
        "stages": {
            report.stage: {"streams": report.streams, **report.counters}
            for reports in served.values()
            for report in reports
        },
    }
