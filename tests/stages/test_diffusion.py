"""What the drawing stages do between steps, and their settings. They run in the test's process, a turn at a time."""

import json
import shutil
import threading
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
import transformers

from omnitriton.families import registry
from omnitriton.families.pipelines import preprocessing
from omnitriton.families.qwen_image.text_encoder import QwenPromptWorker
from omnitriton.layers import projection
from omnitriton.loading import memory
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.messages import DitRequest, Failed, Files, Progress
from omnitriton.protocol.parameters import DiffusionParameters
from omnitriton.protocol.settings import Settings
from omnitriton.protocol.topology import FRONT
from omnitriton.stages.diffusion.denoising import cache_dit
from omnitriton.stages.diffusion.vae import Autoencoder
from tests.support.chains import assert_idle, needs_on_a_gpu
from tests.support.drawings import CASES, CLIP, GUIDED, OTHER, SMALL, Case, LocalStages, gap, photo, stock
from tests.support.dreamid import FILMS
from tools.checkpoints import diffusion_presets

OWN_AND_GENERAL = pytest.mark.parametrize("name", ["qwen_image", "wan21"])
QUICK = {"qwen_image": Case(SMALL | GUIDED), "wan21": Case(CLIP)}
# These have a dit stage of their own, and no diffusers pipeline to compare with.
UNIFIED = {"bagel": Case(SMALL), "mammoth": Case(SMALL), "dreamid": FILMS["one"][0]}
QUICK |= UNIFIED
EVERY_KIND = pytest.mark.parametrize("name", QUICK)


def turn_until(stages, condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0 if stages.chain.turn() else 0.01)


def failure(stages, case):
    trace = stages.start(case)
    turn_until(stages, lambda: trace.ended)
    [failed] = trace.bodies(Failed, FRONT)
    return failed


@EVERY_KIND
def test_a_cancelled_job_takes_no_further_step(tiny_drawing, name):
    stages = LocalStages(tiny_drawing(name))
    stream, trace = stages.chain.start(QUICK[name].given(num_inference_steps=50).opening(), "ar")
    turn_until(stages, lambda: len(trace.bodies(Progress, FRONT)) == 2)
    stages.chain.abort(stream)
    stages.chain.settle()
    assert stages.dit.counters()["steps"] == 2 and not stages.dit.jobs
    assert not [thread for thread in threading.enumerate() if thread.name == "pipeline"]


@EVERY_KIND
def test_a_small_job_passes_a_large_one(tiny_drawing, name):
    stages = LocalStages(tiny_drawing(name))
    large = stages.start(QUICK[name].given(width=256, height=256, num_inference_steps=50))
    turn_until(stages, lambda: large.bodies(Progress, FRONT))
    small = stages.start(QUICK[name])
    turn_until(stages, lambda: small.bodies(Progress, FRONT))
    steps = len(large.bodies(Progress, FRONT))
    turn_until(stages, lambda: len(small.bodies(Progress, FRONT)) == 3)
    assert len(large.bodies(Progress, FRONT)) == steps < 50
    stages.chain.abort("0")
    expected = stages.draw(QUICK[name]) if name in UNIFIED else QUICK[name].expected(tiny_drawing(name))
    assert gap(stages.finish(small), expected) <= 2


@pytest.mark.parametrize("name", UNIFIED)
def test_running_out_of_memory_or_into_nan_fails_one_request_of_a_batch(tiny_drawing, monkeypatch, name):
    def cramped(batch):
        if len(batch) > 1 or batch[0].steps == 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        advance(batch)
        if batch[0].steps == 5:
            batch[0].tokens *= torch.nan

    stages = LocalStages(tiny_drawing(name))
    alone = stages.draw(QUICK[name])
    advance = stages.dit.advance
    monkeypatch.setattr(stages.dit, "advance", cramped)
    good, *bad = stages.start_together(*([QUICK[name].given(num_inference_steps=steps)] for steps in (3, 4, 5)))
    assert gap(stages.finish(good), alone) <= 1
    turn_until(stages, lambda: all(trace.ended for trace in bad))
    for trace, cause in zip(bad, ("out of memory", "NaN or infinity"), strict=True):
        assert cause in trace.bodies(Failed, FRONT)[0].message
    for stream in "23":  # as their front would
        stages.chain.abort(stream)
    stages.chain.settle()
    assert_idle(stages.chain)


@OWN_AND_GENERAL
def test_running_out_of_memory_fails_that_request_alone(tiny_drawing, name):
    def full(_, args):
        rows.append(args[0].shape[-2])
        if rows[-1] > rows[0]:
            raise torch.OutOfMemoryError("CUDA out of memory")

    stages = LocalStages(tiny_drawing(name))
    rows = []
    own = name == "qwen_image"
    blocks = stages.dit.blocks.transformer_blocks if own else stages.dit.pipeline.transformer.blocks
    blocks[-1].register_forward_pre_hook(full)
    small = Case((SMALL if own else CLIP) | {"num_inference_steps": 8, "height": 64})
    alone = stages.draw(small)
    traces = stages.start_together([small], [small.given(width=80)])
    assert gap(stages.finish(traces[0]), alone) == 0
    turn_until(stages, lambda: traces[1].ended)
    assert "out of memory" in traces[1].bodies(Failed, FRONT)[0].message
    assert gap(stages.draw(small), alone) == 0


def test_a_prompt_steps_and_a_vae_overlap(tiny_drawing, monkeypatch):
    def held(plain, inside):
        def wait_then_run(*arguments):
            inside.set()
            assert released.wait(120)
            return plain(*arguments)

        return wait_then_run

    (decoding, reading, released) = (threading.Event() for _ in "abc")
    monkeypatch.setattr(Autoencoder, "decode", held(Autoencoder.decode, decoding))
    stages = LocalStages(tiny_drawing("qwen_image"))
    first = stages.start(Case(SMALL))
    turn_until(stages, decoding.is_set)
    second = stages.start(Case(SMALL | {"num_inference_steps": 20}))
    turn_until(stages, lambda: second.bodies(Progress, FRONT))
    monkeypatch.setattr(QwenPromptWorker, "_encode", held(QwenPromptWorker._encode, reading))
    third = stages.start(Case(SMALL), OTHER)
    while not reading.wait(0.01):
        stages.chain.loops["ar"].turn()
    turn_until(stages, lambda: len(second.bodies(Progress, FRONT)) == 20)
    assert not first.bodies(Files, FRONT) and not third.sent
    released.set()
    assert all(len(stages.finish(trace)) == 1 for trace in (first, second, third))


@pytest.mark.parametrize(("name", "stage"), [("qwen_image", "ar"), ("wan21", "dit")])
def test_a_repeated_prompt_is_not_encoded_again(tiny_drawing, name, stage):
    stages = LocalStages(tiny_drawing(name))
    first = stages.draw(QUICK[name])

    def hits():
        return stages.chain.workers[stage].counters()["prompt_cache_hits"]

    assert not hits()
    assert gap(stages.draw(QUICK[name]), first) == 0 and hits()


@pytest.mark.parametrize("name", ["wan22", "ernie_image", "hunyuan_video15", "glm_image"])
def test_an_adapter_acts_on_its_own_request_alone(tiny_drawing, name):
    folder = tiny_drawing(name)
    plain = CASES[name][0]
    stages = LocalStages(folder, loras=f"ink={folder}/ink.safetensors")
    cases = (plain.given(lora="ink"), plain)
    made = [*map(stages.finish, [*map(stages.start, cases)])]
    assert all(gap(ours, case.expected(folder)) <= 2 for ours, case in zip(made, cases, strict=True))
    assert gap(*made) > 20


@OWN_AND_GENERAL
def test_offloading_changes_no_pixel(tiny_drawing, name):
    stages = LocalStages(tiny_drawing(name), enable_cpu_offload=True)
    assert gap(stages.draw(QUICK[name]), QUICK[name].expected(tiny_drawing(name))) <= 2
    blocks = stages.dit.blocks.transformer_blocks if name == "qwen_image" else stages.dit.pipeline.transformer.blocks
    assert len({weight.untyped_storage().data_ptr() for weight in blocks.parameters()}) <= memory.STREAMING_SLOTS


@OWN_AND_GENERAL
def test_the_vae_works_in_tiles_if_asked_or_if_the_whole_does_not_fit(tiny_drawing, monkeypatch, name):
    folder = tiny_drawing(name)
    case = QUICK[name].given(width=320, num_inference_steps=2)
    whole = case.expected(folder)
    vae = stock(folder, None).vae
    monkeypatch.setattr(vae, "use_tiling", True)
    tiled = case.expected(folder)
    plain = type(vae)._decode
    assert gap(whole, tiled) > 2
    assert gap(LocalStages(folder, vae_use_tiling=True).draw(case), tiled) <= 2

    def cramped(self, *arguments, **named):
        if not self.use_tiling:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return plain(self, *arguments, **named)

    monkeypatch.setattr(type(vae), "_decode", cramped)
    stages = LocalStages(folder)
    assert gap(stages.draw(case), tiled) <= 2
    monkeypatch.setattr(type(vae), "_decode", plain)
    assert gap(stages.draw(case), whole) <= 2


def test_a_vae_may_borrow_only_what_no_other_stage_has():
    dit = memory.MemoryNeed(20 * memory.GIB)
    talker = memory.MemoryNeed(4 * memory.GIB, per_position=1000)
    besides = memory.CONTEXT + memory.WORKING
    assert memory.unclaimed([dit], 48 * memory.GIB) == 28 * memory.GIB - besides - memory.SERVER
    left = memory.unclaimed([dit, talker], 48 * memory.GIB)
    cache = memory.cache_bytes("talker", {"dit": dit, "talker": talker}, 48 * memory.GIB)
    assert left + cache == pytest.approx(24 * memory.GIB - 2 * besides - memory.SERVER, abs=1000)


@OWN_AND_GENERAL
def test_fp8_is_near_but_not_exact(tiny_drawing, name):
    ours = LocalStages(tiny_drawing(name), dit_quantization="fp8").draw(QUICK[name])
    exact, other = (QUICK[name].expected(tiny_drawing(name), *text) for text in ((), (OTHER,)))
    assert gap(ours, exact) > 2
    assert np.abs(ours - exact).mean() < np.abs(other - exact).mean() / 2


@OWN_AND_GENERAL
def test_a_card_with_no_fp8_arithmetic_keeps_fp8_weights_and_is_nearer_still(tiny_drawing, monkeypatch, name):
    exact = QUICK[name].expected(tiny_drawing(name))
    usual = LocalStages(tiny_drawing(name), dit_quantization="fp8").draw(QUICK[name])
    monkeypatch.setattr(projection, "multiplies_fp8", lambda place: False)
    widened = LocalStages(tiny_drawing(name), dit_quantization="fp8").draw(QUICK[name])
    assert 0 < np.abs(widened - exact).mean() < np.abs(usual - exact).mean()


@OWN_AND_GENERAL
def test_step_caching_skips_blocks_and_keeps_nothing_for_the_next_request(tiny_drawing, monkeypatch, name):
    lenient = partial(cache_dit.DBCacheConfig, residual_diff_threshold=0.99)  # random weights' steps are unalike
    monkeypatch.setattr(cache_dit, "DBCacheConfig", lenient)
    stages = LocalStages(tiny_drawing(name), cache_backend="cache_dit")
    calls = []
    own = name == "qwen_image"
    case = QUICK[name].given(num_inference_steps=20)
    blocks = stages.dit.blocks.transformer_blocks if own else stages.dit.pipeline.transformer.blocks
    for at in (0, -1):
        blocks[at].register_forward_hook(lambda *_, at=at: calls.append(at))
    first = stages.draw(case)
    assert 0 < calls.count(-1) < calls.count(0)
    traces = [stages.start(QUICK[name].given(width=32), OTHER), stages.start(case)]
    assert gap([*map(stages.finish, traces)][1], first) == 0


def test_glm_samples_by_its_seed_alone(tiny_drawing):
    stages = LocalStages(tiny_drawing("glm_image"))
    greedy = CASES["glm_image"][1]
    sampled = greedy.given(top_k=20)
    traces = [stages.start(case) for case in (sampled, greedy, sampled.given(width=64))]
    together, argmax, _ = map(stages.finish, traces)
    assert gap(together, stages.draw(sampled)) <= 1 and gap(together, argmax) > 20


@pytest.mark.parametrize(
    ("name", "count", "message"),
    [
        ("wan22_ti2v", 2, "takes 1 at most"),
        ("wan21_i2v", 2, "takes 1 at most"),
        ("wan21_i2v", 0, "send one"),
        ("wan21_flf", 1, "send two pictures"),
    ],
)
def test_pictures_that_the_weights_cannot_use_are_refused(tiny_drawing, name, count, message):
    stages = LocalStages(tiny_drawing(name))
    failed = failure(stages, Case(CLIP, (photo(),) * count))
    assert message in failed.message and failed.callers_fault


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("wan21", {"guidance_scale_2": 3}, "guidance_scale_2: has no meaning"),
        ("wan21", {"boundary_ratio": 0.5}, "boundary_ratio: has no meaning"),
        ("wan22", {"guidance_scale": 1, "guidance_scale_2": 3}, "needs a guidance_scale above 1"),
        pytest.param("helios", {"flow_shift": 3}, "flow_shift: has no meaning", marks=pytest.mark.slow),
    ],
)
def test_a_key_that_the_pipeline_would_pass_over_is_refused(tiny_drawing, name, given, message):
    assert message in failure(LocalStages(tiny_drawing(name)), CASES[name][0].given(**given)).message


def test_one_step_goes_all_the_way_though_the_schedule_is_stretched(tiny_drawing, monkeypatch):
    """diffusers itself gives NaN, unless the stretching is turned off."""
    folder = tiny_drawing("qwen_image")
    case = Case(SMALL | {"num_inference_steps": 1})
    pipeline = stock(folder, None)
    assert pipeline.scheduler.config.shift_terminal
    monkeypatch.setattr(
        pipeline, "scheduler", pipeline.scheduler.from_config(pipeline.scheduler.config, shift_terminal=None)
    )
    assert gap(LocalStages(folder).draw(case), case.expected(folder)) <= 2


@pytest.mark.parametrize(
    ("name", "layer", "what"),
    [
        ("qwen_image", lambda dit: dit.model.proj_out, "image"),
        ("wan21", lambda dit: dit.pipeline.transformer.proj_out, "video"),
        ("ltx2", lambda dit: dit.pipeline.vocoder, "sound"),
    ],
)
def test_nan_is_an_error_of_that_request_alone(tiny_drawing, name, layer, what):
    stages = LocalStages(tiny_drawing(name))
    case = CASES[name][0].given(num_inference_steps=1, n=1)
    with layer(stages.dit).register_forward_hook(lambda _, __, out: out.index_fill(-1, torch.tensor(0), torch.nan)):
        failed = failure(stages, case)
    assert f"NaN or infinity for the {what}" in failed.message and not failed.callers_fault
    assert stages.draw(case).any()


def test_only_a_pipelines_own_value_error_is_the_callers_fault(tiny_drawing):
    def broken(*_):
        raise ValueError("a fault of ours")

    stages = LocalStages(tiny_drawing("wan21"))
    request = DitRequest(DiffusionParameters(width=40, height=40, num_frames=1, guidance_scale_2=2), "a fox")
    _, trace = stages.chain.start(request, "dit")
    turn_until(stages, lambda: trace.ended)
    assert trace.bodies(Failed, FRONT)[0].callers_fault
    stages.dit.pipeline.transformer.register_forward_pre_hook(broken)
    assert not failure(stages, Case(CLIP)).callers_fault


def test_pictures_that_print_alike_do_not_share_an_encoding(tiny_drawing):
    """Some editing pipelines give their text encoder a list of pictures."""
    encode = LocalStages(tiny_drawing("wan21")).dit._cached(lambda image: float(np.sum(image[0].numpy())))
    dark = torch.zeros(64, 64)
    spotted = dark.clone()
    spotted[32, 32] = 1
    assert repr(dark) == repr(spotted)
    assert [encode(image=[dark]), encode(image=[spotted])] == [0, 1]


def test_a_checkpoint_may_name_its_feature_extractor_as_stable_diffusion_2_1_does(tiny_drawing, tmp_path):
    folder = shutil.copytree(tiny_drawing("stable_diffusion"), tmp_path / "copy")
    transformers.CLIPImageProcessor().save_pretrained(folder / "feature_extractor")
    index = json.loads((folder / "model_index.json").read_text())
    index["feature_extractor"] = ["transformers", "CLIPFeatureExtractor"]
    (folder / "model_index.json").write_text(json.dumps(index))
    assert gap(LocalStages(folder).draw(Case(SMALL)), Case(SMALL).expected(folder)) <= 2


def test_few_decoded_videos_wait_for_the_dit_stage(tiny_drawing):
    def sent_on():
        for _ in range(2):
            stages.chain.loops["ar"].turn()
            ar._thread.submit(int).result()
        return [at for at, trace in enumerate(traces) if trace.bodies(DitRequest, "dit")]

    stages = LocalStages(tiny_drawing("vace"))
    ar = stages.chain.workers["ar"]
    plain, edit = (case.given(num_inference_steps=1) for case in CASES["vace"])
    bad = edit.given(width=50)
    traces = [stages.start(case) for case in (edit, edit, bad, edit, edit, edit, plain)]
    assert sent_on() == [0, 1, 6] and preprocessing.VIDEOS_AHEAD == 2
    stages.chain.abort("4")  # while it waits
    assert sent_on() == [0, 1, 6]
    stages.chain.abort("0")
    assert sent_on() == [0, 1, 3, 6] and traces[2].bodies(Failed, FRONT)
    assert gap(stages.finish(traces[5]), stages.finish(traces[1])) == 0
    assert all(len(stages.finish(traces[at])) for at in (3, 6))
    stages.chain.settle()
    assert_idle(stages.chain)


@EVERY_KIND
def test_max_num_seqs_caps_the_requests_that_have_begun(tiny_drawing, name):
    stages = LocalStages(tiny_drawing(name), max_num_seqs=1)
    large = stages.start(QUICK[name].given(num_inference_steps=6))
    turn_until(stages, lambda: large.bodies(Progress, FRONT))
    [small] = stages.start_together([QUICK[name].given(num_inference_steps=1)])
    turn_until(stages, lambda: small.bodies(Progress, FRONT))
    assert len(large.bodies(Progress, FRONT)) == 6 and not stages.dit.counters()["batched_steps"]
    assert len(stages.finish(small))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("qwen_image", {"loras": "ink=/absent/ink.safetensors"}, "ink cannot be loaded"),
        ("qwen_image", {"stages": {"dit": {"ulysses_degree": 3}}}, "does not divide the 4 heads; use 1, 2, 4"),
        ("qwen_image", {"stages": {"dit": {"cfg_parallel_size": 2}}, "cache_backend": "cache_dit"}, "cache_backend"),
        ("vace", {"stages": {"dit": {"ulysses_degree": 2}}}, "use cfg_parallel_size or num_replicas"),
        ("ltx2", {"stages": {"dit": {"cfg_parallel_size": 2}}}, "cannot be split that way; use num_replicas"),
        ("qwen_image", {"stages": {"dit": {"tensor_parallel_size": 2}}}, "tensor_parallel_size: the dit of Qwen"),
        ("glm_image", {"stages": {"dit": {"enable_expert_parallel": True}}}, "enable_expert_parallel: the dit of Glm"),
        ("wan21", {"stages": {"ar": {"tensor_parallel_size": 2}}}, "the ar of WanPipeline .* ulysses_degree"),
    ],
)
def test_a_setting_that_cannot_work_stops_the_start(tiny_drawing, name, settings, message):
    stages = json.dumps(settings.get("stages", {}))
    chosen = Settings(model="", image_model=str(tiny_drawing(name)), **settings | {"stages": stages})
    with pytest.raises(SetupError, match=message):
        registry.build_worker("dit", chosen)


def test_the_published_qwen_image_fits_an_h100_and_says_what_it_needs_of_a_smaller_card(tmp_path, monkeypatch):
    def needs(**settings):
        chosen = Settings(model="", image_model=str(tmp_path), load_format="dummy", **settings)
        return needs_on_a_gpu(registry.family_of("dit", chosen))

    diffusion_presets.write_configs(tmp_path, diffusion_presets.qwen_image)
    usual = needs()
    small = needs(dit_quantization="fp8", enable_cpu_offload=True, vae_use_tiling=True)
    assert usual["dit"].fixed == pytest.approx(2 * 20.4e9, rel=0.01)
    assert memory.spare(usual.values(), 79 * memory.GIB) > 0 < memory.spare(small.values(), 12 * memory.GIB)
    assert usual["dit"].fixed - needs(dit_quantization="fp8")["dit"].fixed == pytest.approx(60 * 12 * 3072**2, rel=0.01)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=32 * memory.GIB))
    with pytest.raises(SetupError, match=r"the dit needs 76.1 GiB"):
        registry.build_worker("dit", Settings(model="", image_model=str(tmp_path), device="cpu"))


@pytest.mark.slow
def test_no_request_waits_for_the_compiler(tiny_drawing, request):
    request.addfinalizer(partial(torch.compiler.set_stance, "default"))
    stages = LocalStages(tiny_drawing("vace"))
    stages.dit.compile()
    assert (graphs := (counters := torch._dynamo.utils.counters["stats"])["unique_graphs"])
    for case in Case(CLIP), Case(CLIP | {"width": 16, "height": 16, "num_frames": 1}):
        assert gap(stages.draw(case), case.expected(tiny_drawing("vace"))) <= 2
    assert counters["unique_graphs"] == graphs
