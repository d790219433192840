"""The connection's states, the key, and what outlasts a reload."""

import pytest
from playwright.sync_api import expect

from tests.playground.browser import MARKUP

pytestmark = pytest.mark.clients


def enter_key(user, key):
    user.page.get_by_label("API key").fill(key)
    user.button("Connect").click()


def dot(user):
    return user.page.locator("#model").evaluate("status => getComputedStyle(status, '::before').backgroundColor")


def test_it_shows_each_state_of_the_server_and_recovers_unaided(visit, site, two_voices):
    user = visit(two_voices)
    user.expect_state("ready")
    held = []
    user.page.route("**/v1/models", lambda route: held.append(route), times=1)
    user.page.reload()
    user.until(lambda: held)
    expect(user.page.locator("#model")).to_have_text("Connecting…")
    colours = [dot(user)]
    held[0].continue_()
    assert user.tabs() == ["Talk", "Speak", "Transcribe"]
    expect(user.page.locator("#model")).to_contain_text("SmolLM2")
    colours.append(dot(user))

    site.api.app.state.warm = False
    user.expect_state("unready")
    colours.append(dot(user))
    user.go("Speak")
    user.speak("Good day.")
    user.expect_problem("The server is not ready", user.button("Speak"))

    site.stop()
    expect(user.page.locator("#notice")).to_contain_text("cannot be reached")
    assert len({*colours, dot(user)}) == 4
    user.speak("Good day.")
    user.expect_problem("The server could not be reached", user.button("Speak"))
    user.look("offline")

    site.start(two_voices)
    user.expect_state("ready")
    expect(user.page.locator("#notice")).to_be_empty()
    expect(user.problem).to_have_count(0)
    user.button("Speak").click()
    expect(user.page.locator(".result audio")).to_have_count(1)


def test_a_conversation_goes_on_after_a_restart(visit, site, two_voices):
    user = visit(two_voices, "Talk")
    user.ask("My dog is called Biscuit.")
    user.button("Microphone").click()
    expect(user.button("Microphone")).to_have_attribute("data-microphone", "on")
    site.stop()
    user.expect_state("offline")
    expect(user.button("Microphone")).to_have_attribute("aria-pressed", "false")
    assert not user.listening()
    user.send(question := "What is my dog called?")
    user.expect_problem("could not be reached", user.field("Message"))
    expect(user.field("Message")).to_have_value(question)
    expect(user.page.locator(".turn")).to_have_count(2)
    site.start(two_voices)
    user.expect_state("ready")
    expect(user.ask(question)).to_contain_text("Biscuit")


def test_any_wrong_key_is_refused_and_a_changed_one_is_asked_for(visit, site, two_voices):
    user = visit(two_voices, api_key="open/sesame=")
    for key in ("wrong", "“open/sesame=”", "пароль", "🔑\x01"):
        enter_key(user, key)
        user.expect_problem("not this server's key", user.page.get_by_label("API key"))
    user.look("locked")
    user.page.reload()
    enter_key(user, " open/sesame= ")
    user.go("Talk")
    user.field("Message").fill("Say hello.")
    site.start(two_voices, api_key="ключ (2)")
    expect(user.page.get_by_label("another API key")).to_be_focused()
    enter_key(user, "ключ (2)")
    expect(user.field("Message")).to_have_value("Say hello.")
    user.ask("Say hello.")
    user.page.reload()
    user.expect_state("ready")


def test_a_reload_keeps_the_drafts_the_tab_and_the_settings(visit, two_voices):
    user = visit(two_voices, "Talk")
    user.field("Message").fill(MARKUP)
    user.field("Instructions").fill("Be brief.")
    user.page.get_by_role("link", name="Speak").press("Enter")
    user.field("Text").fill("One.\nTwo.")
    user.page.get_by_role("combobox").select_option("john")
    user.page.get_by_role("slider").press("ArrowRight")
    expect(user.page.locator("#speed")).to_have_text("1.1×")  # noqa: RUF001
    user.page.reload()
    expect(user.field("Text")).to_have_value("One.\nTwo.")
    expect(user.page.get_by_role("combobox")).to_have_value("john")
    expect(user.page.locator("#speed")).to_contain_text("1.1")
    user.go("Talk")
    expect(user.field("Message")).to_have_value(MARKUP)
    expect(user.field("Instructions")).to_have_value("Be brief.")
