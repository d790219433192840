"""Pictures as answers in the Talk view, on the tiny BAGEL."""

import json

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.playground.browser import MARKUP, upload
from tests.support import servers
from tests.support.bagel import WIDE
from tests.support.drawings import saved

pytestmark = pytest.mark.clients


@pytest.fixture(scope="module")
def drawing_chat(tiny_drawing, tmp_path_factory):
    small = json.dumps({"width": 256, "height": 192, "num_inference_steps": 100})
    with servers.built(
        tmp_path_factory.mktemp("models"), tiny_drawing("bagel"), default_draw_parameters=small
    ) as running:
        yield running


def draw(user, text):
    user.field("Message").fill(text)
    user.button("Draw it").click()


def sent_messages(user):
    return [request for request in user.requests if request.url.endswith("completions")][-1].post_data_json["messages"]


def test_a_picture_can_be_saved_talked_about_and_edited(visit, drawing_chat):
    user = visit(drawing_chat, "Talk")
    made = user.page.locator(".turn.assistant img")
    draw(user, MARKUP)
    expect(made).to_have_attribute("alt", MARKUP)
    assert Image.open(user.saved(user.page.get_by_role("link", name="Save"))[1]).size == (256, 192)
    user.ask("What is it?")
    assert user.events("response.done")[-1]["response"]["usage"]["input_tokens"] > 1000
    user.page.get_by_label("Attach a picture").set_input_files(upload("wide.png", saved(WIDE)))
    expect(user.page.get_by_alt_text("wide.png")).to_be_visible()
    draw(user, "Add a cat")
    expect(made).to_have_count(2)
    messages = sent_messages(user)
    assert "images" in messages[1] and [part["type"] for part in messages[-1]["content"]] == ["image_url", "text"]
    user.look("picture replies")


def test_one_can_be_cancelled_and_a_refused_message_goes_back(visit, drawing_chat):
    user = visit(drawing_chat, "Talk")
    draw(user, "A fox")
    user.button("Cancel").click()
    expect(user.page.locator(".turn.assistant")).to_have_count(0)
    drawing_chat.wait_until_idle()
    user.page.get_by_label("Attach a picture").set_input_files([upload(f"{at}.png", saved(WIDE)) for at in range(4)])
    expect(user.page.locator(".turn img")).to_have_count(4)
    draw(user, "Mix them")
    user.expect_problem("takes 3 at most", user.field("Message"))
    expect(user.field("Message")).to_have_value("Mix them")
