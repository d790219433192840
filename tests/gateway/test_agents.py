"""Pipecat's and LiveKit's own classes on the cascade. Each that speaks is cut short, and then gives a whole reply."""

import numpy as np
import pytest

from tests.support import files
from tests.support.gateway_fixtures import SENTENCES, gateway, plain_words, run_program, samples

pytestmark = [pytest.mark.clients, pytest.mark.parametrize("framework", ["pipecat", "livekit"])]

SAID = {"story.pcm": "Write a long story about a dragon.", "question.pcm": "What is the capital of France?"}


def run(framework, case, cascade, folder):
    """Gives what the framework printed, once the server has dropped the work that was interrupted."""
    with gateway(cascade, api_key="sesame") as api:
        report = run_program(framework, case, api, folder)
        cascade.wait_until_idle()
        assert api.metric("finished_total", reason="cancelled", front="speech" if case == "tts" else "chat") >= 1
        assert api.metric("finished_total", reason="error") == 0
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


def test_speech_to_text(framework, cascade, sentences, tmp_path):
    (tmp_path / "sentence.pcm").write_bytes(np.pad(sentences[1], 36_000).tobytes())
    with gateway(cascade, api_key="sesame") as api:
        heard = run_program(framework, "stt", api, tmp_path)
    modes = ["file", "file, verbose", "file, hints", "live, server's turns", "live, client's turns"]
    assert {mode: plain_words(text) for mode, text in heard.items()} == dict.fromkeys(modes, plain_words(SENTENCES[1]))
