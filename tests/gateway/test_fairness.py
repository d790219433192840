"""What keeps one client from crowding out the others."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
from websockets.sync.client import connect

from omnitriton.gateway import client_slots, websockets
from omnitriton.sdk import wire
from tests.support.gateway_fixtures import ENDLESS, gateway
from tests.support.servers import wait_for

ROUTE = "/v1/audio/speech"
SHORT = {"input": "Hi", "response_format": "pcm", "max_new_tokens": 2}
LONG = {"input": "Go on.", "response_format": "pcm", "sampling_parameters": {"talker": ENDLESS["talker"]}}


def test_a_client_over_its_streams_waits_then_is_refused_and_another_goes_ahead(omni, monkeypatch):
    monkeypatch.setattr(client_slots, "MOST_WAITING", 1)
    with gateway(omni, max_streams_per_client=1) as api, ThreadPoolExecutor(1) as pool:
        clients = api.app.state.triton._slots._clients
        with api.http.stream("POST", ROUTE, json=LONG):
            with pytest.raises(httpx.ReadTimeout):  # one that gives up leaves its place in the queue
                api.http.post(ROUTE, json=SHORT, timeout=0.5)
            wait_for(lambda: clients["127.0.0.1"].streams == 1)
            waiting = pool.submit(api.http.post, ROUTE, json=SHORT)
            wait_for(lambda: clients["127.0.0.1"].streams == 2)
            refused = api.http.post(ROUTE, json=SHORT)
            assert (refused.status_code, "--max-streams-per-client" in refused.text) == (429, True)
            with httpx.Client(transport=httpx.HTTPTransport(local_address="127.0.0.2"), timeout=60) as other:
                assert other.post(api.url + ROUTE, json=SHORT).is_success
            assert not waiting.done()
        assert waiting.result().is_success
        wait_for(lambda: not clients)
    omni.wait_until_idle()


def test_a_short_speech_ends_while_another_clients_many_are_still_far_from_done(cascade_api, cascade):
    text = "The road goes on and on, down from the door where it began. " * 8

    def heavy(_):
        with cascade_api.http.stream("POST", ROUTE, json={"input": text, "response_format": "pcm"}) as response:
            for chunk in response.iter_raw():
                heard.append(len(chunk))
                if done.is_set():
                    return

    heard = []
    done = threading.Event()
    light = {"input": "Your table by the window is ready, and the others have come.", "response_format": "pcm"}
    other = httpx.Client(transport=httpx.HTTPTransport(local_address="127.0.0.2"), timeout=120)
    with ThreadPoolExecutor(32) as pool, other:
        pool.map(heavy, range(32))
        wait_for(lambda: cascade.client.status()["stages"]["code2wav"]["streams"] == 32)
        before = sum(heard)
        own = len(other.post(cascade_api.url + ROUTE, json=light).content)
        meanwhile = sum(heard) - before
        done.set()
    assert meanwhile < 5 * own  # with equal turns, the others would have had about 15 times as much
    cascade.wait_until_idle()


def test_text_that_comes_by_the_letter_reaches_triton_in_a_few_pieces_and_sounds_the_same(cascade_api, monkeypatch):
    def speak(texts):
        with connect(f"ws://127.0.0.1:{cascade_api.port}{ROUTE}/stream") as socket:
            socket.send(json.dumps({"type": "session.config", "response_format": "pcm", "seed": 1}))
            for text in texts:
                socket.send(json.dumps({"type": "input.text", "text": text}))
            socket.send(json.dumps({"type": "session.close"}))
            return sum(len(frame) for frame in socket if isinstance(frame, bytes))

    text = "Good day" + " " * 500 + "to you."
    whole = speak([text])
    sent = []
    request = wire.request
    monkeypatch.setattr(wire, "request", lambda model, inputs: sent.append(inputs) or request(model, inputs))
    assert speak(text) == whole
    pieces = [inputs["text_input"] for inputs in sent if "text_input" in inputs]
    assert "".join(pieces) == text
    assert len(pieces) < len(text) / 2


@pytest.mark.parametrize(("every", "seconds"), [(0, 4.5), (0.02, 200)], ids=["flood", "microphone"])
def test_a_flood_of_frames_is_read_at_a_bounded_rate_and_a_microphone_never_waits(monkeypatch, every, seconds):
    clock = SimpleNamespace(now=0.0)
    messages = iter([{"type": "websocket.receive", "text": "{}"}] * 10_000 + [{"type": "websocket.disconnect"}])

    async def sleep(delay):
        clock.now += delay

    async def receive():
        await sleep(every)
        return next(messages)

    async def read():
        return len([frame async for frame in websockets.frames(SimpleNamespace(receive=receive))])

    loop = SimpleNamespace(time=lambda: clock.now)
    monkeypatch.setattr(websockets, "asyncio", SimpleNamespace(sleep=sleep, get_running_loop=lambda: loop))
    assert asyncio.run(read()) == 10_000
    assert clock.now == pytest.approx(seconds, abs=0.1)
