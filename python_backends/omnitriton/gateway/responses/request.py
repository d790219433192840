"""The body of `POST /v1/responses`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from omnitriton.gateway import tools
from omnitriton.gateway.responses.items import Item
from omnitriton.gateway.serialization import Body, Fields, merged
from omnitriton.gateway.tools import Tool, ToolChoice

MOST_ITEMS = 10_000
LOGPROBS = "message.output_text.logprobs"
SAMPLING = ("temperature", "top_p", "top_k", "seed", "presence_penalty", "frequency_penalty", "logit_bias")


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "response"
    description: str | None = None
    schema_: dict[str, Any] = Field(default={}, alias="schema")
    strict: bool | None = None

    def schema_fields(self) -> dict[str, Any]:
        return self.pick("name", "description", "strict") | {"schema": self.schema_}

    def shown(self) -> dict[str, Any]:
        return {"type": self.type} | (self.schema_fields() if self.type == "json_schema" else {})

    def for_chat(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        return {"type": self.type} | ({"json_schema": self.schema_fields()} if self.type == "json_schema" else {})


class TextOptions(Fields):
    format: TextFormat = TextFormat()

    passed_over = {"verbosity"}


class NewResponse(Body):
    """OpenAI's fields, and a few of a chat's. Its route reads it on the gateway's event loop."""

    input: Annotated[list[Item], BeforeValidator(_as_items)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    tools: list[Tool] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[str] = []
    top_logprobs: int | None = None
    metadata: dict[str, str] = {}
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    sampling_parameters: dict[str, Any] = {}

    most_entries = {"input": MOST_ITEMS}
    passed_over = Body.passed_over | {"reasoning", "service_tier", "stream_options", "max_tool_calls"}
    passed_over |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
    neutral = {
        **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs", "background"), (0,)),
        "context_management": ([],),
    }

    def options(self) -> dict[str, Any]:
        """The SDK's keywords."""
        own = self.pick(*SAMPLING, "top_logprobs") | {"max_tokens": self.max_output_tokens, "modalities": ["text"]}
        own["response_format"] = self.text.format.for_chat()
        own["logprobs"] = True if self.top_logprobs or LOGPROBS in self.include else None
        calling = tools.options([tool.for_chat() for tool in self.tools], self.tool_choice, self.parallel_tool_calls)
        return calling | {"sampling_parameters": merged(self.sampling_parameters, own)}

    def shown(self) -> dict[str, Any]:
        """What a response repeats of its request."""
        repeated = {"instructions", "previous_response_id", "store", "tools", "tool_choice", "parallel_tool_calls"}
        repeated |= {"truncation", "top_logprobs", "metadata", "max_output_tokens", "temperature", "top_p"}
        return self.model_dump(include=repeated) | {"text": {"format": self.text.format.shown()}}
