"""What happens to a stream's samples on their way out, and whom a voice's name means."""

from types import SimpleNamespace

import numpy as np
import pytest

from omnitriton.families.qwen3_tts import PRESETS
from omnitriton.protocol.messages import Audio, Capabilities
from omnitriton.protocol.settings import Settings
from omnitriton.stages import playback
from omnitriton.stages.code2wav.output import Output
from omnitriton.stages.talker.voices import VoiceResolver
from omnitriton.stages.worker import Port

SPEECH = np.random.default_rng(0).integers(1000, 9000, 5000).astype(np.int16)
HISS = np.random.default_rng(1).integers(-60, 60, 30_000).astype(np.int16)


def played(samples, chunk, pauses=()):
    sent = []
    output = Output(Port("code2wav", lambda _, body: sent.append(body), id, id), 1, trim_silence=True)
    for position, seconds in pauses:
        output.pause(position, seconds)
    for at in range(0, len(samples), chunk):
        output.send(samples[at : at + chunk].tobytes())
    output.finish()
    return [np.frombuffer(body.pcm, np.int16) for body in sent if isinstance(body, Audio)]


@pytest.mark.parametrize("chunk", [7, 1920, 100_000])
@pytest.mark.parametrize(("quiet", "dropped"), [(0, 0), (700, 0), (9000, 8280), (30_000, 18_480)])
def test_leading_silence_is_trimmed_to_30_ms_in_any_chunks(chunk, quiet, dropped):
    samples = np.concatenate([HISS[:quiet], SPEECH, HISS[:3000], SPEECH])
    assert np.array_equal(np.concatenate(played(samples, chunk)), samples[dropped:])


def test_the_chunk_in_which_speech_starts_leaves_whole():
    assert [len(chunk) for chunk in played(np.concatenate([HISS[:100], SPEECH]), 1920)] == [1920, 1920, 1260]


@pytest.mark.parametrize("chunk", [7, 1920, 100_000])
def test_pauses_fall_at_their_samples_and_are_never_trimmed(chunk):
    audio = np.concatenate(played(SPEECH, chunk, [(0, 0.5), (2000, 0.25), (5555, 1)]))
    expected = [np.zeros(12_000), SPEECH[:2000], np.zeros(6000), SPEECH[2000:], np.zeros(24_000)]
    assert np.array_equal(audio, np.concatenate(expected))


def test_openais_names_find_a_preset_of_their_sex_in_the_requests_language(tmp_path):
    presets = ["ryan", "serena", "vivian", "uncle_fu", "aiden", "ono_anna", "sohee", "eric", "dylan"]
    voices = VoiceResolver(Capabilities("", "", [], [], [], presets), Settings(data_dir=str(tmp_path)), PRESETS)
    names = [None, "alloy", "ash", "onyx", "nova", "shimmer", "dylan"]
    assert [voices.resolve(name) for name in names] == ["ryan", "ryan", "ryan", "aiden", "serena", "vivian", "dylan"]
    assert [voices.resolve(name, "zh") for name in names[:5]] == ["serena", "serena", "uncle_fu", "uncle_fu", "serena"]
    assert [voices.resolve(name, "ja") for name in ("nova", "onyx")] == ["ono_anna", "aiden"]


def test_of_the_streams_that_have_run_dry_the_one_that_has_had_least_goes_first(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(playback, "time", SimpleNamespace(monotonic=lambda: now[0]))
    late, later, playing, new = (playback.Playback() for _ in range(4))
    later.add(1)
    late.add(2)
    playing.add(9)
    now[0] += 5
    assert sorted([playing, late, later, new], key=lambda each: each.rank) == [new, later, late, playing]
