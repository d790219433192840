"""Tools as realtime sessions and `/v1/responses` write them: flat, where a chat has a `function` object."""

from typing import Any, Literal

from omnitriton.gateway.serialization import Fields


class Tool(Fields):
    type: Literal["function"] = "function"
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    passed_over = {"output_schema"}
    neutral = {"defer_loading": (False,), "async": (False,), "allowed_callers": (["direct"],)}

    def for_chat(self) -> dict[str, Any]:
        strict = {"strict": True} if self.strict else {}
        return {"type": "function", "function": self.pick("name", "description", "parameters") | strict}


class NamedTool(Fields):
    type: Literal["function"] = "function"
    name: str


ToolChoice = Literal["auto", "none", "required"] | NamedTool


def options(tools: list[dict[str, Any]], choice: Any, parallel: bool) -> dict[str, Any]:
    """The SDK's keywords, from a chat's tools. Defaults are left out, since an older server does not know the keys."""
    if choice == "none" or (choice == "auto" and not tools):
        return {}
    if isinstance(choice, NamedTool):
        choice = {"type": "function", "function": {"name": choice.name}}
    chosen = {} if choice == "auto" else {"tool_choice": choice}
    return {"tools": tools} | chosen | ({} if parallel else {"parallel_tool_calls": False})
