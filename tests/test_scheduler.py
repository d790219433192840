"""The scheduler, with a cache of plain rows in place of tensors."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from omnitriton.engine.scheduler import Scheduler
from omnitriton.engine.sequence import Sequence
from omnitriton.kernels.operands import PAGE


def sequence(length, token=0):
    return Sequence([(token,)] * length)


def step(scheduler):
    scheduler.record(spans := scheduler.plan())
    return [(span.sequence, span.start, span.end) for span in spans]


def test_a_long_prompt_goes_in_chunks_and_never_holds_up_a_running_sequence():
    scheduler, playing, long = Scheduler(20, 4, 32, reuse=False), sequence(3), sequence(100)
    scheduler.add(playing), step(scheduler), scheduler.add(long)
    for turn in range(2):
        playing.rows.append((1,))
        assert step(scheduler) == [(playing, 3 + turn, 4 + turn), (long, 31 * turn, 31 * turn + 31)]


def test_a_repeated_prompt_computes_only_its_last_page():
    scheduler, first, again = Scheduler(8, 4, 100, reuse=True), sequence(48), sequence(48)
    scheduler.add(first), step(scheduler), scheduler.remove(first), scheduler.add(again)
    assert step(scheduler) == [(again, 32, 48)]


def test_the_youngest_gives_way_and_resumes_first():
    scheduler, old, young, new = Scheduler(2, 4, 100, reuse=False), sequence(16), sequence(10), sequence(1)
    scheduler.add(old), scheduler.add(young), step(scheduler), scheduler.add(new)
    old.rows.append((0,)), young.rows.append((0,))
    assert step(scheduler) == [(old, 16, 17)]
    scheduler.remove(old)
    assert step(scheduler) == [(young, 0, 11), (new, 0, 1)]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.randoms(use_true_random=True), st.integers(5, 12), st.integers(1, 5), st.integers(1, 50), st.booleans())
def test_every_sequence_ends_having_seen_only_its_own_rows(draw, pages, slots, budget, reuse):
    scheduler, cache, left, arrivals = Scheduler(pages, slots, budget, reuse), {}, {}, 12
    for _ in range(5000):
        if arrivals and draw.random() < 0.3:
            scheduler.add(new := sequence(draw.randint(1, 50), draw.randint(0, 1)))
            left[new], arrivals = draw.randint(1, 30), arrivals - 1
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
    scheduler, (playing, new, next_passage) = Scheduler(8, 4, 64, False), (Sequence([(1,)]) for _ in range(3))
    scheduler.add(playing)
    assert [span.sequence for span in scheduler.plan(crowded=True)] == [playing]  # or nothing would ever run
    scheduler.add(new)
    scheduler.add(next_passage, urgent=True)
    assert [span.sequence for span in scheduler.plan(crowded=True)] == [playing, next_passage]
    assert scheduler.plan()[-1].sequence is new
