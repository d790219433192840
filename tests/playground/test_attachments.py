"""Pictures in a conversation, on the tiny Qwen3-Omni."""

import pytest
from playwright.sync_api import expect

from tests.playground.browser import MARKUP, upload
from tests.support import files, servers

pytestmark = pytest.mark.clients

PHOTO = files.picture(files.pixels(0))
SVG = b'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"><rect width="9" height="9"/></svg>'


@pytest.fixture(scope="module")
def seeing(tiny, tmp_path_factory):
    with servers.built(tmp_path_factory.mktemp("models"), tiny, max_model_len=4096) as running:
        yield running


def attach(user, name, data):
    user.page.get_by_label("Attach a picture").set_input_files(upload(name, data))


def assert_is_answered(user, text):
    """Random weights do not stop by themselves."""
    before = len(user.events("response.done"))
    user.send(text)
    expect(user.page.locator(".turn").last.locator(".wave i").first).to_be_attached()
    user.page.keyboard.press("Escape")
    user.until(lambda: len(user.events("response.done")) > before)
    assert user.events("response.done")[-1]["response"]["status"] != "failed"


def test_one_file_can_be_attached_twice(visit, seeing, tmp_path):
    (tmp_path / "photo.png").write_bytes(PHOTO)
    user = visit(seeing, "Talk")
    for count in (1, 2):
        user.page.get_by_label("Attach a picture").set_input_files(tmp_path / "photo.png")
        expect(user.page.locator(".turn img")).to_have_count(count)
        expect(user.page.get_by_label("Attach a picture")).to_have_value("")
    user.page.get_by_role("combobox").select_option("chelsie")
    assert_is_answered(user, "Are they the same?")
    parts = [event["item"]["content"][0]["type"] for event in user.events("conversation.item.done")]
    assert parts[:3] == ["input_image", "input_image", "input_text"]
    user.look("attachments")


def test_a_picture_that_cannot_be_used_is_left_out_and_the_chat_goes_on(visit, seeing):
    user = visit(seeing, "Talk")
    attach(user, "photo.png", PHOTO)
    for name, data in ("logo.svg", SVG), (f"{MARKUP[:28]}.png", PHOTO[: len(PHOTO) // 2]), ("empty.png", b""):
        attach(user, name, data)
        user.until(
            lambda name=name: user.page.get_by_alt_text(name).count() or name in str(user.problem.all_inner_texts())
        )
        assert_is_answered(user, "What is this?")
        expect(user.page.locator(".turn img")).to_have_count(1)
        user.expect_problem(f"“{name}” was left out", user.field("Message"))
    assert_is_answered(user, "And now?")
    expect(user.problem).to_have_count(0)
