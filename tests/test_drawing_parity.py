"""Every pipeline gives diffusers' own result for the same seed, while another request takes turns with it."""

import importlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from omnitriton.engine.steps import StepScheduler
from omnitriton.families.qwen_image import reading
from support import servers
from support.drawings import CASES, OTHER, PROMPT, LocalStages, gap, photo


@pytest.fixture
def small_references(monkeypatch):
    """Qwen's editors scale every picture to a megapixel, which takes a CPU a minute. Both sides take a 64th of it."""
    monkeypatch.setattr(reading, "AREA", 128 * 128)
    for name in ("edit", "edit_plus", "edit_inpaint"):
        module = importlib.import_module(f"diffusers.pipelines.qwenimage.pipeline_qwenimage_{name}")

        def smaller(area, ratio, plain=module.calculate_dimensions):
            return plain(reading.AREA if area == 1024 * 1024 else area, ratio)

        monkeypatch.setattr(module, "calculate_dimensions", smaller)


def asks(name):
    """Every case; then the first with another prompt, and the last with other pictures."""
    first, last = CASES[name][0], CASES[name][-1]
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
    monkeypatch.setattr(StepScheduler, "_rank", lambda _, run: run.done)  # so that they take turns at every step
    stages = LocalStages(tiny_drawing(name))
    check(tiny_drawing(name), CASES[name], [*map(stages.finish, stages.start_together(*asks(name)))])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_through_the_server(tiny_drawing, tmp_path, name):
    with servers.built(tmp_path, tiny_drawing(name)) as server, ThreadPoolExecutor() as pool:
        asked = [pool.submit(case.served, server.client, text) for case, text in asks(name)]
        made, progress = zip(*(each.result() for each in asked), strict=True)
        server.wait_until_idle()
    check(tiny_drawing(name), CASES[name], made)
    assert all(each == sorted(set(each)) and each[-1] == 1 for each in progress)
