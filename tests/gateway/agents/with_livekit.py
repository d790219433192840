"""LiveKit's own plugins against a gateway: with_livekit.py CASE HOST:PORT KEY FOLDER. It prints what they gave."""

import asyncio
import json
import logging
import sys
from pathlib import Path

import aiohttp
from livekit import rtc
from livekit.agents import llm, stt
from livekit.agents.utils import http_context
from livekit.plugins import openai

case, address, key, folder = sys.argv[1:]
server = {"base_url": f"http://{address}/v1", "api_key": key}
complaints = []


class Complaints(logging.Handler):
    def emit(self, record):
        complaints.append(self.format(record))


async def tts():
    speaker = openai.TTS(**server)
    context = llm.ChatContext()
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
        generations = asyncio.Queue()
        heard = []
        context = llm.ChatContext()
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


async def speech_to_text():
    pcm = Path(folder, "sentence.pcm").read_bytes()
    frame = rtc.AudioFrame(pcm, 24_000, 1, len(pcm) // 2)

    async def whole(**options):
        [heard] = (await openai.STT(**server, **options).recognize(frame)).alternatives
        assert heard.language == "en", heard
        return heard.text

    async def live(**options):
        async with openai.STT(**server, **options) as listener, listener.stream() as stream:
            stream.push_frame(frame)
            async for event in stream:
                if event.type == stt.SpeechEventType.FINAL_TRANSCRIPT:
                    return event.alternatives[0].text

    async with http_context.open():
        return {
            "file": await whole(),
            "file, verbose": await whole(model="whisper-1", detect_language=True),
            "file, hints": await whole(model="gpt-transcribe", language=["de", "en-US"], keywords=["Oslo"]),
            "live, server's turns": await live(use_realtime=True, prompt="A family outing."),
            "live, client's turns": await live(model="gpt-live-transcribe"),
        }


logging.getLogger().addHandler(Complaints(logging.WARNING))
print(json.dumps(asyncio.run({"tts": tts, "realtime": realtime, "stt": speech_to_text}[case]())))
assert not complaints, complaints
