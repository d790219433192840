"""The encoder stage of multimodal thinkers: the chat template, with its placeholders grown into vectors."""

import hashlib
import io
from array import array
from collections.abc import Iterator
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import soundfile
from msgspec.structs import replace
from PIL import Image

from omnitriton.engine.scheduler import pages_for
from omnitriton.kernels.operands import PAGE
from omnitriton.layers.spectrogram import RATE
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Array, Attachment, Chat, Media, Prompt, Transcription, Turn
from omnitriton.protocol.parameters import Parameters
from omnitriton.stages.arrays import to_array
from omnitriton.stages.autoregressive import check_fits
from omnitriton.stages.cache import ContentCache
from omnitriton.stages.context import StageContext
from omnitriton.stages.encoder.batching import Turns
from omnitriton.stages.encoder.languages import language_codes, language_name
from omnitriton.stages.encoder.preprocessing import Decoded, Plan, Preprocessor
from omnitriton.stages.encoder.towers import Towers
from omnitriton.stages.encoder.vision_tower import VisionTower
from omnitriton.stages.encoder.warm_up import run_alone
from omnitriton.stages.encoder.worker import (
    SHORT_FILES,
    EncoderJob,
    EncoderWorker,
    attachments,
    identified,
    is_short_audio,
)
from omnitriton.stages.shared_array import SharedArray, smallest_charge
from omnitriton.stages.tasks import Budget, wait
from omnitriton.text.chat_template import ChatTemplate

# Bytes of the host's memory for media that are on their way to the thinker. Small requests have as much to themselves.
IN_FLIGHT = 2 << 30
SMALL_REQUEST = 64 << 20


class Encoding(NamedTuple):
    """A file's run of the prompt. The last four are as in `Media`."""

    tokens: list[int]
    vectors: SharedArray
    offsets: Array
    extent: float
    interleaved: bool
    sequential: bool


class MultimodalEncoder(EncoderWorker):
    """It owns the towers and the cache of encodings, all on the engine thread."""

    preprocessor_type = Preprocessor

    def __init__(self, context: StageContext, towers: Towers, processor: Any) -> None:
        super().__init__(
            context.family.capabilities,
            context.family.voices,
            ChatTemplate(processor.tokenizer, processor.chat_template),
        )
        config = towers.config
        pictures = processor.image_processor
        budget = context.settings.encoder_cache_bytes
        self._towers = towers
        self._system_prompt = context.family.spoken_system_prompt
        self._audio = towers.audio_tower()
        self._vision = VisionTower(towers.vision, pictures.image_mean, pictures.image_std)
        self._turns = Turns([*(self._audio.queues if self._audio else ()), *self._vision.queues])
        self._preprocessor = self.preprocessor_type(
            towers, self._audio, self._vision, pictures.size, context.settings, self.format
        )
        least = smallest_charge(budget)
        self._cache = ContentCache[Encoding](budget, lambda encoding: max(encoding.vectors.bytes, least))
        self._small = Budget(IN_FLIGHT)
        self._large = Budget(IN_FLIGHT)
        media = [kind for kind in self._capabilities.inputs if kind != "text"]
        self._placeholders = {getattr(config, f"{kind}_token_id") for kind in media}
        self._sound_marks = self.format.markup(processor.audio_bos_token + processor.audio_eos_token)
        self._context = _thinker_context(context, towers)
        self._encoded = 0
        self._warm_up()

    async def transcribe(self, job: EncoderJob, request: Transcription) -> None:
        if not self._audio:
            return await super().transcribe(job, request)
        if request.parameters.timestamps:
            raise RequestError("sampling_parameters.timestamps", f"{self._capabilities.model} gives none: Whisper does")
        turns = [Turn("user", [request.audio, _transcription_task(request)])]
        await self.chat(job, Chat(turns, "audio", request.parameters.for_chat), None)

    async def chat(self, job: EncoderJob, chat: Chat, voice: str | None) -> None:
        if voice and self._system_prompt and not any(turn.role == "system" for turn in chat.turns):
            chat = replace(chat, turns=[Turn("system", [self._system_prompt]), *chat.turns])
        templated = await self.tokenize(chat)
        places = [at for at, token in enumerate(templated) if token in self._placeholders]
        given = await identified(self.pool, attachments(chat))
        if len(places) != len(given):
            raise RequestError(chat.field, "the model's chat template did not give each file a place")
        if not given:
            check_fits(chat.field, len(templated), self._context)
            job.port.forward(Prompt(templated, chat.field, chat.parameters, [], voice, bool(chat.tools)))
            return job.port.finish()
        files = [replace(file, detail=file.detail or chat.parameters.detail) for file in given]
        keys = [_key(file, chat.parameters.use_audio_in_video) for file in files]
        encodings = {key: encoding for key in set(keys) if (encoding := self._cache.get(key))}
        plans = await self._plan(job, chat, list(zip(keys, files, places, strict=True)), encodings, len(templated))
        memory = sum(plan.memory + plan.positions * self._position_bytes for plan in plans.values())
        with (self._small if memory <= SMALL_REQUEST else self._large).reserve(memory) as granted:
            await wait(granted)
            tasks = {
                key: job.spawn(self._cache.compute(key, partial(self._encode, plan))) for key, plan in plans.items()
            }
            plans.clear()
            encodings |= {key: await wait(task) for key, task in tasks.items()}
            tokens, runs = self._lay_out(templated, places, [(key, encodings[key]) for key in keys])
            job.port.forward(Prompt(tokens, chat.field, chat.parameters, runs, voice, bool(chat.tools)))
            await wait(job.consumed)
        job.port.finish()

    def encode(self) -> bool:
        return self._turns.step()

    def patience(self) -> float | None:
        return self._turns.patience

    def counters(self) -> dict[str, int]:
        return {
            "steps": sum(queue.calls for queue in self._turns.queues),
            "files_encoded": self._encoded,
            "cache_hits": self._cache.hits,
            "cache_bytes": self._cache.bytes,
        }

    @property
    def _position_bytes(self) -> int:
        vision = self._towers.vision
        return len(vision.outputs) * vision.output_width * vision.device.dtype.itemsize

    async def _plan(
        self,
        job: EncoderJob,
        chat: Chat,
        files: list[tuple[bytes, Attachment, int]],
        encodings: dict[bytes, Encoding],
        length: int,
    ) -> dict[bytes, Plan]:
        """Measures the files that are new, each with its key and its place, and stops at one that does not fit."""
        plans: dict[bytes, Plan] = {}
        added = 0
        for key, file, place in files:
            if key not in encodings and key not in plans:
                whole = await job.with_data(file)
                work = self._preprocessor.plan(whole, chat.parameters.use_audio_in_video, keep=not plans)
                plans[key] = await wait(self.pool.run(work, is_short_audio(whole)))
            added += (plans[key].positions if key in plans else len(encodings[key].tokens)) - 1
            check_fits(file.field, place + 1 + added, self._context)
        check_fits(chat.field, length + added, self._context)
        return plans

    async def _encode(self, plan: Plan) -> Encoding:
        decoded = await wait(self.pool.run(plan.decode(), small=plan.read))
        vision = self._towers.vision
        depth = len(vision.outputs) if decoded.frames else 1
        vectors = SharedArray((len(decoded.tokens), depth, vision.output_width), vision.device.dtype)
        if vectors.bytes > SHORT_FILES:
            self.pool.call(vectors.file.populate)  # while the device works
        if decoded.frames:
            await self._vision.encode(decoded.frames, vectors, decoded.vision_positions)
        if self._audio and decoded.sound:
            await self._audio.encode(decoded.sound, vectors, decoded.audio_positions)
        self._encoded += 1
        mixed = bool(decoded.frames and decoded.sound)
        return Encoding(decoded.tokens, vectors, to_array(decoded.offsets), _extent(decoded), mixed, not decoded.frames)

    def _lay_out(
        self, templated: list[int], places: list[int], files: list[tuple[bytes, Encoding]]
    ) -> tuple[list[int], list[Media]]:
        tokens: list[int] = []
        runs: list[Media] = []
        digest = hashlib.blake2b(digest_size=7)
        read = 0
        for place, (key, (own, vectors, offsets, extent, mixed, sequential)) in zip(places, files, strict=True):
            tokens += templated[read:place] + self._sound_marks[:1] * mixed
            digest.update(array("q", [place - read, *templated[read:place]]).tobytes() + key)
            mark = int.from_bytes(digest.digest(), "big")
            paired = mixed and self._towers.pairs_markers
            runs.append(Media(len(tokens), mark, vectors.array, offsets, extent, mixed, paired, sequential))
            tokens += own + self._sound_marks[1:] * mixed
            read = place + 1
        return tokens + templated[read:], runs

    def _warm_up(self) -> None:
        """On a GPU, with a file for each of the towers' queues."""
        self.format.prompt(Chat([Turn("user", ["Hello"])], "", Parameters()))

        async def encode(_: EncoderJob, file: Attachment) -> None:
            await self._encode(await wait(self.pool.run(self._preprocessor.plan(file, False, True))))

        for file in _samples(large=self._towers.vision.device.is_cuda):
            if file.kind in self._capabilities.inputs:
                run_alone(self, partial(encode, file=file))
        self._encoded = 0
        self._towers.vision.device.release_unused()


def _transcription_task(request: Transcription) -> str:
    languages = " or ".join(map(language_name, language_codes(request.language)))
    audio = f"{languages} audio" if languages else "audio"
    task = f"Transcribe the {audio} into text."
    if request.parameters.task == "translate":
        task = f"Translate the {audio} into English text."
    return f"{task} This came before it, and shows how to spell: {request.prompt}" if request.prompt else task


def _key(file: Attachment, with_sound: bool) -> bytes:
    """All that an encoding depends on."""
    options = {"audio": "", "image": file.detail, "video": (file.detail, with_sound)}[file.kind]
    return file.digest + f"{file.kind} {options}".encode()


def _extent(decoded: Decoded) -> float:
    """After a video with sound, transformers counts on from whichever of the two ends last, and ignores the other."""
    tail = sum(1 for _ in takewhile(lambda token: token == decoded.tokens[-1], reversed(decoded.tokens)))
    return float(decoded.offsets[-tail:].max()) + 1


def _thinker_context(context: StageContext, towers: Towers) -> int:
    """As its engine works it out."""
    settings = context.settings.of("thinker")
    positions = settings.max_cache_tokens or context.plan.cache_positions("thinker") // PAGE * PAGE
    return min(towers.config.text_config.max_position_embeddings, settings.max_model_len, pages_for(positions) * PAGE)


def _samples(large: bool) -> Iterator[Attachment]:
    for seconds in (2, 70) if large else (1,):
        file = io.BytesIO()
        soundfile.write(file, np.zeros(seconds * RATE, np.int16), RATE, format="WAV")
        yield Attachment("audio", file.getvalue(), "audio")
    for size in ((250, 250), (1640, 1230)) if large else ((64, 64),):
        file = io.BytesIO()
        Image.new("RGB", size).save(file, "JPEG")
        yield Attachment("image", file.getvalue(), "image")
