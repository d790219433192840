"""LangChain, OpenAI's Agents SDK and Open WebUI, as they are published, on the cascade."""

import jiwer
import numpy as np
import pytest
from PIL import Image

from tests.support import files
from tests.support.gateway_fixtures import gateway, plain_words, run_program, samples

pytestmark = pytest.mark.clients

QUESTION = "What is the capital of France?"


def run(program, case, server, folder, environment="agents", key="sesame"):
    """Gives what it printed, if the gateway refused and failed none of its requests."""
    with gateway(server, api_key=key) as api:
        report = run_program(program, case, api, folder, environment)
        assert api.metric("finished_total", reason="refused") + api.metric("finished_total", reason="error") == 0
        assert api.metric("responses_total", status="400") == 0
    return report


@pytest.mark.parametrize("route", ["chat_completions", "responses"])
def test_langchain(route, cascade, tmp_path):
    report = run("langchain", route, cascade, tmp_path)
    assert ("Paris" in report["text"], report["calls"], report["went on"]) == (True, ["weather"] * 2, True), report
    assert (len(report["structured"]), report["result"].startswith("It is raining")) == (3, True)


@pytest.mark.parametrize("route", ["chat_completions", "responses"])
def test_agents_sdk(route, cascade, tmp_path):
    report = run("openai_agents", route, cascade, tmp_path)
    assert ("Paris" in report["text"], "Rome" in report["later"]) == (True, True), report
    assert (len(report["asked"]), report["structured"] in ("Paris", "Rome"), bool(report["told"])) == (1, True, True)


@pytest.mark.parametrize(("case", "names"), [("voice", ["whole", "live"]), ("realtime", ["realtime"])])
def test_agents_sdk_speaks(case, names, cascade, tmp_path):
    (tmp_path / "question.pcm").write_bytes(np.pad(cascade.client.speak(QUESTION, seed=1).result().audio, 24_000))
    written = run("openai_agents", case, cascade, tmp_path)
    for name in names:
        answer = files.wav(samples((tmp_path / f"{name}.pcm").read_bytes()), 24_000)
        heard = cascade.client.transcribe(answer, language="en").result().text
        assert "Paris" in heard
        assert case == "realtime" or jiwer.cer(written[name].lower(), heard.lower().strip()) < 0.2


def test_open_webui_chats(cascade, tmp_path):
    report = run("open_webui", "chat", cascade, tmp_path, "open-webui")
    assert ("Paris" in report["answer"]["content"], bool(report["title"])) == (True, True), report


@pytest.mark.parametrize("key", ["sesame", None])
def test_open_webui_speaks_and_hears_and_lists_our_voices_if_there_is_no_key(key, cascade, tmp_path):
    report = run("open_webui", "audio", cascade, tmp_path, "open-webui", key)
    assert plain_words(report["heard"]) == plain_words(QUESTION)
    assert (report["voices"] == [voice["name"] for voice in cascade.client.voices()]) == (key is None)


def test_open_webui_draws_and_edits(drawing, tmp_path):
    run("open_webui", "pictures", drawing, tmp_path, "open-webui")
    drawn, edited = (Image.open(tmp_path / name) for name in ("drawn.png", "edited.png"))
    assert (drawn.size, edited.width == edited.height, drawn.tobytes() == edited.tobytes()) == ((512, 512), True, False)
