"""What of a recording reaches Whisper, and where it is cut."""

import io
import random

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.whisper.generation_whisper import _dynamic_time_warping

from omnitriton.bench.recordings import recording
from omnitriton.families.whisper.alignment import ROW_SECONDS, token_starts
from omnitriton.families.whisper.speech_filter import LONGEST_PAUSE, MARGIN, SHORTEST_SPEECH, SpeechFilter
from omnitriton.families.whisper.windows import WindowReader
from omnitriton.media.vad import RATE
from omnitriton.protocol.messages import Attachment
from omnitriton.stages.encoder.languages import language_codes
from omnitriton.stages.encoder.pool import DecodePool
from omnitriton.stages.encoder.warm_up import run_alone
from omnitriton.stages.worker import Worker
from tests.support import files


def windows_of(samples, vad_filter=True):
    windows = []

    async def read(_):
        reader = WindowReader(Attachment("audio", files.wav(samples), "audio"), 30 * RATE, DecodePool(), vad_filter)
        while window := await reader.next():
            windows.append(window)
        assert reader.samples == len(samples)

    run_alone(Worker(), read)
    assert [window.last for window in windows] == [window is windows[-1] for window in windows]
    return windows


@pytest.mark.parametrize("seconds", [30, 30.01, 30.72, 33, 61, 122.88, 200])
def test_windows_are_cut_in_pauses_and_lose_nothing(seconds):
    loud = np.arange(int(seconds * RATE)) % (4 * RATE) < 3.5 * RATE
    samples = (np.random.default_rng(0).normal(0, 0.1, len(loud)) * (loud + 0.01)).astype(np.float32)
    windows = [window.samples for window in windows_of(samples, vad_filter=False)]
    assert np.array_equal(np.concatenate(windows), samples)
    assert all(3 * RATE <= len(window) <= 30 * RATE for window in windows)
    assert not loud[np.cumsum([*map(len, windows)])[:-1].astype(int)].any()
    assert (len(windows) == 1) == (seconds == 30)


def test_the_benchmarks_recordings_pass_the_filter_whole():
    samples, _ = soundfile.read(io.BytesIO(recording(100, RATE, random.Random(0))), dtype="float32")
    assert sum(len(window.samples) for window in windows_of(samples)) > 0.99 * len(samples)


@settings(deadline=None)
@given(st.lists(st.integers(1, 3 * LONGEST_PAUSE), min_size=1, max_size=12), st.booleans(), st.integers(1, 9))
def test_the_filter_keeps_all_speech_with_its_margins_and_no_long_pause(runs, begins_speaking, pieces):
    spoken = (np.arange(len(runs)) + begins_speaking) % 2 == 1
    probabilities = np.repeat(spoken, runs).astype(float)
    speech_filter = SpeechFilter()
    kept = []
    for piece in np.array_split(probabilities, pieces):
        kept += speech_filter.add([None] * len(piece), piece, piece)
    numbers = [frame.number for frame in kept + speech_filter.finish()]
    speech = np.flatnonzero(np.repeat(spoken & (np.array(runs) >= SHORTEST_SPEECH), runs))
    distances = [np.abs(speech - number).min(initial=10**6) for number in range(len(probabilities))]
    assert numbers == sorted(set(numbers))
    assert {number for number, distance in enumerate(distances) if distance <= MARGIN} <= set(numbers)
    assert all(distances[number] <= LONGEST_PAUSE // 2 for number in numbers)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (12, 5), (20, 150)])
def test_the_path_is_transformers(shape):
    affinities = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    tokens, rows = _dynamic_time_warping(-affinities)
    expected = [rows[tokens == token][0] for token in range(shape[0])]
    assert (token_starts(affinities) / ROW_SECONDS).round().tolist() == expected


@pytest.mark.parametrize(
    ("given", "codes"),
    [
        ("en-US", ["en"]),
        ("pt_BR", ["pt"]),
        ("zh-Hant-TW", ["zh"]),
        (" Italian ", ["it"]),
        ("nb-NO, iw,fil", ["no", "he", "tl"]),
        ("en-GB,en-US,de", ["en", "de"]),
        ("Sichuanese", ["Sichuanese"]),
        ("auto", []),
        (None, []),
    ],
)
def test_languages_are_read_as_clients_send_them(given, codes):
    assert language_codes(given) == codes
