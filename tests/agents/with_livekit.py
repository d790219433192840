"""LiveKit's own plugins against a gateway: with_livekit.py CASE HOST:PORT KEY FOLDER. It prints what they gave."""

import asyncio
import json
import logging
import sys
from pathlib import Path

import aiohttp
from livekit import rtc
from livekit.agents import llm
from livekit.plugins import openai

case, address, key, folder = sys.argv[1:]
server, complaints = {"base_url": f"http://{address}/v1", "api_key": key}, []


class Complaints(logging.Handler):
    def emit(self, record):
        complaints.append(self.format(record))


async def tts():
    speaker, context = openai.TTS(**server), llm.ChatContext()
    async with speaker.synthesize("The road goes on and on. " * 500) as book:
        cut = {"samples": (await anext(book)).frame.samples_per_channel}
    assert (await speaker.synthesize("...").collect()).duration
    context.add_message(role="user", content="What is the capital of France?")
    async with openai.LLM(**server, max_completion_tokens=12).chat(chat_ctx=context) as chunks:
        text = "".join([chunk.delta.content or "" async for chunk in chunks if chunk.delta])
    answer = await speaker.synthesize(text).collect()
    Path(folder, "answer.pcm").write_bytes(answer.data)
    return {"interrupted": cut, "answer": {"text": text, "samples": answer.samples_per_channel}}


async def realtime():
    def say(name):
        pcm = Path(folder, name).read_bytes()
        session.push_audio(rtc.AudioFrame(pcm, 24_000, 1, len(pcm) // 2))

    async with aiohttp.ClientSession() as http:
        session = openai.realtime.RealtimeModel(**server, http_session=http).session()
        generations, heard, context = asyncio.Queue(), [], llm.ChatContext()
        session.on("generation_created", generations.put_nowait)
        session.on("input_audio_transcription_completed", lambda event: heard.append(event.transcript))
        session.on("error", complaints.append)
        context.add_message(role="system", content="You are a helpful assistant.")
        await session.update_chat_ctx(context)
        say("story.pcm")
        story = await anext((await generations.get()).message_stream)
        cut = {"samples": (await anext(story.audio_stream)).samples_per_channel}
        session.update_options(max_response_output_tokens=12)
        say("question.pcm")
        async for _ in story.audio_stream:  # until the question has cancelled it
            pass
        session.truncate(message_id=story.message_id, modalities=["audio"], audio_end_ms=10**6)
        answer = await anext((await generations.get()).message_stream)
        text = "".join([delta async for delta in answer.text_stream])
        samples = sum([frame.samples_per_channel async for frame in answer.audio_stream])
        assert (await session.generate_reply(instructions="Say goodbye.")).user_initiated
        session.interrupt()
        await session.update_chat_ctx(llm.ChatContext())
        await session.aclose()
    return {"interrupted": cut, "answer": {"text": text, "samples": samples}, "heard": heard}


logging.getLogger().addHandler(Complaints(logging.WARNING))
print(json.dumps(asyncio.run({"tts": tts, "realtime": realtime}[case]())))
assert not complaints, complaints
