"""Tools, overload and death, on a server of this module's own. Its last test kills it."""

import json

import httpx
import openai
import pytest
from websockets.sync.client import connect

from tests.support.gateway_fixtures import CALL, TOOL, Talk, calling_server, gateway, kill_stage, streamed_response
from tests.support.servers import wait_for

BOOK = {"input": "The road goes on and on. " * 2000, "response_format": "pcm"}
HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": TOOL}]


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    with calling_server(tmp_path_factory.mktemp("caller")) as server:
        yield server


@pytest.fixture(scope="module")
def api(caller):
    with gateway(caller) as running:
        yield running


def test_tool_calls_whole_and_streamed(api):
    [choice] = api.chat(tools=TOOLS).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me look.")
    messages = [{"role": "user", "content": "Hi"}, choice.message.to_dict()]
    messages += [{"role": "tool", "tool_call_id": call.id, "content": "Rain"} for call in choice.message.tool_calls[:1]]
    with api.openai.chat.completions.stream(model="gpt-4o", messages=messages[:1], tools=TOOLS) as stream:
        streamed = stream.get_final_completion().choices[0].message
    for message in (choice.message, streamed):
        calls = [
            {"name": call.function.name, "arguments": json.loads(call.function.arguments)}
            for call in message.tool_calls
        ]
        assert calls == [CALL] * 2
    assert len(api.chat(messages=messages, tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert api.chat(tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None


def test_a_response_calls_tools_and_reads_their_results_however_it_is_continued(api):
    asked = {"tools": [{"type": "function", **TOOL}], "input": HI}
    first = api.respond(**asked)
    for said, *calls in (first.output, streamed_response(api, **asked).output):
        assert said.content[0].text == "Let me look."
        assert [{"name": call.name, "arguments": json.loads(call.arguments)} for call in calls] == [CALL] * 2
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Rain"} for call in first.output[1:]]
    named = [{"type": "item_reference", "id": item.id} for item in first.output]
    later = [
        api.respond(**asked | {"input": results, "previous_response_id": first.id}),
        api.respond(**asked | {"input": [*HI, *(item.to_dict() for item in first.output), *results]}),
        api.respond(**asked | {"input": [*HI, *named, *results]}),
    ]
    message = api.chat(messages=HI, tools=TOOLS).choices[0].message.to_dict()
    answers = [{"role": "tool", "tool_call_id": call["id"], "content": "Rain"} for call in message["tool_calls"]]
    expected = api.chat(messages=[*HI, message, *answers], tools=TOOLS).usage.prompt_tokens
    assert [each.usage.input_tokens for each in later] == [expected] * 3
    assert len(api.respond(**asked, parallel_tool_calls=False).output) == 2


def test_a_realtime_session_calls_tools_and_reads_their_results(api):
    with Talk.open(api, tools=[{"type": "function", **TOOL}]) as talk:
        first = talk.ask("Will it rain?")
        said, call, _ = first.output
        assert (said.content[0].transcript, call.name, json.loads(call.arguments)) == ("Let me look.", *CALL.values())
        assert talk.of("response.function_call_arguments.done")[0].call_id == call.call_id
        talk.send(
            "conversation.item.create",
            item={"type": "function_call_output", "call_id": call.call_id, "output": "y" * 90},
        )
        assert talk.ask().usage.input_tokens > first.usage.input_tokens + 90


def test_a_realtime_conversation_that_outgrows_the_context_forgets_its_start(api):
    with Talk.open(api, output_modalities=["text"]) as talk:
        replies = [talk.ask("x" * 150) for _ in range(4)]
        assert [(reply.status, reply.usage.input_tokens < 512) for reply in replies] == [("completed", True)] * 4
        assert "the context holds 512" in talk.ask("x" * 600).status_details.error.message


def test_a_long_message_that_just_fits_does_not_cost_the_rest_of_a_realtime_conversation(api):
    def tokens(*texts):
        with Talk.open(api, output_modalities=["text"], max_output_tokens=1) as talk:
            return [talk.ask(text).usage.input_tokens for text in texts]

    [empty] = tokens("x")
    _, long, after = tokens("a", "x" * (505 - empty), "b")
    assert (long, after) == (504, tokens("a", "b")[1])


def test_overload_is_a_429_and_spills_to_another_server(api, caller, cascade):
    with api.http.stream("POST", "/v1/audio/speech", json=BOOK):
        with pytest.raises(openai.RateLimitError) as refusal:
            api.speak()
        assert refusal.value.response.headers["retry-after"] == "1"
        with gateway(caller, cascade) as both:
            assert all(both.speak("Hi.") for _ in range(2))
    caller.wait_until_idle()


@pytest.mark.slow
def test_streams_are_spread_over_two_servers_and_killing_one_fails_only_its_own(cascade, tmp_path):
    text = {"input": "The road goes on and on. " * 40, "response_format": "pcm", "seed": 1}
    with calling_server(tmp_path) as doomed, gateway(doomed, cascade) as api:
        wait_for(lambda: api.metric("server_up") == 2)
        replies = [
            api.http.send(api.http.build_request("POST", "/v1/audio/speech", json=body), stream=True)
            for body in (BOOK, text)
        ]
        assert [api.metric("open_streams", server=server.url) for server in (doomed, cascade)] == [1, 1]
        doomed.process.kill()
        with pytest.raises(httpx.RemoteProtocolError):
            replies[0].read()
        assert all(api.speak("Hi.") for _ in range(4))
        assert len(replies[1].read()) == cascade.client.speak(text["input"], seed=1).result().audio.nbytes
        wait_for(lambda: api.metric("server_up") == 1)
        assert api.http.get("/health").status_code == 200


def test_a_death_in_mid_stream_breaks_the_connection_and_fails_health(api, caller):
    with (
        api.http.stream("POST", "/v1/audio/speech", json=BOOK | {"stream_format": "sse"}) as reply,
        connect(f"ws://127.0.0.1:{api.port}/v1/audio/speech/stream") as live,
    ):
        live.send(json.dumps({"type": "input.text", "text": "Hello there. And"}))
        live.recv(60)
        kill_stage(caller, "talker")
        lines = []
        with pytest.raises(httpx.RemoteProtocolError):
            lines.extend(filter(None, reply.iter_lines()))
        assert "talker" in json.loads(lines[-1][6:])["error"]["message"]
        assert json.loads(next(frame for frame in live if isinstance(frame, str)))["error"]["type"] == "server_error"
    assert api.http.get("/health").status_code == 503
    with pytest.raises(openai.InternalServerError, match="talker"):
        api.speak()
