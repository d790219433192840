"""What a realtime session survives or refuses, its idle timeout, and client secrets."""

import json
import secrets
import time
from types import SimpleNamespace

import numpy as np
import openai
import pytest
import websockets
from websockets.sync.client import connect

from omnitriton.gateway import client_secrets
from omnitriton.gateway.realtime.conversation import MOST_ITEMS, Conversation, Item
from tests.support import files
from tests.support.gateway_fixtures import Talk, data_url, gateway

TEXT = {"output_modalities": ["text"], "max_output_tokens": 1}
SECOND = bytes(48_000)
PICTURE = files.picture(files.pixels(0))
LONG = "The road goes on and on. " * 2000
UNUSABLE = {
    "svg": {"type": "input_image", "image_url": data_url(b'<svg xmlns="http://www.w3.org/2000/svg"/>')},
    "damaged": {"type": "input_image", "image_url": data_url(PICTURE[:200])},
    "long": {"type": "input_text", "text": LONG},
    "past_the_limit": {"type": "input_text", "text": "x" * 1_000_001},
}


def message(name, part, role="user"):
    return {"id": name, "type": "message", "role": role, "content": [part]}


def test_a_message_that_is_too_long_is_refused_and_the_dog_is_remembered(cascade_api):
    with Talk.open(cascade_api, output_modalities=["text"], max_output_tokens=12) as talk:
        talk.ask("My dog is called Biscuit.")
        refused = talk.ask(LONG)
        name = talk.of("conversation.item.added")[-1].item.id
        assert (refused.status, name in refused.status_details.error.message) == ("failed", True)
        assert [event.item_id for event in talk.of("conversation.item.deleted")] == [name]
        assert "Biscuit" in talk.ask("What is my dog called?").output[0].content[0].text


def test_items_that_cannot_be_used_are_deleted_by_name_and_the_rest_is_answered(omni_api):
    def prompt_tokens(*unusable):
        with Talk.open(omni_api, instructions="Be brief.", **TEXT) as talk:
            for item in (message("good", {"type": "input_image", "image_url": data_url(PICTURE)}), *unusable):
                talk.send("conversation.item.create", item=item)
            talk.write("What is that?")
            talk.send("response.create")
            errors = " ".join(talk.until("error").error.message for _ in unusable)
            first = talk.until("response.done").response
            assert all(f"item {item['id']} was deleted" in errors for item in unusable), errors
            assert (first.status, talk.ask("Why?").status) == ("incomplete", "incomplete")
            return first.usage.input_tokens

    items = [message(name, part) for name, part in UNUSABLE.items()]
    items.append(message("rules", UNUSABLE["long"], "system"))
    items.append({"id": "result", "type": "function_call_output", "call_id": "a", "output": LONG})
    assert prompt_tokens(*items) == prompt_tokens()


def test_instructions_that_are_too_long_for_one_response_cost_no_item(omni_api):
    with Talk.open(omni_api, **TEXT) as talk:
        talk.write("One.")
        talk.write("Two.")
        before = talk.ask(conversation="none").usage.input_tokens
        assert talk.ask(instructions=LONG).status_details.error.code == "context_length_exceeded"
        assert talk.ask().usage.input_tokens == before


def test_a_conversation_is_bounded_and_keeps_its_system_message():
    conversation = Conversation()
    conversation.items = [Item(**message(str(at), {"type": "input_text", "text": "a"})) for at in range(MOST_ITEMS)]
    assert not conversation.excess(2**30)
    conversation.add(Item(**message("rules", {"type": "input_text", "text": "a"}, "system")), "root")
    assert conversation.excess(2**30) == conversation.items[1 : 1 + MOST_ITEMS // 2]
    conversation.items[9].content[0].text = "x" * 10**6
    assert conversation.excess(10**6) == [conversation.items[9]]


@pytest.mark.parametrize("turns", [100, pytest.param(1100, marks=pytest.mark.slow)])
def test_a_flood_of_tiny_turns_holds_one_stream(turns, cascade, cascade_api):
    triton = cascade_api.app.state.triton
    with Talk.open(cascade_api, audio={"input": {"turn_detection": None, "transcription": {}}}) as talk:
        for _ in range(turns):
            talk.say(bytes(480))
            talk.send("input_audio_buffer.commit")
        most = 0
        for _ in range(4):
            talk.until("conversation.item.input_audio_transcription.completed")
            most = max(most, triton.streams)
    assert most == 1
    cascade.wait_until_idle()


def test_settings_that_cannot_work_are_refused_at_once_and_change_nothing(omni_api):
    with Talk.open(omni_api, max_output_tokens=1, sampling_parameters={"talker": {"max_tokens": 1}}) as talk:
        for settings, param in [
            ({"audio": {"output": {"voice": "bob"}}}, "audio.output.voice"),
            ({"instructions": LONG}, "instructions"),
            ({"temperature": -1}, "temperature"),
            ({"tool_choice": "required"}, "tool_choice"),
            ({"tool_choice": {"type": "function", "name": "b"}, "tools": [{"name": "a"}]}, "tool_choice"),
            ({"tools": [{"type": "mcp", "server_label": "a"}]}, "tools[0].type"),
            ({"sampling_parameters": {"talker": {"top_p": 7}}}, "talker.top_p"),
            ({"sampling_parameters": {"min_tokens": 2}}, "min_tokens"),
        ]:
            talk.send("session.update", session=settings)
            assert (talk.next().type, talk.events[-1].error.param) == ("error", param)
        assert talk.ask("Hi").usage.output_tokens == 1


def test_silence_prompts_a_response_once_the_last_one_has_been_played(omni_api):
    brief = {"ignore_eos": True, "max_tokens": 2, "talker": {"min_tokens": 13, "max_tokens": 13}}
    waiting = {"input": {"turn_detection": {"type": "server_vad", "idle_timeout_ms": 2000}}}
    with Talk.open(omni_api, audio=waiting, sampling_parameters=brief) as talk:
        first = talk.ask("Hi")
        played = round(len(talk.audio()) / 24)
        talk.say(SECOND * 3 + SECOND[:9600], 4800)
        timeout = talk.until("input_audio_buffer.timeout_triggered")
        assert (timeout.audio_start_ms, 2000 <= timeout.audio_end_ms - played < 2140) == (played, True)
        assert talk.until("input_audio_buffer.committed").item_id == timeout.item_id
        assert talk.until("response.done").response.usage.input_tokens > first.usage.input_tokens
        talk.send("session.update", session={"audio": {"input": {"turn_detection": {"idle_timeout_ms": None}}}})
        talk.say(SECOND * 4)
        talk.send("input_audio_buffer.clear")
        talk.until("input_audio_buffer.cleared")
    assert len(talk.of("input_audio_buffer.timeout_triggered")) == 1


def test_a_speaker_is_not_idle(omni_api, sentences):
    waiting = {"input": {"turn_detection": {"idle_timeout_ms": 1000, "create_response": False}}}
    with Talk.open(omni_api, audio=waiting) as talk:
        talk.say(np.pad(sentences[1], (0, 48_000)).tobytes(), 4800)
        timeout = talk.until("input_audio_buffer.timeout_triggered")
    assert timeout.audio_start_ms >= talk.of("input_audio_buffer.speech_stopped")[0].audio_end_ms > 2000


def test_a_text_that_a_client_wants_read_aloud_is_spoken_and_not_answered(omni, omni_api):
    asked = {"instructions": "Read the user text aloud verbatim. Do not add words."}
    with Talk.open(omni_api) as talk:
        reply = talk.ask(input=[message("a", {"type": "input_text", "text": "Hi."})], **asked)
    assert (reply.output[0].content[0].transcript, len(talk.audio()) > 0) == ("Hi.", True)


def opened(api, secret, path="realtime"):
    """The first event that a browser gets."""
    protocols = ["realtime", f"openai-insecure-api-key.{secret}"]
    with connect(f"ws://127.0.0.1:{api.port}/v1/{path}", subprotocols=protocols, origin="https://app.example") as link:
        return json.loads(link.recv(30))


def test_a_client_secret_opens_only_sessions_with_its_settings_until_it_expires(omni, monkeypatch):
    with (
        gateway(omni, api_key="sesame") as api,
        gateway(omni, api_key="sesame") as replica,
        gateway(omni, api_key="other") as stranger,
    ):
        create = api.openai.realtime.client_secrets.create
        made = create(session={"type": "realtime", "instructions": "Be brief."}, expires_after={"seconds": 60})
        captions = create(session={"type": "transcription"})
        large = {
            "type": "realtime",
            "tool_choice": "none",
            "tools": [{"name": "a", "description": secrets.token_hex(9000)}],
        }
        kept = create(session=large).value
        assert opened(replica, made.value)["session"]["instructions"] == made.session.instructions == "Be brief."
        assert opened(api, captions.value)["session"]["type"] == captions.session.type == "transcription"
        assert opened(api, kept)["session"]["tools"][0]["description"] == large["tools"][0]["description"]
        assert ("sesame" in made.value, len(kept) < 200) == (False, True)
        with pytest.raises(openai.BadRequestError, match=r"audio\.output\.voice"):
            create(session={"type": "realtime", "audio": {"output": {"voice": "bob"}}})
        for path in ("realtime/client_secrets", "audio/speech"):
            reply = api.http.post(f"/v1/{path}", json={}, headers={"Authorization": f"Bearer {made.value}"})
            assert reply.status_code == 401
        prolonged = made.value.replace(str(made.expires_at), str(made.expires_at + 1))
        refusals = [(stranger, made.value), (api, prolonged), (replica, kept), (api, made.value, "audio/speech/stream")]
        for refused in refusals:
            with pytest.raises(websockets.InvalidStatus, match="401"):
                opened(*refused)
        monkeypatch.setattr(client_secrets, "time", SimpleNamespace(time=lambda: time.time() + 61))
        assert opened(api, captions.value)["type"] == "session.created"
        with pytest.raises(websockets.InvalidStatus, match="401"):
            opened(api, made.value)
