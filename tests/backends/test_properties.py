"""Seeded property tests of envelopes and request parsing."""

import json
from collections import defaultdict
from contextlib import suppress
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from omnitriton.backends.fronts import limits, parsing
from omnitriton.backends.stage.stage_loop import StageLoop
from omnitriton.backends.transport import envelopes
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import (
    Audio,
    Code2WavRequest,
    Envelope,
    Message,
    Text,
    decode_body,
    decode_envelope,
    encode,
)
from omnitriton.protocol.parameters import DiffusionParameters, Parameters
from omnitriton.protocol.settings import Limits
from omnitriton.stages.worker import Job, Worker

seeded = settings(max_examples=150, deadline=None, derandomize=True, database=None)

WORDS = [
    "role",
    "user",
    "assistant",
    "content",
    "type",
    "text",
    "image_url",
    "url",
    "input_audio",
    "data",
    "function",
    "name",
]
keys = st.sampled_from([*WORDS, *Parameters.__struct_fields__, *DiffusionParameters.__struct_fields__]) | st.text(
    max_size=3
)
leaves = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(WORDS)
    | st.text('"\\[]{}a\ud800', max_size=6)
)
values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3))
bodies = st.builds(Text, st.text()) | st.builds(Audio, st.binary(max_size=400))


@seeded
@given(st.lists(st.tuples(st.sampled_from("abc"), bodies, st.booleans()), max_size=20))
def test_every_streams_bodies_arrive_whole_and_in_order(script):
    outbox = envelopes.Outbox()
    assembler = envelopes.Assembler()
    sent = defaultdict(list)
    arrived = defaultdict(list)

    def send_envelope():
        messages = decode_envelope(encode(Envelope("owner", None, outbox.take()))).messages
        assert sum(len(message.payload) for message in messages) < 100 + 30
        for message in messages:
            arrived[message.stream] += [body] if (body := assembler.add(message)) else []

    with mock.patch.multiple(envelopes, ENVELOPE_BYTES=100, SLICE_BYTES=30):
        for stream, body, leaves_now in script:
            sent[stream].append(body)
            outbox.put(envelopes.pack("stage", "front", stream, body))
            if leaves_now:
                send_envelope()
        while outbox:
            send_envelope()
    assert arrived == sent


@seeded
@given(
    st.lists(st.tuples(st.sampled_from(["mine", "theirs"]), st.binary(max_size=30) | bodies.map(encode), st.booleans()))
)
def test_no_message_of_a_stranger_harms_a_stream(script):
    fed = []
    posted = []
    job = type("Listening", (Job,), {"feed": staticmethod(fed.append)})()
    worker = type("Opening", (Worker,), {"open": lambda *_: job})()
    host = StageLoop(
        "code2wav", worker, lambda owner, messages: posted.append((owner, decode_body(messages[0].payload)))
    )
    host.deliver("owner", envelopes.pack("talker", "code2wav", "mine", Code2WavRequest()))
    host.deliver("stranger", [Message("talker", "code2wav", *each) for each in script])
    host.deliver("owner", envelopes.pack("talker", "code2wav", "mine", Text("still here")))
    host.turn()
    assert fed == [Text("still here")]
    assert "owner" not in dict(posted)


@seeded
@given(
    st.dictionaries(
        st.sampled_from(["messages", "tools", "sampling_parameters", "image", "audio", "voice", "ref_audio"]),
        st.binary(max_size=20) | values.map(lambda value: json.dumps(value).encode()),
        max_size=2,
    ),
    st.sampled_from([b"", b"hello", b"\xff"]),
)
def test_a_request_is_refused_by_a_field_or_survives_the_wire(tensors, text):
    inputs = parsing.Inputs({name: [value] for name, value in (tensors | {"text_input": text}).items()})
    for parse in (
        parsing.chat,
        parsing.speech,
        parsing.transcription,
        lambda inputs: parsing.diffusion(inputs, "image"),
    ):
        try:
            opening = parse(inputs)
        except RequestError as error:
            assert str(error).startswith((*tensors, "text_input", "audio"))
        else:
            assert decode_body(encode(opening)) == opening


def depth(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


@seeded
@given(values, st.integers(2, 4))
def test_nesting_is_counted_as_a_parser_would(value, limit):
    passed = False
    with suppress(RequestError):
        limits.check_nesting("tools", json.dumps([[value]]), Limits(max_json_depth=limit))
        passed = True
    assert passed == (depth(value) + 2 <= limit)
