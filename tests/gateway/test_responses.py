"""`/v1/responses`, through the `openai` package, which validates every object and event."""

import base64
import json

import httpx
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from omnitriton.gateway.errors import ApiError
from omnitriton.gateway.store import OVERHEAD, Store
from omnitriton.sdk import Chunk
from tests.support import files
from tests.support.gateway_fixtures import data_url, gateway, streamed_response

BRIEF = {"max_output_tokens": 4, "extra_body": {"sampling_parameters": {"ignore_eos": True}}}


def user(content):
    return {"role": "user", "content": content}


def seen(response):
    return response.output_text, response.usage.input_tokens


def as_chat(api, *messages):
    reply = api.chat(messages=messages, max_tokens=4, extra_body={"ignore_eos": True})
    return reply.choices[0].message.content, reply.usage.prompt_tokens


def test_a_response_is_the_chats_whole_streamed_and_retrieved(omni_api):
    asked = BRIEF | {"instructions": "Be brief.", "metadata": {"a": "b"}}
    whole = omni_api.respond(**asked)
    streamed = streamed_response(omni_api, **asked)
    expected = as_chat(omni_api, {"role": "system", "content": "Be brief."}, user("Hello"))
    assert seen(whole) == seen(streamed) == expected
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert omni_api.openai.responses.retrieve(streamed.id) == streamed
    assert streamed.metadata == {"a": "b"}


def test_the_packages_stream_helper_gives_a_finished_answer(cascade_api):
    with cascade_api.openai.responses.stream(model="gpt-5", input="What is the capital of Italy?") as stream:
        response = stream.get_final_response()
    assert (response.status, "Rome" in response.output_text) == ("completed", True)


def test_a_conversation_goes_on_without_its_instructions_and_outlives_its_start(omni_api):
    first = omni_api.respond("One.", instructions="Be brief.", **BRIEF)
    second = omni_api.respond("Two.", previous_response_id=first.id, **BRIEF)
    omni_api.openai.responses.delete(first.id)
    third = omni_api.respond("Three.", previous_response_id=second.id, store=False, **BRIEF)
    replies = [{"role": "assistant", "content": each.output_text} for each in (first, second)]
    assert seen(third) == as_chat(omni_api, user("One."), replies[0], user("Two."), replies[1], user("Three."))
    for gone in (first, third):
        with pytest.raises(openai.NotFoundError):
            omni_api.openai.responses.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError) as refusal:
            omni_api.respond(previous_response_id=gone.id)
        assert refusal.value.code == "previous_response_not_found"


def test_media_and_files_reach_the_model_as_they_do_in_a_chat(omni_api):
    picture = data_url(files.picture(files.pixels(0)))
    sound = base64.b64encode(files.wav(files.chirp(1))).decode()
    video = base64.b64encode(files.video([files.pixels(seed) for seed in range(4)])).decode()
    heard = {"type": "input_audio", "input_audio": {"data": sound, "format": "wav"}}
    shown = {"type": "input_image", "image_url": picture, "detail": "low"}
    parts = [
        shown,
        heard,
        {"type": "input_file", "filename": "clip.mp4", "file_data": video},
        {"type": "input_file", "file_data": f"data:text/plain;base64,{base64.b64encode('Café?'.encode()).decode()}"},
    ]
    expected = [
        {"type": "image_url", "image_url": {"url": picture, "detail": "low"}},
        heard,
        {"type": "video_url", "video_url": f"data:;base64,{video}"},
        {"type": "text", "text": "Café?"},
    ]
    assert seen(omni_api.respond([user(parts)], **BRIEF)) == as_chat(omni_api, user(expected))
    result = {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "See."}, shown]}
    turns = [{"role": "tool", "content": "See."}, user(expected[:1])]
    assert seen(omni_api.respond([result], **BRIEF)) == as_chat(omni_api, *turns)


def test_older_turns_are_dropped_only_if_truncation_allows_it(omni_api):
    rules = {"role": "developer", "content": "Be brief."}
    turns = [rules, user("a " * 4000), {"role": "assistant", "content": "No."}, user("Hi")]
    with pytest.raises(openai.BadRequestError) as refusal:
        omni_api.respond(turns, **BRIEF)
    assert (refusal.value.param, refusal.value.code) == ("input", "context_length_exceeded")
    assert seen(omni_api.respond(turns, truncation="auto", **BRIEF)) == as_chat(omni_api, rules, user("Hi"))


def test_the_store_is_bounded_and_drops_what_was_used_longest_ago(omni):
    store = Store(3 * (OVERHEAD + 10))
    assert [store.put(key, key, 10) for key in "abc"] + [store.put("huge", "", 10**6)] == [True] * 3 + [False]
    store.get("a")
    store.put("d", "d", 10)
    assert [store.get(key) for key in "abcd"] == ["a", None, "c", "d"]
    with gateway(omni, max_body_bytes=12_000) as api:
        names = [api.respond(max_output_tokens=1).id for _ in range(4)]
        assert [api.http.get(f"/v1/responses/{name}").status_code for name in (names[0], names[-1])] == [404, 200]


def test_a_failure_in_mid_stream_is_two_valid_events_and_a_broken_connection(omni_api, monkeypatch):
    async def failing(*_):
        yield Chunk("Hel")
        raise ApiError(500, "the thinker died")

    monkeypatch.setattr(omni_api.app.state.triton, "stream", failing)
    lines = []
    with (
        omni_api.http.stream("POST", "/v1/responses", json={"input": "Hi", "stream": True}) as reply,
        pytest.raises(httpx.RemoteProtocolError),
    ):
        lines.extend(line for line in reply.iter_lines() if line.startswith("data: "))
    failed, error = (TypeAdapter(ResponseStreamEvent).validate_python(json.loads(line[6:])) for line in lines[-2:])
    assert (failed.response.status, failed.response.error.message) == ("failed", error.message)
    with pytest.raises(openai.APIError, match="the thinker died"):
        list(omni_api.respond(stream=True))
