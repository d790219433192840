"""The speech and voice routes, through the `openai` package."""

import base64
import io
import json
import wave
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import openai
import pytest
import soundfile
import websockets
from websockets.sync.client import connect

from omnitriton.media.audio import read_audio
from omnitriton.protocol.messages import Attachment
from tests.support import files
from tests.support.gateway_fixtures import data_url, samples
from tests.support.reference import assert_same_audio

TEXT = "Well, hello. It is a fine day."
LOW, HIGH = files.two_voices()
BRIEF = {"seed": 1, "sampling_parameters": {"talker": {"min_tokens": 6}}, "max_new_tokens": 6}


@pytest.fixture(scope="module")
def spoken(cascade):
    return cascade.client.speak(TEXT, seed=1).result().audio


def test_pcm_is_tritons_own_audio_and_comes_in_pieces(cascade_api, spoken):
    create = cascade_api.openai.audio.speech.with_streaming_response.create
    with create(
        model="gpt-4o-mini-tts", voice="ash", input=TEXT, response_format="pcm", extra_body={"seed": 1}
    ) as reply:
        pieces = list(reply.iter_bytes())
    assert len(pieces) > 1
    assert_same_audio(samples(b"".join(pieces)), spoken, 1)


@pytest.mark.parametrize("stream", [None, False])
@pytest.mark.parametrize(("kind", "padding"), [("wav", 0), ("flac", 0), ("opus", 0), ("mp3", 1700), ("aac", 2048)])
def test_every_format_is_one_file_of_the_right_length_and_sound(cascade_api, spoken, kind, padding, stream):
    data = cascade_api.speak(TEXT, response_format=kind, seed=1, stream=stream)
    heard = read_audio(Attachment("audio", data, kind), 24_000)
    assert 0 <= len(heard) - len(spoken) <= padding
    likeness = np.correlate(heard, spoken / np.linalg.norm(spoken.astype(float)), "valid").max() / np.linalg.norm(heard)
    assert likeness > 0.95
    assert data.count(b"RIFF") == (kind == "wav")


def test_a_file_that_is_not_streamed_has_its_length_and_finish_reason(cascade_api, spoken):
    for kind in ("flac", "wav"):
        body = {"input": TEXT, "seed": 1, "response_format": kind, "stream": False}
        reply = cascade_api.http.post("/v1/audio/speech", json=body)
        assert (soundfile.info(io.BytesIO(reply.content)).frames, reply.headers["x-finish-reason"]) == (
            len(spoken),
            "stop",
        )
    assert wave.open(io.BytesIO(reply.content)).getnframes() == len(spoken)  # noqa: SIM115


def test_mp3_files_joined_end_to_end_are_one_file_and_nothing_to_say_is_silence(cascade_api):
    parts = [cascade_api.speak(text, response_format=openai.omit, instructions=None) for text in ("One.", "...")]
    *each, both = (
        sum(frame.samples for frame in av.open(io.BytesIO(data)).decode()) for data in (*parts, b"".join(parts))
    )
    assert sum(each) == both
    assert np.array_equal(samples(cascade_api.speak("...")), np.zeros(4800))


def test_speed_and_sample_rate_change_the_length(cascade_api, spoken):
    assert len(samples(cascade_api.speak(TEXT, seed=1, speed=2))) == pytest.approx(len(spoken) / 2, rel=0.01)
    sound, rate = soundfile.read(io.BytesIO(cascade_api.speak(TEXT, response_format="wav", seed=1, sample_rate=8000)))
    assert (rate, len(sound)) == (8000, round(len(spoken) / 3))


@pytest.mark.parametrize("asking", [{"stream_format": "sse"}, {"stream": True}])
def test_events_carry_the_same_audio_and_show_a_cut(cloning_api, asking):
    cut = cloning_api.metric("finished_total", front="speech", reason="length")
    *deltas, done = (json.loads(line[6:]) for line in cloning_api.speak(**BRIEF, **asking).split(b"\n\n") if line)
    assert_same_audio(
        np.concatenate([samples(delta["audio"]) for delta in deltas]), samples(cloning_api.speak(**BRIEF)), 1
    )
    assert (done["type"], done["finish_reason"], done["usage"]["output_tokens"]) == ("speech.audio.done", "length", 6)
    assert cloning_api.metric("finished_total", front="speech", reason="length") == cut + 2


@pytest.mark.parametrize("frames", [1, 2, 3, 4, 9])
def test_no_length_loses_or_repeats_its_last_chunk(cloning_api, frames):
    exactly = {"seed": 1, "sampling_parameters": {"talker": {"min_tokens": frames}}, "max_new_tokens": frames}
    assert len(samples(cloning_api.speak(**exactly, sample_rate=16_000))) == frames * 1280


def test_a_batch_reports_each_item(cascade_api, spoken):
    items = [{"input": TEXT}, {"input": "Hi.", "voice": "bob"}, {}, {"input": TEXT, "response_format": "pcm"}]
    reply = cascade_api.http.post("/v1/audio/speech/batch", json={"items": items, "seed": 1}).json()
    wav, unknown, empty, pcm = reply["results"]
    assert (reply["succeeded"], reply["failed"], unknown["error"][:6], empty["error"][:6]) == (2, 2, "voice:", "input:")
    assert_same_audio(soundfile.read(io.BytesIO(base64.b64decode(wav["audio_data"])), dtype="int16")[0], spoken)
    assert_same_audio(samples(pcm["audio_data"]), spoken)


def test_each_field_changes_the_speech_and_callers_with_one_request_id_each_hear_their_own(cloning_api):
    low = {"ref_audio": data_url(LOW), "task_type": "Base"}
    asks = [{}, {"seed": 2}, {"language": "English"}, low, low | {"ref_text": "Hm."}, {"ref_audio": data_url(HIGH)}]

    def speak(more):
        body = {"input": "Good day.", "response_format": "pcm"} | BRIEF | more
        return (
            cloning_api.http.post("/v1/audio/speech", json=body, headers={"X-Request-Id": "same"})
            .raise_for_status()
            .content
        )

    alone = [speak(more) for more in asks]
    assert len(set(alone)) == len(asks)
    with ThreadPoolExecutor(len(asks)) as pool:
        for together, expected in zip(pool.map(speak, asks), alone, strict=True):
            assert_same_audio(samples(together), samples(expected), 1)
    harmless = [{"ref_text": ""}, {"ref_text": None, "language": "Auto"}, {"voice": "nobody at all"}]
    for more in [*harmless, {"ref_text": "Hm.", "x_vector_only_mode": True}]:
        assert_same_audio(samples(speak(low | more)), samples(alone[3]), 1)


def test_voices_are_added_replaced_listed_and_removed(cloning_api):
    for clip in (LOW, HIGH):
        form = {"name": "Zoë Web", "consent": "yes", "ref_text": "Hm."}
        assert cloning_api.http.post("/v1/audio/voices", data=form, files={"audio_sample": clip}).json()["success"]
        expected = samples(cloning_api.speak(ref_audio=data_url(clip), ref_text="Hm.", **BRIEF))
        assert_same_audio(samples(cloning_api.speak(voice={"id": "zoë web"}, **BRIEF)), expected, 1)
    assert_same_audio(samples(cloning_api.speak(speaker="Zoë Web", **BRIEF)), expected, 1)
    assert {"id": "zoë web", "name": "zoë web", "kind": "cloned"} in cloning_api.http.get("/v1/audio/voices").json()[
        "voices"
    ]
    assert [cloning_api.http.delete("/v1/audio/voices/Zoë Web").status_code for _ in range(2)] == [200, 404]
    refused = cloning_api.http.post("/v1/audio/voices", data=form, files={"audio_sample": b"\xffnot sound"})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "audio_sample")


def test_models_are_listed(cascade_api):
    [model] = cascade_api.openai.models.list().data
    assert cascade_api.openai.models.retrieve(model.id).id == model.id == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert cascade_api.http.get("/v1/audio/models").json() == {"models": [{"id": model.id}]}
    with pytest.raises(openai.NotFoundError, match=model.id):
        cascade_api.openai.models.retrieve("other")


def test_live_text_is_spoken_before_it_ends_and_twice_on_one_socket(cascade, cascade_api, spoken):
    with connect(f"ws://127.0.0.1:{cascade_api.port}/v1/audio/speech/stream") as socket:
        socket.send(json.dumps({"type": "session.config", "response_format": "pcm", "seed": 1, "stream_audio": True}))
        for _ in range(2):
            for text in (TEXT[:3], TEXT[3:18]):
                socket.send(json.dumps({"type": "input.text", "text": text}))
            assert json.loads(socket.recv(60))["type"] == "audio.start"
            socket.send(json.dumps({"type": "input.text", "text": TEXT[18:]}))
            socket.send(json.dumps({"type": "input.done"}))
            pcm = b""
            while isinstance(frame := socket.recv(60), bytes):
                pcm += frame
            assert_same_audio(samples(pcm), spoken, 1)
            assert (json.loads(frame)["total_bytes"], json.loads(socket.recv(60))["type"]) == (len(pcm), "session.done")
        socket.send(json.dumps({"type": "input.text", "text": "And one that never ends. "}))
        socket.send(json.dumps({"type": "input.text", "text": 7}))
        assert (
            "expected input.text" in json.loads(next(each for each in socket if "error" in str(each)[:20]))["message"]
        )
        with pytest.raises(websockets.ConnectionClosedError):
            socket.recv(60)
    cascade.wait_until_idle()


@pytest.mark.slow
def test_an_audiobook_piece_with_no_punctuation_is_spoken_to_its_last_word(cascade_api):
    text = "and the long road went on over the hill " * 44 + "until it came to the purple elephant"
    ending = files.wav(samples(cascade_api.speak(text))[-96_000:], 24_000)
    assert (
        "purple elephant" in cascade_api.openai.audio.transcriptions.create(model="whisper-1", file=ending).text.lower()
    )
