"""Cloned voices: the store, the `voices` model and command, and voice chat in any voice."""

import base64
import json
import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from omnitriton.client import OmnitritonError
from omnitriton.media.voice_store import Clip, VoiceStore, canonical
from omnitriton.protocol.errors import RequestError
from omnitriton.stages.talker.voices import OPENAI_VOICES
from tests.support import files
from tests.support.reference import assert_same_audio
from tests.support.servers import infer

LOW, HIGH = files.two_voices()
BRIEF = {"seed": 1, "talker": {"min_tokens": 6, "max_tokens": 6}}


@pytest.fixture(params=["cloning", "cosy"])
def reference_encoder(request):
    return request.getfixturevalue(request.param)


def say(server, **who):
    return server.client.speak("Good day.", **who, **BRIEF).result().audio


def stored(server):
    return {path.name: path.read_bytes() for path in server.voice_folder.glob("*")}


def test_format_1_opens(tmp_path):
    (tmp_path / "zo%C3%AB.json").write_text('{"format":1,"text":"Hi.","samples":"AACAPwAAgL8="}')
    store = VoiceStore(tmp_path)
    assert (store.names(), store.load("zoë")) == (["zoë"], Clip(np.array([1, -1], "<f4").tobytes(), "Hi."))


@pytest.mark.parametrize(
    ("name", "stem"),
    [("田中", "%E7%94%B0%E4%B8%AD"), ("Aunt Ada", "aunt%20ada"), ("ΟΔΟΣ", "%CE%BF%CE%B4%CE%BF%CF%82")],
)
def test_format_1_opens_under_the_name_that_was_given(tmp_path, name, stem):
    (tmp_path / f"{stem}.json").write_text('{"format":1,"text":"Hi.","samples":""}')
    assert VoiceStore(tmp_path).load(canonical(name)).text == "Hi."


@pytest.mark.parametrize(
    "given",
    [
        *("हिन्दी", "தமிழ்", "น้ำฝน", "مُحَمَّد", "علی\u200cمحمد", "ශ්\u200dරී", "བསྟན་འཛིན", "ジョン・スミス"),
        *("İpek", "J\u030cane", "Ọ̀ṣun", "O'Brien", "हि" * 32, "田" * 64, "я" * 64),
    ],
)
def test_a_name_may_be_in_any_script(tmp_path, given):
    store = VoiceStore(tmp_path)
    store.add(canonical(given), Clip(b"clip"))
    [listed] = store.names()
    assert listed == canonical(given)
    assert store.load(canonical(listed)) == Clip(b"clip")
    store.remove(listed)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["\u093f", "\u200da", "'a", "a\u202eb", "a\ud800", "a%41", "हि/दी", "हि" * 33])
def test_what_is_not_a_name_is_refused(tmp_path, name):
    with pytest.raises(RequestError, match="expected up to 64 letters"):
        VoiceStore(tmp_path).add(name, Clip(b"clip"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 3}', "stored in format 3"),
        ('{"form', "cannot be read"),
        ('{"format": 2, "samples": "", "sample_rate": 0}', "cannot be read.*sample_rate"),
    ],
)
def test_a_file_that_cannot_be_used_is_explained(tmp_path, content, message):
    (tmp_path / "me.json").write_text(content)
    with pytest.raises(RequestError, match=message):
        VoiceStore(tmp_path).load("me")


def _die_while_uploading(folder):
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    VoiceStore(folder).add("me", Clip(b"new!"))


def test_a_kill_in_the_middle_of_an_upload_leaves_the_old_voice(tmp_path):
    (store := VoiceStore(tmp_path)).add("me", Clip(b"old!"))
    (process := multiprocessing.get_context("spawn").Process(target=_die_while_uploading, args=(tmp_path,))).start()
    process.join()
    assert (process.exitcode, store.names(), store.load("me")) == (-signal.SIGKILL, ["me"], Clip(b"old!"))
    os.utime(next(tmp_path.glob(".*")), (0, 0))
    store.add("you", Clip(b"you!"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["me.json", "you.json"]


def test_servers_that_share_a_folder_only_ever_see_whole_voices(tmp_path):
    clips = [Clip(bytes([fill]) * 400_000, str(fill)) for fill in range(4)]

    def churn(clip):
        store = VoiceStore(tmp_path)
        return all(store.add("me", clip) or store.load("me") in clips for _ in range(25))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(churn, clips))


def test_a_stored_voice_is_its_clip_and_a_replaced_one_is_the_new_clip(reference_encoder):
    low, high = (say(reference_encoder, ref_audio=clip, ref_text="Hm.") for clip in (LOW, HIGH))
    assert not np.array_equal(low, high)
    encoded = reference_encoder.client.status()["stages"]["talker"]["clips_encoded"]
    for clip, expected in ((LOW, low), (HIGH, high)):
        reference_encoder.client.add_voice("Aunt Ada", clip, "Hm.")
        assert_same_audio(say(reference_encoder, voice="aunt ada"), expected, steps=1)
    assert_same_audio(say(reference_encoder, voice="alloy"), high, steps=1)
    assert_same_audio(say(reference_encoder, voice="nobody at all", ref_audio=LOW, ref_text="Hm."), low, steps=1)
    assert reference_encoder.client.status()["stages"]["talker"]["clips_encoded"] == encoded


@pytest.mark.parametrize(("given", "kept"), [(44_100, 44_100), (96_000, 48_000), (4000, 8000)])
def test_a_stored_voice_keeps_its_clips_rate(cloning, given, kept):
    clip = files.wav(files.chirp(2, given), given)
    cloning.client.add_voice("rated", clip)
    stored = VoiceStore(cloning.voice_folder).load("rated")
    assert (stored.sample_rate, len(stored.samples)) == (kept, 2 * 4 * kept)
    assert_same_audio(say(cloning, voice="rated"), say(cloning, ref_audio=clip), steps=1)
    cloning.client.remove_voice("rated")


def test_a_voice_in_format_1_speaks_as_its_clip_does(cloning):
    samples = files.chirp(2, 24_000)
    cloning.voice_folder.mkdir(parents=True, exist_ok=True)
    saved = {"format": 1, "text": "Hm.", "samples": base64.b64encode(samples.tobytes()).decode()}
    (cloning.voice_folder / "old.json").write_text(json.dumps(saved))
    expected = say(cloning, ref_audio=files.wav(samples, 24_000), ref_text="Hm.")
    assert_same_audio(say(cloning, voice="old"), expected, steps=1)
    cloning.client.remove_voice("old")


def test_the_command_adds_lists_and_removes(cloning, tmp_path):
    (clip := tmp_path / "me.m4a").write_bytes(files.recording(files.chirp(2), 16_000, "m4a", 44_100, 2))
    assert cloning.command("voices", "add", "Zoë", clip, "--ref-text", "Hello.").returncode == 0
    assert {"zoë\tcloned", "default\tpreset"} <= set(cloning.command("voices", "list").stdout.splitlines())
    assert cloning.command("voices", "remove", "ZOË").returncode == 0
    assert "name: there is no cloned voice 'zoë'" in cloning.command("voices", "remove", "zoë").stderr


@pytest.mark.parametrize(
    ("name", "clip", "message"),
    [
        (
            "kept",
            files.wav(np.zeros(32_000, np.int16)),
            "ref_audio: the clip is silent; a reference is 1 to 30 seconds",
        ),
        ("kept", files.wav(files.chirp(0.9)), "ref_audio: the clip lasts 0.90 s; a reference is 1 to 30 seconds"),
        ("kept", files.wav(files.chirp(31)), "ref_audio: .* the limit is 30 seconds"),
        ("kept", b"not a sound!", "ref_audio: the file is damaged, or is not WAV, MP3"),
        ("kept", b"", "ref_audio: a voice needs a clip"),
        ("default", LOW, "name: 'default' is one of the model's own"),
        *((name, LOW, "name: expected up to 64 letters") for name in ("../up", "a/b", ".hidden", "", "a\0b", "x" * 65)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failed_upload_says_what_is_allowed_and_changes_nothing(cloning, name, clip, message):
    cloning.client.add_voice("kept", LOW)
    before = stored(cloning)
    with pytest.raises(OmnitritonError, match=message):
        cloning.client.add_voice(name, clip)
    assert stored(cloning) == before
    assert [path.name for path in cloning.voice_folder.parent.iterdir()] == ["voices"]


@pytest.mark.parametrize(
    ("who", "message"),
    [
        ({"ref_audio": files.wav(np.zeros(32_000, np.int16))}, "ref_audio: the clip is silent"),
        ({"ref_text": "Hi."}, "ref_text: .* ref_audio, which is missing"),
        ({"ref_audio": LOW, "ref_text": "long " * 500}, "ref_text: the prompt has"),
        ({"speaker_embedding": [0.5] * 3}, r"speaker_embedding: expected \d+ numbers, not 3"),
        ({"speaker_embedding": [float("nan")] * 32}, "speaker_embedding: expected a JSON list"),
        ({"voice": "../../etc/passwd"}, "voice: there is no voice"),
        ({"voice": "nova"}, "no voice 'nobody', which the alias 'nova' names"),
        ({"speed": 5}, "speed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_voice_is_refused(reference_encoder, who, message):
    with pytest.raises(OmnitritonError, match=message):
        say(reference_encoder, **who)


def test_callers_at_once_with_one_request_id_each_get_their_own_voice(reference_encoder):
    voices = [{"ref_audio": clip, "ref_text": text} for clip in (LOW, HIGH) for text in ("", "Hm.")]
    alone = [say(reference_encoder, **who) for who in voices]
    assert len({audio.tobytes() for audio in alone}) == 4

    def together(who):
        return infer(
            reference_encoder, "speech_unary", text_input="Good day.", sampling_parameters=json.dumps(BRIEF), **who
        )

    with ThreadPoolExecutor(8) as pool:
        for result, expected in zip(pool.map(together, voices * 3), alone * 3, strict=True):
            assert_same_audio(result.as_numpy("audio_output"), expected, steps=1)


@pytest.mark.parametrize("seconds", [1.0, 1.03, 4])
def test_none_of_the_reference_is_played(reference_encoder, seconds):
    assert len(say(reference_encoder, ref_audio=files.wav(files.chirp(seconds)), ref_text="Hm.")) == 6 * 1920


def test_a_chat_is_spoken_in_a_cloned_voice(cloning):
    cloning.client.add_voice("chatty", HIGH)
    reply = cloning.client.chat("hi", voice="chatty", max_tokens=12, **BRIEF).result()
    assert_same_audio(
        reply.audio, cloning.client.speak_live([reply.text], ref_audio=HIGH, **BRIEF).result().audio, steps=1
    )


@pytest.mark.parametrize("server", ["cascade", "omni", "cloning", "qwen25", "cosy"])
def test_openais_voice_names_work_on_every_family(request, server):
    client = request.getfixturevalue(server).client
    names = set(OPENAI_VOICES) - {"alloy", "nova"} if server in ("cloning", "cosy") else OPENAI_VOICES
    streams = [client.speak("Hi.", voice=name, talker={"max_tokens": 2}) for name in names]
    assert len(OPENAI_VOICES) == 13
    assert all(len(stream.result().audio) > 1000 for stream in streams)
