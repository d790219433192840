"""The encoder stage: a conversation or a recording becomes the thinker's prompt."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch

from omnitriton.errors import RequestError
from omnitriton.families.family import Family
from omnitriton.layers.device import Device
from omnitriton.messages import Attachment, Chat, Open, Transcription
from omnitriton.worker import Job, Port, Worker

SHORT_TEXT = 20_000  # characters


def attachments(chat: Chat) -> list[Attachment]:
    return [part for turn in chat.turns for part in turn.parts if isinstance(part, Attachment)]


class _Queued(Job):
    def __init__(self, future: Future[None]) -> None:
        self._future = future

    def release(self) -> None:
        self._future.cancel()


class EncoderWorker(Worker):
    """Media and long texts are worked on by a second thread, so that a typed question never waits behind them."""

    def __init__(self, family: Family, device: Device) -> None:
        self._capabilities, self._voices, self._device = family.capabilities, family.voices, device
        self._slow_lane = ThreadPoolExecutor(1, "media", device.activate)

    def chat(self, port: Port, chat: Chat, voice: str | None) -> None:
        """Forwards a `Prompt`, and finishes."""
        raise NotImplementedError

    def transcribe(self, port: Port, request: Transcription) -> None:
        raise NotImplementedError

    def open(self, port: Port, opening: Open) -> Job:
        if isinstance(opening, Transcription):
            return _Queued(self._slow_lane.submit(self._run_slow, port, opening, None))
        if not isinstance(opening, Chat):
            raise self.refusal()
        voice = self._check(opening)
        if attachments(opening) or sum(len(str(turn.parts)) for turn in opening.turns) > SHORT_TEXT:
            return _Queued(self._slow_lane.submit(self._run_slow, port, opening, voice))
        self.chat(port, opening, voice)
        return Job()

    def _check(self, chat: Chat) -> str | None:
        """Refuses what the model cannot do before any output is sent. Returns the voice, if the reply is spoken."""
        able = self._capabilities
        for file in attachments(chat):
            if file.kind not in able.inputs:
                raise RequestError(file.field, f"{able.model} takes only {' and '.join(able.inputs)}")
        speaks = "audio" in (chat.parameters.modalities or able.outputs)
        if speaks and "audio" not in able.outputs:
            raise RequestError("sampling_parameters.modalities", f"{able.model} cannot speak")
        if able.voices:
            self._voices.resolve(chat.voice)  # the talker does this again, for its own use
        return (chat.voice or able.voices[0]) if speaks else None

    def _run_slow(self, port: Port, opening: Chat | Transcription, voice: str | None) -> None:
        with port.guard(), torch.inference_mode():
            if isinstance(opening, Chat):
                self.chat(port, opening, voice)
            else:
                self.transcribe(port, opening)
        self._device.release_unused()
