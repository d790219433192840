"""The order of denoising steps."""

from hypothesis import given
from hypothesis import strategies as st

from omnitriton.engine.diffusion_scheduler import BUDGET, DenoisingRun, DiffusionScheduler


def scheduled(*runs, **options):
    scheduler = DiffusionScheduler(**options)
    for run in runs:
        scheduler.add(run)
    return scheduler


def step(scheduler):
    if batch := scheduler.plan():
        scheduler.record(batch)
    for run in batch:
        run.done += 1
        if run.done == run.steps:
            scheduler.remove(run)
    return batch


def test_a_small_run_passes_a_large_one_and_does_not_wait_for_its_steps():
    scheduler = scheduled(large := DenoisingRun(8000, 50, "a"))
    step(scheduler)
    scheduler.add(small := DenoisingRun(500, 4, "a"))
    assert [step(scheduler) for _ in range(5)] == [[small]] * 4 + [[large]]


def test_a_small_run_passes_a_queue_that_has_waited_long():
    scheduler = scheduled(*(DenoisingRun(8000, 50, "a") for _ in range(8)))
    for _ in range(6 * 50):
        step(scheduler)
    scheduler.add(small := DenoisingRun(500, 4, "a"))
    assert step(scheduler) == [small]


def test_runs_join_and_leave_a_batch_between_steps():
    scheduler = scheduled(first := DenoisingRun(1000, 3, "a"))
    step(scheduler)
    scheduler.add(second := DenoisingRun(1200, 3, "a"))
    assert [step(scheduler) for _ in range(4)] == [[first, second], [first, second], [second], []]


def test_only_equal_keys_share_a_step():
    runs = [DenoisingRun(100, 1, key) for key in ("a", "b", "a", None, None)]
    scheduler = scheduled(*runs)
    assert [step(scheduler) for _ in range(4)] == [[runs[0], runs[2]], [runs[1]], [runs[3]], [runs[4]]]


def test_a_model_with_state_ends_one_run_before_it_begins_another():
    scheduler = scheduled(large := DenoisingRun(8000, 2, "a"), one_at_a_time=True)
    step(scheduler)
    scheduler.add(small := DenoisingRun(10, 1, "a"))
    assert [step(scheduler), step(scheduler)] == [[large], [small]]


def test_a_stream_of_small_runs_does_not_starve_a_large_one():
    scheduler = scheduled(large := DenoisingRun(8000, 5, "large"))
    for _ in range(5 * 25):
        if len(scheduler.runs) < 3:
            scheduler.add(DenoisingRun(1000, 2, None))
        step(scheduler)
    assert large.done == large.steps


@given(st.lists(st.builds(DenoisingRun, st.integers(1, 20_000), st.integers(1, 4), st.sampled_from(["a", "b", None]))))
def test_every_run_ends_and_no_batch_is_over_the_budget(runs):
    scheduler = scheduled(*runs)
    while batch := step(scheduler):
        assert len(batch) == 1 or sum(run.rows for run in batch) <= BUDGET
    assert all(run.done == run.steps for run in runs)
