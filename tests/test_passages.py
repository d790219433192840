"""Long text on the talkers that speak in codes. Passages are made short here, so that a few sentences are long."""

import pytest

from omnitriton.families import talker
from omnitriton.families.splitting import Passages
from omnitriton.messages import Close, Done, Progress, Text
from support.chains import assert_idle, local_chain, speech

SENTENCES = ["The first one is here.", "A second follows it.", "And then comes a third."]
STAGES = ("talker", "code2wav")


@pytest.fixture(autouse=True)
def short(monkeypatch):
    for name, value in (("SENTENCES", 15), ("CLAUSES", 30), ("LONGEST", 40)):
        monkeypatch.setattr(Passages, name, value)
    monkeypatch.setattr(talker, "BUDGET_FRAMES", 4)
    monkeypatch.setattr(talker, "BUDGET_PER_LETTER", 1.25)


def watched(chain, monkeypatch):
    """Every generation that the talker's engine is given."""
    engine, generations = chain.workers["talker"].engine, []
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
    generations, (stream, trace) = (
        watched(chain, monkeypatch),
        chain.start(speech("" if live else " ".join(SENTENCES), live, seed=1)),
    )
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
    worker, generations = chain.workers["talker"], watched(chain, monkeypatch)
    step, stop = worker.engine.step, [worker.model.stop_code] * 16
    # Random weights never stop, so each passage is stopped after five frames.
    monkeypatch.setattr(
        worker.engine, "step", lambda: (drawn := step()) and [(g, stop if g.samples > 5 else s) for g, s in drawn]
    )
    (trace,) = chain.run(speech(" ".join(SENTENCES), instructions="Deep.", seed=1))
    example = [worker.model.row(worker.manner.padding, *codes) for codes in trace.codes[:5]]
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
