"""Typed and spoken conversations, on the trained cascade."""

import pytest
from playwright.sync_api import expect

from tests.playground.browser import MARKUP, RATE, spoken

pytestmark = pytest.mark.clients

APPEND = "input_audio_buffer.append"


@pytest.fixture(scope="module")
def question(two_voices):
    return spoken(two_voices, "What is the capital of France?")


def ask_for_a_long_answer(user):
    user.field("Instructions").fill("You write long stories.")
    user.send("Write a very long story about a lighthouse keeper, in ten chapters.")
    return user.page.locator(".turn.assistant").last


def assert_deaf(user):
    expect(user.page.locator("#microphone")).to_have_attribute("aria-pressed", "false")
    user.until(lambda: not user.listening())
    user.page.wait_for_timeout(300)
    before = len(user.events(APPEND))
    user.page.wait_for_timeout(1000)
    assert (len(user.events(APPEND)), user.listening()) == (before, False)


def test_a_spoken_question_is_answered_aloud(visit, two_voices, question):
    user = visit(two_voices, microphone=question)
    user.button("Microphone").click()
    expect(user.page.locator(".turn.user")).to_contain_text("capital of France")
    answer = user.page.locator(".turn.assistant")
    expect(answer).to_contain_text("Paris")
    name, samples = user.saved_speech(answer)
    assert "capital-of-france" in name
    assert f"{len(samples) / RATE:.1f} s" == user.page.locator("#made").inner_text()
    assert int(user.page.locator("#first-audio").inner_text()) > 0
    user.look("talk")
    user.send(MARKUP)
    expect(user.page.locator(".turn.user").last).to_have_text(MARKUP)


def test_the_microphone_is_off_whenever_it_is_shown_off(visit, two_voices):
    user = visit(two_voices)
    microphone = user.button("Microphone")
    microphone.dblclick()
    user.until(lambda: user.events(APPEND))
    microphone.click()
    assert_deaf(user)

    user.page.evaluate("void (spied.permission = new Promise((resolve) => (spied.allow = resolve)))")
    microphone.click()
    expect(microphone).to_have_attribute("data-microphone", "starting")
    user.until(user.listening)
    microphone.click()
    user.page.evaluate("spied.allow()")
    assert_deaf(user)

    microphone.press("Space")
    expect(microphone).to_have_attribute("data-microphone", "on")
    user.go("Speak")
    assert_deaf(user)

    user.go("Talk")
    refuse = "() => Promise.reject(new DOMException('', 'NotAllowedError'))"
    user.page.evaluate(f"void (navigator.mediaDevices.getUserMedia = {refuse})")
    microphone.click()
    user.expect_problem("blocked the microphone", microphone)
    assert_deaf(user)


def test_a_question_is_answered_if_the_microphone_goes_off_as_it_ends(visit, two_voices, question):
    user = visit(two_voices, microphone=question)
    # Off after as many samples as the question has, less its last silence: the server has had no pause to hear.
    user.page.evaluate(
        """(wanted) => {
          const send = WebSocket.prototype.send;
          WebSocket.prototype.send = function (event) {
            send.call(this, event);
            const left = wanted;
            wanted -= ((JSON.parse(event).audio?.length ?? 0) * 3) / 8;
            if (left > 0 && wanted <= 0) document.querySelector("#microphone").click();
          };
        }""",
        len(question) - RATE,
    )
    user.button("Microphone").click()
    expect(user.page.locator(".turn.assistant")).to_contain_text("Paris")
    expect(user.page.locator(".turn.user")).to_contain_text("capital of France")
    assert_deaf(user)


@pytest.mark.parametrize("how", ["Stop", "Escape"])
def test_an_answer_can_be_stopped(visit, site, two_voices, how):
    user = visit(two_voices, "Talk")
    answer = ask_for_a_long_answer(user)
    user.until(user.sounding)
    if how == "Stop":
        user.button("Stop").click()
    else:
        user.page.keyboard.press("Escape")
    expect(answer).to_contain_text("stopped")
    expect(user.button("Stop")).to_be_hidden()
    written = answer.inner_text()
    user.until(lambda: user.events("conversation.item.truncated"))
    assert [event["response"]["status"] for event in user.events("response.done")] == ["cancelled"]
    two_voices.wait_until_idle()
    assert (answer.inner_text(), user.sounding(), user.problem.count()) == (written, False, 0)


def test_an_answer_that_is_stopped_before_it_begins_leaves_nothing(visit, two_voices):
    user = visit(two_voices, "Talk")
    user.field("Message").fill("Tell me a story.")
    user.page.evaluate("compose.requestSubmit(), compose.querySelector('.stop').click()")
    expect(user.page.locator(".turn.assistant")).to_have_count(0)
    expect(user.ask("Never mind. What is the capital of France?")).to_contain_text("Paris")
    expect(user.page.locator(".turn.assistant")).to_have_count(1)


def test_a_double_click_sends_once_and_spaces_send_nothing(visit, two_voices):
    user = visit(two_voices, "Talk")
    user.field("Message").evaluate("field => field.value = 'Say hello.'")  # with no typing, there is no socket yet
    user.button("Send").dblclick()
    expect(user.page.locator(".turn.assistant")).to_have_attribute("aria-busy", "false")
    user.send("  \n ")
    assert (user.page.locator(".turn").count(), user.problem.count()) == (2, 0)
    assert (len(user.sockets), len(user.events("response.create"))) == (1, 1)

    user.button("New conversation").click()
    user.button("Start again").click()
    expect(user.page.locator(".turn")).to_have_count(0)
    user.field("Message").fill("Say hello.")
    user.page.keyboard.press("Enter")
    user.until(lambda: len(user.events("response.done")) == 2)
    assert len({event["response"]["usage"]["input_tokens"] for event in user.events("response.done")}) == 1


def test_the_conversation_follows_an_answer_until_it_is_scrolled_up(visit, two_voices):
    user = visit(two_voices, "Talk")
    user.field("Instructions").fill("You write long stories.")
    user.send("Hello.\n" * 30 + "Write a very long story about a lighthouse keeper, in ten chapters.")
    log = user.page.get_by_role("log")
    expect(user.page.locator(".wave i").first).to_be_in_viewport()
    log.hover()
    user.page.mouse.wheel(0, -5000)
    expect(log).to_have_js_property("scrollTop", 0)
    height = log.evaluate("log => log.scrollHeight")
    user.until(lambda: log.evaluate("log => log.scrollHeight") > height + 20)
    assert log.evaluate("log => log.scrollTop") == 0
    user.send("Thanks.")
    expect(user.page.locator(".turn.user").last).to_be_in_viewport()


def test_only_the_long_message_is_refused(visit, two_voices):
    user = visit(two_voices, "Talk")
    user.ask("My dog is called Biscuit.")
    user.send(long := "7 apples; " * 4999 + "7 apples!!")
    user.expect_problem("too long for this model", user.field("Message"))
    expect(user.field("Message")).to_have_value(long)
    expect(user.page.locator(".turn")).to_have_count(2)
    expect(user.ask("What is my dog called?")).to_contain_text("Biscuit")


def test_an_answer_that_the_server_breaks_off_is_marked(visit, site, two_voices):
    user = visit(two_voices, "Talk")
    answer = ask_for_a_long_answer(user)
    user.until(user.sounding)
    site.stop()
    expect(answer).to_contain_text("cut off")
    user.expect_problem("the connection broke", user.field("Message"))
    expect(user.button("Stop")).to_be_hidden()


def test_instructions_that_are_refused_are_pointed_out(visit, two_voices):
    user = visit(two_voices, "Talk")
    user.field("Instructions").fill("7 apples; " * 5000)
    user.send("Say hello.")
    user.expect_problem("too long for this model", user.field("Instructions"))
