"""HunyuanImage-3.0, against the recordings in recorded/hunyuan."""

import hashlib
import json
import math
import re
import time
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from omnitriton.backends.transport.envelopes import Assembler, pack
from omnitriton.client import OmnitritonError
from omnitriton.families import registry
from omnitriton.families.hunyuan_image import ar_model, backbone, dense
from omnitriton.families.hunyuan_image.ar import AHEAD
from omnitriton.families.hunyuan_image.config import read_config
from omnitriton.kernels.operands import Layout
from omnitriton.layers.dense import Member, run_layers
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.weights import SavedWeights
from omnitriton.ops import device
from omnitriton.ops.device import Device, Sharding
from omnitriton.ops.fused import FusedOps
from omnitriton.ops.plain import PlainOps
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.messages import Abort, DitRequest, Envelope, Failed, Files, VaeRequest, encode
from omnitriton.protocol.parameters import DiffusionParameters
from omnitriton.protocol.settings import Settings
from omnitriton.protocol.topology import FRONT
from omnitriton.stages.arrays import to_array, to_tensor
from tests.support import servers
from tests.support.chains import assert_idle
from tests.support.drawings import Case, LocalStages, gap, pixels, ramps
from tools.checkpoints import tiny_hunyuan

RECORDED = servers.ROOT / "tests/recorded/hunyuan"
TOKENS = json.loads((RECORDED / "tokens.json").read_text())
GREEDY = {"temperature": 0}
SLICED = {"tensor_parallel_size": 2}
BY_EXPERT = {"tensor_parallel_size": 2, "enable_expert_parallel": True}


class Asked(NamedTuple):
    text: str
    case: Case

    def but(self, **parameters):
        return Asked(self.text, self.case._replace(parameters=self.case.parameters | parameters))


def asked(text, seed, size=None, images=(), **parameters):
    sides = dict(zip(("width", "height"), size, strict=True)) if size else {}
    return Asked(text, Case({"seed": seed, "num_inference_steps": 3, **sides, **parameters}, images))


CASES = {
    "thought": asked("a red cat", 1, **GREEDY),
    "rewritten": asked("a old boat", 2, (72, 56), bot_task="recaption", **GREEDY),
    "cut_short": asked("a red cat", 3, (64, 64), max_tokens=3, **GREEDY),
    "direct": asked("a boat at dawn", 3, (64, 64), bot_task="image"),
    "edited": asked("add a red cat", 4, images=(ramps(50, 40, 1),), **GREEDY),
    "combined": asked("put them side by side", 5, (56, 72), (ramps(50, 40, 1), ramps(62, 50, 2)), bot_task="image"),
}


def assert_recorded(name, made):
    """At most a few values may round the other way."""
    wanted = pixels([(RECORDED / f"{name}.png").read_bytes()])
    assert gap(made, wanted) <= 1 and (made != wanted).mean() < 0.01


def assert_tokens(name, onward):
    """A picture's time has a placeholder of its own there, and the separator too."""
    for branch, ours in zip(("tokens", "negative"), onward.tokens, strict=True):
        wanted = np.array(TOKENS[name][branch])
        found = to_tensor(ours).numpy()
        for each in onward.media:
            wanted[each.start :][: each.vectors.shape[0]] = found[each.start]
        assert found.tolist() == wanted.tolist()


def rewritten(name):
    found = re.search(r"([^>]|<img_ratio_\d+>)*(?=</recaption>)", TOKENS[name]["written"])
    return re.sub(r"<\w+>", "", found[0]) if found else ""


def sent_on(traces):
    return [onward for trace in traces for onward in trace.bodies(DitRequest, "dit")]


def served(server, request):
    return server.client.draw(request.text, **request.case.files(), **request.case.parameters).result()


def handed_over(server, request):
    """What the server's ar stage sends on."""
    owner = f"test {time.monotonic()}"
    assembler = Assembler()
    messages = pack(FRONT, "ar", owner, request.case.opening(request.text))
    while True:
        for message in server.envelope("ar", encode(Envelope(owner, "ar", messages))).messages:
            body = assembler.add(message)
            assert not isinstance(body, Failed), body
            if isinstance(body, DitRequest):
                server.envelope("ar", encode(Envelope(owner, None, pack(FRONT, "ar", owner, Abort()))))
                return body
        messages = []


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_hunyuan.write(tmp_path_factory.mktemp("tiny hunyuan"))


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    """Two ranks in each stage: slices of every expert in one, and half the experts in the other."""
    with servers.built(
        tmp_path_factory.mktemp("models"), folder, stages=json.dumps({"ar": SLICED, "dit": BY_EXPERT})
    ) as running:
        yield running


@pytest.fixture(scope="module")
def local(folder):
    return LocalStages(folder)


@pytest.mark.parametrize("name", CASES)
def test_the_server_gives_the_references_text_and_picture(server, name):
    reply = served(server, CASES[name])
    assert_recorded(name, pixels(reply.images))
    assert reply.text == rewritten(name)
    assert reply.num_output_tokens == len(re.findall(r" \w+|<.*?>", TOKENS[name]["written"]))
    assert reply.finish_reason == ("length" if name == "cut_short" else "stop")


@pytest.mark.parametrize("name", ["thought", "edited"])
def test_the_server_hands_over_the_references_tokens_and_draws_the_same_without_their_cache(server, name):
    onward = handed_over(server, CASES[name])
    assert_tokens(name, onward)
    length = onward.tokens[0].shape[0]
    computed = []
    for opening in onward, replace(onward, cache=[]):
        before = server.client.status()["stages"]["dit"]["prompt_tokens"]
        [made] = server.trace(opening, ["dit", "vae"]).bodies(Files, FRONT)
        assert_recorded(name, pixels(made.files))
        computed.append(server.client.status()["stages"]["dit"]["prompt_tokens"] - before)
    assert computed[1] - computed[0] == length - 1
    server.wait_until_idle()


def test_the_unary_model_joins_the_text_and_a_cancelled_request_leaves_nothing(server):
    chunks = iter(server.client.draw("a cat", bot_task="image", num_inference_steps=200))
    assert next(chunks).progress
    chunks.close()
    text, case = CASES["rewritten"]
    result = servers.infer(server, "image_unary", text_input=text, sampling_parameters=case.parameters)
    assert result.as_numpy("text_output")[0].decode() == rewritten("rewritten") != ""
    server.wait_until_idle()


@pytest.mark.parametrize(
    ("request_", "complaint"),
    [
        (asked("a cat", 0, (66, 64)), "multiple of 4"),
        (asked("a cat", 0, negative_prompt="fog"), "negative_prompt: has no meaning"),
        (asked("a cat", 0, bot_task="image", top_k=3), "top_k: has no meaning"),
        (asked("a cat", 0, images=(ramps(8, 8, 1),) * 4), "takes 3 at most"),
        (asked("x" * 2100, 0), "the context holds 2048"),
    ],
)
def test_a_bad_request_is_told_why(server, request_, complaint):
    with pytest.raises(OmnitritonError, match=complaint):
        served(server, request_)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"enable_kv_hand_over": False}, marks=pytest.mark.slow),
        {"max_cache_tokens": 720, "max_num_batched_tokens": 32},
    ],
)
def test_one_rank_draws_them_all_at_once(folder, settings):
    stages = LocalStages(folder, **settings)
    traces = {name: stages.start(case, text) for name, (text, case) in CASES.items()}
    servers.wait_for(lambda: not stages.chain.loops["ar"].turn() and len(sent_on(traces.values())) > 1)
    for name, trace in traces.items():
        assert_recorded(name, stages.finish(trace))
        assert_tokens(name, *trace.bodies(DitRequest, "dit"))
    assert stages.dit.counters()["batched_steps"]
    assert bool(stages.dit.counters()["handed_tokens"]) == settings.get("enable_kv_hand_over", True)
    stages.chain.settle()
    assert_idle(stages.chain)


def test_a_preempted_edit_computes_its_picture_again(folder):
    """The cache holds both prompts, and not what they grow to."""
    stages = LocalStages(folder, max_cache_tokens=464, enable_prefix_caching=False)
    traces = {name: stages.start(CASES[name].case, CASES[name].text) for name in ("thought", "edited")}
    ar = stages.chain.workers["ar"]
    stages.chain.turn()
    ar._prompt_worker._thread.submit(int).result()  # so that they start together
    for name, trace in traces.items():
        assert_recorded(name, stages.finish(trace))
    assert ar.counters()["preemptions"]


def test_the_base_checkpoint_has_no_roles_and_takes_no_picture(tmp_path):
    stages = LocalStages(tiny_hunyuan.write(tmp_path, tiny_hunyuan.BASE))
    (text, case) = asked("a boat at dawn", 6)
    assert_recorded("base", stages.draw(case, text))
    with pytest.raises(AssertionError, match="takes only text"):
        stages.draw(CASES["edited"].case)


def test_the_prompt_the_picture_given_and_the_guidance_all_matter(local):
    text, case = CASES["combined"]
    usual = local.draw(case, text)
    assert gap(local.draw(case, "put them one by one.."), usual) > 5
    assert gap(local.draw(case._replace(images=case.images[::-1]), text), usual) > 5
    assert gap(local.draw(CASES["combined"].but(guidance_scale=1).case, text), usual) > 5


def test_several_pictures_share_one_prompt_and_marks_in_it_stay_text(local):
    text, case = CASES["direct"].but(n=2)
    first, second = local.draw(case, text)
    assert_recorded("direct", first[None])
    assert gap(first, second) > 50
    local.finish(trace := local.start(CASES["direct"].case, "<boi><think>"))
    ids = local.chain.workers["ar"].template.ids
    tokens = to_tensor(trace.bodies(DitRequest, "dit")[0].tokens[0])
    assert [int((tokens == ids[mark]).sum()) for mark in ("<boi>", "<think>")] == [1, 0]


def test_few_caches_wait_for_the_dit_stage(local):
    text, case = CASES["direct"].but(width=8, height=8)
    traces = [local.start(case, text) for _ in range(AHEAD + 2)]
    ar = local.chain.workers["ar"]
    servers.wait_for(lambda: not local.chain.loops["ar"].turn() and len(ar.finished) == len(traces))
    assert len(sent_on(traces)) == AHEAD
    made = [local.finish(trace) for trace in traces]
    assert gap(made[0], made[-1]) <= 1


@pytest.mark.parametrize("work", ["fill_cache", "_read"])
def test_running_out_of_memory_for_a_picture_or_a_cache_fails_that_request_alone(folder, monkeypatch, work):
    def full_for_edits(decoder, cache, first, *more):
        if work == "fill_cache" or len(first) == len(TOKENS["edited"]["tokens"]) - 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return plain(decoder, cache, first, *more)

    plain = getattr(ar_model, work)
    stages = LocalStages(folder)
    with monkeypatch.context() as patch:
        patch.setattr(ar_model, work, full_for_edits)
        edited, thought = (stages.start(CASES[name].case, CASES[name].text) for name in ("edited", "thought"))
        assert_recorded("thought", stages.finish(thought))
        with pytest.raises(AssertionError, match="out of memory"):
            stages.finish(edited)
    assert_recorded("edited", stages.draw(CASES["edited"].case, CASES["edited"].text))
    stages.chain.settle()
    assert_idle(stages.chain)


def test_nan_is_an_error(local):
    latents = torch.full((1, local.dit._config.vae.latent_channels, 2, 2), torch.nan)
    _, trace = local.chain.start(VaeRequest(DiffusionParameters(), to_array(latents)), "vae")
    with pytest.raises(AssertionError, match="NaN"):
        local.finish(trace)


def test_a_request_beats_the_checkpoints_shift_and_needs_no_use_for_the_operators_temperature(tmp_path):
    folder = tiny_hunyuan.write(tmp_path, tiny_hunyuan.INSTRUCT | {"flow_shift": 1.0})
    stages = LocalStages(folder, default_draw_parameters=json.dumps(GREEDY))
    text, case = CASES["direct"].but(**GREEDY)
    made = stages.draw(case.given(flow_shift=tiny_hunyuan.COMMON["flow_shift"]), text)
    assert_recorded("direct", made)
    assert gap(stages.draw(case, text), made) > 5


def test_the_dit_stage_refuses_what_would_stop_it(local):
    local.finish(trace := local.start(CASES["combined"].case))
    [good] = trace.bodies(DitRequest, "dit")
    for change in (
        {"tokens": [to_array(to_tensor(each) + 1024) for each in good.tokens]},
        {"cache": [to_array(torch.zeros(4, 2, 1, 16))] * 2},
        {"media": good.media[::-1]},
        {"noise": replace(good.noise, data=b"")},
    ):
        _, trace = local.chain.start(replace(good, **change), "dit")
        local.chain.settle()
        assert "not for this model" in trace.bodies(Failed, FRONT)[0].message


def test_ranks_that_outnumber_the_kv_heads_read_their_own_query_heads(folder):
    checkpoint = Checkpoint(str(folder))

    def heads(split):
        weights = SavedWeights(Device(torch.device("cpu"), torch.float32, PlainOps(), split=split), files)
        return backbone.load_decoder(weights, read_config(checkpoint)).layers[0].qkv.weight.unflatten(0, (-1, 16))

    files = checkpoint.weight_files()
    assert torch.equal(heads(Sharding(3, 4)), heads(Sharding())[[6, 7, 9, 11]])


def test_the_kernels_run_these_layers_as_the_dense_pass_does(folder):
    """Five rows as a prompt and one more alone, on a GPU or through the kernel interpreter."""
    checkpoint = Checkpoint(str(folder))
    place = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    fused, plain = (
        backbone.load_decoder(
            SavedWeights(Device(place, torch.float32, ops), checkpoint.weight_files()), read_config(checkpoint)
        )
        for ops in (FusedOps(), PlainOps())
    )
    del fused.layers[1:], plain.layers[1:]
    x = torch.randn(6, 64).to(place)
    places = dense.offsets(6, [(1, 2, 2)])
    wanted = run_layers(plain, x.clone(), places, [Member(plain.new_cache(0), dense.stretches(0, 6, []))])
    cache = fused.new_cache(16)
    rope = fused.rotary(torch.from_numpy(places).to(place))
    ints = partial(torch.tensor, dtype=torch.int32, device=place)
    for start, end in (0, 5), (5, 6):
        layout = Layout(ints(range(start, end)), ints([[0, end - start, start, 0]]), ints([0]), end - start)
        fused(x[start:end], rope[start:end], cache, layout)
    torch.testing.assert_close(x, wanted, atol=2e-4, rtol=2e-4)


def test_every_published_tensor_is_read_at_its_shape(tmp_path):
    shapes = tiny_hunyuan.tensors_read(
        read_config(Checkpoint(str(tiny_hunyuan.describe(tmp_path, tiny_hunyuan.config()))))
    )
    assert json.loads((RECORDED / "published.json").read_text()) == {
        "tensors": len(shapes),
        "parameters": sum(map(math.prod, shapes.values())),
        "sha256": hashlib.sha256(json.dumps(shapes, sort_keys=True).encode()).hexdigest(),
    }


def test_too_few_cards_are_told_how_many_it_takes(tmp_path, monkeypatch):
    def pretend(cls, settings, rank=0):
        split = Sharding(rank, settings.tensor_parallel_size, settings.enable_expert_parallel)
        return cls(torch.device("cuda"), torch.bfloat16, PlainOps(), split=split)

    def cache(stage, **stages):
        settings = Settings(model="", image_model=model, device="cuda", stages=json.dumps(stages))
        return registry.memory_plan(settings).cache_bytes(stage)

    model = str(tiny_hunyuan.describe(tmp_path, tiny_hunyuan.config()))
    monkeypatch.setattr(Device, "open", classmethod(pretend))
    monkeypatch.setattr(device, "gpu_sizes", lambda: [85_000_000_000] * 8)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    with pytest.raises(SetupError, match="takes 8 such cards"):
        cache("dit")
    four = {"tensor_parallel_size": 4}
    assert cache("ar", ar=four | {"devices": "0,1,2,3"}, dit=BY_EXPERT | four | {"devices": "4,5,6,7"}) > 1 << 30


@pytest.mark.parametrize(
    ("shape", "settings", "complaint"),
    [
        ({"cfg_distilled": True}, {}, "not the distilled one"),
        ({"moe_topk": [2, 3]}, {}, "moe_topk"),
        ({}, {"dit_quantization": "fp8"}, "dit_quantization: HunyuanImage does not have that"),
        ({}, {"stages": '{"ar": {"tensor_parallel_size": 3}}'}, "choose from 1, 2, 4, 8"),
    ],
)
def test_what_cannot_be_served_stops_the_start(tmp_path, shape, settings, complaint):
    model = str(tiny_hunyuan.describe(tmp_path, tiny_hunyuan.config(tiny=True, layers=2) | shape))
    with pytest.raises(SetupError, match=complaint):
        registry.build_worker("ar", Settings(image_model=model, device="cpu", load_format="dummy", **settings))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stages", "hand_over"),
    [
        ({}, "true"),
        ({}, "false"),
        ({"ar": BY_EXPERT, "dit": SLICED}, "true"),
        ({"ar": {"tensor_parallel_size": 4}}, "true"),
    ],
)
def test_other_splits_give_the_same(folder, tmp_path, stages, hand_over):
    with servers.built(tmp_path, folder, stages=json.dumps(stages), enable_kv_hand_over=hand_over) as running:
        for name, request in CASES.items():
            reply = served(running, request)
            assert_recorded(name, pixels(reply.images))
            assert reply.text == rewritten(name)
        assert bool(running.client.status()["stages"]["dit"]["handed_tokens"]) == (hand_over == "true")
