"""Clips to clone, in the test's own process: batched = alone, cached = fresh, and what the threads promise."""

import threading
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from omnitriton.engine.codec_runner import LONGEST_CHUNK
from omnitriton.families import registry
from omnitriton.families.cosyvoice3 import reference_audio as cosy_cloning
from omnitriton.families.qwen3_tts import models
from omnitriton.families.qwen3_tts import reference_audio as tts_cloning
from omnitriton.families.qwen3_tts.config import CODEC_FOLDER, CodecConfig
from omnitriton.loading.weights import MetaWeights, SavedWeights
from omnitriton.media.voice_store import Clip, VoiceStore
from omnitriton.ops.device import Device
from omnitriton.ops.plain import PlainOps
from omnitriton.protocol.messages import Array, Close, Code2WavRequest, Frames, Speech
from omnitriton.protocol.parameters import Parameters
from omnitriton.protocol.settings import Settings
from omnitriton.protocol.topology import SAMPLE_RATE
from omnitriton.stages.cache import ContentCache
from omnitriton.stages.code2wav.codec import CodecWorker
from omnitriton.stages.talker.reference_audio import MOST_WAITING, ReferenceAudio
from omnitriton.stages.worker import Port
from tests.support import files
from tests.support.reference import assert_same_audio
from tests.support.servers import wait_for
from tools.local_chain import LocalChain

CPU = Device(torch.device("cpu"), torch.float32, PlainOps())
PATIENCE = 20  # seconds
SHORTEST = SAMPLE_RATE
LONGEST = 61 * SAMPLE_RATE // 2


class Padding(PlainOps):
    graphable = True


def noise(length, seed=0):
    return np.random.default_rng([seed, length]).normal(0, 0.3, length).astype(np.float32)


@pytest.fixture(scope="module")
def base(tts_checkpoints):
    return registry.load(Settings(str(tts_checkpoints["base"]), device="cpu"))


def open_cloner(family, device):
    weights, codec = (SavedWeights(device, family.checkpoint.weight_files(folder)) for folder in ("", CODEC_FOLDER))
    return tts_cloning.ReferenceEncoder(weights, codec, family.config, family.codec_config)


def test_qwen3_tts_clips_in_a_padded_batch_are_encoded_as_they_are_alone(base):
    alone = open_cloner(base, CPU)
    padded = open_cloner(base, replace(CPU, ops=Padding(), queues=True))
    # On both sides of the edges of a frame, of the transformer's half frames, of each stride, and of a bucket.
    lengths = [LONGEST, SHORTEST, 24_001, 24_959, 24_960, 24_961, 25_919, 26_881, 26_903, 64 * 1920, 122_881, 200_003]
    waiting = [noise(length) for length in lengths]
    sizes = []
    while waiting:
        chosen = padded.choose([len(clip) for clip in waiting])
        batch = [waiting.pop(at) for at in reversed(chosen)]
        sizes.append(len(batch))
        for clip, ours in zip(batch, padded.encode(batch), strict=True):
            (expected,) = alone.encode([clip])
            assert ours.codes.shape == (-(-len(clip) // 1920), 16)
            assert ours.codes.tolist() == expected.codes.tolist()
            np.testing.assert_allclose(ours.embedding, expected.embedding, atol=2e-5)
    assert sizes == [1, 8, 3]


def test_what_lies_beyond_a_clip_does_not_reach_its_codes(base):
    """A clip alone is filled up to a whole frame too, so the test above cannot show this."""
    mimi = open_cloner(base, CPU)._mimi
    lengths = torch.tensor([1921, 1945, 2041, 2879, 2881, 3001])
    samples = torch.from_numpy(noise(3840)).repeat(len(lengths), 1)
    loud = samples + 50 * (torch.arange(3840) >= lengths[:, None])
    assert torch.equal(mimi(loud, lengths), mimi(samples, lengths))


def test_a_graph_can_record_the_published_encoders(base):
    """The meta device has no values to read, and no tensor of the host's may take part."""

    class OnlyOnTheDevice(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            assert all(each.is_meta for each in args if isinstance(each, torch.Tensor)), operation
            return operation(*args, **(kwargs or {}))

    weights = MetaWeights(torch.bfloat16)
    reference_encoder = tts_cloning.ReferenceEncoder(weights, weights, base.config, CodecConfig())
    with OnlyOnTheDevice():
        reference_encoder._forward(2, tts_cloning.BUCKETS[0])


def test_cosyvoice3_clips_side_by_side_are_encoded_as_they_are_alone(tiny_cosy):
    family = registry.load(Settings(str(tiny_cosy), device="cpu"))
    reference_encoder = cosy_cloning.ReferenceEncoder(family.checkpoint, family.config)
    clips = [noise(length) for length in (24_001, 61_237, 30_719)]
    for clip, ours in zip(clips, reference_encoder.encode(clips), strict=True):
        (expected,) = reference_encoder.encode([clip])
        assert ours.codes == expected.codes
        assert torch.equal(ours.embedding, expected.embedding)
        assert torch.equal(ours.mel, expected.mel)


def test_priming_without_the_vocoder_gives_the_same_samples(base):
    config = base.codec_config.decoder_config
    weights = SavedWeights(CPU, base.checkpoint.weight_files(CODEC_FOLDER))
    reach = models.vocoder_receptive_field(config)
    codes = np.random.default_rng(0).integers(2048, size=(LONGEST_CHUNK + 20, 16)).astype(np.int16)

    def decode(receptive_field):
        codec = models.Code2Wav(weights, config, 3)
        codec.vocoder._upsamplers[0].depthwise.state.fill_(torch.nan)  # as the slots' last streams might leave them
        chain = LocalChain({"code2wav": CodecWorker(codec, 3, SAMPLE_RATE, receptive_field)})
        traces = []
        for unplayed in (reach - 1, reach + 1, LONGEST_CHUNK + 17):
            stream, trace = chain.start(Code2WavRequest(unplayed=unplayed), "code2wav")
            own = codes[: unplayed + 3]
            chain.send(stream, "code2wav", Frames(Array("int16", own.shape, own.tobytes())))
            chain.send(stream, "code2wav", Close())
            traces.append(trace)
        chain.settle()
        assert all(trace.ended for trace in traces)
        return np.concatenate([trace.audio for trace in traces])

    assert_same_audio(decode(reach), decode(None), steps=1)


class Gated:
    """An encoder that waits for the test. A clip's encoding is its first samples, and one of `BAD` samples fails."""

    BAD = SHORTEST + 13

    def __init__(self):
        self.batches = []
        self.most_waiting = 0
        self.gate = threading.Event()
        self.gate.set()

    def choose(self, lengths):
        self.most_waiting = max(self.most_waiting, len(lengths))
        return list(range(len(lengths)))

    def encode(self, clips):
        self.batches.append(len(clips))
        assert self.gate.wait(PATIENCE)
        if any(len(clip) == self.BAD for clip in clips):
            raise ValueError("no good")
        return [clip[:25].copy() for clip in clips]


class Bench:
    def __init__(self, folder):
        self.encoder = Gated()
        self.store = VoiceStore(folder)
        self.clips = ReferenceAudio(self.encoder, self.store, CPU)
        self.ports = []

    def ask(self, clip=None, voice=""):
        """A future of the encoding, or of the stream's failure."""
        result = Future()
        file = files.wav(clip, SAMPLE_RATE) if isinstance(clip, np.ndarray) else clip
        speech = Speech(text="Hi.", parameters=Parameters(), ref_audio=file)
        self.ports.append(Port("talker", lambda _, body: result.set_result(body), lambda _: None, lambda: None))
        self.clips.submit(self.ports[-1], speech, voice, lambda encoding, _: result.set_result(encoding))
        return result

    def hold(self):
        """Keeps the encoder thread busy with a clip, until `release`."""
        self.encoder.gate.clear()
        self.encoder.batches.clear()
        self.ask(noise(SHORTEST, seed=999))
        wait_for(lambda: self.encoder.batches)

    def release(self, waiting):
        def queued():
            with self.clips._lock:
                return len(self.clips._overflow) + sum(len(clip.requests) for clip in self.clips._pending.values())

        wait_for(lambda: queued() == 1 + waiting)
        self.encoder.gate.set()


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path)
    yield bench
    bench.encoder.gate.set()


def assert_encoded(results, clips):
    assert [result.result(PATIENCE).tolist() for result in results] == [clip[:25].tolist() for clip in clips]


def test_waiting_clips_are_one_batch_in_which_equal_ones_count_once_and_cancelled_ones_not_at_all(bench):
    bench.hold()
    clips = [noise(SHORTEST, seed) for seed in (1, 2, 1, 1, 3, 4)]
    results = [bench.ask(clip) for clip in clips]
    wait_for(lambda: sum(len(clip.requests) for clip in list(bench.clips._pending.values())) == 7)
    bench.ports[1].close()  # others still want its clip
    bench.ports[-1].close()
    bench.release(6)
    assert_encoded(results[1:-1], clips[1:-1])
    assert bench.encoder.batches == [1, 3]
    assert not results[0].done()


def test_a_cached_clip_is_the_fresh_one_and_waits_for_no_other_even_in_an_overload(bench):
    known = noise(SHORTEST)
    assert_encoded([bench.ask(known)], [known])
    bench.store.add("ada", Clip(known.tobytes()))
    bench.hold()
    clips = [noise(SHORTEST, seed) for seed in range(1, 3 * MOST_WAITING)]
    results = [bench.ask(clip) for clip in clips]
    assert_encoded([bench.ask(known), bench.ask(voice="ada")], [known, known])
    bench.release(len(clips))
    assert_encoded(results, clips)
    assert bench.encoder.most_waiting == MOST_WAITING
    assert bench.clips.encoded == 2 + len(clips)


def test_a_bad_clip_fails_alone(bench):
    bench.store.add("edited", Clip(noise(LONGEST + 1).tobytes()))
    bench.hold()
    good = [noise(SHORTEST, seed) for seed in (1, 2)]
    results = [bench.ask(clip) for clip in good]
    unencodable = bench.ask(noise(Gated.BAD))
    assert "the file is damaged" in bench.ask(b"not a sound!").result(PATIENCE).message
    assert "add the voice again" in bench.ask(voice="edited").result(PATIENCE).message
    bench.release(3)
    assert_encoded(results, good)
    assert "no good" in unencodable.result(PATIENCE).message


def test_the_cache_drops_the_least_recently_used_to_keep_its_budget():
    cache = ContentCache(250, lambda encoding: encoding.nbytes)
    for digest in (b"a", b"b"):
        cache.put(digest, np.zeros(100, np.int8))
    cache.get(b"a")
    cache.put(b"c", np.zeros(100, np.int8))
    assert [cache.get(digest) is not None for digest in (b"a", b"b", b"c")] == [True, False, True]
