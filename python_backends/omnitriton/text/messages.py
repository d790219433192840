"""A conversation as the messages that chat templates take, and the rewrites that strict or simple ones need."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from omnitriton.protocol.messages import Attachment, Turn

Message = dict[str, Any]

# The smallest models are sensitive to its wording: with a plainer opening, SmolLM2 never calls.
TOOLS_PROMPT = """\
You are skilled at calling functions. \
Given a question and these functions, make the function call that answers it, if there is one.
{tools}

Reply in this format:
<tool_call>
{{"name": <function-name>, "arguments": <arguments-object>}}
</tool_call>"""


def from_turns(turns: list[Turn]) -> list[Message]:
    """Calls are numbered afresh, since Mistral's templates take only ids of nine characters."""
    messages = []
    unanswered: dict[str, str | None] = {}  # the caller's ids, by ours
    count = 0
    for turn in turns:
        message = {"role": turn.role, "content": _content(turn.parts)}
        if calls := json.loads(turn.tool_calls):
            unanswered = {f"call{count + at:05}": call.get("id") for at, call in enumerate(calls)}
            count += len(calls)
            message["tool_calls"] = [
                _call(ours, call["function"]) for ours, call in zip(unanswered, calls, strict=True)
            ]
        if turn.role == "tool":
            named = [ours for ours, theirs in unanswered.items() if theirs == turn.tool_call_id]
            message["tool_call_id"] = answered = next(iter([*named, *unanswered]), "call99999")
            unanswered.pop(answered, None)
        messages.append(message)
    return messages


def _content(given: list[str | Attachment]) -> Any:
    parts: list[dict[str, str]] = []
    for part in given:
        if isinstance(part, Attachment):
            parts.append({"type": part.kind})
        elif parts and parts[-1]["type"] == "text":
            parts[-1]["text"] += f"\n{part}"
        else:
            parts.append({"type": "text", "text": part})
    only_text = all(part["type"] == "text" for part in parts)
    return "".join(part["text"] for part in parts) if only_text else parts


def _call(name: str, function: dict[str, Any]) -> dict[str, Any]:
    """Templates write the arguments as JSON, so a string would be quoted twice."""
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {"id": name, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def instructed(messages: list[Message], instruction: str) -> list[Message]:
    """With `instruction` at the end of the opening system message."""
    added = {"role": "system", "content": instruction}
    if messages and messages[0]["role"] == "system":
        return [_joined(messages[0], added), *messages[1:]]
    return [added, *messages]


def tools_prompt(tools: list[dict[str, Any]]) -> str:
    functions = [{key: value for key, value in tool["function"].items() if key != "strict"} for tool in tools]
    return TOOLS_PROMPT.format(tools="\n".join(json.dumps(each, ensure_ascii=False) for each in functions))


def calls_as_text(messages: list[Message]) -> list[Message]:
    """For a template that knows nothing of calls or their results. They are written as `tools_prompt` asks."""
    written: list[Message] = []
    for before, message in zip([None, *messages], messages, strict=False):
        if message["role"] == "tool":
            result = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
            written.append(_joined(written.pop(), result) if before and before["role"] == "tool" else result)
        elif "tool_calls" in message:
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"]]
            text = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
            written.append(_joined(message, {"content": text}))
        else:
            written.append(message)
    return written


def alternating(messages: list[Message], system: bool) -> list[Message]:
    """The user and the assistant speak in turn, the user first, and each call is alone before its result.

    Only with `system` does an opening system message stay one. Any other is the user's.
    """
    kept: list[Message] = []
    for message in _single_calls(messages):
        last = kept[-1] if kept else {"role": "system"}
        if message["role"] == "system" and not (system and last["role"] == "system"):
            message = message | {"role": "user"}
        role = message["role"]
        if role == "assistant" and last["role"] == "system":
            kept.append({"role": "user", "content": ""})
        elif role == "user" and (last["role"] == "tool" or "tool_calls" in last):
            kept.append({"role": "assistant", "content": ""})
        elif kept and role == last["role"] != "tool" and "tool_calls" not in last:
            message = message | _joined(kept.pop(), message)
        kept.append(message)
    return kept


def _single_calls(messages: list[Message]) -> Iterator[Message]:
    results = {message["tool_call_id"]: message for message in messages if message["role"] == "tool"}
    moved = set()
    for message in messages:
        for at, call in enumerate(message.get("tool_calls", ())):
            yield message | {"content": "" if at else message["content"], "tool_calls": [call]}
            if call["id"] in results:
                moved.add(call["id"])
                yield results[call["id"]]
        if "tool_calls" not in message and message.get("tool_call_id") not in moved:
            yield message


def _joined(first: Message, second: Message) -> Message:
    """One message with both contents, and the first's role."""
    contents = [content for content in (first["content"], second["content"]) if content]
    if all(isinstance(content, str) for content in contents):
        return {"role": first["role"], "content": "\n\n".join(contents)}
    parts = _parts(contents[0])
    if len(contents) > 1:
        parts = [*parts, *_parts("\n\n"), *_parts(contents[1])]
    return {"role": first["role"], "content": parts}


def in_parts(messages: list[Message]) -> list[Message]:
    return [message | {"content": _parts(message["content"])} for message in messages]


def _parts(content: Any) -> list[dict[str, str]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
