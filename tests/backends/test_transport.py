"""Envelopes: slices, turns, and fronts that go away."""

import queue
import threading

from omnitriton.backends.fronts.backlog import Backlog
from omnitriton.backends.stage import outbox as outboxes
from omnitriton.backends.stage.stage_loop import StageLoop
from omnitriton.backends.transport.envelopes import ENVELOPE_BYTES, SLICE_BYTES, Assembler, Outbox, pack
from omnitriton.protocol.messages import Audio, Code2WavRequest, Text
from omnitriton.stages.worker import Job, Worker
from tests.support.servers import wait_for


def test_a_large_body_takes_turns_with_other_streams_and_arrives_whole_and_in_order():
    outbox = Outbox()
    assembler = Assembler()
    arrived = []
    large = Audio(bytes(range(256)) * 20_000)
    for stream, body in (("big", large), ("big", Text("after")), ("small", Text("quick"))):
        outbox.put(pack("stage", "front", stream, body))
    while messages := outbox.take():
        assert sum(len(message.payload) for message in messages) < ENVELOPE_BYTES + SLICE_BYTES
        arrived.append([body for message in messages if (body := assembler.add(message))])
    assert arrived[0] == [Text("quick")]
    assert arrived[-1] == [large, Text("after")]


def test_a_stage_sends_heartbeats_and_drops_the_streams_of_a_front_that_has_gone(monkeypatch):
    class Idle(Worker):
        def open(self, port, opening):
            return Job()

    monkeypatch.setattr(outboxes, "ABANDONED", 1.0)
    office = outboxes.Outboxes(lambda owner, lost: host.abandon(owner, lost))
    released = queue.SimpleQueue()
    host = StageLoop("code2wav", Idle(), office.put)
    for run in (office.run, host.run):
        threading.Thread(target=run, daemon=True).start()
    office.notice("gone", released.put)
    host.deliver("gone", pack("talker", "code2wav", "stream", Code2WavRequest("voice")))
    assert released.get(timeout=30) == []
    wait_for(lambda: "gone" in host.evicted)
    assert not host.streams
    office.stop(), host.stop()


def test_a_fronts_backlog_serves_whoever_runs_dry_first_and_joins_what_waits():
    backlog = Backlog()
    for stream, body, due in [("ahead", Audio(b"ab"), 9), ("low", Audio(b"cd"), 5), ("ahead", Audio(b"ef"), 9)]:
        backlog.add(stream, "code2wav", body, due)
    backlog.add("ahead", "thinker", Text("la"), 9)
    backlog.add("ahead", "thinker", Text("st"), 9)
    assert backlog.take() == ("low", [("code2wav", Audio(b"cd"))])
    assert backlog.take() == ("ahead", [("code2wav", Audio(b"abef")), ("thinker", Text("last"))])
    assert not backlog
