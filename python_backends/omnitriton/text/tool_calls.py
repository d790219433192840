"""The ways in which chat models write tool calls, and how to read any of them."""

import json
import re
import uuid
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import regex


class CallFormat(NamedTuple):
    """What surrounds a reply's calls. Each is a sequence of markers and plain texts."""

    opening: tuple[str, ...]
    before_name: tuple[str, ...]  # with none, the name is not quoted either
    before_arguments: tuple[str, ...]
    after_arguments: tuple[str, ...]
    between: tuple[str, ...] | None  # None if it makes one call at a time
    closing: tuple[str, ...] = ()


NAME = ("{", '"name"', ": ")  # divided as JSON is, or a grammar that also allows a JSON reply would commit to a call
ARGUMENTS = (", ", '"arguments"', ": ")
HERMES = CallFormat(("<tool_call>", "\n"), NAME, ARGUMENTS, ("}", "\n", "</tool_call>"), ("\n", "<tool_call>", "\n"))
LLAMA = CallFormat((), NAME, (", ", '"parameters"', ": "), ("}",), None)
MISTRAL_LIST = CallFormat(("[TOOL_CALLS]", "["), NAME, ARGUMENTS, ("}",), (", ",), ("]",))
MISTRAL = CallFormat(("[TOOL_CALLS]",), (), ("[ARGS]",), (), ("[TOOL_CALLS]",))

OPENINGS = ["<tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<|tool_call|>"]  # the last is Phi-4's
MARKERS = [*OPENINGS, "</tool_call>", "<|/tool_call|>", "[ARGS]", "[CALL_ID]"]  # any may be a special token
# How a reply begins that may be calls with no marker. Llama writes them so, and many a model that was only told how.
BARE_CALL = regex.compile(r'\s*(```\w*\s*)?(\[\s*)?\{\s*"(name|type"\s*:\s*"function)"')
NEXT_CALL = re.compile(r"\[TOOL_CALLS\]\s*(?P<name>[^\s\[{]+)\s*(\[CALL_ID\]\w*)?(\[ARGS\])?\s*(?=\{)|(?=\{)")

Call = dict[str, Any]  # in OpenAI's form


def call_format(template: str) -> CallFormat:
    """The one that a chat template writes. A model whose template writes none is asked for Hermes's."""
    if "[TOOL_CALLS]" in template:
        return MISTRAL if "[ARGS]" in template else MISTRAL_LIST
    return LLAMA if "ipython" in template and "<tool_call>" not in template else HERMES


def read_calls(text: str, bare_names: Collection[str] = ()) -> list[Call]:
    """Up to the first that is malformed. Calls that no marker opens count only if they are to `bare_names`."""
    marked = text.lstrip().startswith(tuple(OPENINGS))
    calls = []
    with suppress(ValueError, RecursionError):
        for name, arguments in _objects(text):
            if not isinstance(name, str) or not (marked or name in bare_names):
                break
            written = arguments if isinstance(arguments, str) else json.dumps(arguments)
            function = {"name": name, "arguments": written}
            calls.append({"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function})
    return calls


def _objects(text: str) -> Iterator[tuple[Any, Any]]:
    """Each outermost JSON object's name and arguments."""
    at = 0
    while match := NEXT_CALL.search(text, at):
        found, at = json.JSONDecoder().raw_decode(text, match.end())
        if match["name"]:
            yield match["name"], found
        else:
            yield found.get("name"), found.get("arguments", found.get("parameters")) or {}
