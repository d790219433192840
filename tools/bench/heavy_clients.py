"""Clients that ask as much of a gateway as its default limits allow, without end. Each has one address."""

import base64
import json
import os
import random
import string
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import count
from typing import Any

import httpx
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import ClientConnection, connect

from omnitriton.bench.recordings import recording

SENTENCE = "The road goes on and on, down from the door where it began. "
CHAT = "/v1/chat/completions"
ADDRESS = "127.0.0.2"  # the light client has 127.0.0.1
CONNECTIONS = 32

Started = Callable[[], None]  # called once the load is ready to send


def _post(url: str, route: str, request: Callable[[int], dict[str, Any]], status: int = 200) -> None:
    with httpx.Client(base_url=url, timeout=None, transport=httpx.HTTPTransport(local_address=ADDRESS)) as http:
        for number in count():
            with http.stream("POST", route, **request(number)) as response:
                if response.status_code != status:
                    raise SystemExit(f"{route} answered {response.status_code}: {response.read().decode()}")
                for _ in response.iter_raw():
                    pass


def _as_json(body: dict[str, Any]) -> Callable[[int], dict[str, Any]]:
    request = {"content": json.dumps(body).encode(), "headers": {"content-type": "application/json"}}
    return lambda _: request


def _flood(url: str, route: str, opening: dict[str, Any], events: list[dict[str, Any]], rounds: int) -> None:
    def discard(socket: ClientConnection) -> None:
        with suppress(ConnectionClosed):
            for _ in socket:
                pass

    frames = [json.dumps(event) for event in events]
    while True:
        socket = connect(url.replace("http", "ws", 1) + route, ping_timeout=None, source_address=(ADDRESS, 0))
        with socket, suppress(ConnectionClosed):
            reader = threading.Thread(target=discard, args=(socket,), daemon=True)
            reader.start()
            socket.send(json.dumps(opening))
            for frame in frames * rounds:
                socket.send(frame)
            reader.join()


def book(url: str, started: Started) -> None:
    request = _as_json({"input": SENTENCE * (8_000_000 // len(SENTENCE)), "response_format": "mp3"})
    started()
    _post(url, "/v1/audio/speech", request)


def hour_of_speech(url: str, started: Started) -> None:
    file = recording(3599, 16_000, random.Random(0))
    started()
    _post(url, "/v1/audio/transcriptions", lambda _: {"files": {"file": ("hour.wav", file)}})


def long_prompts(url: str, started: Started) -> None:
    def request(number: int) -> dict[str, Any]:
        content = f"{number} {random.random()} {SENTENCE * 250}"
        return {"json": {"messages": [{"role": "user", "content": content}], "max_tokens": 1}}

    started()
    _post(url, CHAT, request)


def endless_reply(url: str, started: Started) -> None:
    body = {"messages": [{"role": "user", "content": "Go on"}], "max_tokens": 3000, "ignore_eos": True}
    started()
    _post(url, CHAT, _as_json(body | {"stream": True, "logprobs": True, "top_logprobs": 20}))


def most_messages(url: str, started: Started) -> None:
    """They outgrow the context, which the server finds out only by tokenising them."""
    request = _as_json({"messages": [{"role": "user", "content": SENTENCE[:49]}] * 20_000})
    started()
    _post(url, CHAT, request, status=400)


def large_schemas(url: str, started: Started) -> None:
    def request(_: int) -> dict[str, Any]:
        names = ["".join(random.choices(string.ascii_lowercase, k=12)) for _ in range(400)]
        schema = {"type": "object", "properties": {name: {"type": "string"} for name in names}}
        shape = {"type": "json_schema", "json_schema": {"name": "form", "schema": schema}}
        return {"json": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "response_format": shape}}

    started()
    _post(url, CHAT, request)


def live_letters(url: str, started: Started) -> None:
    letters = [{"type": "input.text", "text": letter} for letter in SENTENCE]
    started()
    _flood(url, "/v1/audio/speech/stream", {"type": "session.config", "response_format": "pcm"}, letters, 50_000)


def tiny_turns(url: str, started: Started) -> None:
    session = {"type": "realtime", "audio": {"input": {"turn_detection": None, "transcription": {}}}}
    append = {"type": "input_audio_buffer.append", "audio": base64.b64encode(bytes(4800)).decode()}
    turn = [append, {"type": "input_audio_buffer.commit"}]
    started()
    _flood(url, "/v1/realtime", {"type": "session.update", "session": session}, turn, 1_000_000)


def _many(url: str, route: str, request: Callable[[int], dict[str, Any]]) -> None:
    pool = ThreadPoolExecutor(CONNECTIONS)
    ended, _ = wait([pool.submit(_post, url, route, request) for _ in range(CONNECTIONS)], return_when=FIRST_COMPLETED)
    print(ended.pop().exception())
    os._exit(1)  # the other threads never end


def many_speeches(url: str, started: Started) -> None:
    started()
    _many(url, "/v1/audio/speech", _as_json({"input": SENTENCE * 20, "response_format": "pcm"}))


def many_chats(url: str, started: Started) -> None:
    started()
    _many(
        url, CHAT, _as_json({"messages": [{"role": "user", "content": "Go on"}], "max_tokens": 64, "ignore_eos": True})
    )


def many_recordings(url: str, started: Started) -> None:
    started()
    _many(
        url, "/v1/audio/transcriptions", lambda _: {"files": {"file": ("a.wav", recording(5, 16_000, random.Random()))}}
    )


HEAVY = (
    *(book, hour_of_speech, long_prompts, endless_reply, most_messages, large_schemas, live_letters, tiny_turns),
    *(many_speeches, many_chats, many_recordings),
)
