"""SmolVLM's encoder stage: the cascade's, with each picture's placeholder grown into its tiles' vectors."""

import hashlib
import io
from array import array
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from PIL import Image
from transformers import Idefics3ImageProcessor

from omnitriton.families.cascade import asr
from omnitriton.families.cascade.llm import chat_tokenizer
from omnitriton.families.smolvlm import SmolVlm
from omnitriton.families.smolvlm.tiles import IMAGE, cut_tiles
from omnitriton.families.smolvlm.vision import TileEncoder
from omnitriton.loading.memory import MemoryNeed
from omnitriton.loading.models import read_config
from omnitriton.loading.weights import MetaWeights
from omnitriton.ops.device import Device
from omnitriton.protocol.errors import RequestError, SetupError
from omnitriton.protocol.messages import Array, Attachment, Chat, Media
from omnitriton.stages.autoregressive import check_fits
from omnitriton.stages.cache import ContentCache
from omnitriton.stages.context import StageContext
from omnitriton.stages.encoder.batching import Turns
from omnitriton.stages.encoder.vision_tower import VisionTower
from omnitriton.stages.encoder.warm_up import run_alone
from omnitriton.stages.encoder.worker import EncoderJob, attachments, identified
from omnitriton.stages.shared_array import SharedArray, smallest_charge
from omnitriton.stages.tasks import Budget, wait
from omnitriton.text.chat_template import ChatTemplate

PICTURES_AT_ONCE = 8  # that are being decoded or encoded, which bounds the host's memory
ACTIVATIONS = 1 << 27  # elements, for the graphs' scratch memory
NO_OFFSETS = Array("float32", (0, 3))  # a tile's positions count up as text's do


class Encoding(NamedTuple):
    tokens: list[int]  # with one placeholder for each tile
    tiles: list[SharedArray]


class SmolVlmEncoder(asr.CascadeEncoder):
    """Owns the vision tower and the cache of encodings. The tower and Whisper take turns on the engine thread."""

    def __init__(self, context: StageContext[SmolVlm]) -> None:
        checkpoint = context.checkpoint
        settings = context.settings
        config = read_config(checkpoint)
        super().__init__(context.family, ChatTemplate(chat_tokenizer(checkpoint, config)))
        if self.format.markup(IMAGE) != [config.image_token_id]:
            raise SetupError(f"{checkpoint.name} needs its own tokenizer, in which {IMAGE} is the image_token_id")
        self._placeholder = config.image_token_id
        self._processor = Idefics3ImageProcessor.from_pretrained(checkpoint.folder)
        self._model = TileEncoder(context.open_weights(), config)
        self._tile_positions = (self._model.side // self._model.merge) ** 2
        self._tower = VisionTower(self._model, self._processor.image_mean, self._processor.image_std, rotary=False)
        self._turns = Turns(self._tower.queues)
        self._pixel_budget = settings.image_pixel_budget
        self._context = min(config.text_config.max_position_embeddings, settings.of("thinker").max_model_len)
        self._slots = Budget(PICTURES_AT_ONCE)
        least = smallest_charge(settings.encoder_cache_bytes)
        self._pictures = ContentCache[Encoding](
            settings.encoder_cache_bytes, lambda encoding: sum(max(tile.bytes, least) for tile in encoding.tiles)
        )
        self._warm_up()

    async def ask(self, job: EncoderJob, chat: Chat, voice: str | None) -> None:
        """Pictures go one at a time, so that no more work is done for a prompt than the context has room for."""
        if not (files := await identified(self.pool, attachments(chat))):
            return await super().ask(job, chat, voice)
        prompt = await self.prompt(chat, voice)
        if prompt.tokens.count(self._placeholder) != len(files):
            raise RequestError(chat.field, "the model's chat template did not give each file a place")
        layout = _Layout(self._placeholder)
        left = iter(files)
        for token in prompt.tokens:
            if token != self._placeholder:
                layout.tokens.append(token)
                continue
            file = next(left)
            file = replace(file, detail=file.detail or chat.parameters.detail)
            key = file.digest + str(file.detail).encode()
            layout.add(key, await self._pictures.compute(key, partial(self._encode, job, file=file)))
            check_fits(file.field, len(layout.tokens), self._context)
        job.port.forward(replace(prompt, tokens=layout.tokens, media=layout.runs))
        await wait(job.consumed)
        job.port.finish()

    def encode(self) -> bool:
        return super().encode() | self._turns.step()

    def patience(self) -> float | None:
        return self._turns.patience

    def counters(self) -> dict[str, int]:
        return super().counters() | {"picture_cache_hits": self._pictures.hits}

    async def _encode(self, job: EncoderJob, file: Attachment) -> Encoding:
        model = self._model
        side = model.side * model.patch  # a tile's last pixels may fill no patch
        shape = self._tile_positions, 1, model.output_width
        with self._slots.reserve(1) as granted:
            await wait(granted)
            whole = await job.with_data(file)
            pixels, markup = await wait(self.pool.call(cut_tiles, whole, self._processor, self._pixel_budget))
            frames = await wait(self.pool.call(lambda: [self._tower.cut(tile[None, :side, :side]) for tile in pixels]))
            tiles = [SharedArray(shape, model.device.dtype) for _ in frames]
            positions = np.arange(self._tile_positions)
            tasks = [
                job.spawn(self._tower.encode([frame], tile, positions))
                for frame, tile in zip(frames, tiles, strict=True)
            ]
            for task in tasks:
                await wait(task)
        return Encoding(self.format.markup(markup), tiles)

    def _warm_up(self) -> None:
        picture = io.BytesIO()
        Image.new("RGB", (64, 64)).save(picture, "JPEG")
        run_alone(self, partial(self._encode, file=Attachment("image", picture.getvalue(), "image", detail="low")))


class _Layout:
    """A prompt as it grows. It holds its tiles' memory, which the thinker has yet to read."""

    def __init__(self, placeholder: int) -> None:
        self.tokens: list[int] = []
        self.runs: list[Media] = []
        self._placeholder = placeholder
        self._held: list[Encoding] = []
        self._digest = hashlib.blake2b(digest_size=7)

    def add(self, key: bytes, encoding: Encoding) -> None:
        self._held.append(encoding)
        tiles = iter(encoding.tiles)
        for token in encoding.tokens:
            if token == self._placeholder:
                self._add_tile(key, next(tiles).array)
            else:
                self.tokens.append(token)

    def _add_tile(self, key: bytes, vectors: Array) -> None:
        count = vectors.shape[0]
        self._digest.update(array("q", self.tokens).tobytes() + key)
        mark = int.from_bytes(self._digest.digest(), "big")
        self.runs.append(Media(len(self.tokens), mark, vectors, NO_OFFSETS, count, sequential=True))
        self.tokens += [self._placeholder] * count


def encoder(context: StageContext[SmolVlm]) -> SmolVlmEncoder:
    return SmolVlmEncoder(context)


def encoder_need(family: SmolVlm, device: Device) -> MemoryNeed:
    weights = MetaWeights(device.dtype)
    TileEncoder(weights, read_config(family.checkpoint))
    whisper = asr.encoder_need(family, device)
    return whisper._replace(fixed=whisper.fixed + weights.size + ACTIVATIONS * device.dtype.itemsize)
