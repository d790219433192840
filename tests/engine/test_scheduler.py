"""The scheduler, with a cache of plain rows in place of tensors."""

from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omnitriton.engine.scheduler import OVERTAKES, PATIENCE, Scheduler, Slack, StepBudget
from omnitriton.engine.sequence import Sequence
from omnitriton.kernels.operands import PAGE
from omnitriton.stages.thinker import pace


def sequence(length, token=0):
    return Sequence([(token,)] * length)


def step(scheduler):
    scheduler.record(spans := scheduler.plan())
    return [(span.sequence, span.start, span.end) for span in spans]


def test_a_long_prompt_goes_in_chunks_and_never_holds_up_a_running_sequence():
    scheduler = Scheduler(20, 4, StepBudget.fixed(32), reuse=False)
    playing = sequence(3)
    long = sequence(100)
    scheduler.add(playing), step(scheduler), scheduler.add(long)
    for turn in range(2):
        playing.rows.append((1,))
        assert step(scheduler) == [(playing, 3 + turn, 4 + turn), (long, 31 * turn, 31 * turn + 31)]


def test_a_long_prompt_rests_between_chunks_only_while_a_sequence_is_decoding():
    scheduler = Scheduler(40, 4, StepBudget(32, 16, 64, rest=2), reuse=False)
    playing = sequence(3)
    long = sequence(400)
    scheduler.add(playing), step(scheduler), scheduler.add(long)
    progress = []
    for _ in range(7):
        playing.rows.append((1,))
        step(scheduler)
        progress.append(long.computed)
    assert progress == [16, 16, 16, 32, 32, 32, 48]
    scheduler.remove(playing)
    assert step(scheduler) == [(long, 48, 112)]


def test_background_sequences_take_turns_beside_another_and_all_run_without_one():
    scheduler = Scheduler(40, 9, StepBudget(64, 64, 64, background=2), reuse=False)
    crowd = [Sequence([(0,)] * 3, background=True) for _ in range(6)]
    light = sequence(3)

    def stepped():
        ran = [each for each, _, _ in step(scheduler)]
        for each in ran:
            each.rows.append((1,))
        return ran

    for each in crowd:
        scheduler.add(each)
    assert stepped() == stepped() == crowd
    scheduler.add(late := Sequence([(0,)] * 3, background=True)), scheduler.add(light)
    steps = [stepped() for _ in range(3)]
    assert all(light in ran and len(ran) == 3 for ran in steps)
    assert {each for ran in steps for each in ran} == {light, *crowd}
    assert late in stepped()
    scheduler.remove(light)
    assert stepped() == [*crowd, late]


def test_a_background_sequence_gives_up_its_place_in_the_queue_but_not_for_ever():
    scheduler = Scheduler(8, 1, StepBudget.fixed(32), reuse=False)
    scheduler.add(patient := Sequence([(0,)] * 3, background=True))
    for _ in range(OVERTAKES):
        scheduler.add(light := sequence(3))
        assert step(scheduler) == [(light, 0, 3)]
        scheduler.remove(light)
    scheduler.add(sequence(3))
    assert step(scheduler) == [(patient, 0, 3)]


def test_a_repeated_prompt_computes_only_its_last_page():
    scheduler = Scheduler(8, 4, StepBudget.fixed(100), reuse=True)
    first = sequence(48)
    again = sequence(48)
    scheduler.add(first), step(scheduler), scheduler.remove(first), scheduler.add(again)
    assert step(scheduler) == [(again, 32, 48)]


def test_the_youngest_gives_way_and_resumes_first():
    scheduler = Scheduler(2, 4, StepBudget.fixed(100), reuse=False)
    old = sequence(16)
    young = sequence(10)
    new = sequence(1)
    scheduler.add(old), scheduler.add(young), step(scheduler), scheduler.add(new)
    old.rows.append((0,)), young.rows.append((0,))
    assert step(scheduler) == [(old, 16, 17)]
    scheduler.remove(old)
    assert step(scheduler) == [(young, 0, 11), (new, 0, 1)]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.randoms(use_true_random=True), st.integers(5, 12), st.integers(1, 5), st.integers(1, 50), st.booleans())
def test_every_sequence_ends_having_seen_only_its_own_rows(draw, pages, slots, budget, reuse):
    scheduler = Scheduler(pages, slots, StepBudget.fixed(budget), reuse)
    cache = {}
    left = {}
    arrivals = 12
    for _ in range(5000):
        if arrivals and draw.random() < 0.3:
            scheduler.add(new := sequence(draw.randint(1, 50), draw.randint(0, 1)))
            left[new] = draw.randint(1, 30)
            arrivals = arrivals - 1
        spans = scheduler.plan()
        assert sum(span.end - span.start for span in spans) <= budget
        for own, start, end in spans:
            cache |= {(own.pages[at // PAGE], at % PAGE): own.rows[: at + 1] for at in range(start, end)}
        for own, _, end in spans:
            assert all(cache[own.pages[at // PAGE], at % PAGE] == own.rows[: at + 1] for at in range(end))
        scheduler.record(spans)
        for own in list(left):
            if not own.ready and draw.random() < 0.7:  # or it rests, as a talker does for text
                own.rows.append((draw.randint(0, 1),))
                left[own] -= 1
            if not left[own] or draw.random() < 0.005:
                scheduler.remove(own)
                del left[own]
        assert scheduler.pool.free == pages - len(Counter(page for own in left for page in own.pages))
        if not left and not arrivals:
            return
    raise AssertionError("the scheduler made no progress")


def test_when_crowded_only_a_stream_that_is_being_heard_joins():
    scheduler = Scheduler(8, 4, StepBudget.fixed(64), False)
    (playing, new, next_passage) = (Sequence([(1,)]) for _ in range(3))
    scheduler.add(playing)
    assert [span.sequence for span in scheduler.plan(crowded=True)] == [playing]  # or nothing would ever run
    scheduler.add(new)
    scheduler.add(next_passage, urgent=True)
    assert [span.sequence for span in scheduler.plan(crowded=True)] == [playing, next_passage]
    assert scheduler.plan()[-1].sequence is new


def test_a_short_prompt_overtakes_a_long_one_that_is_under_way():
    scheduler = Scheduler(80, 4, StepBudget(32, 16, 64), False)
    long = sequence(1000)
    short = sequence(20)
    scheduler.add(long)
    assert step(scheduler) == [(long, 0, 64)]
    scheduler.add(short)
    assert step(scheduler) == [(short, 0, 20), (long, 64, 80)]
    short.rows.append((1,))
    assert step(scheduler) == [(short, 20, 21), (long, 80, 96)]
    scheduler.remove(short)
    assert step(scheduler) == [(long, 96, 160)]


def test_a_step_takes_fewer_tokens_where_attention_makes_them_cost_more():
    scheduler = Scheduler(80, 4, StepBudget(60, 60, 60, doubling=60), False)
    scheduler.add(sequence(1000))
    assert [step(scheduler)[0][1:] for _ in range(3)] == [(0, 60), (60, 90), (90, 114)]


def test_short_prompts_cannot_keep_a_long_one_from_its_steps_or_its_pages():
    scheduler = Scheduler(20, 8, StepBudget.fixed(32), False)
    long = sequence(20 * PAGE)
    held = sequence(32)
    scheduler.add(held), step(scheduler), scheduler.add(long)
    served = 0
    for _ in range(200):
        scheduler.add(sequence(32))
        for own, _, _ in step(scheduler):
            if own is not long:  # one of them always holds pages, unless it has no successor
                scheduler.remove(held)
                held = own
                served = served + 1
        if long.overtaken == OVERTAKES:
            scheduler.remove(held)
            break
    assert served == OVERTAKES
    for _ in range(10):
        step(scheduler)
    assert not long.ready

    scheduler = Scheduler(40, 8, StepBudget.fixed(32), False)
    long = sequence(320)
    scheduler.add(long)
    for _ in range(10 * (PATIENCE + 1)):
        scheduler.add(sequence(32))
        for own, _, _ in step(scheduler):
            if own is not long:
                scheduler.remove(own)
    assert not long.ready


def test_prompts_that_share_a_long_start_compute_it_once():
    scheduler = Scheduler(200, 8, StepBudget(64, 32, 64), True)
    computed = 0
    for length in (650, 645, 642):
        scheduler.add(sequence(length))
        computed += sum(end - start for _, start, end in step(scheduler))
    while spans := step(scheduler):
        computed += sum(end - start for _, start, end in spans)
    assert computed < 650 + 2 * 64


def test_a_steps_prompts_follow_the_slack_of_the_streams_that_are_playing():
    def prompt_tokens(slack):
        scheduler = Scheduler(80, 8, StepBudget(64, 32, 256), False)
        playing = sequence(1)
        scheduler.add(playing), step(scheduler)
        for length in (10, 60, 60):
            scheduler.add(sequence(length))
        playing.rows.append((1,))
        return [span.end - span.start for span in scheduler.plan(slack=slack)[1:]]

    assert [*map(prompt_tokens, Slack)] == [[10], [10, 53], [10, 60, 57]]


def test_a_reply_has_slack_while_its_text_is_ahead_of_its_listener(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(pace, "time", SimpleNamespace(monotonic=lambda: now[0]))
    alone = pace.TextPace(0.03, 1, False)
    among = pace.TextPace(0.03, 2, True)
    assert (alone.first_chunk, alone.rest, among.first_chunk, among.rest) == (1, pytest.approx(0.015), 3, 0)
    seen = []
    for delay in (0, 0, 0, 0.13, 0.13, 0.12, 0.01):
        now[0] += delay
        among.add_token()
        seen.append(pace.slack([among]).name)
    assert seen == ["USUAL", "USUAL", "AMPLE", "USUAL", "NONE", "NONE", "USUAL"]
    assert alone.rest == 0
