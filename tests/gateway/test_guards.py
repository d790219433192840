"""What one client, or one stopped server, can cost the gateway."""

import asyncio
import gc
import json
import signal
import socket
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import SimpleNamespace

import httpx
import openai
import pytest
import uvicorn
from websockets.sync.client import connect

from omnitriton.gateway import load_balancer
from omnitriton.sdk import AsyncClient
from tests.support.gateway_fixtures import ENDLESS, TOOL, Talk, gateway
from tests.support.servers import built, wait_for

HI = [{"role": "user", "content": "Hi"}]
ENDLESS_SPEECH = {"input": "Go on.", "response_format": "pcm", "sampling_parameters": {"talker": ENDLESS["talker"]}}
OVER = 1025


def test_900_000_messages_are_refused_before_they_are_parsed(omni_api):
    body = b'{"messages": [' + b",".join([b'{"role":"user","content":""}'] * 900_000) + b"]}"
    tracemalloc.start()
    reply = omni_api.http.post("/v1/chat/completions", content=body, headers={"content-type": "application/json"})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (reply.status_code, "over 500000 values" in reply.json()["error"]["message"]) == (400, True)
    assert peak < 4 * len(body)


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("chat/completions", {"messages": HI * 20_001}, "messages"),
        ("chat/completions", {"messages": HI, "tools": [{"function": TOOL}] * OVER}, "tools"),
        ("chat/completions", {"messages": HI, "modalities": ["text"] * OVER}, "modalities"),
        ("chat/completions", {"messages": HI} | dict.fromkeys(map(str, range(OVER)), 1), None),
        ("responses", {"input": HI * 10_001}, "input"),
        ("responses", {"input": "a", "tools": [TOOL] * OVER}, "tools"),
        ("responses", {"input": "a", "metadata": dict.fromkeys(map(str, range(OVER)), "a")}, "metadata"),
        ("audio/speech", {"input": "a", "speaker_embedding": [0] * 20_000}, "speaker_embedding"),
        ("audio/transcriptions", {"file": "a", "keywords": ["a"] * OVER}, "keywords"),
        ("images/edits", {"prompt": "a", "images": ["a"] * OVER}, "images"),
        ("realtime/client_secrets", {"session": {"tools": [TOOL] * OVER}}, "tools"),
    ],
)
def test_a_count_over_its_limit_is_a_400_that_gives_the_limit(omni_api, route, body, param):
    reply = omni_api.http.post(f"/v1/{route}", json=body)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"], "entries, and the limit is" in error["message"]) == (400, param, True)


def test_forms_and_realtime_events_are_counted_too(omni_api):
    for files in ({"file": b"a"}, None):
        reply = omni_api.http.post("/v1/audio/transcriptions", data={"keywords[]": ["a"] * OVER}, files=files)
        assert (reply.status_code, "1024" in reply.text) == (400, True), reply.text
    values = json.dumps({"a": [0] * 500_001})
    reply = omni_api.http.post("/v1/images/edits", data={"prompt": "a", "sampling_parameters": values})
    assert "over 500000 values" in reply.json()["error"]["message"]
    item = {"type": "message", "role": "user", "content": []}
    with Talk.open(omni_api, output_modalities=["text"], max_output_tokens=1) as talk:
        for count, limit in ((1001, "at most 1000"), (200_000, "over 500000 values")):
            talk.connection.send_raw(json.dumps({"type": "response.create", "response": {"input": [item] * count}}))
            assert limit in talk.next().error.message
        assert talk.ask("Hi").usage.output_tokens == 1


def test_a_long_conversation_is_limited_only_by_the_context(omni_api):
    with pytest.raises(openai.BadRequestError) as refusal:
        omni_api.chat(messages=HI * 2000)
    assert refusal.value.code == "context_length_exceeded"


def test_a_whole_reply_over_the_limit_is_refused_and_its_work_stops(omni):
    endless_text = {"sampling_parameters": {"ignore_eos": True}, "top_logprobs": 20}
    four_frames = {"max_new_tokens": 4, "sampling_parameters": {"talker": {"min_tokens": 4}}}
    asked = {
        "audio/speech": four_frames | {"stream": False, "input": "Go on. " * 200},
        "chat/completions": {"messages": HI, "modalities": ["text", "audio"], "sampling_parameters": ENDLESS},
        "responses": {"input": "Hi", **endless_text},
    }
    with gateway(omni, max_body_bytes=10_000) as api:
        for route, body in asked.items():
            reply = api.http.post(f"/v1/{route}", json=body)
            assert (reply.status_code, reply.json()["error"]["code"]) == (413, "reply_too_large"), route
        omni.wait_until_idle()
        assert (api.metric("finished_total", reason="cancelled"), api.metric("open_streams")) == (3, 0)
        two_frames = {"input": "Hi.", "max_new_tokens": 2, "sampling_parameters": {"talker": {"min_tokens": 2}}}
        batch = api.http.post("/v1/audio/speech/batch", json={"items": [two_frames] * 2}).json()
        assert (batch["succeeded"], "too large" in str(batch["results"])) == (1, True)


def test_a_plain_stream_that_was_cut_breaks_if_its_client_asks(omni_api):
    cut = {"input": "Hi.", "response_format": "pcm", "seed": 1, "max_new_tokens": 3}
    cut["sampling_parameters"] = {"talker": {"min_tokens": 3}}
    received = []
    with (
        omni_api.http.stream("POST", "/v1/audio/speech", json=cut | {"break_on_cut": True}) as reply,
        pytest.raises(httpx.RemoteProtocolError),
    ):
        received.extend(reply.iter_bytes())
    assert len(b"".join(received)) == len(omni_api.http.post("/v1/audio/speech", json=cut).content) > 0


def test_a_plain_stream_that_was_not_cut_does_not_break(cascade_api):
    assert cascade_api.speak("Hi.", break_on_cut=True)


@contextmanager
def slow_listener(api):
    """A live-text socket with little room for what it has not read."""
    with socket.socket() as raw:
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        raw.connect(("127.0.0.1", api.port))
        with connect(f"ws://127.0.0.1:{api.port}/v1/audio/speech/stream", sock=raw, max_queue=1) as live:
            yield live


def say(live, frames):
    talker = {"ignore_eos": True, "max_tokens": frames}
    live.send(json.dumps({"type": "session.config", "sampling_parameters": {"talker": talker}}))
    live.send(json.dumps({"type": "input.text", "text": "Go on."}))
    live.send(json.dumps({"type": "input.done"}))
    assert json.loads(live.recv(60))["type"] == "audio.start"


def test_live_text_plays_on_for_a_listener_whose_pongs_are_late(omni, monkeypatch):
    monkeypatch.setattr(uvicorn, "Config", partial(uvicorn.Config, ws_ping_interval=0.1, ws_ping_timeout=0.1))
    with gateway(omni, send_buffer=4096) as api, slow_listener(api) as live:
        for _ in range(2):
            say(live, 10)
            time.sleep(0.7)
            assert any("session.done" in frame for frame in live if isinstance(frame, str))


def test_live_work_stops_when_a_listener_that_is_behind_goes(omni, request):
    gc.disable()  # it must not be what ends the stream
    request.addfinalizer(gc.enable)
    with gateway(omni, send_buffer=4096) as api, slow_listener(api) as live:
        steps = omni.client.status()["stages"]["talker"]["steps"]
        say(live, 100_000)
        wait_for(lambda: omni.client.status()["stages"]["talker"]["steps"] > steps + 50)
        live.close_socket()
        wait_for(lambda: not api.app.state.triton.streams, seconds=20)  # which is what stopping waits for
        omni.wait_until_idle()


@contextmanager
def relay(server):
    """Passes connections on to the server while `flowing` is set, and otherwise leaves them open and silent."""
    flowing = threading.Event()
    flowing.set()

    def copy(source, sink):
        with suppress(OSError):
            while (data := source.recv(65536)) and flowing.wait():
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            while True:
                near = sockets.enter_context(listener.accept()[0])
                far = sockets.enter_context(socket.create_connection(("127.0.0.1", server.port + 1)))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=copy, args=ends, daemon=True).start()

    with ExitStack() as sockets, socket.create_server(("127.0.0.1", 0)) as listener:
        sockets.callback(flowing.set)
        threading.Thread(target=accept, daemon=True).start()
        yield SimpleNamespace(url=f"127.0.0.1:{listener.getsockname()[1]}", flowing=flowing)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(load_balancer, "POLL_EVERY", 0.1)
    monkeypatch.setattr(load_balancer, "SLOW_PROBE", 0.1)
    monkeypatch.setattr(load_balancer, "PROBE_TIMEOUT", 1.5)


def test_requests_move_on_from_a_server_that_has_gone_silent(omni, impatient):
    with relay(omni) as silent, gateway(silent, omni) as api, ThreadPoolExecutor(4) as pool:
        wait_for(lambda: api.metric("server_up") == 2)
        silent.flowing.clear()
        replies = [pool.submit(api.speak, max_new_tokens=3) for _ in range(4)]
        wait_for(lambda: api.metric("open_streams", server=silent.url))
        assert all(reply.result() for reply in replies)
        silent.flowing.set()
        wait_for(lambda: api.metric("server_up") == 2)


def test_a_status_that_is_only_slow_costs_no_stream(omni, impatient, monkeypatch):
    with gateway(omni) as api, api.http.stream("POST", "/v1/audio/speech", json=ENDLESS_SPEECH) as reply:
        monkeypatch.setattr(AsyncClient, "status", lambda _: asyncio.sleep(60))
        wait_for(lambda: api.http.get("/health").status_code == 503)
        assert (api.metric("open_streams"), reply.status_code) == (1, 200)
    omni.wait_until_idle()


@pytest.mark.slow
def test_requests_to_a_stopped_triton_fail_and_it_serves_again_once_continued(tiny, tmp_path):
    with built(tmp_path, tiny) as server, gateway(server) as api, ThreadPoolExecutor(2) as pool:
        with api.http.stream("POST", "/v1/audio/speech", json=ENDLESS_SPEECH) as begun:
            server.process.send_signal(signal.SIGSTOP)
            try:
                waiting = [pool.submit(api.chat), pool.submit(api.openai.get, "/audio/voices", cast_to=object)]
                with pytest.raises(httpx.RemoteProtocolError):
                    begun.read()
                for request in (*(each.result for each in waiting), api.speak):
                    with pytest.raises(openai.InternalServerError, match=r"503.*has stopped answering"):
                        request()
                assert api.http.get("/health").status_code == 503
            finally:
                server.process.send_signal(signal.SIGCONT)
        wait_for(lambda: api.http.get("/health").status_code == 200)
        assert api.speak(max_new_tokens=3)
        server.wait_until_idle()
