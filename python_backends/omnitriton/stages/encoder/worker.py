"""What every family's encoder stage does: it checks a request, finds its files, and gives the device's queues turns."""

import hashlib
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from msgspec.structs import replace

from omnitriton.protocol.errors import RequestError, serves
from omnitriton.protocol.messages import (
    Attachment,
    Body,
    Capabilities,
    Chat,
    Consumed,
    Missing,
    Open,
    Prompt,
    Transcription,
    Upload,
)
from omnitriton.protocol.shared_memory import opened
from omnitriton.stages.context import StageContext
from omnitriton.stages.encoder.pool import DecodePool
from omnitriton.stages.talker.voices import VoiceResolver
from omnitriton.stages.tasks import TaskGroup, resolve, wait
from omnitriton.stages.worker import Job, Port, Worker
from omnitriton.text.chat_template import ChatTemplate

SHORT_TEXT = 20_000  # characters, and
SHORT_FILES = 1 << 20  # bytes, that are quicker to work on than to hand to a thread


def attachments(chat: Chat) -> list[Attachment]:
    return [part for turn in chat.turns for part in turn.parts if isinstance(part, Attachment)]


def with_files(chat: Chat, values: Iterable[str | Attachment]) -> Chat:
    """Each value takes the place of one of its `attachments`."""
    left = iter(values)
    turns = [
        replace(turn, parts=[part if isinstance(part, str) else next(left) for part in turn.parts])
        for turn in chat.turns
    ]
    return replace(chat, turns=turns)


def is_short_audio(file: Attachment) -> bool:
    """A recording that takes less time to read than two threads take to wake each other on a busy server."""
    return file.kind == "audio" and len(file.data) <= SHORT_FILES // 2


class EncoderJob(TaskGroup):
    def __init__(self, port: Port) -> None:
        super().__init__(port)
        self.consumed: Future[None] = Future()  # the thinker has read its prompt
        self._uploads: dict[bytes, Future[bytes]] = {}

    def feed(self, body: Body) -> None:
        if isinstance(body, Consumed):
            resolve(self.consumed, None)
        elif isinstance(body, Upload) and body.digest in self._uploads:
            if hashlib.sha256(body.data).digest() != body.digest:
                raise RequestError("in", "an upload is not the file that was asked for")
            resolve(self._uploads[body.digest], body.data)

    async def with_data(self, file: Attachment) -> Attachment:
        """If the front has left the file out, it is asked for it."""
        if file.data or file.digest == hashlib.sha256().digest():
            return file
        if file.digest not in self._uploads:
            self._uploads[file.digest] = Future()
            self.port.reply(Missing(file.digest))
        return replace(file, data=await wait(self._uploads[file.digest]))


class EncoderWorker(Worker):
    """Owns the chat template and the decoding threads.

    A request is a coroutine on the engine thread, which hands decoding to `pool` and encoding to `step`.
    """

    def __init__(self, capabilities: Capabilities, voices: VoiceResolver, template: ChatTemplate | None) -> None:
        """It has no `template` if the thinker takes a whole chat."""
        self.pool = DecodePool()
        if template:
            self.format = template
        self._capabilities = capabilities
        self._voices = voices

    async def chat(self, job: EncoderJob, chat: Chat, voice: str | None) -> None:
        """Forwards a `Prompt`, and finishes. This one is for text alone."""
        job.port.forward(await self.prompt(chat, voice))
        job.port.finish()

    async def prompt(self, chat: Chat, voice: str | None) -> Prompt:
        """Each file is one placeholder."""
        return Prompt(await self.tokenize(chat), chat.field, chat.parameters, voice=voice, tools=bool(chat.tools))

    async def transcribe(self, job: EncoderJob, request: Transcription) -> None:
        capabilities = self._capabilities
        raise RequestError("model", f"{capabilities.model} does not transcribe{serves(capabilities.fronts)}")

    def encode(self) -> bool:
        """A short piece of the device's work. False if there is none."""
        return False

    def open(self, port: Port, opening: Open) -> Job:
        job = EncoderJob(port)
        if isinstance(opening, Transcription):
            job.spawn(self.transcribe(job, opening))
        elif isinstance(opening, Chat):
            job.spawn(self.chat(job, opening, self._check(opening)))
        else:
            raise self.refusal()
        return job

    def step(self) -> bool:
        with torch.no_grad():
            return self.encode()

    async def tokenize(self, chat: Chat) -> list[int]:
        """Each file is one placeholder."""
        texts = [part for turn in chat.turns for part in (*turn.parts, turn.tool_calls) if isinstance(part, str)]
        if sum(map(len, texts)) + len(chat.tools or "") <= SHORT_TEXT:
            return self.format.prompt(chat)
        return await wait(self.pool.call(self.format.prompt, chat))

    def _check(self, chat: Chat) -> str | None:
        """Refuses what the model cannot do before any output is sent. Returns the voice, if the reply is spoken."""
        capabilities = self._capabilities
        for file in attachments(chat):
            if file.kind not in capabilities.inputs:
                raise RequestError(file.field, f"{capabilities.model} takes only {' and '.join(capabilities.inputs)}")
        speaks = "audio" in (chat.parameters.modalities or capabilities.outputs)
        if speaks and "audio" not in capabilities.outputs:
            problem = f"{capabilities.model} cannot speak: it gives only {' and '.join(capabilities.outputs)}"
            raise RequestError("sampling_parameters.modalities", problem)
        if speaks or capabilities.voices:
            self._voices.resolve(chat.voice)  # the talker does this again, for its own use
        return (chat.voice or capabilities.voices[0]) if speaks else None


def text_encoder(context: StageContext, tokenizer: Any) -> EncoderWorker:
    """The encoder stage of a model that reads only text, by the chat template of a transformers tokenizer."""
    return EncoderWorker(context.family.capabilities, context.family.voices, ChatTemplate(tokenizer))


async def identified(pool: DecodePool, files: Sequence[Attachment]) -> list[Attachment]:
    """With their digests, and out of shared memory."""
    if sum(len(file.data) for file in files) <= SHORT_FILES and not any(file.shared for file in files):
        return [_identified(file) for file in files]
    return await wait(pool.call(lambda: [_identified(file) for file in files]))


def _identified(file: Attachment) -> Attachment:
    """A digest that comes beside a file's data is never believed."""
    if file.shared:
        with opened(file.shared) as path:
            file = replace(file, data=path.read_bytes(), shared=None)
    return replace(file, digest=hashlib.sha256(file.data).digest()) if file.data or not file.digest else file
