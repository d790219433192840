"""The encoder stage: a chat's prompt, with each recording's placeholder grown into its patches' vectors."""

from collections.abc import Iterator
from functools import partial
from typing import cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from omnitriton.families.mimo_audio import MimoAudio
from omnitriton.families.mimo_audio.audio_encoder import SEGMENT, AudioEncoder, Segment, in_patches
from omnitriton.families.mimo_audio.patches import PatchEncoder
from omnitriton.families.mimo_audio.template import SPOKEN_REPLY, WRITTEN_REPLY, Template
from omnitriton.media.audio import NO_SAMPLES, sound_blocks
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Attachment, Chat, Prompt, Transcription, Turn
from omnitriton.protocol.parameters import Parameters, Sampling
from omnitriton.stages.autoregressive import check_fits
from omnitriton.stages.encoder.batching import DRAIN, BatchQueue, Turns
from omnitriton.stages.encoder.languages import language_codes
from omnitriton.stages.encoder.placeholders import PlaceholderEncoder
from omnitriton.stages.encoder.pool import Slices
from omnitriton.stages.encoder.warm_up import run_alone
from omnitriton.stages.encoder.worker import EncoderJob, is_short_audio
from omnitriton.stages.shared_array import SharedArray
from omnitriton.stages.tasks import wait

# The makers' temperatures for a written reply to a recording. With none, the thinker's own holds.
TRANSCRIBING = Sampling(temperature=0)
ASKED_ABOUT = 0.3  # where the turn has text too
SPOKEN_TO = 0.6


class MimoEncoder(PlaceholderEncoder):
    """Owns the audio encoder and the patch encoder, on the engine thread."""

    def __init__(self, family: MimoAudio, template: Template, audio: AudioEncoder, patches: PatchEncoder) -> None:
        super().__init__(family, template, template.marks.patch, family.config.max_position_embeddings)
        self._family = family
        self._audio = audio
        self._patches = patches
        self._queue = BatchQueue(audio.device, SEGMENT, self._encode_segments)
        self._turns = Turns([self._queue])
        self._vectors: WeakKeyDictionary[Segment, Tensor] = WeakKeyDictionary()
        for seconds in (70, 4) if audio.device.is_cuda else ():  # compiles the kernels
            segments = audio.segments(np.zeros(int(seconds * family.tokenizer_config.sampling_rate), np.float32))
            run_alone(self, partial(self._vectors_of, segments=segments))
        audio.device.release_unused()

    async def transcribe(self, job: EncoderJob, request: Transcription) -> None:
        if request.parameters.timestamps:
            raise RequestError("sampling_parameters.timestamps", f"{self._capabilities.model} gives none: Whisper does")
        parameters = replace(request.parameters.for_chat, temperature=request.parameters.over(TRANSCRIBING).temperature)
        await self.chat(job, Chat([Turn("user", [request.audio, _task(request)])], "audio", parameters), None)

    async def prompt(self, chat: Chat, voice: str | None) -> Prompt:
        system_prompt = self._family.spoken_system_prompt
        if voice and system_prompt and not any(turn.role == "system" for turn in chat.turns):
            chat = replace(chat, turns=[Turn("system", [system_prompt]), *chat.turns])
        prompt = await super().prompt(chat, voice)
        reply = [] if chat.templated else self.format.markup(SPOKEN_REPLY if voice else WRITTEN_REPLY)
        parameters = chat.parameters if voice else _for_the_last_turn(chat)
        return replace(prompt, tokens=prompt.tokens + reply, parameters=parameters)

    async def vectors(self, job: EncoderJob, file: Attachment) -> SharedArray:
        segments = await wait(self.pool.run(self._read(file), is_short_audio(file)))
        return await self._vectors_of(job, segments)

    def encode(self) -> bool:
        return self._turns.step()

    def patience(self) -> float | None:
        return self._turns.patience

    def _read(self, file: Attachment) -> Slices[list[Segment]]:
        """It stops as soon as the recording is longer than the context."""
        config = self._family.tokenizer_config
        blocks = [NO_SAMPLES]
        length = 0
        for block in sound_blocks(file, config.sampling_rate):
            blocks.append(block)
            length += len(block)
            check_fits(file.field, length // (config.frame_samples * self._family.config.group_size), self.context)
            yield
        if not length:
            raise RequestError(file.field, "the file holds no sound")
        return self._audio.segments(np.concatenate(blocks))

    async def _vectors_of(self, job: EncoderJob, segments: list[Segment]) -> SharedArray:
        await wait(self._queue.submit(segments, job.port.background))
        return SharedArray.of(torch.cat([self._vectors[each] for each in segments])[:, None])

    def _encode_segments(self, segments: list[Segment]) -> Iterator[float]:
        yield from self._audio.encode(segments)
        patches = [in_patches(cast(Tensor, each.codes), self._family.config.group_size) for each in segments]
        vectors = self._patches(torch.cat(patches))
        yield DRAIN
        self._vectors.update(zip(segments, vectors.cpu().split([*map(len, patches)]), strict=True))


def _task(request: Transcription) -> str:
    """The first two are among those that it was trained with."""
    task = (
        "请将这段语音转换为文字" if language_codes(request.language) == ["zh"] else "Please transcribe this audio file"
    )
    if request.parameters.task == "translate":
        task = "Please translate this audio file into English"
    return f"{task}\nThis came before it, and shows how to spell: {request.prompt}" if request.prompt else task


def _for_the_last_turn(chat: Chat) -> Parameters:
    last = chat.turns[-1]
    if chat.parameters.temperature is not None or not last.files:
        return chat.parameters
    return replace(chat.parameters, temperature=ASKED_ABOUT if len(last.parts) > len(last.files) else SPOKEN_TO)
