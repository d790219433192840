"""A request's `response_format` and `tool_choice` as a grammar, in llguidance's dialect of Lark."""

import json
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.parameters import JsonSchema, NamedTool, Parameters
from omnitriton.text.schemas import json_rule
from omnitriton.text.tool_calls import CallFormat

ANY_OBJECT = {"type": "object"}
LONGEST_CHECK = 5  # seconds of a thread's time, for all of a request's tools
PLAIN_KEYS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
THINKING = ("<think>", "</think>")


class Tool(NamedTuple):
    name: str
    parameters: Any
    strict: bool


def read_tools(tools: str | None) -> list[Tool]:
    functions = [tool["function"] for tool in json.loads(tools or "[]")]
    return [Tool(each["name"], each.get("parameters"), each.get("strict") is True) for each in functions]


class GrammarWriter:
    """For one model. It has no state that changes, so any thread may use it."""

    def __init__(self, call_format: CallFormat, special_tokens: Mapping[str, int]) -> None:
        """`special_tokens` are those that a grammar can name only by their ids."""
        self._format = call_format
        self._special_tokens = special_tokens

    def write(self, parameters: Parameters, tools: list[Tool]) -> str:
        """A schema that cannot be compiled is refused by its field."""
        choice = parameters.tool_choice
        if parameters.requires_call:
            rules = [f"start: {self._sequence(self._format.opening)} calls"]
        elif parameters.wants_json:
            calls = f" | {self._sequence(self._format.opening)} calls" if tools else ""
            rules = [f"start: reply{calls}", f"reply: {_reply(parameters)}"]
        else:
            rules = self._text_then_calls()
        if isinstance(choice, NamedTool):
            tools = [tool for tool in tools if tool.name == choice.function.name]
        several = parameters.parallel_tool_calls is not False and not isinstance(choice, NamedTool)
        return "\n".join(rules + self._calls(tools, several, parameters.requires_call) if tools else rules)

    def _text_then_calls(self) -> list[str]:
        opening = self._format.opening
        if not opening:
            return ["start: TEXT | calls", r"TEXT: /[^{](?s:.*)/"]
        if opening[0] not in self._special_tokens:
            lead = f"lead[lazy]: TEXT {json.dumps(opening[0])}"
            return [f"start: TEXT | lead {self._sequence(opening[1:])} calls", lead, "TEXT: /(?s:.*)/"]
        thinks = all(marker in self._special_tokens for marker in THINKING)
        thought = f"({self._sequence(THINKING[:1])} TEXT? {self._sequence(THINKING[1:])})?" if thinks else ""
        return [f"start: {thought} TEXT? ({self._sequence(opening)} calls)?", "TEXT: /(?s:.+)/"]

    def _calls(self, tools: list[Tool], several: bool, required: bool) -> list[str]:
        """All that follows the opening."""
        _, before_name, before_arguments, after_arguments, between, closing = self._format
        more = f"({self._sequence(between)} call)*" if several and between else ""
        names = " | ".join(f"call_{at}" for at in range(len(tools)))
        rules = [f"calls: call {more} {self._sequence(closing)}", f"call: ({names}) {self._sequence(after_arguments)}"]
        deadline = time.thread_time() + LONGEST_CHECK
        for at, tool in enumerate(tools):
            if time.thread_time() > deadline:
                raise RequestError("tools", f"their schemas take over {LONGEST_CHECK} seconds to compile")
            name = json.dumps(tool.name, ensure_ascii=False) if before_name else tool.name
            rules.append(f"call_{at}: {self._sequence(before_name)} {json.dumps(name)} arguments_{at}")
            rules.append(f"arguments_{at}: {self._sequence(before_arguments)} {_arguments(tool, required)}")
        return rules

    def _sequence(self, pieces: tuple[str, ...]) -> str:
        ids = self._special_tokens
        return " ".join(f"<[{ids[piece]}]>" if piece in ids else json.dumps(piece) for piece in pieces)


def _reply(parameters: Parameters) -> str:
    asked = parameters.response_format
    schema = asked.json_schema.schema if isinstance(asked, JsonSchema) else None
    return json_rule(ANY_OBJECT if schema is None else schema, "sampling_parameters.response_format", "the schema")


def _arguments(tool: Tool, required: bool) -> str:
    """Only a strict tool is held to every keyword. One that the model is free to pass over is never refused."""
    try:
        return json_rule(_closed(tool.parameters), "tools", f"the schema of {tool.name!r}", lenient=not tool.strict)
    except RequestError:
        if tool.strict or required:
            raise
        return json_rule(ANY_OBJECT, "tools", "")


def _closed(schema: Any) -> Any:
    """A function takes no arguments but those that it lists, though few schemas say so."""
    if not schema:
        return ANY_OBJECT | {"additionalProperties": False}
    if not isinstance(schema, dict):
        return schema
    listed = schema.get("properties")
    needed = schema.get("required", [])
    plain = schema.keys() <= PLAIN_KEYS and isinstance(listed, dict) and isinstance(needed, list)
    closed = plain and all(str(name) in schema["properties"] for name in needed)
    return ANY_OBJECT | schema | ({"additionalProperties": False} if closed else {})
