"""Pipecat's and LiveKit's own classes on the cascade. Each cuts a long reply short, and then gets a whole one."""

import json
import subprocess

import numpy as np
import pytest

from support import files
from support.gateway_fixtures import gateway, samples
from support.servers import ROOT

pytestmark = [pytest.mark.clients, pytest.mark.parametrize("framework", ["pipecat", "livekit"])]

SAID = {"story.pcm": "Write a long story about a dragon.", "question.pcm": "What is the capital of France?"}


def run(framework, case, cascade, folder):
    """Gives what the framework printed, once the server has dropped the work that was interrupted."""
    with gateway(cascade, api_key="sesame") as api:
        program = [ROOT / ".venv/agents/bin/python", ROOT / f"tests/agents/with_{framework}.py"]
        result = subprocess.run(
            [*program, case, f"127.0.0.1:{api.port}", "sesame", folder], capture_output=True, timeout=300
        )
        assert result.returncode == 0, result.stderr.decode()[-4000:]
        cascade.wait_until_idle()
        assert api.metric("finished_total", reason="cancelled", front="speech" if case == "tts" else "chat") >= 1
        assert api.metric("finished_total", reason="error") == 0
    report = json.loads(result.stdout)
    assert 0 < report["interrupted"]["samples"] < 60 * 24_000
    assert report["answer"]["samples"] > 0
    return report


def test_tts(framework, cascade, tmp_path):
    run(framework, "tts", cascade, tmp_path)
    answer = files.wav(samples((tmp_path / "answer.pcm").read_bytes()), 24_000)
    assert "Paris" in cascade.client.transcribe(answer, language="en").result().text


def test_realtime(framework, cascade, tmp_path):
    for name, text in SAID.items():
        (tmp_path / name).write_bytes(np.pad(cascade.client.speak(text, seed=1).result().audio, 24_000).tobytes())
    report = run(framework, "realtime", cascade, tmp_path)
    story, question = report["heard"]
    assert ("dragon" in story, "France" in question, "Paris" in report["answer"]["text"]) == (True, True, True), report
