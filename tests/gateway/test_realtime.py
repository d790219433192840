"""`/v1/realtime`, through the `openai` package. Every event is validated against its types."""

import base64
import io

import numpy as np
import pytest
import soundfile
import soxr

from omnitriton.gateway.realtime.config import Detection, Format
from omnitriton.gateway.realtime.vad import Listener, Started, Stopped
from tests.support import files
from tests.support.chains import spoken
from tests.support.gateway_fixtures import ENDLESS, Talk, data_url
from tests.support.reference import assert_same_audio

SECOND = np.zeros(24_000, np.int16)
BRIEF = {"seed": 1, "ignore_eos": True, "max_tokens": 6, "talker": {"min_tokens": 5, "max_tokens": 5}}
MANUAL = {"input": {"turn_detection": None}}


@pytest.fixture(scope="module")
def question():
    return np.concatenate([SECOND, *spoken("What is the capital of France?"), SECOND])


def test_a_spoken_turn_is_detected_transcribed_and_answered_aloud(cascade_api, question):
    listening = {"transcription": {"model": "gpt-4o-mini-transcribe"}, "turn_detection": {"type": "semantic_vad"}}
    with Talk.open(cascade_api, audio={"input": listening, "output": {"voice": "marin"}}, max_output_tokens=12) as talk:
        talk.say(question.tobytes(), 4800)
        reply = talk.until("response.done").response
        started = talk.of("input_audio_buffer.speech_started")
        heard = (talk.of(name := "conversation.item.input_audio_transcription.completed") or [talk.until(name)])[0]
    assert ("capital of France" in heard.transcript, [each.item_id for each in started]) == (True, [heard.item_id])
    assert talk.events[1].session.audio.input.transcription.to_dict() == listening["transcription"]  # as Pipecat needs
    assert 600 < started[0].audio_start_ms < 1000
    assert "Paris" in reply.output[0].content[0].transcript
    assert reply.output[0].content[0].transcript == "".join(
        each.delta for each in talk.of("response.output_audio_transcript.delta")
    )
    assert len(talk.audio()) > 24_000


def test_turns_do_not_depend_on_how_the_audio_was_divided_and_noise_is_not_one(question):
    def heard(pcm, size, **detection):
        listener = Listener(Format())
        return [
            event
            for at in range(0, len(pcm), size)
            for event in listener.add(pcm[at : at + size], Detection(**detection))
        ]

    twice = question.tobytes() * 2
    assert [type(event) for event in heard(twice, len(twice))] == [Started, Stopped] * 2
    assert heard(twice, len(twice)) == heard(twice, 961) == heard(twice, 4800)
    assert [type(event) for event in heard(twice, 4800, silence_duration_ms=3000)] == [Started]
    assert not heard(np.random.default_rng(0).normal(0, 3000, 48_000).astype(np.int16).tobytes(), 4800)


def test_speaking_interrupts_and_truncating_shortens_what_the_model_remembers(omni, omni_api, question):
    with Talk.open(
        omni_api, sampling_parameters=ENDLESS, audio={"input": {"turn_detection": {"create_response": False}}}
    ) as talk:
        talk.write("Go on.")
        talk.send("response.create", response={"metadata": {"client_event_id": "mine"}})
        assert talk.until("response.created").response.metadata == {"client_event_id": "mine"}
        talk.send("response.create", event_id="again")
        error = talk.until("error").error
        assert (error.code, error.event_id) == ("conversation_already_has_active_response", "again")
        while len(talk.audio()) < 24_000 or len(talk.of("response.output_audio_transcript.delta")) < 40:
            talk.next()
        talk.say(question.tobytes())
        reply = talk.until("response.done").response
        assert (reply.status, reply.status_details.reason, reply.output[0].status) == (
            "cancelled",
            "turn_detected",
            "incomplete",
        )
        talk.send("conversation.item.delete", item_id=talk.until("input_audio_buffer.committed").item_id)
        omni.wait_until_idle()
        count = {"sampling_parameters": {"max_tokens": 1}, "output_modalities": ["text"], "conversation": "none"}
        before = talk.ask(**count).usage.input_tokens
        item = reply.output[0].id
        for asked, kept in ((10**6, round(len(talk.audio()) / 24)), (800, 800)):
            talk.send("conversation.item.truncate", item_id=item, content_index=0, audio_end_ms=asked)
            assert talk.until("conversation.item.truncated").audio_end_ms == kept
        talk.send("conversation.item.retrieve", item_id=item)
        words = talk.until("conversation.item.retrieved").item.content[0].transcript
        assert (0 < len(words) <= 12, reply.output[0].content[0].transcript.startswith(words)) == (True, True)
        assert talk.ask(**count).usage.input_tokens < before - 20


def test_cancelling_or_hanging_up_stops_the_work(omni, omni_api):
    with Talk.open(omni_api, sampling_parameters=ENDLESS) as talk:
        talk.write("Go on.")
        for _ in range(2):
            talk.send("response.create")
            talk.until("response.output_audio.delta")
            if not talk.of("response.done"):
                talk.send("response.cancel")
                assert talk.until("response.done").response.status_details.reason == "client_cancelled"
    omni.wait_until_idle()


def test_a_committed_turn_and_a_picture_reach_the_model_as_they_do_in_a_chat(omni, omni_api):
    sound = (files.chirp(1, 24_000) * 32767).astype(np.int16)
    picture = files.picture(files.pixels(0))
    with Talk.open(omni_api, audio=MANUAL, sampling_parameters=BRIEF, instructions="Be brief.") as talk:
        talk.say(bytes(9600))
        talk.send("input_audio_buffer.clear")
        talk.say(sound.tobytes(), 1001)
        talk.send("input_audio_buffer.commit")
        item = {"type": "message", "role": "user", "content": [{"type": "input_image", "image_url": data_url(picture)}]}
        talk.send("conversation.item.create", item=item, previous_item_id="root")
        reply = talk.ask()
    turns = [
        [{"type": f"{kind}_url", f"{kind}_url": data_url(file)}]
        for kind, file in (("image", picture), ("audio", files.wav(sound, 24_000)))
    ]
    messages = [{"role": "system", "content": "Be brief."}, *({"role": "user", "content": parts} for parts in turns)]
    expected = omni.client.chat(messages=messages, **BRIEF).result()
    assert (reply.output[0].content[0].transcript, reply.status) == (expected.text, "incomplete")
    assert_same_audio(talk.audio(), expected.audio, 1)


def test_telephone_audio_in_and_out(omni_api, question):
    soundfile.write(call := io.BytesIO(), soxr.resample(question, 24_000, 8000), 8000, "ULAW", format="RAW")
    phone = {"format": {"type": "audio/pcmu"}}
    with Talk.open(omni_api, audio={"input": phone, "output": phone}, sampling_parameters=BRIEF) as talk:
        talk.say(call.getvalue(), 160)
        talk.until("response.done")
    assert 600 < talk.of("input_audio_buffer.speech_started")[0].audio_start_ms < 1000
    assert (
        sum(len(base64.b64decode(each.delta)) for each in talk.of("response.output_audio.delta"))
        == (5 * 1920 - 555) / 3
    )


def test_a_bad_event_is_an_error_that_names_the_field_and_the_session_goes_on(omni_api):
    with Talk.open(omni_api, sampling_parameters=BRIEF) as talk:
        for kind, fields, named in [
            ("dance", {}, "type"),
            ("session.update", {"session": {"audio": {"output": {"speed": 9}}}}, "audio.output.speed"),
            ("input_audio_buffer.append", {"audio": "*"}, "audio"),
            ("input_audio_buffer.commit", {}, "input_audio_buffer_commit_empty"),
            ("conversation.item.create", {"item": {"type": "message"}}, "item"),
            ("conversation.item.delete", {"item_id": "none"}, "item_id"),
            ("response.cancel", {}, "response_cancel_not_active"),
        ]:
            talk.send(kind, **fields)
            error = talk.until("error").error
            assert (error.param or error.code) == named
        assert "no voice 'bob'" in talk.ask("Hi", audio={"output": {"voice": "bob"}}).status_details.error.message
        assert talk.ask().usage.output_tokens == 6
