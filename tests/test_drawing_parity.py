"""Every pipeline gives diffusers' own result for the same seed, while another request takes turns with it."""

import importlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from omnitriton.families.qwen_image import reading
from support import servers
from support.drawings import CASES, OTHER, LocalStages, gap


@pytest.fixture
def small_references(monkeypatch):
    """Qwen's editors scale every picture to a megapixel, which takes a CPU a minute. Both sides take a 64th of it."""
    monkeypatch.setattr(reading, "AREA", 128 * 128)
    for name in ("edit", "edit_plus", "edit_inpaint"):
        module = importlib.import_module(f"diffusers.pipelines.qwenimage.pipeline_qwenimage_{name}")

        def smaller(area, ratio, plain=module.calculate_dimensions):
            return plain(reading.AREA if area == 1024 * 1024 else area, ratio)

        monkeypatch.setattr(module, "calculate_dimensions", smaller)


def check(folder, cases, made):
    """`made` has each case's result, and then that of the first with another prompt."""
    for case, ours in zip(cases, made, strict=False):
        assert gap(ours, case.expected(folder)) <= 2
    assert gap(made[0], made[-1]) > 20


@pytest.mark.parametrize("name", CASES)
def test_in_one_process(tiny_drawing, small_references, name):
    stages, cases = LocalStages(tiny_drawing(name)), CASES[name]
    traces = [*map(stages.start, cases), stages.start(cases[0], OTHER)]
    check(tiny_drawing(name), cases, [*map(stages.finish, traces)])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_through_the_server(tiny_drawing, tmp_path, name):
    with servers.built(tmp_path, tiny_drawing(name)) as server, ThreadPoolExecutor() as pool:
        asked = [pool.submit(case.served, server.client) for case in CASES[name]]
        asked.append(pool.submit(CASES[name][0].served, server.client, OTHER))
        made, progress = zip(*(each.result() for each in asked), strict=True)
        server.wait_until_idle()
    check(tiny_drawing(name), CASES[name], made)
    assert all(each == sorted(set(each)) and each[-1] == 1 for each in progress)
