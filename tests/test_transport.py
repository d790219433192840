"""Envelopes: slices, turns, and fronts that go away."""

import queue
import threading

from omnitriton.backends import post
from omnitriton.backends.backlog import Backlog
from omnitriton.backends.host import Host
from omnitriton.backends.transport import ENVELOPE_BYTES, SLICE_BYTES, Assembler, Outbox, pack
from omnitriton.messages import Audio, Decoding, Text
from omnitriton.worker import Job, Worker
from support.servers import wait_for


def test_a_large_body_takes_turns_with_other_streams_and_arrives_whole_and_in_order():
    outbox, assembler, arrived = Outbox(), Assembler(), []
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

    monkeypatch.setattr(post, "ABANDONED", 1.0)
    office, released = post.Post(lambda owner, lost: host.abandon(owner, lost)), queue.SimpleQueue()
    host = Host("code2wav", Idle(), office.put)
    for run in (office.run, host.run):
        threading.Thread(target=run, daemon=True).start()
    office.notice("gone", released.put)
    host.deliver("gone", pack("talker", "code2wav", "stream", Decoding("voice")))
    assert released.get(timeout=30) == []
    wait_for(lambda: "gone" in host.evicted)
    assert not host.streams
    office.stop(), host.stop()


def test_a_fronts_backlog_serves_whoever_runs_dry_first_and_joins_waiting_audio():
    backlog = Backlog()
    for stream, body, due in [("ahead", Audio(b"ab"), 9), ("low", Audio(b"cd"), 5), ("ahead", Audio(b"ef"), 9)]:
        backlog.add(stream, "code2wav", body, due)
    backlog.add("ahead", "thinker", Text("last"), 9)
    assert backlog.take() == ("low", [("code2wav", Audio(b"cd"))])
    assert backlog.take() == ("ahead", [("code2wav", Audio(b"abef")), ("thinker", Text("last"))])
    assert not backlog
