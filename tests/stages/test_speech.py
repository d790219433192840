"""Faults that users of speech servers report, tried on every family that speaks."""

import asyncio
import queue

import numpy as np
import pytest

from omnitriton.client import SAMPLE_RATE, AsyncClient, Chunk, OmnitritonError
from omnitriton.families import registry
from omnitriton.families.base import SPEECH_INPUTS
from omnitriton.media.tempo import Tempo
from omnitriton.stages.playback import LARGEST_CHUNK
from tests.support import files
from tests.support.reference import assert_same_audio

TEXT = "Well, the tide was out, and we walked on. Nobody spoke."
BRIEF = {"seed": 1, "talker": {"max_tokens": 30}}
SERVERS = {
    "Cascade": "cascade",
    "Qwen3Omni": "omni",
    "Qwen3TTS": "cloning",
    "Qwen25Omni": "qwen25",
    "CosyVoice3": "cosy",
    "VoxCPM": "voxcpm2",
    "MingFlash": "ming_flash",
    "MingTTS": "ming",
    "OmniVoice": "omnivoice",
    "FishSpeech": "fish",
    "VoxtralTTS": "voxtral",
    "MimoAudio": "mimo",
}
BY_PASSAGE = (
    "voxcpm2",
    "ming",
    "ming_flash",
    "omnivoice",
    "fish",
    "voxtral",
    "mimo",
)  # these read a passage whole first


def among(*names):
    return pytest.mark.parametrize("server", names, indirect=True)


@pytest.fixture(params=SERVERS.values())
def server(request):
    yield (running := request.getfixturevalue(request.param))
    running.wait_until_idle()


def test_every_family_is_tried():
    with_no_voice_of_their_own = {"Whisper", "SmolVlm"}
    families = {family.__name__ for family in registry.FAMILIES if "vae" not in family.stages}
    assert set(SERVERS) == families - with_no_voice_of_their_own


def test_live_audio_leaves_before_the_text_is_complete(request, server):
    pieces = queue.SimpleQueue()
    text = f"{TEXT} {TEXT}"
    cut = 80 if server.client.status()["family"] == "qwen2_5_omni" else 25  # it takes a token for every 20 ms
    if request.node.callspec.params["server"] in BY_PASSAGE:
        cut = TEXT.index("spoke")
    pieces.put(text[:cut])
    chunks = iter(server.client.speak_live(iter(pieces.get, None), **BRIEF))
    first = next(chunk for chunk in chunks if len(chunk.audio))
    pieces.put(text[cut:]), pieces.put(None)
    letter_by_letter = server.client.speak_live(text, **BRIEF).result()
    assert_same_audio(Chunk.join([first, *chunks]).audio, letter_by_letter.audio, steps=1)


def test_live_sessions_at_once_stay_apart(server):
    async def pieces(text):
        for word in text.split():
            yield f"{word} "
            await asyncio.sleep(0.01)

    async def together(texts):
        async with AsyncClient(server.url) as client:
            return await asyncio.gather(*(client.speak_live(pieces(text), **BRIEF).result() for text in texts))

    texts = ["One red fox. ", "Two old men sat down. ", "Six. "]
    for text, reply in zip(texts, asyncio.run(together(texts)), strict=True):
        assert_same_audio(reply.audio, server.client.speak_live([text], **BRIEF).result().audio, steps=1)


def test_a_live_session_can_be_refused_or_dropped(server):
    with pytest.raises(OmnitritonError, match="voice: there is no voice"):
        server.client.speak_live(TEXT.split(), voice="bob").result()
    with pytest.raises(OmnitritonError, match="text_input: the text is not UTF-8"):
        server.client.speak_live(["fine ", b"\xff"]).result()
    pieces = queue.SimpleQueue()
    pieces.put(f"{TEXT} {TEXT}")
    chunks = iter(server.client.speak_live(iter(pieces.get, None)))
    next(chunks)
    chunks.close()
    server.wait_until_idle()
    pieces.put(None)


def test_nothing_to_say_gives_a_fifth_of_a_second_of_silence(server):
    for stream in (server.client.speak(" ... !"), server.client.speak_live([]), server.client.speak_live([".", " ?"])):
        reply = stream.result()
        assert (reply.audio.tolist(), reply.finish_reason) == ([0] * (SAMPLE_RATE // 5), "stop")


@among("cascade", "omni", "cloning", "qwen25")
def test_a_thinker_that_says_nothing_still_ends_the_request(server):
    first_word = server.client.chat("Hi", temperature=0, max_tokens=1, talker={"max_tokens": 1}).result().text
    reply = server.client.chat("Hi", temperature=0, stop=first_word).result()
    assert (reply.text, reply.audio.any(), reply.finish_reason) == ("", False, "stop")


def test_temperature_zero_reaches_the_thinker_only(server):
    usual, cold = (server.client.speak(TEXT, **BRIEF, **more).result().audio for more in ({}, {"temperature": 0}))
    assert_same_audio(cold, usual, steps=1)
    assert not np.array_equal(server.client.speak(TEXT, **BRIEF | {"seed": 2}, temperature=0).result().audio, usual)


def test_empty_and_null_mean_the_same_as_missing(server):
    blanks = {"voice": "", "ref_text": "", "instructions": "", "ref_audio": b"", "speed": None, "predictor": None}
    assert_same_audio(*(server.client.speak(TEXT, **BRIEF, **more).result().audio for more in (blanks, {})), steps=1)


def test_an_input_that_the_model_cannot_use_is_refused_by_name(server):
    unusable = [name for name in SPEECH_INPUTS if name not in server.client.status()["speech_inputs"]]
    assert unusable
    for name in unusable:
        with pytest.raises(OmnitritonError, match=f"{name}: this .* does not take that input"):
            server.client.speak(
                TEXT, **{name: {"ref_audio": b"RIFF", "speaker_embedding": [1]}.get(name, "x")}
            ).result()


def test_speed_scales_the_length(server):
    usual, *others = (
        len(server.client.speak(TEXT, speed=speed, **BRIEF).result().audio) for speed in (1, 0.25, 1.1, 4)
    )
    assert others == [round(usual / speed) for speed in (0.25, 1.1, 4)]


@pytest.mark.parametrize("speed", [0.25, 0.8, 1.5, 4])
def test_speed_keeps_the_pitch_and_the_ending_in_any_chunks(speed):
    def paced(chunk):
        tempo = Tempo(speed)
        pieces = [tempo.push(tones[at : at + chunk].tobytes()) for at in range(0, len(tones), chunk)]
        return np.frombuffer(b"".join([*pieces, tempo.flush()]), np.int16)

    def pitch(samples):
        return np.abs(np.fft.rfft(samples, SAMPLE_RATE)).argmax()

    t = np.arange(4 * SAMPLE_RATE) / SAMPLE_RATE
    tones = (9000 * np.sin(2 * np.pi * np.where(t < 3.6, 220, 500) * t)).astype(np.int16)
    whole = paced(len(tones))
    assert np.array_equal(paced(1920), whole)
    assert pitch(whole[: len(whole) // 2]) == pytest.approx(220, abs=4)
    assert pitch(whole[-len(whole) // 16 :]) == pytest.approx(500, abs=15)


@among("cloning")
def test_no_frame_is_lost_or_repeated_around_a_chunks_size(server):
    counts = [1, 2, LARGEST_CHUNK - 1, LARGEST_CHUNK, LARGEST_CHUNK + 1, 33, 70]
    streams = [server.client.speak(TEXT, seed=1, talker={"min_tokens": n, "max_tokens": n}) for n in counts]
    *shorter, longest = (stream.result().audio for stream in streams)
    for count, audio in zip(counts, shorter, strict=False):
        assert_same_audio(audio, longest[: count * 1920], steps=1)


@among("qwen25", "cosy")
def test_no_frame_is_lost_or_repeated_around_a_windows_end(server):
    """A flow looks ahead, so only an utterance's last second may depend on where it ends."""
    counts = [1, 6, 9, 12, 13, 14, 25, 26]
    streams = [server.client.speak(TEXT, seed=1, talker={"min_tokens": n, "max_tokens": n}) for n in counts]
    audios = [stream.result().audio for stream in streams]
    assert [len(audio) / 1920 for audio in audios] == counts
    assert_same_audio(*(audio[: 10 * 1920] for audio in audios[-2:]), steps=1)


@among("omni", "cloning", "qwen25", "cosy")
def test_runaway_speech_is_cut_reported_and_counted(server):
    client = server.client
    before = client.status()["stages"]["talker"]["runaways"]
    short, longer = (
        stream.result() for stream in [client.speak(text, talker={"ignore_eos": True}) for text in ("Hi", "Hi there")]
    )
    assert [(reply.finish_reason, reply.num_output_tokens) for reply in (short, longer)] == [
        ("length", 45),
        ("length", 60),
    ]
    assert client.status()["stages"]["talker"]["runaways"] == before + 2


@among("voxcpm2", "ming", "ming_flash", "fish", "voxtral", "mimo")
def test_runaway_speech_is_cut_at_the_first_frame_past_its_budget(server):
    before = server.client.status()
    reply = server.client.speak("Hi", talker={"ignore_eos": True}).result()
    assert reply.finish_reason == "length"
    assert 0 <= len(reply.audio) / SAMPLE_RATE - 45 * 0.08 < 0.33
    assert server.client.status()["stages"]["talker"]["runaways"] == before["stages"]["talker"]["runaways"] + 1


@among(*BY_PASSAGE)
def test_no_sample_is_lost_or_repeated_however_the_frames_are_chunked(server):
    options = {"seed": 1, "talker": {"min_tokens": 64, "max_tokens": 64}}
    streamed, whole = (server.client.speak("Go on.", buffered=each, **options).result() for each in (False, True))
    assert_same_audio(streamed.audio, whole.audio)
    assert len(whole.audio) == pytest.approx(64 * 1920, abs=600)  # half of one of Fish Speech's frames


@among("cloning", "cosy", "voxcpm2", "ming", "ming_flash", "omnivoice", "fish", "mimo")
def test_a_hang_up_while_a_clip_is_being_encoded_leaves_nothing(server):
    for pitch in range(100, 110):
        server.client.speak(TEXT, ref_audio=files.wav(files.chirp(20, pitch=pitch)), ref_text="Hm.").cancel()
    assert server.client.speak(TEXT, **BRIEF).result().finish_reason


@among(*BY_PASSAGE)
def test_a_pause_is_silence_between_passages(server):
    audio = server.client.speak("Well, the tide was out.[pause:1s]Go.", seed=3, trim_silence=False).result().audio
    longest_silence = np.diff(np.flatnonzero(audio)).max()
    assert longest_silence == pytest.approx(SAMPLE_RATE, abs=400)  # a resampler rings for a moment at each edge


@among("omni", "qwen25", "cosy")
def test_a_pause_is_silence_after_or_before_the_speech(server):
    audio = server.client.speak("A[pause:1s]", seed=1, talker={"temperature": 0}).result().audio
    assert (audio[-SAMPLE_RATE:].any(), audio[-SAMPLE_RATE - 99 : -SAMPLE_RATE].any()) == (False, True)
    audio = server.client.speak("[pause:1s]A", seed=1, talker={"max_tokens": 2}).result().audio
    assert (audio[:SAMPLE_RATE].any(), audio[SAMPLE_RATE : SAMPLE_RATE + 99].any()) == (False, True)
