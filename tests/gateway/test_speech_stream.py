"""Closing the speech WebSocket as vLLM-Omni's clients do."""

import json

import pytest
from websockets.sync.client import connect

CONFIG = {"type": "session.config", "response_format": "pcm", "seed": 1}
TEXT = {"type": "input.text", "text": "Good day."}
DONE = {"type": "input.done"}
CLOSE = {"type": "session.close"}


@pytest.mark.parametrize(
    ("events", "utterances"),
    [([CLOSE], 0), ([TEXT, DONE, CLOSE], 1), ([TEXT, DONE, TEXT, CLOSE, TEXT, DONE], 2)],
)
def test_all_text_before_session_close_is_spoken_and_the_socket_closes_cleanly(
    cascade, cascade_api, events, utterances
):
    with connect(f"ws://127.0.0.1:{cascade_api.port}/v1/audio/speech/stream") as socket:
        for event in (CONFIG, *events):
            socket.send(json.dumps(event))
        frames = list(socket)
        assert socket.close_code == 1000
    replies = [json.loads(frame) for frame in frames if isinstance(frame, str)]
    assert [(reply["type"], reply["utterance_index"]) for reply in replies] == [
        (kind, index) for index in range(utterances) for kind in ("audio.start", "audio.done", "session.done")
    ]
    sizes = [reply["total_bytes"] for reply in replies if reply["type"] == "audio.done"]
    assert all(sizes) and sum(sizes) == sum(len(frame) for frame in frames if isinstance(frame, bytes))
    cascade.wait_until_idle()
