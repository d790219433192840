"""A caller's JSON schema, checked and written as a rule of a grammar."""

import json
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.parameters import LARGEST_SCHEMA

# One line, since a model that may write any whitespace can go on writing it.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# The compiler's time grows with the square of these.
MOST_MEMBERS = {"properties": 2000, "required": 2000, "patternProperties": 100}
# It follows references by recursion, and at about twice this depth overflows its stack, which ends the process.
DEEPEST_REFERENCES = 1000


def json_rule(schema: Any, field: str, subject: str, lenient: bool = False) -> str:
    """With `lenient`, keywords that no grammar can express are passed over."""
    if problem := _too_large(schema) if isinstance(schema, dict) else "is not an object":
        raise RequestError(field, f"{subject} {problem}")
    written = _compact(schema | {"x-guidance": LAYOUT | {"lenient": lenient}})
    if error := _compile_error(written):
        raise RequestError(field, f"{subject} cannot be compiled: {error}")
    return f"%json {written}"


def summary(error: str) -> str:
    """Of one of llguidance's errors, which may quote much of the grammar."""
    return " ".join(error.replace("<non-verbose/>", "").split())[:300]


@lru_cache(256)
def _compile_error(schema: str) -> str:
    failed, messages = LLMatcher.validate_grammar_with_warnings(f'{{"grammars":[{{"json_schema":{schema}}}]}}')
    return summary(messages[0]) if failed else ""


def _too_large(schema: dict[str, Any]) -> str | None:
    if (size := len(_compact(schema).encode())) > LARGEST_SCHEMA:
        return f"has {size} bytes, and the limit is {LARGEST_SCHEMA}"
    members: Counter[str] = Counter()
    depths: dict[tuple[int, str], int] = {}  # a chain of references visits each target once at most
    for node, depth, base in _objects(schema, 1, 0):
        members.update({key: len(node[key]) for key in MOST_MEMBERS if isinstance(node.get(key), dict | list)})
        if isinstance(target := node.get("$ref"), str):
            depths[base, target] = max(depth, depths.get((base, target), 0))
    for key, most in MOST_MEMBERS.items():
        if members[key] > most:
            return f"has {members[key]} entries under {key}, and the limit is {most}"
    if (depth := sum(depths.values())) > DEEPEST_REFERENCES:
        return f"has references that could nest {depth} deep, and the limit is {DEEPEST_REFERENCES}"
    return None


def _objects(value: Any, depth: int, base: int) -> Iterator[tuple[dict[str, Any], int, int]]:
    """Each with its depth, and what stands for the nearest object with an id, to which its references are relative."""
    if isinstance(value, dict):
        base = id(value) if any(isinstance(value.get(key), str) for key in ("$id", "id")) else base
        yield value, depth, base
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _objects(item, depth + 1, base)


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
