"""Pipecat's own services against a gateway: with_pipecat.py CASE HOST:PORT KEY FOLDER. It prints what they gave."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.services.openai.realtime import events
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.services.openai.stt import OpenAIRealtimeSTTService, OpenAISTTService
from pipecat.services.openai.tts import OpenAITTSService
from pipecat.workers.runner import WorkerRunner

case, address, key, folder = sys.argv[1:]
seen = []


class Tap(FrameProcessor):
    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if frame not in seen[-20:]:
            seen.append(frame)
        await self.push_frame(frame, direction)


def since(start, kind):
    return [frame for frame in seen[start:] if isinstance(frame, kind)]


async def until(start, kind):
    while not since(start, kind):
        assert not since(0, frames.ErrorFrame), since(0, frames.ErrorFrame)
        await asyncio.sleep(0.02)


def reply(start):
    text = "".join(frame.text for frame in since(start, frames.LLMTextFrame))
    return {"text": text, "samples": sum(len(frame.audio) // 2 for frame in since(start, frames.TTSAudioRawFrame))}


@asynccontextmanager
async def running(*processors):
    worker = PipelineWorker(Pipeline([*processors]), enable_rtvi=False)
    runner = WorkerRunner()
    await runner.add_workers(worker)
    task = asyncio.create_task(runner.run())
    await until(0, frames.StartFrame)
    yield worker
    assert not since(0, frames.ErrorFrame), since(0, frames.ErrorFrame)
    await worker.cancel()
    await task


async def say(worker, name):
    pcm = Path(folder, name).read_bytes()
    for at in range(0, len(pcm), 960):
        await worker.queue_frame(frames.InputAudioRawFrame(pcm[at : at + 960], 24_000, 1))


async def tts():
    llm = OpenAILLMService(
        api_key=key, base_url=f"http://{address}/v1", settings=OpenAILLMService.Settings(max_completion_tokens=12)
    )
    async with running(Tap(), llm, OpenAITTSService(api_key=key, base_url=f"http://{address}/v1"), Tap()) as worker:
        await worker.queue_frame(frames.TTSSpeakFrame("The road goes on and on. " * 500))
        await until(0, frames.TTSAudioRawFrame)
        await worker.queue_frame(frames.InterruptionFrame())
        await asyncio.sleep(1)
        cut = reply(0)
        start = len(seen)
        await worker.queue_frame(
            frames.LLMContextFrame(LLMContext([{"role": "user", "content": "What is the capital of France?"}]))
        )
        await until(start, frames.TTSStoppedFrame)
        Path(folder, "answer.pcm").write_bytes(b"".join(frame.audio for frame in since(start, frames.TTSAudioRawFrame)))
    return {"interrupted": cut, "answer": reply(start)}


async def realtime():
    listening = events.AudioInput(
        transcription=events.InputAudioTranscription(), turn_detection=events.SemanticTurnDetection()
    )
    properties = events.SessionProperties(audio=events.AudioConfiguration(input=listening), max_output_tokens=200)
    llm = OpenAIRealtimeLLMService(
        api_key=key,
        base_url=f"ws://{address}/v1/realtime",
        settings=OpenAIRealtimeLLMService.Settings(session_properties=properties),
    )
    user, assistant = LLMContextAggregatorPair(LLMContext())
    async with running(user, Tap(), llm, Tap(), assistant) as worker:
        await say(worker, "story.pcm")
        await until(0, frames.TTSAudioRawFrame)
        cut = reply(0)
        start = len(seen)
        await say(worker, "question.pcm")
        await until(start, frames.InterruptionFrame)
        await until(start, frames.TranscriptionFrame)
        await until(start := len(seen), frames.TTSAudioRawFrame)
        while "." not in reply(start)["text"]:
            await asyncio.sleep(0.02)
    return {
        "interrupted": cut,
        "answer": reply(start),
        "heard": [frame.text for frame in since(0, frames.TranscriptionFrame)],
    }


async def speech_to_text():
    async def hear(service):
        seen.clear()
        async with running(Tap(), service, Tap()) as worker:
            await worker.queue_frame(frames.VADUserStartedSpeakingFrame())
            await say(worker, "sentence.pcm")
            await worker.queue_frame(frames.VADUserStoppedSpeakingFrame())
            await until(0, frames.TranscriptionFrame)
        return since(0, frames.TranscriptionFrame)[0].text

    def whole(verbose=False, **settings):
        own = {"settings": OpenAISTTService.Settings(**settings), "include_prob_metrics": verbose}
        return OpenAISTTService(api_key=key, base_url=f"http://{address}/v1", sample_rate=24_000, **own)

    def live(**options):
        return OpenAIRealtimeSTTService(
            api_key=key, base_url=f"ws://{address}/v1/realtime", sample_rate=24_000, **options
        )

    return {
        "file": await hear(whole()),
        "file, verbose": await hear(whole(verbose=True, model="whisper-1")),
        "file, hints": await hear(whole(prompt="A family outing.", keywords=["Oslo"], temperature=0)),
        "live, server's turns": await hear(live(turn_detection=None)),
        "live, client's turns": await hear(live()),
    }


print(json.dumps(asyncio.run({"tts": tts, "realtime": realtime, "stt": speech_to_text}[case]())))
