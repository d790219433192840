"""The Transcribe view, with trained weights."""

import numpy as np
import pysubs2
import pytest
from playwright.sync_api import expect

from tests.playground.browser import RATE, spoken, upload
from tests.support import files
from tests.support.gateway_fixtures import SENTENCES

pytestmark = pytest.mark.clients


@pytest.fixture(scope="module")
def recordings(two_voices):
    return [spoken(two_voices, text) for text in SENTENCES]


def transcribe(user, name, data):
    user.page.get_by_label("A recording").set_input_files(upload(name, data))
    user.button("Transcribe").click()


def test_a_server_that_only_transcribes_offers_files_subtitles_and_live_captions(visit, whisper_only, recordings):
    user = visit(whisper_only, microphone=recordings[1])
    results = user.page.locator(".result")
    assert user.tabs() == ["Transcribe"]
    user.button("Live captions").click()
    expect(results).to_contain_text("chocolate factory")
    transcribe(user, "My talk.v2.wav", files.wav(recordings[0], RATE))
    expect(results.first).to_contain_text("public library")
    assert not user.listening()
    for kind in ("srt", "vtt"):
        name, path = user.saved(user.button(f"Save {kind.upper()}"))
        assert name == f"My talk.v2.{kind}"
        assert "manager" in pysubs2.load(path, format_=kind)[0].text
    assert user.saved(results.first.get_by_role("link"))[1].read_text().count("manager") == 1
    name, path = user.saved(results.last.get_by_role("link"))
    assert (name, "chocolate factory" in path.read_text()) == ("captions.txt", True)
    expect(results.first.locator("time").first).to_contain_text("0:0")
    expect(user.problem).to_have_count(0)
    user.look("transcribe")


def test_a_transcription_can_fail_be_empty_or_be_stopped(visit, site, two_voices, recordings):
    user = visit(two_voices, "Transcribe")
    results = user.page.locator(".result")
    transcribe(user, "notes.wav", b"not a sound")
    user.expect_problem("The file is damaged", user.page.get_by_label("A recording"))
    user.field("Language").fill("elvish")
    transcribe(user, "talk.wav", files.wav(recordings[0], RATE))
    user.expect_problem("elvish", user.field("Language"))
    user.button("Live captions").click()
    user.until(lambda: user.events("error"))
    user.expect_problem("elvish", user.field("Language"))
    assert not user.listening()
    user.field("Language").fill("auto")
    expect(results).to_have_count(0)
    user.page.get_by_label("Translate").check()
    transcribe(user, "quiet.wav", files.wav(np.zeros(RATE, np.int16)))
    expect(results).to_contain_text("Nobody speaks")
    assert sum(request.url.endswith("audio/translations") for request in user.requests) == 1
    user.page.get_by_label("Translate").uncheck()
    transcribe(user, "long.wav", files.wav(np.tile(np.concatenate(recordings), 20), RATE))
    expect(results.first).to_contain_text("public library")
    user.button("Stop").click()
    expect(results.first).to_contain_text("stopped")
    user.until(lambda: site.api.metric("finished_total", reason="cancelled") == 1)
    assert "public library" in user.saved(results.first.get_by_role("link"))[1].read_text()
