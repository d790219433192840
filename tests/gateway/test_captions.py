"""Realtime sessions of type `transcription`. Every event is validated against the `openai` package's types."""

import base64
import tracemalloc

import jiwer
import numpy as np
import pytest
import soundfile
import soxr
from openai.types.beta.realtime import TranscriptionSessionUpdatedEvent

from omnitriton.gateway import transcripts
from omnitriton.gateway.errors import ApiError
from omnitriton.gateway.realtime.config import Detection, Format
from omnitriton.gateway.realtime.vad import CaptionListener, Cut, Started, Stopped
from tests.support.gateway_fixtures import SENTENCES, Talk, plain_words

DELTA = "conversation.item.input_audio_transcription.delta"
COMPLETED = "conversation.item.input_audio_transcription.completed"
FAILED = "conversation.item.input_audio_transcription.failed"
SECOND = np.zeros(24_000, np.int16)


def captions(api, **settings):
    settings = {"transcription": {"language": "en"}} | settings
    return Talk.open(api, {"intent": "transcription"}, type="transcription", audio={"input": settings})


@pytest.fixture(scope="module")
def breathless(sentences):
    """Both sentences, with no pause around either."""
    loud = [np.flatnonzero(np.abs(samples) > 500) for samples in sentences]
    return np.concatenate([samples[at[0] : at[-1]] for samples, at in zip(sentences, loud, strict=True)])


def test_turns_are_captioned_in_order_and_never_answered(cascade_api, sentences):
    with captions(cascade_api, transcription={"languages": ["en-GB", "de"]}) as talk:
        talk.say(np.concatenate([SECOND, sentences[0], SECOND, sentences[1], SECOND]).tobytes(), 4800)
        done = [talk.until(COMPLETED) for _ in SENTENCES]
        talk.send("response.create")
        assert talk.until("error").error.param == "type"
    assert talk.events[0].session.type == "transcription"
    assert [plain_words(each.transcript) for each in done] == [plain_words(text) for text in SENTENCES]
    ids = [each.item_id for each in done]
    assert [each.item_id for each in talk.of("input_audio_buffer.speech_started")] == ids
    assert [each.previous_item_id for each in talk.of("input_audio_buffer.committed")] == [None, ids[0]]
    for each in done:
        assert "".join(delta.delta for delta in talk.of(DELTA) if delta.item_id == each.item_id) == each.transcript
        assert each.languages[0].code == "en"
    assert not talk.of("response.created")


def test_one_commit_is_one_item_whose_words_begin_before_it(cascade_api, breathless):
    with captions(cascade_api, turn_detection=None) as talk:
        talk.say(breathless.tobytes())
        first = talk.until(DELTA)
        talk.send("input_audio_buffer.commit")
        done = talk.until(COMPLETED)
        talk.send("input_audio_buffer.commit")
        assert talk.until("error").error.code == "input_audio_buffer_commit_empty"
    assert (done.item_id, done.transcript) == (first.item_id, "".join(each.delta for each in talk.of(DELTA)))
    assert jiwer.wer(" ".join(plain_words(" ".join(SENTENCES))), " ".join(plain_words(done.transcript))) < 0.1
    assert not talk.of("input_audio_buffer.speech_started")


@pytest.mark.slow
def test_a_speaker_who_never_pauses_is_captioned_in_several_items(cascade_api, breathless):
    with captions(cascade_api) as talk:
        talk.say(np.tile(breathless, 5).tobytes(), 4800)
        first = talk.until(COMPLETED)
        assert not talk.of("input_audio_buffer.speech_stopped")
        talk.say(SECOND.tobytes())
        heard = f"{first.transcript} {talk.until(COMPLETED).transcript}"
    assert jiwer.wer(" ".join(plain_words(" ".join(SENTENCES * 5))), " ".join(plain_words(heard))) < 0.1


def test_pieces_last_a_few_seconds_lose_nothing_and_do_not_depend_on_how_the_audio_came(breathless):
    def heard(size):
        listener = CaptionListener(Format(), drops_silence=False)
        return [each for at in range(0, len(pcm), size) for each in listener.add(pcm[at : at + size], Detection())]

    pcm = np.concatenate([np.tile(breathless, 3), SECOND]).tobytes()
    started, *cuts, stopped = boundaries = heard(len(pcm))
    assert (type(started), {type(cut) for cut in cuts}, type(stopped)) == (Started, {Cut}, Stopped)
    assert all(4 <= len(cut.pcm) / 48_000 <= 8 for cut in cuts)
    assert b"".join(each.pcm for each in [*cuts, stopped]) == pcm[48 * started.at_ms : 48 * stopped.at_ms]
    assert heard(961) == boundaries


def test_audio_that_is_never_committed_is_not_kept_and_silence_can_be_dropped():
    listener = CaptionListener(Format(), drops_silence=True)
    listener.add(SECOND.tobytes(), None)
    tracemalloc.start()
    pieces = {cut.pcm for _ in range(60) for cut in listener.add(SECOND.tobytes(), None)}
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (pieces, listener.take(), held < 20 * SECOND.nbytes) == ({b""}, b"", True)


def test_an_update_makes_a_conversation_a_transcription_if_its_settings_can_work(cascade, cascade_api):
    name = np.pad(cascade.client.speak("Please call Catherine tomorrow.", seed=1).result().audio, 24_000).tobytes()
    with Talk.open(cascade_api, type="transcription") as talk:
        assert [event.session.type for event in talk.events] == ["realtime", "transcription"]
        for key, value in (("transcription.language", "elvish"), ("turn_detection.idle_timeout_ms", 5000)):
            group, _, field = key.partition(".")
            talk.send("session.update", session={"audio": {"input": {group: {field: value}}}})
            assert talk.until("error").error.param == f"audio.input.{key}"
        hints = {"language": "en", "prompt": "I spoke to Kathryn."}
        talk.send("session.update", session={"audio": {"input": {"transcription": hints}}})
        talk.say(name)
        assert "Kathryn" in talk.until(COMPLETED).transcript


def test_a_failure_costs_one_item(cascade_api, sentences, monkeypatch):
    def refuse_once(*_, **__):
        monkeypatch.undo()
        raise ApiError(429, "the server is busy")

    with captions(cascade_api, turn_detection=None) as talk:
        monkeypatch.setattr(transcripts, "transcribe", refuse_once)
        for _ in range(2):
            talk.say(sentences[1].tobytes())
            talk.send("input_audio_buffer.commit")
        assert talk.until(FAILED).error.code == "rate_limit_exceeded"
        assert "chocolate" in talk.until(COMPLETED).transcript


def test_the_betas_update_sets_a_telephones_format(cascade_api, sentences, tmp_path):
    soundfile.write(tmp_path / "call.raw", soxr.resample(np.pad(sentences[1], 24_000), 24_000, 8000), 8000, "ULAW")
    client = cascade_api.openai.with_options(websocket_base_url=f"ws://127.0.0.1:{cascade_api.port}/v1")
    with client.beta.realtime.connect(model="gpt-4o-transcribe") as connection:
        settings = {"input_audio_format": "g711_ulaw", "input_audio_transcription": {"language": "en"}}
        connection.transcription_session.update(session=settings)
        connection.recv()
        updated = TranscriptionSessionUpdatedEvent.model_validate_json(connection.recv_bytes())
        assert updated.session.input_audio_transcription.language == "en"
        connection.input_audio_buffer.append(audio=base64.b64encode((tmp_path / "call.raw").read_bytes()).decode())
        assert "chocolate" in next(each for each in connection if each.type in (COMPLETED, FAILED, "error")).transcript
