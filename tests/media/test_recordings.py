"""A recording that a player can play gives its sound."""

import io
import struct

import av
import numpy as np
import pytest
import soundfile

from omnitriton.media import container, soundtrack
from omnitriton.media.audio import read_audio, read_soundtrack, sound_seconds
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Attachment
from tests.support import files

RATE = 16_000
STREAMED = ["WAV", "RF64", "AIFF", "CAF", "FLAC", "OGG", "mp3", "aac", "opus", "fragmented mp4", "live webm"]
KINDS = [*STREAMED, "m4a"]
PCM = (files.chirp(1.5) * 30_000).astype(np.int16)
ID3V1 = b"TAG" + b"x" * 125
ID3V2 = b"ID3\3\0\0\0\0\0\x10" + b"TIT2\0\0\0\6\0\0\0title"


def tone(kind, pitch=300, rate=48_000, channels=1):
    """Four seconds, with enough hiss that no encoder packs them into one page."""
    time = np.arange(4 * rate) / rate
    samples = 0.4 * np.sin(2 * np.pi * pitch * time) + np.random.default_rng(0).normal(0, 0.02, len(time))
    return files.recording(samples.astype(np.float32), rate, kind, rate, channels)


def heard(data, **limits):
    """Its samples, which `sound_seconds` must have foretold."""
    file = Attachment("audio", data, "audio", **limits)
    samples = read_audio(file, RATE)
    assert sum(sound_seconds(file)) == pytest.approx(len(samples) / RATE, abs=0.001)
    return samples


def pitch_at(samples, second):
    return np.abs(np.fft.rfft(samples[second * RATE : (second + 1) * RATE], RATE)).argmax()


def patched(data, changes):
    data = bytearray(data)
    for at, value in changes.items():
        data[at : at + len(value)] = value
    return bytes(data)


def saved(samples, kind="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, RATE, subtype, format=kind)
    return file.getvalue()


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW"])
@pytest.mark.parametrize(("kind", "channels"), [("WAV", 1), ("WAV", 2), ("WAVEX", 8)])
def test_a_wav_gives_the_mean_of_what_libsndfile_reads(kind, channels, subtype):
    data = saved(np.outer(files.chirp(1.5), np.linspace(1, 0.5, channels)), kind, subtype)
    expected = soundfile.read(io.BytesIO(data), always_2d=True)[0].mean(axis=1)
    np.testing.assert_allclose(heard(data), expected, atol=1e-6)


def test_a_plain_wav_needs_no_demuxer(monkeypatch):
    monkeypatch.delattr(soundtrack, "open_container")
    assert np.array_equal(heard(saved(PCM)), PCM / 32768)


@pytest.mark.parametrize("kind", STREAMED)
def test_a_recording_that_was_cut_off_gives_what_is_there(kind):
    data = tone(kind)
    samples = heard(data[: len(data) * 9 // 10])
    assert 3.1 < len(samples) / RATE < 3.7
    np.testing.assert_allclose(samples[: 3 * RATE], heard(data)[: 3 * RATE], atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "header"),
    [
        ("WAV", {40: bytes(4)}),
        ("WAV", {4: bytes(4), 40: bytes(4)}),
        ("WAV", {4: struct.pack("<I", 36), 40: bytes(4)}),
        ("WAV", {4: b"\xff" * 4, 40: b"\xff" * 4}),
        ("RF64", {20: bytes(24)}),
        ("FLAC", {22: bytes(20)}),
    ],
)
def test_a_recording_whose_length_was_never_written_is_read_whole(kind, header):
    assert np.array_equal(heard(patched(saved(PCM, kind), header)), PCM / 32768)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("rate", "channels"), [(48_000, 1), (24_000, 2)])
def test_joined_recordings_follow_one_another(kind, rate, channels):
    samples = heard(tone(kind) + tone(kind, 500, rate, channels) + tone(kind, 700))
    assert len(samples) / RATE == pytest.approx(12, abs=0.25)
    assert [pitch_at(samples, second) for second in (1, 5, 9)] == [300, 500, 700]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("before", "after"), [(bytes(3000), bytes(9000)), (b"", ID3V1)], ids=["zeros", "tag"])
def test_padding_is_not_sound(kind, before, after):
    samples = heard(before + tone(kind) + after)
    assert len(samples) / RATE == pytest.approx(4, abs=0.1)
    assert pitch_at(samples, 0) == 300


@pytest.mark.parametrize("kind", ["FLAC", "mp3", "aac", "opus"])
def test_a_leading_tag_is_not_sound(kind):
    assert np.array_equal(heard(ID3V2 + tone(kind)), heard(tone(kind)))


def test_a_trailing_tag_that_is_not_utf8_does_no_harm():
    data = saved(PCM) + b"LIST\x10\0\0\0INFOINAM\4\0\0\0\xe9t\xe9\0"
    assert np.array_equal(heard(patched(data, {4: struct.pack("<I", len(data) - 8)})), PCM / 32768)


@pytest.mark.parametrize("kind", ["FLAC", "mp3", "aac", "m4a", "opus"])
def test_the_sound_goes_on_after_a_damaged_packet(kind):
    data = tone(kind)
    samples = heard(patched(data, {len(data) // 3: bytes(600)}))
    assert 3.6 < len(samples) / RATE < 4
    assert pitch_at(samples, 2) == 300


@pytest.mark.parametrize("kind", ["WAV", "FLAC"])
def test_channels_that_cancel_are_heard(kind):
    assert np.array_equal(heard(saved(np.stack([PCM, -PCM], 1), kind)), PCM / 32768)


def test_a_silent_channel_is_mixed_like_any_other():
    assert np.array_equal(heard(saved(np.stack([0 * PCM, PCM], 1))), PCM / 65536)


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "opus"])
def test_joined_recordings_share_the_limit(kind):
    with pytest.raises(RequestError, match="the limit is 10 seconds"):
        heard(tone(kind) * 3, max_seconds=10)


def test_countless_parts_are_refused(monkeypatch):
    monkeypatch.setattr(soundtrack, "MOST_PARTS", 3)
    assert len(heard(saved(PCM[:10]) * 3)) == 30
    with pytest.raises(RequestError, match="too many parts"):
        heard(saved(PCM[:10]) * 4)


def test_countless_damaged_packets_are_refused(monkeypatch):
    monkeypatch.setattr(container, "MOST_ERRORS", 3)
    data = tone("m4a")
    with pytest.raises(RequestError, match="damaged"):
        heard(patched(data, {len(data) // 3: bytes(3000)}))


def test_a_file_with_no_decodable_sound_says_so():
    m4a = tone("m4a")
    start = m4a.index(b"mdat") + 4
    blank = patched(m4a, {start: bytes(m4a.index(b"moov") - 4 - start)})
    silent_film = files.video([files.pixels(0)])
    for data in (b"", b"not a sound", bytes(5000), saved(PCM[:0]), m4a[:-2000], blank, silent_film):
        with pytest.raises(RequestError, match=r"^audio: .*no sound"):
            heard(data)
    assert not len(read_soundtrack(Attachment("video", silent_film, "video"), RATE))


def test_a_fault_of_ours_is_not_blamed_on_the_file(monkeypatch):
    data = tone("mp3")
    monkeypatch.setattr(av, "open", lambda file: None)
    with pytest.raises(TypeError, match="unexpected keyword"):
        heard(data)
