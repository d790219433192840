"""A checkpoint's tokenizer and chat template."""

import json
import re
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import jinja2
from tokenizers import Tokenizer

from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Chat, Turn
from omnitriton.protocol.parameters import JsonSchema, Parameters
from omnitriton.text.messages import Message, alternating, calls_as_text, from_turns, in_parts, instructed, tools_prompt

LONG_TEXT = 2000  # characters
WORD_JOINER = "\u2060"
PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}},
}


class ChatTemplate:
    """Owns a chat template and its own copy of the tokenizer. A stage's engine thread and its side threads may use it
    at once.
    """

    def __init__(self, tokenizer: Any, template: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._template = template or None  # the tokenizer may have several, and then it chooses
        self._encoder = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())  # a copy that nobody reconfigures
        self._encoder.no_padding()
        self._encoder.no_truncation()
        specials = [token.content for token in self._encoder.get_added_tokens_decoder().values() if token.special]
        self._special = re.compile("|".join(map(re.escape, specials)) or r"(?!)")

    def markup(self, text: str) -> list[int]:
        """Tokens of our own text, in which special tokens count."""
        if len(text) > LONG_TEXT:  # only the batched call lets other threads run
            return self._encoder.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return self._encoder.encode(text, add_special_tokens=False).ids

    def plain(self, text: str) -> list[int]:
        """Tokens of a user's text."""
        return self.markup(self.escape_specials(text))

    def render(self, messages: list[Message], **options: Any) -> list[int]:
        """Tokens of users' messages, with options that the template itself knows."""
        return self.markup(self._render(self.escape_specials(messages), **options))

    def prompt(self, chat: Chat) -> list[int]:
        """Each attachment is one placeholder token, as the template writes it."""
        if chat.templated:
            return self.markup(_own_prompt(chat))
        parameters = chat.parameters
        messages = self.escape_specials(from_turns(chat.turns))
        offered = chat.tools if parameters.tool_choice != "none" else None
        tools = self.escape_specials(json.loads(offered)) if offered else None
        if any("tool_calls" in each or each["role"] == "tool" for each in messages) and not self._writes_calls:
            messages = calls_as_text(messages)
        if tools and not self._lists_tools:
            messages = instructed(messages, tools_prompt(tools))
            tools = None
        if parameters.wants_json and not parameters.requires_call:
            messages = instructed(messages, self.escape_specials(format_prompt(parameters)))
        # A grammar leaves no room for thoughts, so a model that has the switch is told not to begin with them.
        switches = {"enable_thinking": False} if parameters.wants_json or parameters.requires_call else {}
        try:
            return self.markup(self._render_somehow(messages, tools=tools, **switches))
        except jinja2.TemplateError as error:
            raise RequestError(chat.field, f"the model's chat template refused it: {error}") from None

    def _render_somehow(self, messages: list[Message], **options: Any) -> str:
        """Some templates refuse turns that do not alternate. Some refuse system messages, or leave them out."""
        instructions = [each["content"].strip() for each in messages if each["role"] == "system"]
        for rewrite in (list, partial(alternating, system=True)):
            with suppress(jinja2.TemplateError):
                text = self._render(rewrite(messages), **options)
                if all(instruction in text for instruction in instructions):
                    return text
        return self._render(alternating(messages, system=False), **options)

    def _render(self, messages: list[Message], **options: Any) -> str:
        return self._apply(messages if self._takes_strings else in_parts(messages), **options)

    def _apply(self, messages: list[Message], **options: Any) -> str:
        options.setdefault("add_generation_prompt", True)
        return self._tokenizer.apply_chat_template(messages, chat_template=self._template, tokenize=False, **options)

    @cached_property
    def _takes_strings(self) -> bool:
        """SmolVLM's and others' read only lists of parts, and make nothing of a string."""
        with suppress(jinja2.TemplateError):
            return "probe_text" in self._apply([{"role": "user", "content": "probe_text"}])
        return True

    @cached_property
    def _lists_tools(self) -> bool:
        return self._shows([Turn("user", ["Hello"])], "probe_tool")

    @cached_property
    def _writes_calls(self) -> bool:
        call = json.dumps([{"function": {"name": "probe_call"}}])
        turns = [Turn("user", ["Hello"]), Turn("assistant", [], call), Turn("tool", ["probe_result"])]
        return self._shows(turns, "probe_call", "probe_result")

    def _shows(self, turns: list[Turn], *words: str) -> bool:
        try:
            text = self._render(from_turns(turns), tools=[PROBE_TOOL])
        except (jinja2.TemplateError, TypeError):
            return False
        return all(word in text for word in words)

    def escape_specials(self, value: Any) -> Any:
        """Users' text stays text: an invisible character keeps `<|im_end|>` in it from ending the turn."""
        if isinstance(value, str):
            return self._special.sub(lambda match: match[0][0] + WORD_JOINER + match[0][1:], value)
        if isinstance(value, dict):
            return {self.escape_specials(key): self.escape_specials(item) for key, item in value.items()}
        return [self.escape_specials(item) for item in value] if isinstance(value, list) else value


def _own_prompt(chat: Chat) -> str:
    texts = [part for part in chat.turns[-1].parts if isinstance(part, str)]
    if len(texts) != 1:  # as when a cascade has put a recording's words in its place
        raise RequestError(
            chat.field, "a templated prompt is one text, with only files that the chat model itself reads"
        )
    return texts[0]


def format_prompt(parameters: Parameters) -> str:
    """A grammar holds a reply to its schema, but only the prompt can say what the fields mean."""
    asked = parameters.response_format
    if not isinstance(asked, JsonSchema) or not asked.json_schema.schema:
        return "Answer with a JSON object."
    schema = json.dumps(asked.json_schema.schema, ensure_ascii=False)
    return f"Answer with JSON that follows this schema:\n{schema}\n{asked.json_schema.description or ''}".strip()
