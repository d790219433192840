"""Datagrams that take a stream's first messages past the envelopes."""

import os
import threading
from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omnitriton.backends.stage.stage_loop import StageLoop
from omnitriton.backends.transport.envelopes import Assembler, pack
from omnitriton.backends.transport.mailbox import Mailbox
from omnitriton.backends.transport.shortcut import FIRST_MESSAGES, Shortcut
from omnitriton.protocol.messages import Audio, Code2WavRequest, Datagram, Done
from omnitriton.stages.worker import Job, Worker
from tests.support.servers import wait_for


def drain(mailbox):
    while task := mailbox.take():
        task()


class Link:
    """From a stage to a front. What cannot take the shortcut becomes a task there, as an envelope's messages do."""

    def __init__(self):
        self.arrived = defaultdict(list)
        self.front = Mailbox(lambda datagram: self.receive(datagram.messages))
        self.assembler = Assembler()
        stage = Mailbox(print)
        self.shortcuts = defaultdict(lambda: Shortcut(stage, "owner", {"front": self.front.address}, ("front",)))

    def receive(self, messages):
        for message in messages:
            self.arrived[message.stream] += filter(None, [self.assembler.add(message)])

    def send(self, stream, body):
        messages = pack("code2wav", "front", stream, body)
        direct = self.shortcuts[stream].send(body, messages)
        if not direct:
            self.front.put(lambda: self.receive(messages))
        return direct


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from([2, 2, 2, 70_000, 300_000]), st.integers(0, 20))))
def test_each_stream_keeps_its_order_whatever_is_too_large_or_finds_the_mailbox_full(script):
    link = Link()
    sent = defaultdict(list)
    for number, (stream, size, chance) in enumerate(script):
        sent[str(stream)].append(Audio(bytes([number % 256]) * size))
        link.send(str(stream), sent[str(stream)][-1])
        if not chance and (task := link.front.take()):
            task()
    drain(link.front)
    assert link.arrived == sent


def test_only_the_first_messages_go_directly_and_never_an_end():
    link = Link()
    assert [link.send("long", Audio(b"ab")) for _ in range(FIRST_MESSAGES + 1)] == [True] * FIRST_MESSAGES + [False]
    assert [link.send("short", body) for body in (Audio(b"ab"), Done("stop", True, None))] == [True, False]
    assert not Mailbox(print).send(Datagram("owner", []), "\0omnitriton-gone")


def test_a_task_wakes_the_thread_that_waits():
    mailbox = Mailbox(print)
    taken = []
    thread = threading.Thread(target=lambda: taken.append(mailbox.take(None)), daemon=True)
    thread.start()
    wait_for(lambda: mailbox._asleep)
    mailbox.put(print)
    thread.join(30)
    assert taken == [print]


def test_a_successor_closes_only_the_mailboxes_of_its_role_and_they_still_take_tasks():
    old, other, new = (Mailbox(print, f"{os.getpid()} {role}") for role in ("talker", "talker_1", "talker"))
    new.close_predecessors()
    for mailbox in (old, other, new):
        drain(mailbox)
    assert [new.send(Datagram("owner", []), each.address) for each in (old, other, new)] == [False, True, True]
    old.put(print)
    assert old.take(None) is print


def test_another_users_datagram_is_dropped(monkeypatch):
    received = []
    mailbox = Mailbox(received.append)
    for user in (os.getuid(), os.getuid() + 1):
        monkeypatch.setattr(os, "getuid", lambda user=user: user)
        assert mailbox.send(Datagram(str(user), []), mailbox.address)
        drain(mailbox)
    assert [datagram.owner for datagram in received] == [str(user - 1)]


@pytest.mark.parametrize("lost", [False, True])
def test_a_front_that_comes_back_as_it_is_given_up_keeps_its_new_stream(lost):
    worker = type("Opening", (Worker,), {"open": lambda *_: Job()})()
    loop = StageLoop("code2wav", worker, print)
    loop.abandon("owner", lost)
    opening = pack("talker", "code2wav", "new", Code2WavRequest())
    assert loop.mailbox.send(Datagram("owner", opening, {"front": "\0omnitriton-gone"}), loop.mailbox.address)
    loop.turn()
    assert (list(loop.streams), list(loop.evicted)) == (([], ["owner"]) if lost else (["new"], []))
