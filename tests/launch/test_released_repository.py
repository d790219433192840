"""A repository that an earlier release built still loads, and each of its public models serves."""

import httpx
import numpy as np
import pytest

from omnitriton.client import SAMPLE_RATE, OmnitritonError
from omnitriton.launch.server import COMPLETE
from tests.support import files, servers

REPOSITORY = servers.ROOT / "tests/recorded/repository-1"


def test_a_repository_of_format_1_serves():
    with servers.triton(REPOSITORY, flags=[COMPLETE]) as server:
        client = server.client
        reply = client.chat("Hello", max_tokens=3).result()
        assert reply.text and len(reply.audio)
        spoken = client.speak("Good morning.", seed=0).result().audio
        assert np.array_equal(client.speak_live(["Good mor", "ning."], seed=0).result().audio, spoken)
        sound = files.wav(spoken, SAMPLE_RATE)
        assert "good morning" in client.transcribe(sound).result().text.lower()
        assert b"morning" in servers.infer(server, "transcribe_unary", audio=sound).as_numpy("text_output")[0]
        with pytest.raises(OmnitritonError, match=r"timestamps: .* build it again"):
            client.transcribe(sound, timestamps="word").result()
        for draw in (client.draw, client.film):
            with pytest.raises(OmnitritonError, match="has no image or video model"):
                draw("A fox").result()
        assert client.voices()
        assert servers.infer(server, "speech_unary", text_input="Hi").as_numpy("audio_output").any()
        metrics = f"http://127.0.0.1:{server.port + 2}/metrics"
        servers.wait_for(lambda: 'omnitriton_finished_total{model="chat"' in httpx.get(metrics).text)
