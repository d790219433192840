"""Transcripts of files, through the `openai` package."""

import base64
import json

import numpy as np
import openai
import pysubs2
import pytest
from openai.types.audio import TranscriptionVerbose, TranslationVerbose

from omnitriton.launch.server import COMPLETE
from omnitriton.text import subtitles
from tests.support import files, servers
from tests.support.gateway_fixtures import SENTENCES, Talk, gateway, plain_words

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the package says so of translations

SILENCE = files.wav(np.zeros(16_000, np.float32))
SOUND = files.wav(files.chirp(1))
PAUSE = np.zeros(3 * 24_000, np.int16)


@pytest.fixture(scope="module")
def recording(sentences):
    """Both sentences, each after a pause."""
    samples = np.concatenate([PAUSE, sentences[0], PAUSE, sentences[1]])
    return files.recording(samples / np.float32(32768), 24_000, "webm", 48_000, 2)


@pytest.fixture(scope="module")
def starts(sentences):
    return pytest.approx([3, 6 + len(sentences[0]) / 24_000], abs=0.4)


def hear(api, file, **options):
    return api.openai.audio.transcriptions.create(model="whisper-1", file=file, **options)


def refusal(api, file, **options):
    with pytest.raises(openai.BadRequestError) as caught:
        hear(api, file, **options)
    return caught.value.param


def test_verbose_json_has_times_and_a_stream_has_the_same(cascade_api, recording, sentences, starts):
    options = {"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}
    verbose = hear(cascade_api, recording, **options)
    assert isinstance(verbose, TranscriptionVerbose)
    assert (plain_words(verbose.text), verbose.language) == (plain_words(" ".join(SENTENCES)), "en")
    assert verbose.duration == pytest.approx(6 + sum(map(len, sentences)) / 24_000, abs=0.05)
    assert [segment.start for segment in verbose.segments] == starts
    assert [word.word for word in verbose.words] == verbose.text.split()
    *events, done = hear(cascade_api, recording, stream=True, **options)
    assert "".join(each.delta for each in events if each.type == "transcript.text.delta") == done.text == verbose.text
    streamed = [(each.text, each.start, each.end) for each in events if each.type == "transcript.text.segment"]
    assert streamed == [(each.text, each.start, each.end) for each in verbose.segments]
    assert done.languages[0].code == "en"


@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_subtitles(cascade_api, recording, starts, kind):
    cues = pysubs2.SSAFile.from_string(hear(cascade_api, recording, response_format=kind, language="en"))
    assert (cues.format, len(cues)) == (kind, 3)
    assert [cues[0].start / 1000, cues[2].start / 1000] == starts
    assert plain_words(" ".join(cue.plaintext for cue in cues)) == plain_words(" ".join(SENTENCES))


def test_hints_reach_the_model(cascade, cascade_api):
    name = files.wav(cascade.client.speak("Please call Catherine tomorrow.", seed=1).result().audio, 24_000)
    plain = hear(cascade_api, name, language="en-US", response_format="verbose_json")
    assert ("Kathryn" in plain.text, plain.language, plain.words) == (False, "en-US", None)
    for hint in ({"prompt": "I spoke to Kathryn."}, {"keywords": ["Kathryn"]}, {"extra_body": {"hotwords": "Kathryn"}}):
        assert "Kathryn" in hear(cascade_api, name, language="en", **hint).text
    assert hear(cascade_api, name, languages=["de", "fr-CA"]).languages[0].code in ("de", "fr")


def test_only_later_windows_change_when_they_follow_the_text_before(cascade_api, sentences):
    file = files.wav(np.concatenate([sentences[0], np.tile(PAUSE, 10), sentences[1]]), 24_000)
    options = {"response_format": "verbose_json", "language": "en"}
    apart = hear(cascade_api, file, extra_body={"vad_filter": False}, **options).segments
    following = {"vad_filter": False, "condition_on_previous_text": True}
    joined = hear(cascade_api, file, extra_body=following, **options).segments
    assert joined[0].avg_logprob == pytest.approx(apart[0].avg_logprob, abs=1e-3)
    assert joined[-1].avg_logprob != pytest.approx(apart[-1].avg_logprob, abs=1e-3)


@pytest.mark.slow
def test_a_translation_asks_for_that_task(cascade_api, sentences):
    """Told that it hears Russian, Whisper writes Russian unless it is to translate."""
    file = files.wav(sentences[1], 24_000)
    translated = cascade_api.openai.audio.translations.create(
        model="whisper-1", file=file, response_format="verbose_json", extra_body={"language": "ru"}
    )
    assert isinstance(translated, TranslationVerbose)
    assert (translated.language, "chocolate" in translated.segments[0].text) == ("english", True)
    assert hear(cascade_api, file, language="ru").text != translated.text


def test_silence_is_empty_in_every_format(cascade_api):
    assert hear(cascade_api, SILENCE).text == ""
    assert cascade_api.openai.audio.translations.create(model="whisper-1", file=SILENCE).text == ""
    texts = [hear(cascade_api, SILENCE, response_format=kind) for kind in ("text", "srt", "vtt")]
    assert texts == ["\n", "", "WEBVTT\n\n"]
    verbose = hear(cascade_api, base64.b64encode(SILENCE), response_format="verbose_json")
    assert (verbose.duration, verbose.language, verbose.segments) == (1, "", [])


def test_a_refusal_names_the_callers_field(cascade_api):
    assert refusal(cascade_api, b"\xffjunk") == "file"
    for field, options in [
        ("languages", {"languages": ["en", "elvish"]}),
        ("timestamp_granularities", {"timestamp_granularities": ["word"]}),
        ("response_format", {"response_format": "srt", "stream": True}),
        ("response_format", {"response_format": "diarized_json"}),
    ]:
        assert refusal(cascade_api, SILENCE, **options) == field


def assert_works_without_timestamps(api):
    verbose = hear(api, SOUND, response_format="verbose_json", language="en", extra_body={"max_tokens": 3})
    assert (verbose.duration, verbose.language, verbose.segments) == (1, "en", None)
    assert refusal(api, SOUND, response_format="vtt") == "response_format"
    asked = {"response_format": "verbose_json", "timestamp_granularities": ["segment"]}
    assert refusal(api, SOUND, **asked) == "timestamp_granularities"


def test_a_model_without_whisper_has_no_timestamps(omni_api):
    assert_works_without_timestamps(omni_api)


@pytest.mark.slow
def test_a_released_repository_has_no_timestamps_and_no_prompt(sentences, tmp_path):
    with (
        servers.triton(servers.ROOT / "tests/recorded/repository-1", flags=[COMPLETE]) as server,
        gateway(server) as api,
    ):
        assert_works_without_timestamps(api)
        assert refusal(api, SOUND, prompt="Oslo") == "prompt"
        with Talk.open(api, type="transcription", audio={"input": {"transcription": {"prompt": "Oslo"}}}) as talk:
            talk.say(np.pad(sentences[1], 24_000).tobytes())
            assert "chocolate" in talk.until("conversation.item.input_audio_transcription.delta").delta
        (tmp_path / "a.wav").write_bytes(files.wav(sentences[1], 24_000))
        assert "chocolate" in json.loads(server.command("transcribe", tmp_path / "a.wav", "-f", "json").stdout)["text"]
        assert "subtitles need timestamps" in server.command("transcribe", tmp_path / "a.wav", "-f", "srt").stderr


def test_a_fault_of_ours_is_a_logged_500(cascade_api, monkeypatch, caplog):
    monkeypatch.setitem(subtitles.WRITERS, "srt", lambda _: 1 / 0)
    with pytest.raises(openai.InternalServerError):
        hear(cascade_api, SILENCE, response_format="srt")
    servers.wait_for(lambda: "ZeroDivisionError" in caplog.text)


@pytest.mark.slow
def test_a_server_of_whisper_alone(sentences, whisper_only):
    assert "Loading openai/whisper-base" in whisper_only.log.read_text()
    with gateway(whisper_only) as api:
        [model] = api.openai.models.list().data
        assert (model.id, model.server["fronts"]) == ("openai/whisper-base", ["transcribe"])
        assert "chocolate" in hear(api, files.wav(sentences[1], 24_000), response_format="srt")
        for ask in (api.chat, api.speak):
            with pytest.raises(openai.BadRequestError, match="only transcribe"):
                ask()
        assert api.http.get("/v1/audio/voices").json() == {"voices": []}
        with Talk.open(api, type="transcription") as talk:
            assert talk.events[0].session.type == "transcription"
            talk.send("session.update", session={"type": "realtime"})
            assert "only transcribe" in talk.until("error").error.message
            talk.say(np.pad(sentences[1], 24_000).tobytes())
            assert "chocolate" in talk.until("conversation.item.input_audio_transcription.completed").transcript
