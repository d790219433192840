"""The playground, in headless Chromium. Screenshots go to each test's temporary folder."""

import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from support import files
from support.gateway_fixtures import gateway

pytestmark = pytest.mark.clients
expect.set_options(timeout=90_000)


@contextmanager
def visit(api, folder, microphone):
    """Fails if the page logs an error, or asks any other host for anything."""
    (recording := folder / "microphone.wav").write_bytes(files.wav(microphone, 24_000))
    flags = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]
    flags += [f"--use-file-for-fake-audio-capture={recording}%noloop"]
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert program, "these tests need Chromium on PATH"
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=flags) as browser:
        page, asked, errors = browser.new_page(viewport={"width": 1120, "height": 700}, color_scheme="dark"), [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(api.url)
        try:
            yield page
        finally:
            page.screenshot(path=folder / "page.png")
    assert not errors
    assert all(url.startswith((api.url, "data:", "blob:")) for url in asked)


def tabs(page):
    expect(page.locator("main")).to_be_visible()
    return page.locator("nav button:visible").all_inner_texts()


def test_a_spoken_question_is_answered_aloud_behind_a_key(cascade, tmp_path):
    question = cascade.client.speak("What is the capital of France?", seed=1).result().audio
    with gateway(cascade, api_key="open/sesame=") as api, visit(api, tmp_path, np.pad(question, 48_000)) as page:
        page.get_by_label("API key").fill("open/sesame=")
        page.get_by_role("button", name="Connect").click()
        assert tabs(page) == ["Talk", "Speak"]
        page.get_by_label("Microphone").click()
        expect(page.locator(".turn.user")).to_contain_text("capital of France")
        expect(page.locator(".turn.assistant")).to_contain_text("Paris")
        expect(page.locator(".wave i").nth(10)).to_be_attached()
        assert int(page.locator("#first-audio").inner_text()) > 0
        page.get_by_label("Message").fill(markup := "Is <b>this</b> bold?")
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".turn.user").last).to_have_text(markup)
        expect(page.locator(".turn.assistant small").nth(1)).to_contain_text("first audio")
        expect(page.locator("#problem")).to_be_hidden()


def test_a_recorded_voice_is_cloned_and_speaks(cloning, cloning_api, tmp_path):
    with visit(cloning_api, tmp_path, (files.chirp(5, 24_000) * 32767).astype(np.int16)) as page:
        assert tabs(page) == ["Talk", "Speak", "Clone a voice"]
        page.get_by_role("button", name="Clone a voice").click()
        page.get_by_label("Name").fill("From the page")
        page.locator("#record").click()
        expect(page.locator("#record")).to_have_text("Stop")
        page.wait_for_timeout(2000)
        page.locator("#record").click()
        expect(page.locator("#record")).to_have_text("Record")
        page.screenshot(path=tmp_path / "clone.png")
        page.get_by_role("button", name="Save the voice").click()
        expect(page.get_by_role("combobox")).to_have_value("from the page")
        page.locator("#speak textarea").fill("Hi.")
        page.locator("#speak .primary").click()
        expect(page.locator("audio")).to_have_js_property("readyState", 4)
        assert (
            f"{page.locator('audio').evaluate('audio => audio.duration'):.1f} s" == page.locator("#made").inner_text()
        )
    cloning.client.remove_voice("from the page")


@pytest.mark.parametrize(
    ("server", "offered", "element"), [("drawing", ["Speak", "Draw"], "img"), ("filming", ["Draw"], "video")]
)
def test_it_draws(server, offered, element, request, tmp_path):
    with gateway(request.getfixturevalue(server)) as api, visit(api, tmp_path, np.zeros(100, np.int16)) as page:
        assert tabs(page) == offered
        page.get_by_role("button", name="Draw").first.click()
        page.get_by_label("Prompt").fill("A red fox")
        page.get_by_label("Size").fill("50x64")
        page.locator("#draw .primary").click()
        expect(page.locator("#problem")).to_contain_text("size: must be a multiple")
        page.get_by_label("Size").fill("64x64")
        page.locator("#draw .primary").click()
        expect(page.locator(f"#canvas {element}")).to_have_js_property(
            "naturalWidth" if element == "img" else "videoWidth", 64
        )
        assert float(page.locator("#drawn").inner_text()) > 0
