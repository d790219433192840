"""The cascade with trained weights, through the real server, judged by what Whisper hears."""

import re

import numpy as np
import pytest
import transformers

from omnitriton.client import SAMPLE_RATE, Chunk, OmnitritonError
from omnitriton.families.piper import code2wav, onnx_graphs
from omnitriton.families.piper.talker import Speaker
from omnitriton.families.piper.voices import find_voice
from omnitriton.protocol.settings import Settings
from tests.support import files
from tests.support.chains import spoken


def words(text):
    return re.findall(r"[a-z']+", text.lower())


def hear(server, audio):
    return server.client.transcribe(files.wav(audio, SAMPLE_RATE)).result().text


@pytest.fixture(scope="module")
def question(cascade):
    return cascade.client.speak("What is the capital of France?", seed=1).result().audio


def test_a_spoken_question_gets_a_right_answer_that_whisper_hears(cascade, question):
    reply = cascade.client.chat(audio=files.wav(question, SAMPLE_RATE), seed=1).result()
    assert "paris" in words(reply.text)
    assert "paris" in words(hear(cascade, reply.audio))
    assert reply.finish_reason == "stop"


@pytest.mark.slow
def test_on_a_long_reply_speech_starts_before_the_text_ends(cascade):
    chunks = list(cascade.client.chat("Tell me a story about a lighthouse.", min_tokens=150, max_tokens=150, seed=1))
    first_audio = next(at for at, chunk in enumerate(chunks) if len(chunk.audio))
    assert sum(bool(chunk.text) for chunk in chunks[first_audio:]) > 50
    reply = Chunk.join(chunks)
    written = words(reply.text)
    heard = set(words(hear(cascade, reply.audio)))
    assert len(reply.audio) > 30 * SAMPLE_RATE, "this should also try a recording longer than Whisper's window"
    assert np.mean([word in heard for word in written]) > 0.9
    assert set(written[-8:]) & heard


def test_the_chat_model_gives_transformers_greedy_text_over_several_turns(cascade):
    messages = [
        {"role": "user", "content": "My dog is called Rex."},
        {"role": "assistant", "content": "That is a fine name."},
        {"role": "user", "content": "What is my dog called?"},
    ]
    generate = transformers.pipeline("text-generation", Settings().model, dtype="float32", device="cpu")
    expected = generate(messages, max_new_tokens=24, do_sample=False)[0]["generated_text"][-1]["content"]
    reply = cascade.client.chat(messages=messages, modalities=["text"], max_tokens=24).result()
    assert (reply.text, len(reply.audio)) == (expected, 0)


@pytest.mark.parametrize(
    ("kind", "rate", "channels"),
    [
        ("WAV", 8000, 1),
        ("WAV", 44_100, 2),
        ("mp3", 44_100, 2),
        ("m4a", 48_000, 2),
        ("FLAC", 22_050, 1),
        ("OGG", 32_000, 2),
        ("opus", 48_000, 1),
        ("webm", 48_000, 2),
    ],
)
def test_audio_as_people_record_it(cascade, question, kind, rate, channels):
    recording = files.recording(question.astype(np.float32) / 32768, SAMPLE_RATE, kind, rate, channels)
    assert words(cascade.client.transcribe(recording).result().text) == words("What is the capital of France")


def test_silence_gives_no_words_and_no_words_give_silence(cascade):
    assert hear(cascade, np.zeros(SAMPLE_RATE, np.int16)) == ""
    assert cascade.client.speak("...").result().audio.tolist() == [0] * (SAMPLE_RATE // 5)


def test_a_seed_gives_the_same_speech_alone_and_among_others(cascade):
    text = "One, two, three, four, five, six. Seven swans swam slowly past the mill."
    alone = cascade.client.speak(text, seed=7).result().audio
    same, other = (stream.result().audio for stream in [cascade.client.speak(text, seed=seed) for seed in (7, 8)])
    assert np.abs(same.astype(int) - alone).max() <= 1
    assert not np.array_equal(other[:SAMPLE_RATE], alone[:SAMPLE_RATE])


def test_text_goes_on_after_the_talker_has_reached_its_limit(cascade):
    reply = cascade.client.chat("Describe the sea.", min_tokens=60, max_tokens=60, talker={"max_tokens": 5}).result()
    assert (reply.num_output_tokens, reply.finish_reason) == (60, "length")
    assert len(reply.audio) / SAMPLE_RATE == pytest.approx(0.4, abs=0.02)
    cascade.wait_until_idle()


def test_a_stop_text_ends_the_reply(cascade):
    reply = cascade.client.chat("What is the capital of France?", stop=" is", modalities=["text"]).result()
    assert (reply.text, reply.finish_reason) == ("The capital of France", "stop")


def test_what_the_cascade_cannot_do_is_refused(cascade, question):
    for stream, message in (
        (cascade.client.chat("hi", image=files.picture(files.pixels(0))), "image: .* takes only text and audio"),
        (cascade.client.speak("hi", talker={"min_tokens": 9}), r"talker\.min_tokens: "),
        (cascade.client.transcribe(files.wav(question, SAMPLE_RATE), language="elvish"), "language: expected"),
        (cascade.client.chat("word " * 9000), "text_input: the prompt has 90.. tokens, and the context holds 8192"),
    ):
        with pytest.raises(OmnitritonError, match=message):
            stream.result()


def test_a_clause_decoded_in_chunks_equals_the_whole():
    voice = find_voice(Settings().piper_voices)
    speaker = Speaker(voice)
    session = onnx_graphs.back_half(voice)
    latents = speaker.latents(speaker.phonemes("No seam is heard here."), np.random.default_rng(0), 1)
    whole = code2wav.decode(session, latents, 0, len(latents))
    chunks = [code2wav.decode(session, latents, at, at + 9) for at in range(0, len(latents), 9)]
    assert np.abs(np.concatenate(chunks) - whole).max() < 1 / 32767 < whole.std()


def test_a_long_text_reports_its_progress(cascade):
    text = "On we go. " + "* * * " * 120 + "\n\nAnd on.\n\nThe end."
    progress = [chunk.progress for chunk in cascade.client.speak(text) if chunk.progress]
    assert (len(progress) > 2, progress[-1], sorted(progress)) == (True, 1, progress)


def test_live_and_whole_text_are_rewritten_alike_and_pauses_are_silent(cascade):
    text = "**Pay** $19.99 ✅[pause:2s]Now."
    spelled = cascade.client.speak("Pay nineteen dollars ninety nine[pause:2s]Now.", seed=1, normalize="markup")
    audio = cascade.client.speak(text, seed=1).result().audio
    assert np.array_equal(audio, spelled.result().audio)
    assert np.abs(cascade.client.speak_live(text, seed=1).result().audio.astype(int) - audio).max() <= 1
    assert np.diff(np.flatnonzero(audio)).max() / SAMPLE_RATE == pytest.approx(2, abs=0.05)


def test_a_script_that_the_voice_cannot_speak_is_refused_before_any_audio(cascade):
    for stream in (cascade.client.speak("你好。今天天气很好。"), cascade.client.speak_live("你好。今天天气很好。")):
        with pytest.raises(OmnitritonError, match=r"text_input: the text is in Chinese .* 'ljspeech' cannot speak"):
            next(iter(stream))
    for speak in (cascade.client.speak, cascade.client.speak_live):
        foreign, latin = (speak(f"Come in, {name}.", seed=1).result().audio for name in ("Иван", "Ivan"))
        assert len(foreign) == len(latin) and np.abs(foreign.astype(int) - latin).max() <= 1


def test_a_second_talker_does_not_start_espeak_again(monkeypatch):
    [first] = spoken("Good day.")
    monkeypatch.setattr("piper.espeakbridge.initialize", lambda _: pytest.fail("that frees a table in use"))
    assert np.array_equal(spoken("Good day.")[0], first)
