"""The Draw view, on tiny checkpoints with random weights. Each class has a server of its own."""

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.playground.browser import MARKUP, upload
from tests.support import files, servers
from tests.support.gateway_fixtures import kill_stage

pytestmark = pytest.mark.clients

PHOTO = upload("photo.png", files.picture(files.pixels(0, 64, 64)))


@pytest.fixture(scope="class")
def server(request, tiny_drawing, tmp_path_factory):
    with servers.built(tmp_path_factory.mktemp("models"), tiny_drawing(request.cls.checkpoint)) as running:
        yield running


def draw(user, prompt, size):
    user.field("Describe").fill(prompt)
    user.field("Size").fill(size)
    user.page.locator("#draw .primary").click()


def wait_for_a_step(user):
    user.until(lambda: user.page.locator("progress").evaluate("progress => progress.value") > 0)


def assert_cancel_stops_the_work(user, site, server):
    before = user.page.locator(".result").count()
    wait_for_a_step(user)
    user.button("Cancel").click()
    user.until(lambda: site.api.metric("finished_total", reason="cancelled") == 1)
    server.wait_until_idle()
    assert (user.page.locator(".result").count(), user.problem.count()) == (before - 1, 0)


class TestPictures:
    checkpoint = "qwen_image"

    def test_they_stay_and_can_be_saved_or_cancelled(self, visit, site, server):
        user = visit(server, "Draw")
        results = user.page.locator(".result")
        for size, message in ("big", "such as 1024x1024"), ("50x64", "Each side must be a multiple"):
            draw(user, "A red fox", size)
            user.expect_problem(message, user.field("Size"))
        for count, (prompt, size) in enumerate([(MARKUP, "64x64"), ("A red fox!", "96 X 64")], 1):
            draw(user, prompt, size)
            expect(results.locator("img")).to_have_count(count)
            user.page.locator("#picture").set_input_files(PHOTO)
        assert sum(request.url.endswith("images/edits") for request in user.requests) == 1
        expect(results.last.get_by_role("heading")).to_have_text(MARKUP)
        name, path = user.saved(results.first.get_by_role("link"))
        assert (name, Image.open(path).size) == ("a-red-fox.png", (96, 64))
        user.look("draw")
        user.button("Remove").click()
        draw(user, "A large fox", "384x384")
        assert_cancel_stops_the_work(user, site, server)
        with user.page.expect_response("**/images/generations") as answer:
            draw(user, "A fox of the usual size", "auto")
        assert answer.value.ok
        user.button("Cancel").click()

    def test_new_models_are_shown_unaided(self, visit, site, server, two_voices):
        user = visit(two_voices, "Speak")
        site.start(server)
        expect(user.page.locator("#model")).to_contain_text("qwen_image")
        assert user.tabs() == ["Draw"]
        expect(user.field("Describe the picture")).to_be_visible()


class TestEdits:
    checkpoint = "qwen_edit"

    def test_the_form_asks_for_a_picture_and_a_dead_stage_is_shown(self, visit, server):
        user = visit(server, "Draw")
        expect(user.page.get_by_label("Picture to edit (required)")).to_be_visible()
        draw(user, "In snow", "64x64")
        user.expect_problem("so choose one", user.page.locator("#picture"))
        user.page.locator("#picture").set_input_files(PHOTO)
        draw(user, "In snow", "64x64")
        wait_for_a_step(user)
        user.look("edit")
        kill_stage(server, "dit")
        user.expect_state("unready")
        user.expect_problem("The server failed", user.page.locator("#draw .primary"))
        expect(user.button("Cancel")).to_be_hidden()


class TestVideos:
    checkpoint = "ltx2"

    def test_one_outlasts_going_offline_and_a_reload(self, visit, site, server):
        user = visit(server, "Draw")
        expect(user.field("Describe the video")).to_be_visible()
        expect(user.button("Make the video")).to_be_visible()
        user.page.get_by_label("First frame (optional)").set_input_files(PHOTO)
        draw(user, "A red fox", "64x64")
        wait_for_a_step(user)
        user.page.context.set_offline(True)
        expect(user.page.locator(".result")).to_contain_text("Waiting for the server")
        user.page.wait_for_timeout(1000)
        user.page.context.set_offline(False)
        expect(user.page.locator("video")).to_have_js_property("videoWidth", 64)
        name, path = user.saved(user.page.get_by_role("link", name="Save"))
        [job] = site.api.app.state.jobs.all()
        assert (name, path.read_bytes()) == ("a-red-fox.mp4", job.file)
        user.look("video")

        for seconds, message in (
            ("soon", "Give a number"),
            ("9000", "3600 at most"),
            ("100", "frames, and the limit is 257"),
        ):
            user.field("Seconds").fill(seconds)
            draw(user, "A grey owl", "64x64")
            user.expect_problem(message, user.field("Seconds"))
        user.field("Seconds").fill("4")
        draw(user, "A grey owl", "64x64")
        wait_for_a_step(user)
        user.page.reload()
        expect(video := user.page.get_by_label("A grey owl", exact=True)).to_have_js_property("videoWidth", 64)
        assert video.evaluate("video => video.duration") == pytest.approx(4, abs=0.3)

    def test_one_can_be_cancelled_and_a_lost_one_is_explained(self, visit, site, server):
        user = visit(server, "Draw")
        draw(user, "A red fox", "128x128")
        assert_cancel_stops_the_work(user, site, server)
        draw(user, "A red fox", "128x128")
        wait_for_a_step(user)
        site.start(server)
        user.expect_problem("the video was lost", user.button("Make the video"))


class TestVideosOfPeople:
    checkpoint = "dreamid"

    def test_each_face_needs_a_voice(self, visit, server):
        user = visit(server, "Draw")
        voices = user.page.get_by_label("Their voices")
        voice = {"name": "voice.wav", "mimeType": "audio/wav", "buffer": files.wav(files.chirp(2))}
        user.page.get_by_label("One or two faces").set_input_files([PHOTO, PHOTO])
        draw(user, "They wave", "32x32")
        user.expect_problem("a recording of each person's voice", voices)
        voices.set_input_files(voice)
        draw(user, "They wave", "32x32")
        user.expect_problem("this has 2 and 1", voices)
        voices.set_input_files([voice, voice])
        draw(user, "They wave", "32x32")
        expect(user.page.locator("video")).to_have_js_property("videoWidth", 32)
