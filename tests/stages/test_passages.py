"""Long text on the talkers that speak in codes. Passages are made short here, so that a few sentences are long."""

import pytest

from omnitriton.engine import scheduler
from omnitriton.protocol.messages import Close, Done, Progress, Text
from omnitriton.stages.code2wav import codec
from omnitriton.stages.talker import worker
from omnitriton.text.segmenter import PassageSegmenter
from tests.support.chains import assert_idle, local_chain, speech

SENTENCES = ["The first one is here.", "A second follows it.", "And then comes a third."]
STAGES = ("talker", "code2wav")
# A sampled runaway is tried again or not by how much had been sent. The predictor still samples, and some of its
# seeds lead random weights to the stop code.
ONE_TRY = {"talker": {"temperature": 0}, "seed": 1}


@pytest.fixture(autouse=True)
def short(monkeypatch):
    for name, value in (("SENTENCES", 15), ("CLAUSES", 30), ("LONGEST", 40)):
        monkeypatch.setattr(PassageSegmenter, name, value)
    monkeypatch.setattr(worker, "BUDGET_FRAMES", 4)
    monkeypatch.setattr(worker, "BUDGET_PER_LETTER", 1.25)


def watched(chain, monkeypatch):
    """Every generation that the talker's engine is given."""
    engine = chain.workers["talker"].engine
    generations = []
    add = engine.add
    monkeypatch.setattr(
        engine, "add", lambda generation, urgent: add(generation, urgent) or generations.append(generation)
    )
    return generations


def text_of(chain, generation):
    worker = chain.workers["talker"]
    tokens = [row[0] - worker.model.row(0)[0] for row in generation.rows]
    return worker._format._encoder.decode([token for token in tokens if 0 <= token < 151_643])


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("kind", ["omni", "custom_voice", "base"])
def test_every_passage_is_read_even_after_a_runaway(tiny, tts_checkpoints, monkeypatch, kind, live):
    chain = local_chain(tts_checkpoints.get(kind, tiny), STAGES)
    generations = watched(chain, monkeypatch)
    (stream, trace) = chain.start(speech("" if live else " ".join(SENTENCES), live, **ONE_TRY))
    for body in [*map(Text, " ".join(SENTENCES)), Close()] if live else ():
        chain.send(stream, "talker", body)
    chain.settle()
    assert [text_of(chain, each).rpartition("\n")[2] for each in generations] == SENTENCES
    assert len(trace.audio) == len(trace.codes) * 1920 - 555 * (kind == "omni")
    assert trace.bodies(Done, "front")[0].reason == "length"
    progress = [body.fraction for body in trace.bodies(Progress, "front")]
    assert progress == ([] if live else [pytest.approx(22 / 67), pytest.approx(43 / 67), 1])
    assert_idle(chain)


def test_a_designed_voice_carries_on_from_its_first_passage(tts_checkpoints, monkeypatch):
    chain = local_chain(tts_checkpoints["voice_design"], STAGES)
    worker = chain.workers["talker"]
    generations = watched(chain, monkeypatch)
    step = worker.engine.step
    stop = [worker.model.stop_code] * 16
    # Random weights never stop, so each passage is stopped after five frames.
    monkeypatch.setattr(
        worker.engine, "step", lambda: (drawn := step()) and [(g, stop if g.samples > 5 else s) for g, s in drawn]
    )
    (trace,) = chain.run(speech(" ".join(SENTENCES), instructions="Deep.", seed=1))
    example = [worker.model.row(worker.defaults.padding, *codes) for codes in trace.codes[:5]]
    for generation, sentence in zip(generations[1:], SENTENCES[1:], strict=True):
        assert text_of(chain, generation) == f"user\nDeep.\nassistant\n{SENTENCES[0]}{sentence}"
        assert generation.rows[-10:-5] == example
    assert (len(trace.audio), trace.bodies(Done, "front")[0].reason) == (15 * 1920, "stop")


def test_when_the_talker_is_full_a_playing_stream_keeps_its_place_and_new_ones_wait(tts_checkpoints):
    chain = local_chain(tts_checkpoints["custom_voice"], STAGES, max_num_seqs=1)
    (_, playing), (_, new) = (chain.start(speech(text)) for text in (" ".join(SENTENCES), "Me next."))
    while not playing.bodies(Done, "front"):
        assert not new.codes
        chain.turn()
    chain.settle()
    assert new.ended


@pytest.fixture(scope="module")
def preset(tts_checkpoints):
    return local_chain(tts_checkpoints["custom_voice"], STAGES)


@pytest.mark.parametrize("live", [False, True])
def test_the_talker_reads_the_front_ends_words_with_silence_between(preset, monkeypatch, live):
    generations = watched(preset, monkeypatch)
    text = "# Tea\n\nIt is **$5**.[pause:2s]"
    stream, trace = preset.start(speech("" if live else text, live, trim_silence=False, **ONE_TRY))
    for body in [*map(Text, text), Close()] if live else ():
        preset.send(stream, "talker", body)
    preset.settle()
    assert [text_of(preset, each).rpartition("\n")[2].strip() for each in generations] == ["Tea", "It is $5."]
    first = generations[0].samples * 1920
    assert len(trace.audio) == len(trace.codes) * 1920 + 14_400 + 48_000
    assert not trace.audio[first : first + 14_400].any() and not trace.audio[-48_000:].any()
    assert trace.audio[first - 9 : first].any() and trace.audio[first + 14_400 :][:9].any()


def test_a_runaway_is_tried_again_only_if_none_of_it_has_been_sent(preset, monkeypatch):
    talker = preset.workers["talker"]
    generations = watched(preset, monkeypatch)
    step = talker.engine.step
    stop = [talker.model.stop_code] * 16

    def second_try_stops():
        drawn = step()
        return drawn and [(g, stop if g in generations[1:2] and g.samples > 5 else s) for g, s in drawn]

    def counted():
        return talker.runaways - before[0], talker.retries - before[1]

    before = talker.runaways, talker.retries
    monkeypatch.setattr(talker.engine, "step", second_try_stops)
    (saved,) = preset.run(speech("Hi there.", seed=1, buffered=True))
    assert (len(saved.codes), saved.bodies(Done, "front")[0].reason, counted()) == (5, "stop", (0, 1))
    assert text_of(preset, generations[1]) == text_of(preset, generations[0])

    (heard,) = preset.run(speech("Hi there.", seed=1))
    assert (len(heard.codes), heard.bodies(Done, "front")[0].reason, counted()) == (16, "length", (1, 1))
    assert heard.codes[:5] != saved.codes

    (ahead,) = preset.run(speech("[pause:60s]Hi there.", seed=1))  # its listener has a minute in hand
    assert (ahead.codes[:5], len(ahead.codes), counted()) == (saved.codes, 16, (2, 2))
    assert_idle(preset)


@pytest.mark.parametrize("kind", [pytest.param("omni", marks=pytest.mark.slow), "custom_voice"])
def test_idle_live_sessions_give_up_their_places_and_then_go_on_as_if_they_had_not(
    tiny, tts_checkpoints, monkeypatch, kind
):
    for module in (scheduler, codec):
        monkeypatch.setattr(module, "IDLE_AFTER", 0)
    chain = local_chain(tts_checkpoints.get(kind, tiny), STAGES, max_num_seqs=1)
    brief = {"talker": {"temperature": 0, "max_tokens": 14}, "trim_silence": False}

    def begin(seed):
        stream, trace = chain.start(speech("Well so ", live=True, seed=seed, **brief))
        chain.settle()
        return stream, trace

    def end(stream, trace):
        chain.send(stream, "talker", Text("then."))
        chain.send(stream, "talker", Close())
        chain.settle()
        return trace.audio

    alone = end(*begin(0))
    sessions = [begin(seed) for seed in range(len(chain.workers["code2wav"].free_slots) + 2)]
    assert all(0 < len(trace.codes) < 14 and len(trace.audio) for _, trace in sessions)
    [plain] = chain.run(speech("Me next.", **brief))
    assert plain.bodies(Done, "front") and len(plain.audio) == len(alone)
    assert chain.workers["talker"].counters()["waiting"] == 0
    resumed = [end(*session) for session in sessions]
    assert {len(audio) for audio in resumed} == {len(alone)}
    assert abs(resumed[0].astype(int) - alone).max() <= 1 < alone.std()
    assert_idle(chain)
