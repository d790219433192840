"""How a flow's streams are cut and scheduled, which never changes their samples."""

import itertools
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from omnitriton.protocol.messages import Array, Close, Code2WavRequest, Consumed, Frames
from omnitriton.stages import playback
from omnitriton.stages.arrays import to_array
from omnitriton.stages.code2wav import flow_matching
from tests.support.chains import local_chain, speech
from tests.support.reference import assert_same_audio


def test_a_decoder_that_looks_no_further_than_its_chunk_takes_none_for_the_last_while_more_may_come(tiny_qwen25):
    chain = local_chain(tiny_qwen25, ("code2wav",))
    codec = chain.workers["code2wav"].codec
    codec.chunking = codec.chunking._replace(ahead=0)
    block = codec.chunking.first

    def decoded(*sizes):
        stream, trace = chain.start(Code2WavRequest(), "code2wav")
        for size in sizes:
            chain.send(stream, "code2wav", Frames(Array("int16", (size, 1), np.ones(size, np.int16).tobytes())))
            chain.settle()
        chain.send(stream, "code2wav", Close())
        chain.settle()
        return trace.audio

    assert_same_audio(decoded(block, 5), decoded(block + 5))


def clone(chain, seed, prompt=60):
    """A stream whose clip and codes follow from the seed, all sent at once."""
    draw = np.random.default_rng(seed)
    mel, speaker = (to_array(torch.from_numpy(draw.standard_normal(size, "f"))) for size in ((2 * prompt, 80), 192))
    stream, trace = chain.start(Code2WavRequest(unplayed=prompt, mel=mel, speaker=speaker), "code2wav")
    chain.send(stream, "code2wav", codes(np.arange(100, 100 + prompt + 60)))
    chain.send(stream, "code2wav", Close())
    return trace


def codes(values):
    return Frames(Array("int16", (len(values), 1), np.array(values, np.int16).tobytes()))


def test_a_cached_clip_gives_the_samples_of_one_that_is_read_for_every_chunk(tiny_cosy):
    uncached = local_chain(tiny_cosy, ("code2wav",), flow_cache_bytes=0)
    room_for_two = 5 * uncached.workers["code2wav"].codec.dit.page_bytes
    cached = local_chain(tiny_cosy, ("code2wav",), flow_cache_bytes=room_for_two)

    def rounds(chain):
        """The clips have the same codes. Two share one, a third finds no room, and then it pushes another out."""
        heard = []
        for seeds in ([0, 0, 1, 2], [2], [2], [0, 1]):
            traces = [clone(chain, seed) for seed in seeds]
            chain.settle()
            heard += [trace.audio for trace in traces]
        return np.concatenate(heard), chain.workers["code2wav"].counters()["solved_frames"]

    (ours, fewer), (expected, more) = rounds(cached), rounds(uncached)
    assert_same_audio(ours, expected, steps=2)
    assert fewer < 0.7 * more


def test_the_talker_rests_until_the_decoder_wants_more(tiny_cosy, as_on_a_gpu):
    chain = local_chain(tiny_cosy, ("talker", "code2wav"))
    with mock.patch.object(chain.workers["code2wav"], "step", return_value=False):
        _, trace = chain.start(speech("Good morning.", seed=0, talker={"min_tokens": 50, "max_tokens": 50}))
        chain.settle()
        [asked] = trace.bodies(Consumed, "talker")
        assert len(trace.codes) == asked.wanted < 30
    chain.settle()
    assert (len(trace.codes), trace.ended) == (100, True)


def test_a_new_stream_waits_while_one_that_is_playing_has_no_time_to_spare(tiny_cosy, as_on_a_gpu, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(playback, "time", SimpleNamespace(monotonic=lambda: now[0]))
    chain = local_chain(tiny_cosy, ("code2wav",))

    def begin():
        stream, trace = chain.start(Code2WavRequest(), "code2wav")
        chain.send(stream, "code2wav", codes(range(100, 130)))
        chain.settle()
        return trace

    now[0] += len(begin().audio) / 24_000 - 0.1
    chain.workers["code2wav"]._recent_seconds = 60
    begin()
    assert chain.workers["code2wav"].counters()["steps"] == 1
    now[0] += 1  # the first has run dry for want of codes, which waiting would not help
    chain.settle()
    assert chain.workers["code2wav"].counters()["steps"] == 2


@pytest.mark.parametrize("slow", [False, True])
def test_a_first_chunk_that_would_run_out_waits_for_the_second(tiny_cosy, as_on_a_gpu, monkeypatch, slow):
    monkeypatch.setattr(flow_matching, "CALLS_A_CHUNK", 1e9 * slow)
    monkeypatch.setattr(flow_matching, "time", SimpleNamespace(monotonic=itertools.count(step=1e-4).__next__))
    chain = local_chain(tiny_cosy, ("code2wav",))
    chain.start(Code2WavRequest(), "code2wav")
    stream, trace = chain.start(Code2WavRequest(), "code2wav")
    heard = []
    for count in (28, 25):
        chain.send(stream, "code2wav", codes(range(100, 100 + count)))
        chain.settle()
        heard.append(len(trace.audio) // 480)
    assert heard == [0 if slow else 42, 92]
