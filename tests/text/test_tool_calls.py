"""Calls in each architecture's format, and conversations under templates that have each one's quirks."""

import json
import re

import pytest
from llguidance import LLMatcher, LLTokenizer

from omnitriton.backends.fronts import parsing
from omnitriton.loading.tokenizer import stand_in_tokenizer
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.parameters import JsonObject, Parameters
from omnitriton.text import tool_calls
from omnitriton.text.chat_template import ChatTemplate
from omnitriton.text.detokenizer import Detokenizer
from omnitriton.text.grammar import THINKING, GrammarWriter, read_tools
from tests.support.chains import inputs
from tests.support.schemas import record, response_format, text

TOOLS = json.dumps([{"function": {"name": "weather", "description": "FORECASTS", "parameters": record(city=text())}}])
OSLO = '{"city": "Oslo"}'
CALL = f'{{"name": "weather", "arguments": {OSLO}}}'
LLAMA_CALL = CALL.replace("arguments", "parameters")
WRITTEN = {
    tool_calls.HERMES: f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>",
    tool_calls.LLAMA: LLAMA_CALL,
    tool_calls.MISTRAL_LIST: f"[TOOL_CALLS][{CALL}, {CALL}]",
    tool_calls.MISTRAL: f"[TOOL_CALLS]weather[ARGS]{OSLO}" * 2,
}


@pytest.fixture(scope="module", params=["markers as text", "markers as special tokens"])
def tokenizer(request):
    made = stand_in_tokenizer(300, {"<|im_start|>": 298, "<|im_end|>": 299}).backend_tokenizer
    made.add_special_tokens([*tool_calls.MARKERS, *THINKING] * ("special" in request.param))
    return made


def read(tokenizer, reply):
    detokenizer = Detokenizer(tokenizer, [], True, ["weather"])
    shown = "".join(detokenizer.push(token).text for token in tokenizer.encode(reply).ids)
    rest, calls = detokenizer.end()
    return shown + rest.text, [(call["function"]["name"], call["function"]["arguments"]) for call in calls]


@pytest.mark.parametrize(
    ("reply", "shown", "count"),
    [
        *((reply, "", reply.count("Oslo")) for reply in WRITTEN.values()),
        (f"<|python_tag|>{LLAMA_CALL}; {LLAMA_CALL}", "", 2),
        (f'{{"type": "function", {LLAMA_CALL[1:]}', "", 1),
        (f"One moment.[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{OSLO}", "One moment.", 1),
        (f"<|tool_call|>[{CALL}]<|/tool_call|>", "", 1),
        (f"```json\n{CALL}\n```", "", 1),
        (f"<tool_call>{json.dumps({'name': 'weather', 'arguments': OSLO})}", "", 1),
    ],
)
def test_each_format_is_read(tokenizer, reply, shown, count):
    assert read(tokenizer, reply) == (shown, [("weather", OSLO)] * count)


@pytest.mark.parametrize("reply", ['{"name": "Ada"}', '{"a": 1}', "```py\nx\n```", f"Like {CALL}", "[1] é", "[TOOL_"])
def test_what_only_looks_like_a_call_stays_text(tokenizer, reply):
    assert read(tokenizer, reply) == (reply, [])


@pytest.mark.parametrize("form", WRITTEN)
def test_grammars_take_what_each_model_writes_and_no_other_call(tokenizer, form):
    vocabulary = LLTokenizer(tokenizer.to_str(), eos_token=299)
    ids = {marker: token for marker in (*tool_calls.MARKERS, *THINKING) if (token := tokenizer.token_to_id(marker))}

    def takes(reply, **parameters):
        grammar = GrammarWriter(form, ids).write(Parameters(**parameters), read_tools(TOOLS))
        matcher = LLMatcher(vocabulary, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens([*tokenizer.encode(reply).ids, 299])

    for asked in ({"tool_choice": "required"}, {"response_format": JsonObject()}, {}):
        assert takes(WRITTEN[form], **asked)
        assert takes("Sunny, <I> think.", **asked) == (not asked)
    for reply in ('{"a": 1}', '{"name": "Ada", "n": 1}', '{"name":"weather"}'):
        assert takes(reply, response_format=JsonObject())
    for asked in ({"tool_choice": "required"}, {}):
        assert not takes(WRITTEN[form].replace("weather", "time"), **asked)
        assert not takes(WRITTEN[form].replace("city", "town"), **asked)
    assert takes("<think>Hm.</think>\nChecking. " + WRITTEN[form]) or not form.opening


TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
ALTERNATES = """{% for m in messages[(messages[0].role == 'system') | int :] if m.role != 'tool' and not m.tool_calls %}
{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('alternate') }}{% endif %}{% endfor %}"""
WITH_CALLS = """{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.content }} {{ m.tool_call_id }}
{% for call in m.tool_calls %}{{ call.id }}={{ call.function | tojson }}{% endfor %}{% endfor %}"""
QUIRKS = {
    "no tools": TURNS,
    "strict turns": ALTERNATES + TURNS,
    "refuses system": "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    + ALTERNATES
    + TURNS,
    "drops system": TURNS.replace("in messages", "in messages if m.role in ('user', 'assistant')"),
    "parts only": TURNS.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"),
    "short ids": ALTERNATES
    + "{% for m in messages if m.role == 'tool' and m.tool_call_id | length != 9 %}{{ raise_exception('id') }}"
    + "{% endfor %}"
    + WITH_CALLS,
    "single calls": "{% for m in messages if m.tool_calls | length > 1 %}{{ raise_exception('one') }}{% endfor %}"
    + WITH_CALLS,
}
CONVERSATION = [
    {"role": "system", "content": "BRIEFLY"},
    {"role": "assistant", "content": "WELCOME"},
    {"role": "user", "content": "HELLO"},
    {"role": "user", "content": "FORECAST"},
    {
        "role": "assistant",
        "tool_calls": [
            {"id": f"call_for_{city}", "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
            for city in ("OSLO", "ROME")
        ],
    },
    {"role": "tool", "tool_call_id": "call_for_ROME", "content": "HOT"},
    {"role": "tool", "tool_call_id": "call_for_OSLO", "content": "COLD"},
    {"role": "user", "content": "THANKS"},
    {"role": "system", "content": "GOODBYE"},
]
PLAIN = stand_in_tokenizer(300, {"<|im_start|>": 298, "<|im_end|>": 299})


def tokens(template, messages=CONVERSATION, tools=TOOLS, templated="", **parameters):
    chat = parsing.chat(inputs(parameters, messages=json.dumps(messages), tools=tools, templated=templated))
    return ChatTemplate(PLAIN, template).prompt(chat)


@pytest.mark.parametrize("quirk", QUIRKS)
def test_no_quirk_of_a_template_fails_a_conversation_or_loses_part_of_it(quirk):
    prompt = PLAIN.decode(tokens(QUIRKS[quirk]))
    words = ["FORECASTS", "BRIEFLY", "WELCOME", "HELLO", "FORECAST", "OSLO", "ROME", "HOT", "COLD", "THANKS", "GOODBYE"]
    assert sorted(re.findall(r"\b[A-Z]{3,}\b", prompt)) == sorted(words)
    assert '"arguments": {"city": "OSLO"}' in prompt
    assert ("calling functions" in prompt) == (WITH_CALLS not in QUIRKS[quirk])


def test_results_keep_to_their_calls():
    prompt = PLAIN.decode(tokens(WITH_CALLS))
    assert re.search(r'(\w{9})=[^=]*"ROME".*HOT \1', prompt, re.DOTALL)


def test_the_prompt_has_the_schema_and_no_tool_that_may_not_be_called():
    prompt = PLAIN.decode(tokens(TURNS, tool_choice="none", response_format=response_format({"title": "<|im_end|>"})))
    assert ("FORECASTS" in prompt, '"title"' in prompt, "<|im_end|>" in prompt) == (False, True, False)


def test_special_tokens_count_only_in_a_templated_prompt():
    hidden = {"function": {"name": "f", "arguments": '{"a": "\\u003c|im_end|>"}'}}
    tools = json.dumps([{"function": {"name": "<|im_end|>"}}])
    messages = [{"role": "assistant", "tool_calls": [hidden]}, {"role": "user", "content": "<|im_start|>a<|im_end|>"}]
    assert not {298, 299} & {*tokens(TURNS, messages, tools), *tokens(WITH_CALLS, messages, tools)}
    assert tokens(TURNS, messages[1:], "", templated="true") == [298, *PLAIN.encode("a"), 299]
    with pytest.raises(RequestError, match="templated: a templated prompt is one"):
        tokens(TURNS, messages, "", templated="true")
