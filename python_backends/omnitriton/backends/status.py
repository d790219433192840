"""The `status` model. Triton's health endpoints stay green when a stage dies, so this sends an envelope through all."""

import json
from concurrent import futures
from typing import Any

import msgspec
import triton_python_backend_utils as pb

from omnitriton import __version__
from omnitriton.backends import edge
from omnitriton.messages import Envelope
from omnitriton.topology import SAMPLE_RATE, VOICE_CHAIN

PATIENCE = 3.0  # seconds


class StatusFront:
    def initialize(self, args: dict[str, str]) -> None:
        edge.check_numpy()
        self._ensemble = edge.name_prefix(args, "status") + VOICE_CHAIN.name
        self._prober = futures.ThreadPoolExecutor(1)

    def execute(self, requests: list[Any]) -> list[Any]:
        status = json.dumps({"version": __version__, **self._probe()})
        return [pb.InferenceResponse([edge.text_tensor("status", status)]) for _ in requests]

    def _probe(self) -> dict[str, Any]:
        probe = self._prober.submit(edge.trip, self._ensemble, Envelope("status", reports=[]))
        try:
            reports = probe.result(PATIENCE).reports or []
        except edge.BrokenChain as error:
            return {"healthy": False, "error": str(error)}
        except futures.TimeoutError:
            probe.cancel()
            return {"healthy": False, "error": f"the stages did not answer within {PATIENCE:g} s"}
        if len(models := {report.capabilities.model for report in reports}) > 1:
            return {"healthy": False, "error": f"the stages hold different models: {', '.join(sorted(models))}"}
        return {
            "healthy": True,
            **msgspec.to_builtins(reports[0].capabilities),
            "sample_rate": SAMPLE_RATE,
            "stages": {report.stage: {"streams": report.streams, **report.counters} for report in reports},
        }
