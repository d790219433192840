"""Files through the real server: in a conversation's later turns, and too large for an envelope."""

import asyncio
import hashlib
import json

import numpy as np
import pytest

from omnitriton.client import AsyncClient, Client
from tests.families.test_qwen3_omni import part, user
from tests.support import files, servers
from tests.support.reference import greedy

PARAMETERS = greedy(4, 2)


def spoken_turn(pitch):
    return user(part("audio", files.wav((files.chirp(1, pitch=pitch) * 30_000).astype(np.int16))))


def encoded(server):
    return server.client.status()["stages"]["encoder"]["files_encoded"]


def whole(server, messages):
    """As a client that sends every file every time."""
    reply = servers.infer(server, "chat_unary", messages=messages, sampling_parameters=PARAMETERS)
    return reply.as_numpy("text_output")[0].decode()


def test_each_turn_sends_and_encodes_only_its_new_file(omni, monkeypatch):
    messages = []
    sizes = []
    send = omni.client._send_one
    monkeypatch.setattr(
        omni.client, "_send_one", lambda request, **more: sizes.append(len(request)) or send(request, **more)
    )
    for turn in range(3):
        messages.append(spoken_turn(310 + turn))
        before = encoded(omni)
        text = omni.client.chat(messages=messages, **PARAMETERS).result().text
        assert sizes[-1] < sizes[0] + 1000
        assert whole(omni, messages) == whole(omni, messages) == text
        assert encoded(omni) == before + 1
        messages.append({"role": "assistant", "content": text})
    assert len(sizes) == 3
    omni.wait_until_idle()


def test_a_file_that_the_server_lacks_is_sent_again(omni):
    """One was never sent. The other's request was refused before the encoder had read it."""
    unsent = [spoken_turn(320)]
    unread = [spoken_turn(321)]

    async def ask(messages):
        async with AsyncClient(omni.url) as client:
            client._references.shorten(messages)
            return (await client.chat(messages=messages, **PARAMETERS).result()).text

    with Client(omni.url) as client:
        with pytest.raises(Exception, match="voice: "):
            client.chat(messages=unread, voice="nobody").result()
        assert client.chat(messages=unread, **PARAMETERS).result().text == whole(omni, unread)
    assert asyncio.run(ask(unsent)) == whole(omni, unsent)
    omni.wait_until_idle()


def test_the_front_supplies_a_file_that_it_had_left_out(omni):
    messages = [spoken_turn(330)]
    before = encoded(omni)
    with pytest.raises(Exception, match="voice: "):
        servers.infer(omni, "chat_unary", messages=messages, voice="nobody")
    assert whole(omni, messages)
    assert encoded(omni) == before + 1


def test_a_digest_that_the_server_does_not_know_is_refused(omni):
    named = {"type": "image_url", "image_url": f"sha256:{hashlib.sha256(b'?').hexdigest()}"}
    with pytest.raises(Exception, match=r"messages\[0\]\.content\[0\]\.image_url: the server does not hold"):
        servers.infer(omni, "chat_unary", messages=json.dumps([user(named)]))


def test_a_large_file_arrives_whole(omni, reference):
    sound = files.chirp(40)
    expected = reference.run([user({"type": "audio"})], 4, 2, audio=[sound])
    assert omni.client.chat(audio=files.wav(sound), **PARAMETERS).result().text == expected.text
