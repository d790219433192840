"""LangChain's ChatOpenAI against a gateway: with_langchain.py CASE HOST:PORT KEY FOLDER. It prints what it gave."""

import json
import operator
import sys
from functools import reduce
from typing import Literal

import loopback_only  # noqa: F401
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langsmith import configure
from pydantic import BaseModel

case, address, key, _ = sys.argv[1:]
configure(enabled=False)
model = ChatOpenAI(base_url=f"http://{address}/v1", api_key=key, use_responses_api=case == "responses")
QUESTION = "What is the capital of France?"


class Capital(BaseModel):
    """A country's capital."""

    city: Literal["Paris", "Rome"]


@tool
def weather(city: Literal["Oslo", "Rome"]) -> str:
    """Today's weather in a city."""
    return f"It is raining in {city}."


def use_tools():
    messages = [HumanMessage("What is the weather in Oslo?")]
    forced = model.bind_tools([weather], tool_choice="any", parallel_tool_calls=False)
    streamed = reduce(operator.add, forced.stream(messages))
    messages.append(forced.invoke(messages))
    messages += [weather.invoke(call) for call in messages[-1].tool_calls]
    last = model.bind_tools([weather]).invoke(messages, max_tokens=40)
    return {
        "calls": [call["name"] for reply in (messages[1], streamed) for call in reply.tool_calls],
        "result": messages[2].content,
        "went on": bool(last.text or last.tool_calls),
    }


structured = [
    model.with_structured_output(Capital).invoke(QUESTION),
    list(model.with_structured_output(Capital).stream(QUESTION))[-1],
    model.with_structured_output(Capital, method="function_calling").invoke(QUESTION),
]
report = {"text": "".join(chunk.text for chunk in model.stream(QUESTION)), **use_tools()}
print(json.dumps(report | {"structured": [each.city for each in structured]}))
