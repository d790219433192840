"""The Speak view, the choice of voice, and the one loudspeaker."""

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect

from tests.playground.browser import MARKUP, RATE
from tests.support import tones

pytestmark = pytest.mark.clients

BOOK = "The keeper climbed the stairs and lit the lamp. " * 400


def pitch(samples):
    """The median, in hertz, over the louder frames."""
    frames = samples[: len(samples) // 1200 * 1200].reshape(-1, 1200)
    loud = frames[frames.std(1) > frames.std(1).mean()]
    echoes = np.fft.irfft(np.abs(np.fft.rfft(loud, 2400)) ** 2)
    return np.median(RATE / (70 + echoes[:, 70:400].argmax(1)))


def test_a_model_is_played_and_saved_at_its_own_rate(visit, tmp_path):
    with tones.served_at_48_khz(tmp_path) as server:
        user = visit(server, "Speak")
        user.speak("@" * 20)
        _, path = user.saved(user.page.locator(".result").first.get_by_role("link", name="Save"))
    samples, rate = soundfile.read(path)
    assert (rate, np.abs(np.fft.rfft(samples)).argmax()) == (48_000, tones.HIGH)


def test_stop_keeps_what_was_made_and_silences_every_player(visit, site, two_voices):
    user = visit(two_voices, "Speak")
    results = user.page.locator(".result")
    user.speak("  ")
    user.expect_problem("Write something", user.field("Text"))
    user.speak(MARKUP)
    expect(results.get_by_role("heading")).to_have_text(MARKUP)
    _, first = user.saved_speech(results.first)
    user.speak(BOOK)
    user.until(lambda: results.count() == 2 and float(user.page.locator("#made").inner_text()[:-2]) > 15)
    user.button("Stop").click()
    expect(results.first).to_contain_text("stopped")
    user.until(lambda: site.api.metric("finished_total", reason="cancelled") == 1)
    user.until(lambda: not user.sounding())
    name, second = user.saved_speech(results.first)
    assert name == "the-keeper-climbed-the-stairs-and-lit-the.wav"
    assert len(second) > len(first)
    assert results.first.locator("audio").evaluate("audio => audio.duration") == pytest.approx(len(second) / RATE)
    assert np.array_equal(user.saved_speech(results.last)[1], first)

    for result in results.last, results.first:
        result.locator("audio").evaluate("audio => audio.play()")
    expect(results.last.locator("audio")).to_have_js_property("paused", True)
    user.button("Stop").click()
    assert not user.sounding()
    expect(user.button("Speak")).to_be_focused()
    user.look("speak")


def test_a_message_stops_the_reading_and_its_answer_is_kept_whole(visit, site, two_voices):
    user = visit(two_voices, "Speak")
    user.speak(BOOK)
    user.until(user.sounding)
    user.go("Talk")
    user.ask("What is the capital of France?")
    assert site.api.metric("finished_total", front="speech", reason="cancelled") == 1
    expect(user.page.locator("body")).to_have_attribute("data-player", "idle")
    assert not user.sounding()
    user.go("Speak")
    user.speak(BOOK)
    user.until(user.sounding)
    user.go("Talk")
    user.ask("And of Italy?")
    assert not user.events("conversation.item.truncate")


def test_speech_that_the_server_breaks_off_is_kept(visit, site, two_voices):
    user = visit(two_voices, "Speak")
    user.speak(BOOK)
    user.until(user.sounding)
    site.stop()
    user.expect_problem("the connection broke", user.button("Speak"))
    expect(user.page.locator(".result")).to_contain_text("cut off")
    assert user.saved_speech(user.page.locator(".result"))[1].any()


def test_the_chosen_voice_speaks_and_answers(visit, two_voices):
    user = visit(two_voices, "Speak")
    for count, (voice, lowest, highest) in enumerate([("ljspeech", 170, 300), ("john", 70, 150)], 1):
        user.go("Speak")
        user.page.get_by_role("combobox").select_option(voice)
        user.speak("The keeper climbed the stairs and lit the lamp.")
        expect(user.page.locator(".result audio")).to_have_count(count)
        assert lowest < pitch(user.saved_speech(user.page.locator(".result").first)[1]) < highest
        user.go("Talk")
        assert lowest < pitch(user.saved_speech(user.ask("What is the capital of France?"))[1]) < highest
    assert len(user.sockets) == 1
