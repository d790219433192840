"""How a request is scheduled never changes its result. These requests sample, with every setting in play."""

from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
from msgspec.structs import replace

from omnitriton.engine.codec_runner import Chunk
from omnitriton.ops.device import Device
from omnitriton.ops.fused import FusedOps
from omnitriton.ops.plain import PlainOps
from omnitriton.protocol.messages import Close, Done, Failed, Frames, Prompt, TalkerRequest, Text
from omnitriton.protocol.topology import STAGES
from tests.support import chains, files
from tests.support.chains import assert_idle, chat, speech
from tests.support.chat_models import write_chat_model
from tests.support.reference import Reference, assert_same_audio, greedy

local_chain = partial(chains.local_chain, spoken_system_prompt="none")  # which would not fit the small caches here

SAMPLED = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.2, "max_tokens": 22}
SAMPLED |= {"talker": {"min_tokens": 26, "max_tokens": 26}, "predictor": {"repetition_penalty": 1.1}}
COMMON = " the old sea dog sat" * 8
REQUESTS = [
    chat(COMMON + " and ate", seed=1, **SAMPLED),
    chat(COMMON + " and ran", seed=2, **SAMPLED),
    chat("hi", seed=3, **SAMPLED),
    chat(COMMON, image=files.picture(files.pixels(1, 160, 160)), seed=4, **SAMPLED),
    chat(COMMON, image=files.picture(files.pixels(2, 160, 160)), seed=4, **SAMPLED),
    chat(COMMON, audio=files.wav(files.chirp(2)), seed=5, **SAMPLED),
]


@pytest.fixture(scope="module")
def plain(tiny):
    return local_chain(tiny, enable_prefix_caching=False, max_num_batched_tokens=4096)


@pytest.fixture(scope="module")
def alone(plain):
    traces = [plain.run(request)[0] for request in REQUESTS]
    assert len({str(trace.codes) for trace in traces}) == len({str(trace.tokens) for trace in traces}) == len(traces)
    return traces


def assert_same(traces, expected):
    for ours, theirs in zip(traces, expected, strict=True):
        assert (ours.tokens, ours.codes) == (theirs.tokens, theirs.codes)
        assert_same_audio(ours.audio, theirs.audio, steps=1)


def counter(chain, key):
    return [chain.workers[stage].counters()[key] for stage in ("thinker", "talker")]


def test_batched_equals_alone(plain, alone):
    traces = []
    busiest = 0
    for request in REQUESTS:
        traces.append(plain.start(request)[1])
        for _ in range(3):
            plain.turn()
            busiest = max(busiest, min(counter(plain, "running")))
    plain.settle()
    assert busiest >= 3
    assert_same(traces, alone)
    assert_idle(plain)


@pytest.mark.parametrize("budget", [7, pytest.param(16, marks=pytest.mark.slow)])
def test_chunked_prefill_equals_whole(tiny, alone, budget):
    assert_same(local_chain(tiny, enable_prefix_caching=False, max_num_batched_tokens=budget).run(*REQUESTS), alone)


def test_cache_on_equals_cache_off(tiny, alone):
    chain = local_chain(tiny)
    assert_same([chain.run(request)[0] for request in REQUESTS], alone)
    before = counter(chain, "reused_tokens")
    assert_same(chain.run(*REQUESTS), alone)
    assert min(before) >= 32
    assert min(np.subtract(counter(chain, "reused_tokens"), before)) >= 5 * 32
    assert_idle(chain)


@pytest.mark.parametrize("reuse", [pytest.param(False, marks=pytest.mark.slow), True])
def test_preempted_equals_not_preempted(tiny, alone, reuse):
    chain = local_chain(tiny, max_cache_tokens=176, enable_prefix_caching=reuse)
    assert_same(chain.run(*REQUESTS), alone)
    assert min(counter(chain, "preemptions")) > 0
    assert_idle(chain)


@pytest.mark.parametrize("limits", [{}, {"max_cache_tokens": 176, "max_num_batched_tokens": 16}])
def test_launching_a_step_ahead_equals_waiting_for_each(tiny, alone, monkeypatch, limits):
    monkeypatch.setattr(Device, "open", lambda _: Device(torch.device("cpu"), torch.float32, PlainOps(), queues=True))
    monkeypatch.setattr("omnitriton.engine.engine.CPU_REST", 0)  # as on a GPU
    chain = local_chain(tiny, **limits)
    stream, _ = chain.start(REQUESTS[0])
    for _ in range(9):
        chain.turn()
    chain.abort(stream)  # with a step of its own in flight
    assert_same(chain.run(*REQUESTS), alone)
    assert (min(counter(chain, "preemptions")) > 0) == bool(limits)
    assert_idle(chain)


def test_padded_to_a_graphs_size_equals_unpadded(tiny, alone, monkeypatch):
    replayed = set()

    class Padded(PlainOps):
        graphable = True

    class Capturing(Device):
        def capture(self, work, compiled):
            work()

            def replay():
                replayed.add((getattr(work.func, "__name__", ""), *work.args))
                work()

            return replay

    monkeypatch.setattr(Device, "open", lambda _: Capturing(torch.device("cpu"), torch.float32, Padded(), True, True))
    chain = local_chain(tiny, STAGES, max_num_seqs=8)
    assert_same(chain.run(*REQUESTS), alone)
    assert counter(chain, "graphed_steps") == counter(chain, "steps")
    assert ("_decode", 8) in replayed and {"_prefill", "_sample"} <= dict(replayed).keys()


def test_an_abort_at_any_moment_leaves_nothing_and_disturbs_nobody(plain, alone):
    _, bystander = plain.start(REQUESTS[0])
    for turns in range(6):
        stream, trace = plain.start(REQUESTS[1 + turns % 3])
        for _ in range(turns):
            plain.turn()
        plain.abort(stream)
    plain.settle()
    assert not trace.ended
    assert_same([bystander], alone[:1])
    assert_idle(plain)


def test_the_talker_starts_at_the_first_token_and_waits_for_the_rest(plain, alone):
    stream, trace = plain.start(alone[0].bodies(TalkerRequest, "talker")[0], "talker")
    for count, token in enumerate(alone[0].tokens, 1):
        plain.send(stream, "talker", Text("", [token]))
        plain.settle()
        assert 1 <= len(trace.codes) <= count
    plain.send(stream, "talker", Close())
    plain.settle()
    assert trace.codes == alone[0].codes


@pytest.mark.parametrize("frames", [1, 7, 32])
def test_the_codec_in_chunks_equals_transformers_on_the_whole(plain, reference, frames):
    codes = np.random.default_rng(0).integers(2048, size=(150, 16))
    runner = plain.workers["code2wav"].runner
    pcm = b"".join(runner.run([Chunk(1, at, codes[at : at + frames])])[0] for at in range(0, len(codes), frames))
    with torch.no_grad():
        whole = reference.model.code2wav(torch.from_numpy(codes.T[None])).flatten().numpy() * 32767
    assert_same_audio(np.frombuffer(pcm, np.int16), whole, steps=1)


def test_stop_tokens_end_the_text_and_the_speech(tiny, tmp_path, plain):
    """Random heads never stop, so each stop token is given a stronger copy of a row that is known to win."""
    free = plain.run(chat("hello", **greedy(8, 12)))[0]
    for file in tiny.iterdir():
        tensors = safetensors.torch.load_file(file) if file.suffix == ".safetensors" else {}
        for name, stop, winner in (
            ("thinker.lm_head.weight", 151645, free.tokens[5]),
            ("talker.codec_head.weight", 2150, free.codes[3][0]),
        ):
            if name in tensors:
                tensors[name][stop] = 1.01 * tensors[name][winner]
        (tmp_path / file.name).write_bytes(safetensors.torch.save(tensors) if tensors else file.read_bytes())
    expected = Reference(tmp_path).run([{"role": "user", "content": "hello"}], 8, 12, system=None)
    chain = local_chain(tmp_path)

    stopped = chain.run(chat("hello", **greedy(8, 12)))[0]
    assert (stopped.tokens, stopped.codes) == (expected.tokens, expected.codes) == (free.tokens[:5], free.codes[:3])
    assert {done.reason for done in stopped.bodies(Done, "front")} == {"stop"}

    forced = chain.run(
        chat("hello", **greedy(8, 12, min_tokens=8) | {"talker": {"ignore_eos": True, "max_tokens": 40}})
    )[0]
    assert (forced.tokens, len(forced.codes)) == (free.tokens, 40)


def test_a_reply_ends_where_the_context_does(tiny):
    trace = local_chain(tiny, max_model_len=32).run(chat("hi", **greedy(100, 100)))[0]
    thinker = next(body for source, _, body in trace.sent if source == "thinker" and isinstance(body, Done))
    assert (thinker.reason, sum(thinker.usage)) == ("length", 33)


def test_each_sampling_setting_changes_the_result(plain):
    def codes(**talker):
        predictor = talker.pop("predictor", {})
        return str(
            plain.run(
                speech("say this", seed=talker.pop("seed", 0), talker={"max_tokens": 12} | talker, predictor=predictor)
            )[0].codes
        )

    changes = [
        {},
        {"seed": 1},
        {"temperature": 0.1},
        {"top_k": 2},
        {"top_p": 0.1},
        {"repetition_penalty": 0.1},
        {"predictor": {"top_k": 2}},
    ]
    assert len({codes(**change) for change in changes}) == len(changes)
    assert codes() == codes()


def test_messages_that_would_index_outside_a_table_fail_only_their_stream(plain, alone):
    prompt = alone[3].bodies(Prompt, "thinker")[0]
    frames = alone[0].bodies(Frames, "code2wav")[0]
    traces = [
        plain.start(replace(prompt, tokens=[10**9] * len(prompt.tokens)), "thinker")[1],
        plain.start(replace(prompt, media=[replace(prompt.media[0], start=len(prompt.tokens))]), "thinker")[1],
        plain.start(TalkerRequest(replace(prompt, tokens=[-5])), "talker")[1],
        plain.start(prompt, "code2wav")[1],
    ]
    stream, trace = plain.start(next(body for _, to, body in alone[0].sent if to == "code2wav"), "code2wav")
    plain.send(stream, "code2wav", Frames(replace(frames.frames, data=b"\x7f" * 32)))
    assert_same(plain.run(REQUESTS[0]), alone[:1])
    assert all(each.bodies(Failed, "front") for each in [*traces, trace])
    assert_idle(plain)


@pytest.mark.skipif(torch.cuda.is_available(), reason="make bench checks this on a GPU")
def test_the_fused_path_with_its_padding_gives_the_same_tokens(tmp_path, monkeypatch):
    folder = write_chat_model(tmp_path, "qwen3_moe")
    requests = [list(range(5, 5 + length)) for length in (3, 20, 9)]

    def run():
        chain = local_chain(folder, STAGES[1:2], max_num_seqs=4, max_num_batched_tokens=24)
        parameters = chat("hi", seed=1, temperature=0.8, top_k=9, max_tokens=4).parameters
        traces = [chain.start(Prompt(tokens, "", parameters), "thinker")[1] for tokens in requests]
        chain.settle()
        return [trace.text for trace in traces]

    expected = run()
    monkeypatch.setattr(Device, "open", lambda _: Device(torch.device("cpu"), torch.float32, FusedOps()))
    assert run() == expected
    assert len(set(expected)) == 3


def test_a_talker_launches_no_step_ahead_of_a_first_frame(tiny, plain, monkeypatch):
    request = speech("Good morning.", seed=1, talker=SAMPLED["talker"])
    [expected] = plain.run(request)
    monkeypatch.setattr(Device, "open", lambda _: Device(torch.device("cpu"), torch.float32, PlainOps(), queues=True))
    chain = local_chain(tiny)
    _, trace = chain.start(request)
    while not trace.codes:
        chain.turn()
    assert (len(trace.codes), chain.workers["talker"].counters()["steps"]) == (1, 1)
    chain.settle()
    assert_same([trace], [expected])
