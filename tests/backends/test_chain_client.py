"""A front's side of a chain, with a stand-in for Triton's BLS call."""

import importlib
import queue
import sys
import threading
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from omnitriton.backends import transport
from omnitriton.backends.transport.mailbox import Mailbox
from omnitriton.protocol.messages import Failed, Speech
from omnitriton.protocol.parameters import Parameters
from omnitriton.protocol.topology import SPEECH_CHAIN

MODULE = "omnitriton.backends.transport.chain_client"


@pytest.mark.parametrize("woken_by", ["a new stream", "a late envelope"])
def test_after_a_long_silence_only_the_old_streams_fail_and_new_ones_have_a_new_name(monkeypatch, woken_by):
    def send_envelope(_, envelope):
        if envelope.messages:
            owners.put(envelope.owner)
        resumed.wait()
        return replace(envelope, addresses={})

    owners = queue.Queue()
    arrivals = queue.Queue()
    resumed = threading.Event()
    now = [0.0]
    monkeypatch.setattr(transport, "triton_utils", SimpleNamespace(send_envelope=send_envelope, spawn=spawn), False)
    module = importlib.import_module(MODULE)
    del sys.modules[MODULE], transport.chain_client
    module.time = SimpleNamespace(monotonic=lambda: now[0])
    client = module.ChainClient("speech_chain", SPEECH_CHAIN, Mailbox(print), arrivals.put)
    client.open("old", Speech("Hello.", Parameters()), None)
    first = owners.get(timeout=10)
    now[0] += module.HEARTBEAT_TIMEOUT + 1
    if woken_by == "a new stream":
        client.open("new", Speech("Hello.", Parameters()), None)
    resumed.set()
    try:
        assert arrivals.get(timeout=10) == [("old", "front", Failed("the code2wav has stopped answering"))]
        if woken_by == "a late envelope":
            client.open("new", Speech("Hello.", Parameters()), None)
        assert owners.get(timeout=10) != first
        assert arrivals.empty()
    finally:
        client.stop()


def spawn(name, target):
    thread = threading.Thread(target=target, name=name, daemon=True)
    thread.start()
    return thread
