"""What the drawing stages do between steps, and their settings. They run in the test's process, a turn at a time."""

import json
import threading
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from omnitriton import lines
from omnitriton.engine import memory
from omnitriton.errors import SetupError
from omnitriton.families.drawing.denoising import step_cache
from omnitriton.families.drawing.family import WORKING_ROOM
from omnitriton.families.drawing.latents import Autoencoder
from omnitriton.families.qwen_image.reading import QwenReader
from omnitriton.layers.device import Device
from omnitriton.layers.plain import PlainOps
from omnitriton.messages import Failed, Files, Progress
from omnitriton.settings import Settings
from omnitriton.topology import FRONT
from support.drawings import CASES, CLIP, GUIDED, OTHER, SMALL, Case, LocalStages, gap, photo, stock
from tools import draw_presets

OWN_AND_GENERAL = pytest.mark.parametrize("name", ["qwen_image", "wan21"])
QUICK = {"qwen_image": Case(SMALL | GUIDED), "wan21": Case(CLIP)}


def turn_until(stages, condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0 if stages.chain.turn() else 0.01)


@OWN_AND_GENERAL
def test_a_cancelled_job_takes_no_further_step(tiny_drawing, name):
    stages = LocalStages(tiny_drawing(name))
    stream, trace = stages.chain.start(QUICK[name].given(num_inference_steps=50).opening(), "ar")
    turn_until(stages, lambda: len(trace.bodies(Progress, FRONT)) == 2)
    stages.chain.abort(stream)
    stages.chain.settle()
    assert stages.dit.counters()["steps"] == 2 and not stages.dit.jobs
    assert not [thread for thread in threading.enumerate() if thread.name == "pipeline"]


@OWN_AND_GENERAL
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
    assert gap(stages.finish(small), QUICK[name].expected(tiny_drawing(name))) <= 2


@OWN_AND_GENERAL
def test_running_out_of_memory_fails_that_request_alone(tiny_drawing, name):
    def full(_, args):
        rows.append(args[0].shape[-2])
        if rows[-1] > rows[0]:
            raise torch.OutOfMemoryError("CUDA out of memory")

    stages, rows = LocalStages(tiny_drawing(name)), []
    own = name == "qwen_image"
    blocks = stages.dit.blocks.transformer_blocks if own else stages.dit.pipeline.transformer.blocks
    blocks[-1].register_forward_pre_hook(full)
    small = Case((SMALL if own else CLIP) | {"num_inference_steps": 8, "height": 64})
    alone, traces = stages.draw(small), stages.start_together([small], [small.given(width=80)])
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

    stages, (decoding, reading, released) = LocalStages(tiny_drawing("qwen_image")), (threading.Event() for _ in "abc")
    monkeypatch.setattr(Autoencoder, "decode", held(Autoencoder.decode, decoding))
    first = stages.start(Case(SMALL))
    turn_until(stages, decoding.is_set)
    second = stages.start(Case(SMALL | {"num_inference_steps": 20}))
    turn_until(stages, lambda: second.bodies(Progress, FRONT))
    monkeypatch.setattr(QwenReader, "_encode", held(QwenReader._encode, reading))
    third = stages.start(Case(SMALL), OTHER)
    while not reading.wait(0.01):
        stages.chain.hosts["ar"].turn()
    turn_until(stages, lambda: len(second.bodies(Progress, FRONT)) == 20)
    assert not first.bodies(Files, FRONT) and not third.sent
    released.set()
    assert all(len(stages.finish(trace)) == 1 for trace in (first, second, third))


@pytest.mark.parametrize(("name", "stage"), [("qwen_image", "ar"), ("wan21", "dit")])
def test_a_repeated_prompt_is_not_encoded_again(tiny_drawing, name, stage):
    stages = LocalStages(tiny_drawing(name))
    first, hits = stages.draw(QUICK[name]), lambda: stages.chain.workers[stage].counters()["prompt_cache_hits"]
    assert not hits()
    assert gap(stages.draw(QUICK[name]), first) == 0 and hits()


@pytest.mark.parametrize("name", ["wan22", "ernie_image", "hunyuan_video15", "glm_image"])
def test_an_adapter_acts_on_its_own_request_alone(tiny_drawing, name):
    folder, plain = tiny_drawing(name), CASES[name][0]
    stages, cases = LocalStages(folder, loras=f"ink={folder}/ink.safetensors"), (plain.given(lora="ink"), plain)
    made = [*map(stages.finish, [*map(stages.start, cases)])]
    assert all(gap(ours, case.expected(folder)) <= 2 for ours, case in zip(made, cases, strict=True))
    assert gap(*made) > 20


@OWN_AND_GENERAL
def test_offloading_changes_no_pixel(tiny_drawing, name):
    stages = LocalStages(tiny_drawing(name), enable_cpu_offload=True)
    assert gap(stages.draw(QUICK[name]), QUICK[name].expected(tiny_drawing(name))) <= 2
    model = stages.dit.blocks if name == "qwen_image" else stages.dit.pipeline.transformer
    assert all(weight.is_meta for weight in model.parameters())


def test_the_vae_works_in_tiles_if_asked_or_if_the_whole_does_not_fit(tiny_drawing, monkeypatch):
    folder, case = tiny_drawing("qwen_image"), Case(SMALL | {"width": 320, "num_inference_steps": 2})
    whole, vae = case.expected(folder), stock(folder, None).vae
    monkeypatch.setattr(vae, "use_tiling", True)
    tiled, plain = case.expected(folder), type(vae)._decode
    assert gap(whole, tiled) > 2
    assert gap(LocalStages(folder, vae_use_tiling=True).draw(case), tiled) <= 2

    def cramped(self, *arguments, **named):
        if not self.use_tiling:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return plain(self, *arguments, **named)

    monkeypatch.setattr(type(vae), "_decode", cramped)
    assert gap(LocalStages(folder).draw(case), tiled) <= 2


@OWN_AND_GENERAL
def test_fp8_is_near_but_not_exact(tiny_drawing, name):
    ours = LocalStages(tiny_drawing(name), dit_quantization="fp8").draw(QUICK[name])
    exact, other = (QUICK[name].expected(tiny_drawing(name), *text) for text in ((), (OTHER,)))
    assert gap(ours, exact) > 2
    assert np.abs(ours - exact).mean() < np.abs(other - exact).mean() / 2


@OWN_AND_GENERAL
def test_step_caching_skips_blocks_and_keeps_nothing_for_the_next_request(tiny_drawing, monkeypatch, name):
    lenient = partial(step_cache().DBCacheConfig, residual_diff_threshold=0.99)  # random weights' steps are unalike
    monkeypatch.setattr(step_cache(), "DBCacheConfig", lenient)
    stages, calls = LocalStages(tiny_drawing(name), cache_backend="cache_dit"), []
    own, case = name == "qwen_image", QUICK[name].given(num_inference_steps=20)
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
    [("wan22_ti2v", 2, "takes 1 at most"), ("wan21_i2v", 2, "takes 1 at most"), ("wan21_i2v", 0, "send one")],
)
def test_pictures_that_the_weights_cannot_use_are_refused(tiny_drawing, name, count, message):
    stages = LocalStages(tiny_drawing(name))
    [trace] = stages.start_together([Case(CLIP, (photo(),) * count)])
    assert message in trace.bodies(Failed, FRONT)[0].message


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("qwen_image", {"loras": "ink=/absent/ink.safetensors"}, "ink cannot be loaded"),
        ("qwen_image", {"stages": {"dit": {"ulysses_degree": 3}}}, "does not divide the 4 heads; use 1, 2, 4"),
        ("qwen_image", {"stages": {"dit": {"cfg_parallel_size": 2}}, "cache_backend": "cache_dit"}, "cache_backend"),
        ("vace", {"stages": {"dit": {"ulysses_degree": 2}}}, "use cfg_parallel_size or num_replicas"),
        ("ltx2", {"stages": {"dit": {"cfg_parallel_size": 2}}}, "cannot be split that way; use num_replicas"),
    ],
)
def test_a_setting_that_cannot_work_stops_the_start(tiny_drawing, name, settings, message):
    stages = json.dumps(settings.get("stages", {}))
    chosen = Settings(model="", image_model=str(tiny_drawing(name)), **settings | {"stages": stages})
    with pytest.raises(SetupError, match=message):
        lines.family_of("dit", chosen).worker("dit")


def test_the_published_qwen_image_fits_an_h100_and_says_what_it_needs_of_a_smaller_card(tmp_path, monkeypatch):
    def needs(**settings):
        chosen = Settings(model="", image_model=str(tmp_path), load_format="dummy", **settings)
        return lines.family_of("dit", chosen).needs(Device(torch.device("cuda"), torch.bfloat16, PlainOps()))

    draw_presets.write_configs(tmp_path, draw_presets.qwen_image)
    usual, small = needs(), needs(dit_quantization="fp8", enable_cpu_offload=True, vae_use_tiling=True)
    assert usual["dit"].fixed - WORKING_ROOM["dit"] == pytest.approx(2 * 20.4e9, rel=0.01)
    assert memory.spare(usual.values(), 79 * memory.GIB) > 0 < memory.spare(small.values(), 12 * memory.GIB)
    assert usual["dit"].fixed - needs(dit_quantization="fp8")["dit"].fixed == pytest.approx(60 * 12 * 3072**2, rel=0.01)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=32 * memory.GIB))
    with pytest.raises(SetupError, match=r"the dit needs 76.1 GiB"):
        lines.family_of("dit", Settings(model="", image_model=str(tmp_path), device="cpu")).worker("dit")


@pytest.mark.slow
def test_no_request_waits_for_the_compiler(tiny_drawing, request):
    request.addfinalizer(partial(torch.compiler.set_stance, "default"))
    stages = LocalStages(tiny_drawing("wan21"))
    stages.dit.compile()
    assert (graphs := (counters := torch._dynamo.utils.counters["stats"])["unique_graphs"])
    for case in Case(CLIP), Case(CLIP | {"width": 16, "height": 16, "num_frames": 1}):
        assert gap(stages.draw(case), case.expected(tiny_drawing("wan21"))) <= 2
    assert counters["unique_graphs"] == graphs
