"""The Voices view, on the tiny Qwen3-TTS Base."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from omnitriton.media.voice_store import VoiceStore
from tests.playground.browser import MARKUP, RATE, upload
from tests.support import files, servers

pytestmark = pytest.mark.clients

LOW, HIGH = (files.wav(files.chirp(2, pitch=pitch)) for pitch in (120, 900))


@pytest.fixture(scope="module")
def cloner(tts_checkpoints, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cloner")
    with servers.built(folder / "models", tts_checkpoints["base"], "--data-dir", folder) as running:
        running.store = VoiceStore(folder / "voices")
        yield running


def clone(user, name, clip):
    user.go("Voices")
    user.field("Name").fill(name)
    user.page.get_by_label("A clip of one person").set_input_files(upload("clip.wav", clip))
    user.button("Save the voice").click()


def test_a_recorded_voice_is_cloned_speaks_and_is_deleted(visit, cloner):
    user = visit(cloner, "Voices", microphone=(files.chirp(8, RATE) * 32767).astype(np.int16))
    assert user.tabs() == ["Speak", "Voices"]
    user.field("Name").fill("हिन्दी")
    user.button("Record").click()
    expect(user.page.locator("#recorded")).to_have_text(re.compile("[2-9]"))
    user.button("Stop").click()
    assert not user.listening()
    expect(user.page.get_by_label("The clip", exact=True)).to_have_js_property("readyState", 4)
    user.button("Save the voice").click()
    expect(user.page.get_by_role("combobox")).to_have_value("हिन्दी")
    user.speak("Hi.")
    expect(user.page.locator(".result:has(audio)")).to_contain_text("हिन्दी")

    user.go("Voices")
    user.button("Delete हिन्दी").click()
    user.page.keyboard.press("Escape")
    assert "हिन्दी" in cloner.store
    user.button("Delete हिन्दी").click()
    user.button("Delete").click()
    expect(user.button("Delete हिन्दी")).to_have_count(0)
    assert "हिन्दी" not in cloner.store
    user.go("Speak")
    expect(user.page.get_by_role("combobox")).to_have_value("default")


def test_it_asks_before_a_name_is_replaced(visit, cloner):
    user = visit(cloner, "Voices")
    cloner.client.add_voice("Ada", LOW)  # which the page has not seen
    cloner.client.add_voice("w" * 64, LOW)
    old = cloner.store.load("ada")
    clone(user, " ADA", HIGH)
    expect(user.page.get_by_role("dialog")).to_contain_text("already a voice called “ada”")
    user.look("question")
    user.button("Cancel").click()
    user.look("voices")
    assert cloner.store.load("ada") == old
    user.button("Save the voice").click()
    user.button("Replace").click()
    expect(user.page.get_by_role("combobox")).to_have_value("ada")
    assert cloner.store.load("ada") != old


def test_a_refusal_is_beside_its_field(visit, cloner):
    user = visit(cloner)
    clone(user, MARKUP, LOW)
    user.expect_problem("A name can have up to 64 letters", user.field("Name"))
    clone(user, "Quiet", files.wav(np.zeros(32_000, np.int16)))
    user.expect_problem("The clip is silent; it must be 1 to 30 seconds", user.page.get_by_label("A clip of one"))
    expect(user.field("Name")).to_have_value("Quiet")
