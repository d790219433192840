"""Grammars, penalties, biases and log probabilities, on a tiny chat model whose weights are random."""

import json
import random
from collections import Counter

import jsonschema_rs
import pytest
import torch
import transformers

from omnitriton.backends.fronts import parsing
from omnitriton.bench.workload import Workload
from omnitriton.engine.runner import Runner
from omnitriton.ops.device import Device
from omnitriton.ops.fused import FusedOps
from omnitriton.ops.plain import PlainOps
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Done, Failed, Prompt, Text, ToolCalls
from omnitriton.text.chat_template import ChatTemplate
from tests.support.chains import assert_idle, inputs, local_chain
from tests.support.chat_models import write_chat_model
from tests.support.schemas import SCHEMAS, response_format

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
MIXED = [
    {"response_format": response_format(SCHEMAS["person"])},
    {},
    {"response_format": response_format(SCHEMAS["tags"]), "logprobs": True, "top_logprobs": 2},
    {"frequency_penalty": -1, "presence_penalty": 0.5, "logit_bias": {"7": 3}, "repetition_penalty": 1.1},
    {"response_format": {"type": "json_object"}, "max_tokens": 9, "top_k": 5},
    {"max_tokens": 50},
]
MIXED = [{"seed": seed, "temperature": 1, "max_tokens": 30} | each for seed, each in enumerate(MIXED)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat"), "qwen3")


@pytest.fixture(scope="module")
def chain(folder):
    return local_chain(folder, ["thinker"])


def start(chain, tools=None, tokens=range(5, 25), **parameters):
    chat = parsing.chat(inputs(parameters, text_input="hi", tools=json.dumps(tools)))
    return chain.start(Prompt(list(tokens), "text_input", chat.parameters, tools=bool(tools)), "thinker")


def run(chain, *requests):
    traces = [start(chain, **request)[1] for request in requests]
    chain.settle()
    assert_idle(chain)
    return traces


def logprobs(trace):
    return [each for body in trace.bodies(Text, "front") for each in body.logprobs]


def calls(trace):
    made = [call["function"] for body in trace.bodies(ToolCalls, "front") for call in json.loads(body.json)]
    return [(call["name"], json.loads(call["arguments"])) for call in made]


def reason(trace):
    return trace.bodies(Done, "front")[0].reason


def test_replies_follow_their_schemas(chain):
    asked = [{"response_format": response_format(each), "temperature": 1, "seed": 1} for each in SCHEMAS.values()]
    for schema, trace in zip(SCHEMAS.values(), run(chain, *asked), strict=True):
        assert reason(trace) == "stop"
        jsonschema_rs.validate(schema, json.loads(trace.text), validate_formats=True)


def test_a_required_or_named_call_is_made(chain):
    sampled = [{"tools": TOOLS, "temperature": 5, "seed": seed} for seed in range(8)]
    possible = [("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"}), ("time", {})]
    required = run(chain, *(each | {"tool_choice": "required"} for each in sampled))
    assert {(trace.text, reason(trace)) for trace in required} == {("", "tool_calls")}
    assert all(call in possible for trace in required for call in calls(trace))
    assert {name for trace in required for name, _ in calls(trace)} == {"weather", "time"}
    assert max(len(calls(trace)) for trace in required) > 1
    single = run(chain, *(each | {"tool_choice": "required", "parallel_tool_calls": False} for each in sampled))
    assert {len(calls(trace)) for trace in single} == {1}
    named = run(
        chain, *(each | {"tool_choice": {"type": "function", "function": {"name": "time"}}} for each in sampled)
    )
    assert [calls(trace) for trace in named] == [[("time", {})]] * 8


def test_penalties_a_bias_and_log_probabilities_are_as_openai_defines_them(chain, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    bias = dict.fromkeys(range(256), -100) | {300: 4, 301: 3.5, 599: -100}  # whole words only
    tokens = []
    expected = []
    for _ in range(16):
        with torch.no_grad():
            logits = model(torch.tensor([[*range(5, 25), *tokens]])).logits[0, -1]
        raw = logits.log_softmax(0)
        for token, offset in bias.items():
            logits[token] += offset
        for token, count in Counter(tokens).items():
            logits[token] -= 0.7 + 0.3 * count
        tokens.append(int(logits.argmax()))
        expected += [float(raw[tokens[-1]]), *raw.topk(3).values.tolist()]
    asked = {"logit_bias": bias, "presence_penalty": 0.7, "frequency_penalty": 0.3, "max_tokens": 16}
    ours, *others = run(
        chain,
        asked | {"logprobs": True, "top_logprobs": 3},
        *(asked | {key: None} for key in ("logit_bias", "presence_penalty", "frequency_penalty")),
    )
    assert ours.text == tokenizer.decode(tokens) == "".join(each.token for each in logprobs(ours))
    assert ours.text not in [other.text for other in others]
    found = [entry.logprob for each in logprobs(ours) for entry in (each, *each.top_logprobs)]
    assert found == pytest.approx(expected, abs=1e-4)


def test_log_probabilities_come_with_the_characters_that_their_tokens_spell(chain):
    [trace] = run(chain, {"response_format": response_format({"const": "né 世界"}), "logprobs": True})
    assert trace.text == '"né 世界"'
    for body in trace.bodies(Text, "front"):
        assert bytes(byte for each in body.logprobs for byte in each.bytes).decode() == body.text


class Padded(PlainOps):
    graphable = True


class Replaying(Device):
    def capture(self, work, compiled):
        work()
        return work


@pytest.mark.parametrize("limits", [{}, {"max_cache_tokens": 112, "max_num_batched_tokens": 16}])
def test_launched_ahead_in_a_padded_batch_equals_alone(chain, folder, monkeypatch, limits):
    alone = [run(chain, request)[0] for request in MIXED]
    monkeypatch.setattr(Device, "open", lambda _: Replaying(torch.device("cpu"), torch.float32, Padded(), True, True))
    ahead = local_chain(folder, ["thinker"], max_num_seqs=8, enable_prefix_caching=False, **limits)
    for turns in (0, 4):
        stream, _ = start(ahead, **MIXED[0])
        for _ in range(turns):
            ahead.turn()
        ahead.abort(stream)
    for ours, theirs in zip(run(ahead, *MIXED), alone, strict=True):
        assert ours.text == theirs.text != ""
        assert [each.logprob for each in logprobs(ours)] == pytest.approx(
            [each.logprob for each in logprobs(theirs)], abs=1e-4
        )
    assert (ahead.workers["thinker"].counters()["preemptions"] > 0) == bool(limits)


def test_only_steps_with_rules_are_split(chain, monkeypatch):
    split = []
    launch = Runner.launch_layers
    monkeypatch.setattr(Runner, "launch_layers", lambda *arguments: split.append(1) or launch(*arguments))
    harmless = {"presence_penalty": 0, "logit_bias": {}, "response_format": {"type": "text"}, "logprobs": False}
    run(
        chain, {"max_tokens": 9, "ignore_eos": True} | harmless, {"max_tokens": 3, "ignore_eos": True, "logprobs": True}
    )
    assert len(split) == 3


@pytest.mark.parametrize("vocabulary", [600, 9001])
def test_the_mask_kernel_equals_its_plain_twin(vocabulary):
    place = "cuda" if torch.cuda.is_available() else "cpu"
    masks = torch.randint(-(2**31), 2**31, (2, -(-vocabulary // 32)), dtype=torch.int32, device=place)
    mask_of = torch.tensor([1, -1, 0], dtype=torch.int32, device=place)
    plain = torch.randn(3, vocabulary, device=place)
    fused = plain.clone()
    PlainOps().mask_logits(plain, masks, mask_of)
    FusedOps().mask_logits(fused, masks, mask_of)
    assert torch.equal(fused, plain)
    assert plain.isinf().any(1).tolist() == [True, False, True]


def linked(count):
    links = {str(at): {"properties": {"next": {"$ref": f"#/$defs/{at + 1}"}}} for at in range(count)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(count): {}}}


def tool(schema, **more):
    return [{"function": {"name": "f", "parameters": schema, **more}}]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"response_format": response_format({"type": "strng"})}, "response_format: .*cannot be compiled.*strng"),
        ({"response_format": response_format({"uniqueItems": True})}, "response_format: .*uniqueItems"),
        ({"response_format": response_format({"$ref": "#"})}, "response_format: .*cannot be followed"),
        ({"response_format": response_format({"$ref": "other.json"})}, "response_format: .*other.json"),
        ({"response_format": response_format(linked(1500))}, "response_format: .*references"),
        ({"response_format": response_format({"required": list(map(str, range(2001)))})}, "limit is 2000"),
        ({"response_format": response_format({"const": "a" * 100_000})}, "response_format: .*limit is 100000"),
        ({"response_format": response_format({"maximum": 10**30})}, "response_format: .*64 bits"),
        ({"response_format": {"type": "json_object"}, "min_tokens": 2}, "min_tokens: .*ends by itself"),
        ({"tools": tool({"type": "strng"}), "tool_choice": "required"}, "tools: the schema of 'f' cannot be compiled"),
        ({"tools": tool({"minProperties": "a"}, strict=True)}, "tools: the schema of 'f' cannot be compiled"),
        ({"tools": tool([1]), "tool_choice": "required"}, "tools: the schema of 'f' is not an object"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "g"}}}, "'g' is not among"),
        ({"tool_choice": "required"}, "tool_choice: .*no tools"),
        ({"logit_bias": {"600": 1}}, "logit_bias: there is no token 600"),
        ({"top_logprobs": 2}, "top_logprobs: needs logprobs"),
        ({"offered_tools": "[]"}, "offered_tools: there is no such key"),
    ],
)
def test_bad_input_is_refused_by_its_field(chain, request_, message):
    with pytest.raises(RequestError, match=message):
        [failed] = run(chain, request_)[0].bodies(Failed, "front")
        assert failed.callers_fault
        raise RequestError("", failed.message)


def test_a_loose_schema_fails_no_tool_that_is_not_strict(chain):
    unique = {"properties": {"a": {"type": "array", "uniqueItems": True, "maxItems": 0}}, "required": ["a"]}
    optional, required = run(
        chain,
        {"tools": tool({"type": "strng"}), "max_tokens": 3},
        {"tools": tool(unique), "tool_choice": "required", "parallel_tool_calls": False},
    )
    assert (reason(optional), calls(required)) == ("length", [("f", {"a": []})])


def test_the_benchmarks_structured_replies_have_the_length_that_is_asked(chain):
    [trace] = run(chain, Workload("text", tokens=90, structured=True).parameters(random.Random(0)))
    assert (trace.text[:9], trace.bodies(Done, "front")[0].usage[1]) == ('[{"name":', 90)


@pytest.mark.parametrize("checkpoint", ["tiny", pytest.param("tiny_qwen25", marks=pytest.mark.slow)])
def test_a_spoken_reply_of_an_omni_model_follows_its_schema(request, checkpoint):
    omni = local_chain(request.getfixturevalue(checkpoint), ["encoder", "thinker"])
    asked = {"response_format": response_format(CITY | {"additionalProperties": False})}
    [trace] = omni.run(parsing.chat(inputs(asked, text_input="Where?")))
    assert json.loads(trace.text)["city"] in ("Oslo", "Rome")
    assert "".join(body.text for body in trace.bodies(Text, "talker")) == trace.text


@pytest.mark.slow
def test_200_replies_of_smollm2_follow_their_schemas():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    chain = local_chain(name, ["thinker"], max_cache_tokens=16_000)
    template = ChatTemplate(transformers.AutoTokenizer.from_pretrained(name))
    outcomes = Counter()
    for subject, schema in SCHEMAS.items():
        traces = []
        for seed in range(200 // len(SCHEMAS)):
            asked = {"response_format": response_format(schema), "temperature": 1, "seed": seed, "max_tokens": 64}
            chat = parsing.chat(inputs(asked, text_input=f"Make up an example: {subject}."))
            traces.append(chain.start(Prompt(template.prompt(chat), "", chat.parameters), "thinker")[1])
        chain.settle()
        for trace in traces:
            outcomes[reason(trace)] += 1
            if reason(trace) == "stop":
                jsonschema_rs.validate(schema, json.loads(trace.text), validate_formats=True)
        print(subject, len({trace.text for trace in traces}), "distinct, such as", traces[0].text)
    print(outcomes)
    assert outcomes.total() == 200
    assert outcomes["stop"] >= 180
