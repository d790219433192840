"""A family's own sample rate reaches whoever asks for it, and everyone else gets 24 kHz."""

import io

import av
import numpy as np
import pytest
import soundfile

from omnitriton.client import OmnitritonError
from omnitriton.protocol import settings
from omnitriton.protocol.errors import SetupError
from tests.support import tones
from tests.support.gateway_fixtures import gateway
from tests.support.servers import infer

SECOND = "@" * 20


@pytest.fixture(scope="module")
def wideband(tmp_path_factory):
    with tones.served_at_48_khz(tmp_path_factory.mktemp("tones")) as running:
        yield running


def assert_high_tone(samples, rate, expected_rate, seconds=1):
    assert (rate, len(samples)) == (expected_rate, seconds * expected_rate)
    assert np.abs(np.fft.rfft(samples)).argmax() / seconds == pytest.approx(tones.HIGH, abs=20)
    assert samples.std() > 4000


@pytest.mark.parametrize("rate", [44_100, 48_000])
def test_through_triton_and_the_sdk(wideband, tmp_path, rate):
    client = wideband.client
    for reply in (client.speak(SECOND, sample_rate=rate), client.speak_live(SECOND, sample_rate=rate)):
        whole = reply.result()
        assert_high_tone(whole.audio, whole.sample_rate, rate)
    whole.save(tmp_path / "tone.flac")
    assert_high_tone(*soundfile.read(tmp_path / "tone.flac", dtype="int16"), rate)
    assert_high_tone(client.speak(SECOND, sample_rate=rate, speed=0.5).result().audio, rate, rate, seconds=2)
    unary = infer(wideband, "speech_unary", text_input=SECOND, sampling_parameters={"sample_rate": rate})
    assert_high_tone(unary.as_numpy("audio_output"), rate, rate)


def test_whoever_does_not_ask_gets_24_khz(wideband):
    status = wideband.client.status()
    assert (status["sample_rate"], status["native_sample_rate"]) == (24_000, 48_000)
    whole = wideband.client.speak(SECOND).result()
    assert (whole.sample_rate, len(whole.audio)) == (24_000, 24_000)
    assert whole.audio.std() < 100


def test_through_the_gateway(wideband):
    with gateway(wideband) as api:
        for stream in (None, False):
            file = api.speak(SECOND, response_format="wav", sample_rate=44_100, stream=stream)
            assert_high_tone(*soundfile.read(io.BytesIO(file), dtype="int16"), 44_100)
        assert len(api.speak(SECOND)) == len(api.speak(SECOND, sampling_parameters={"sample_rate": 48_000})) == 48_000
        assert api.metric("audio_seconds_total") == pytest.approx(4)


def test_through_the_command(wideband, tmp_path):
    def say(name, rate):
        return wideband.command("say", SECOND, "-o", tmp_path / name, "--sample-rate", rate)

    assert "Saved 1.0 s" in say("tone.wav", 48_000).stderr
    assert_high_tone(*soundfile.read(tmp_path / "tone.wav", dtype="int16"), 48_000)
    assert say("tone.m4b", 44_100).returncode == 0
    with av.open(tmp_path / "tone.m4b") as book:
        assert book.streams.audio[0].rate == 44_100
    assert "an Opus file cannot be at 44100 Hz" in say("tone.opus", 44_100).stderr


def test_a_chats_rate_passes_every_stage(omni):
    options = {"max_tokens": 3, "talker": {"min_tokens": 5, "max_tokens": 5}, "seed": 1}
    usual, doubled = (omni.client.chat("Hi", sample_rate=rate, **options).result() for rate in (None, 48_000))
    assert (usual.sample_rate, doubled.sample_rate, len(doubled.audio)) == (24_000, 48_000, 2 * len(usual.audio))
    assert np.corrcoef(usual.audio, doubled.audio[::2])[0, 1] > 0.9


def test_a_rate_is_one_of_those_listed_and_only_a_request_sets_it(wideband):
    with pytest.raises(OmnitritonError, match="sample_rate"):
        wideband.client.speak("a", sample_rate=96_000).result()
    with pytest.raises(SetupError, match="sample_rate: only a request may set it"):
        settings.parse({"default_sampling_parameters": '{"sample_rate": 48000}'})
