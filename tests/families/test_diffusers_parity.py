"""Every pipeline gives diffusers' own result for the same seed, while another request takes turns with it."""

import importlib
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch

from omnitriton.engine.diffusion_scheduler import DiffusionScheduler
from omnitriton.families.pipelines import batching
from omnitriton.families.pipelines.dit import PipelineWorker
from omnitriton.families.qwen_image import text_encoder
from tests.support import servers
from tests.support.drawings import CASES, OTHER, PROMPT, LocalStages, gap, photo


@pytest.fixture
def small_references(monkeypatch):
    """Qwen's editors scale every picture to a megapixel, which takes a CPU a minute. Both sides take a 64th of it."""
    monkeypatch.setattr(text_encoder, "AREA", 128 * 128)
    for name in ("edit", "edit_plus", "edit_inpaint"):
        module = importlib.import_module(f"diffusers.pipelines.qwenimage.pipeline_qwenimage_{name}")

        def smaller(area, ratio, plain=module.calculate_dimensions):
            return plain(text_encoder.AREA if area == 1024 * 1024 else area, ratio)

        monkeypatch.setattr(module, "calculate_dimensions", smaller)


def asks(name):
    """Every case; then the first with another prompt, and the last with other pictures."""
    first = CASES[name][0]
    last = CASES[name][-1]
    others = tuple(photo(*each.size, seed=9) for each in last.images)
    return [
        *((case, PROMPT) for case in CASES[name]),
        (first, OTHER),
        *[(last._replace(images=others), PROMPT)] * bool(others),
    ]


def check(folder, cases, made):
    for case, ours in zip(cases, made, strict=False):
        assert gap(ours, case.expected(folder)) <= 2
    assert gap(made[0], made[len(cases)]) > 20
    assert not cases[-1].images or gap(made[len(cases) - 1], made[-1]) > 20


@pytest.mark.parametrize("name", CASES)
def test_in_one_process(tiny_drawing, small_references, monkeypatch, name):
    monkeypatch.setattr(DiffusionScheduler, "_rank", lambda _, run: run.done)  # so that they take turns at every step
    stages = LocalStages(tiny_drawing(name))
    check(tiny_drawing(name), CASES[name], [*map(stages.finish, stages.start_together(*asks(name)))])
    if isinstance(stages.dit, PipelineWorker):
        assert bool(stages.dit.counters()["batched_calls"]) != name.startswith(("helios", "wan21_flf", "vace"))


@pytest.mark.parametrize("name", ["ernie_image", "stable_diffusion", "wan22_ti2v", "ltx2"])
def test_a_request_joins_a_batch_at_any_step(tiny_drawing, name):
    folder = tiny_drawing(name)
    early = CASES[name][0].given(num_inference_steps=4)
    late = CASES[name][0].given(seed=6, guidance_scale=2)
    stages = LocalStages(folder)
    [first] = stages.start_together((early, PROMPT))
    stages.chain.loops["dit"].turn()
    [second] = stages.start_together((late, "fog"))
    assert gap(stages.finish(first), early.expected(folder)) <= 2
    assert gap(stages.finish(second), late.expected(folder, "fog")) <= 2
    assert stages.dit.counters()["batched_calls"] >= 3


def test_requests_whose_batch_fails_go_on_alone(tiny_drawing, monkeypatch):
    def too_large(_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(batching, "_answer", too_large)
    folder = tiny_drawing("stable_diffusion")
    case = CASES["stable_diffusion"][0]
    stages = LocalStages(folder)
    for text, trace in zip((PROMPT, OTHER), stages.start_together((case, PROMPT), (case, OTHER)), strict=True):
        assert gap(stages.finish(trace), case.expected(folder, text)) <= 2


def flux_inputs():
    ids = {"img_ids": torch.arange(18.0).view(6, 3), "txt_ids": torch.zeros(5, 3)}
    return ids | {"hidden_states": torch.randn(1, 6, 4), "guidance": torch.rand(1)}


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (
            lambda **shape: diffusers.FluxTransformer2DModel(
                num_single_layers=1, axes_dims_rope=(2, 2, 4), guidance_embeds=True, **shape
            ),
            flux_inputs,
        ),
        (
            lambda **shape: diffusers.SD3Transformer2DModel(caption_projection_dim=16, **shape),
            lambda: {"hidden_states": torch.randn(2, 4, 4, 4)},
        ),
    ],
)
@torch.no_grad()
def test_other_batched_denoisers_answer_each_call_as_they_would_alone(make, inputs):
    shape = {"num_layers": 2, "attention_head_dim": 8, "num_attention_heads": 2, "in_channels": 4}
    model = make(joint_attention_dim=8, pooled_projection_dim=8, **shape).eval()
    calls = []
    for _ in range(3):
        named = inputs()
        count = len(named["hidden_states"])
        named |= {"encoder_hidden_states": torch.randn(count, 5, 8), "pooled_projections": torch.randn(count, 8)}
        calls.append(batching.DenoiserCall(model.forward, (), (), named | {"timestep": torch.rand(count)}))
    assert type(model).__name__ in batching.BATCHED and batching.answer_together(calls) == 1
    for call in calls:
        torch.testing.assert_close(call.result.sample, model(**call.named).sample, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("wan22", [{"guidance_scale_2": 1.5}, {"boundary_ratio": 0.9}, {"boundary_ratio": 0}, {"flow_shift": 5}]),
        ("qwen_image", [{"flow_shift": 9}]),
        pytest.param("glm_image", [{"flow_shift": 9}], marks=pytest.mark.slow),
        pytest.param("hunyuan_video15", [{"flow_shift": 1}], marks=pytest.mark.slow),
        pytest.param("ltx2", [{"flow_shift": 9}], marks=pytest.mark.slow),
        pytest.param("ernie_image", [{"flow_shift": 9}], marks=pytest.mark.slow),
    ],
)
def test_a_requests_schedule_is_its_own(tiny_drawing, name, changes):
    folder = tiny_drawing(name)
    plain = CASES[name][0].given(num_inference_steps=3)
    cases = [*(plain.given(**change) for change in changes), plain]
    stages = LocalStages(folder)
    made = [*map(stages.finish, stages.start_together(*([case] for case in cases)))]
    assert all(gap(ours, case.expected(folder)) <= 2 for ours, case in zip(made, cases, strict=True))
    assert all(gap(ours, made[-1]) > 10 for ours in made[:-1])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_through_the_server(tiny_drawing, tmp_path, name):
    with servers.built(tmp_path, tiny_drawing(name)) as server, ThreadPoolExecutor() as pool:
        asked = [pool.submit(case.served, server.client, text) for case, text in asks(name)]
        made, progress = zip(*(each.result() for each in asked), strict=True)
        server.wait_until_idle()
    check(tiny_drawing(name), CASES[name], made)
    assert all(each == sorted(set(each)) and each[-1] == 1 for each in progress)
