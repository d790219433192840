"""OpenAI's Agents SDK against a gateway: with_openai_agents.py CASE HOST:PORT KEY FOLDER. It prints what it gave."""

import asyncio
import json
import os
import sys
from pathlib import Path
from typing import Literal

import loopback_only  # noqa: F401
import numpy as np
from agents import Agent, ModelSettings, Runner, function_tool, set_default_openai_api, set_tracing_disabled
from agents.realtime import RealtimeAgent, RealtimeRunner
from agents.voice import AudioInput, SingleAgentVoiceWorkflow, StreamedAudioInput, VoicePipeline
from pydantic import BaseModel

case, address, key, folder = sys.argv[1:]
os.environ |= {"OPENAI_BASE_URL": f"http://{address}/v1", "OPENAI_API_KEY": key}
set_tracing_disabled(True)
QUESTION = "What is the capital of France?"
plain = Agent(name="Guide", instructions="Answer in one short sentence.")
asked = []


class Capital(BaseModel):
    city: Literal["Paris", "Rome"]


@function_tool
def weather(city: Literal["Oslo", "Rome"]) -> str:
    """Today's weather in a city."""
    asked.append(city)
    return f"It is raining in {city}."


async def responses():
    streamed = Runner.run_streamed(plain, QUESTION)
    events = [event.data async for event in streamed.stream_events() if event.type == "raw_response_event"]
    later = await Runner.run(plain, [*streamed.to_input_list(), {"role": "user", "content": "And of Italy?"}])
    typed = await Runner.run(plain.clone(output_type=Capital), QUESTION)
    forced = ModelSettings(tool_choice="required", parallel_tool_calls=False)
    caller = Agent(name="Forecaster", tools=[weather], model_settings=forced, tool_use_behavior="stop_on_first_tool")
    called = await Runner.run(caller, "What is the weather in Oslo?")
    told = await Runner.run(plain, called.to_input_list())
    return {
        "text": "".join(event.delta for event in events if event.type == "response.output_text.delta"),
        "later": later.final_output,
        "structured": typed.final_output.city,
        "asked": asked,
        "told": told.final_output,
    }


async def chat_completions():
    set_default_openai_api("chat_completions")
    return await responses()


async def voice():
    async def answer(name, sound):
        result = await VoicePipeline(workflow=SingleAgentVoiceWorkflow(plain)).run(sound)
        pieces = [event.data async for event in result.stream() if event.type == "voice_stream_event_audio"]
        Path(folder, f"{name}.pcm").write_bytes(np.concatenate(pieces).tobytes())
        return result.total_output_text

    question = np.fromfile(Path(folder, "question.pcm"), np.int16)
    live = StreamedAudioInput()
    for piece in (question, None):
        await live.add_audio(piece)
    return {"whole": await answer("whole", AudioInput(question)), "live": await answer("live", live)}


async def realtime():
    runner = RealtimeRunner(RealtimeAgent(name="Guide", instructions="Answer in one short sentence."))
    heard = b""
    async with await runner.run(model_config={"url": f"ws://{address}/v1/realtime", "api_key": key}) as session:
        await session.send_audio(Path(folder, "question.pcm").read_bytes())
        async for event in session:
            assert event.type != "error", event.error
            heard += event.audio.data if event.type == "audio" else b""
            if event.type == "agent_end":
                Path(folder, "realtime.pcm").write_bytes(heard)
                return {}


cases = {each.__name__: each for each in (responses, chat_completions, voice, realtime)}
print(json.dumps(asyncio.run(cases[case]())))
