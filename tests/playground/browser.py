"""A gateway that can be stopped and started again, and the playground open on it in headless Chromium."""

import json
import shutil
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import soundfile
from playwright.sync_api import expect

from omnitriton.gateway.app import create_app
from omnitriton.gateway.server import run_gateway
from omnitriton.launch.server import free_port, listen
from tests.support import files
from tests.support.gateway_fixtures import Gateway

PATIENCE = 90  # seconds
RATE = 24_000
MARKUP = "<img src=x onerror=alert(1)> & <b>bold</b>"
FLAGS = ["--disable-gpu", "--disable-quic", "--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]
# What the page does with the devices, whatever it shows.
SPIES = """
const spied = (window.spied = { tracks: [], sources: new Set() });
const open = MediaDevices.prototype.getUserMedia;
MediaDevices.prototype.getUserMedia = async function (...given) {
  const stream = await open.apply(this, given);
  spied.tracks.push(...stream.getTracks());
  await spied.permission;
  return stream;
};
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (...given) {
  spied.sources.add(this);
  this.addEventListener("ended", () => spied.sources.delete(this));
  start.apply(this, given);
};
"""
# Controls that stick out of the screen or their card, are too narrow to use, or have no name.
OUT_OF_REACH = """
[...document.querySelectorAll("a, button, input, select, textarea, audio, video, img, .problem")]
  .filter((each) => each.checkVisibility())
  .filter((each) => {
    const own = each.getBoundingClientRect();
    const room = (each.closest(".card") ?? document.body).getBoundingClientRect();
    const narrowest = each.matches("textarea, audio") ? 200 : 18;
    const unnamed = each.labels && !(each.labels.length || each.ariaLabel || each.innerText);
    return own.left < room.left || own.right > Math.min(room.right, innerWidth) || own.width < narrowest || unnamed;
  })
  .map((each) => each.outerHTML.slice(0, 100))
"""

expect.set_options(timeout=PATIENCE * 1000)


class Site(ExitStack):
    """One address, and whichever gateway is listening on it."""

    def __init__(self):
        super().__init__()
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self, server, **options):
        self.close()
        app = create_app(server.url, **options)
        app.state.warm = True
        self.enter_context(run_gateway(app, self.enter_context(listen("127.0.0.1", self.port)), grace=0))
        self.api = Gateway(app, self.port, "none")
        self.enter_context(self.api.openai)
        self.enter_context(self.api.http)

    stop = ExitStack.close


class Visit:
    """The page, and what it has sent and had."""

    def __init__(self, page, folder):
        self.page = page
        self.folder = folder
        self.requests = []
        self.errors = []
        self.sockets = []
        self.sent = []
        self.received = []
        self.problem = page.locator(".problem:visible")
        page.set_default_timeout(PATIENCE * 1000)
        page.add_init_script(SPIES)
        page.on("request", lambda request: self.requests.append(request))
        page.on("pageerror", lambda error: self.errors.append(error))
        page.on("websocket", self._watch)

    def _watch(self, socket):
        self.sockets.append(socket)
        socket.on("framesent", lambda frame: self.sent.append(json.loads(frame)))
        socket.on("framereceived", lambda frame: self.received.append(json.loads(frame)))

    def events(self, kind):
        return [event for event in self.sent + self.received if event["type"] == kind]

    def until(self, condition):
        """Playwright hears from the browser only while it is being called."""
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, "timed out"
            self.page.wait_for_timeout(50)

    def expect_state(self, state):
        expect(self.page.locator("body")).to_have_attribute("data-connection", state)

    def tabs(self):
        expect(self.page.get_by_role("main")).to_be_visible()
        return self.page.locator("nav a:visible").all_inner_texts()

    def go(self, tab):
        link = self.page.get_by_role("link", name=tab, exact=True)
        link.click()
        expect(link).to_have_attribute("aria-current", "page")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def field(self, name):
        return self.page.get_by_role("textbox", name=name)

    def send(self, text):
        self.field("Message").fill(text)
        self.button("Send").click()

    def ask(self, text):
        """Gives the answer, once it is whole."""
        answers = self.page.locator(".turn.assistant[aria-busy=false]")
        before = answers.count()
        self.send(text)
        self.until(lambda: answers.count() > before or self.problem.count())
        assert not self.problem.all_inner_texts()
        return answers.last

    def speak(self, text):
        self.field("Text").fill(text)
        self.button("Speak").click()

    def saved(self, link):
        """The file's name, and where it is."""
        with self.page.expect_download() as download:
            link.click()
        return download.value.suggested_filename, download.value.path()

    def saved_speech(self, card):
        name, path = self.saved(card.get_by_role("link", name="Save"))
        samples, rate = soundfile.read(path)
        assert rate == RATE
        return name, samples

    def listening(self):
        return self.page.evaluate("spied.tracks.some((track) => track.readyState === 'live')")

    def sounding(self):
        playing = "[...document.querySelectorAll('audio, video')].some((each) => !each.paused)"
        return self.page.evaluate(f"spied.sources.size > 0 || {playing}")

    def expect_problem(self, text, beside):
        """`beside` is a control, in the same field or form."""
        expect(self.problem).to_contain_text(text)
        expect(self.problem).to_be_in_viewport(ratio=0.9)
        near = "(control) => control.closest('.field, form').querySelector('.problem') !== null"
        assert beside.evaluate(near)

    def look(self, name):
        """Checks the layout on phones and a desktop, and leaves screenshots in the test's temporary folder."""
        size = self.page.viewport_size
        for width, height in (320, 568), (360, 740), (390, 844), (1120, 700):
            self.page.set_viewport_size({"width": width, "height": height})
            for scheme in ("light", "dark") if width in (360, 1120) else ():
                self.page.emulate_media(color_scheme=scheme)
                self.page.screenshot(path=self.folder / f"{name}-{width}-{scheme}.png", full_page=True)
            assert self.page.evaluate(OUT_OF_REACH) == [], width
            assert self.page.evaluate("document.documentElement.scrollWidth") <= width
        self.page.set_viewport_size(size)


@contextmanager
def opened(playwright, site, folder, microphone):
    """Fails if the page throws, or asks any other host for anything. `microphone` is heard once, each time it opens."""
    (recording := folder / "microphone.wav").write_bytes(files.wav(microphone, RATE))
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert program, "these tests need Chromium on PATH"
    flags = [*FLAGS, f"--use-file-for-fake-audio-capture={recording}%noloop"]
    with playwright.chromium.launch(executable_path=program, args=flags) as browser:
        visit = Visit(browser.new_page(viewport={"width": 1120, "height": 700}, color_scheme="dark"), folder)
        visit.page.goto(site.url)
        yield visit
        visit.page.screenshot(path=folder / "page.png")
        assert not visit.page.locator("main b:not(.figure b), img[src=x]").count()
    assert not visit.errors
    own = (site.url, site.url.replace("http", "ws"), "data:", "blob:")
    assert all(each.url.startswith(own) for each in visit.requests + visit.sockets)


def spoken(server, text):
    """With a second of silence on each side."""
    return np.pad(server.client.speak(text, seed=1).result().audio, RATE)


def upload(name, data):
    return {"name": name, "mimeType": "image/svg+xml" if name.endswith(".svg") else "image/png", "buffer": data}
