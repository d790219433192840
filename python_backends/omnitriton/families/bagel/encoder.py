"""The encoder stage: a chat's prompt, with each picture's placeholder grown into its vectors."""

import hashlib
from functools import partial

import torch
from msgspec.structs import replace
from PIL import Image

from omnitriton.families.bagel import Bagel
from omnitriton.families.bagel.pictures import FOR_VAE, FOR_VIT, LOW_DETAIL, read_picture
from omnitriton.families.bagel.template import Template
from omnitriton.families.bagel.vision import PictureEncoder, Siglip
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Attachment, Chat, Media
from omnitriton.stages.arrays import to_array
from omnitriton.stages.autoregressive import check_fits
from omnitriton.stages.cache import ContentCache
from omnitriton.stages.encoder.warm_up import run_alone
from omnitriton.stages.encoder.worker import EncoderJob, EncoderWorker, attachments, identified
from omnitriton.stages.shared_array import SharedArray, smallest_charge
from omnitriton.stages.tasks import Budget, wait

PICTURES_AT_ONCE = 8  # that are being decoded or encoded, which bounds the host's memory


class BagelEncoder(EncoderWorker):
    """Owns the vision encoder and the cache of its outputs, on the engine thread."""

    def __init__(self, family: Bagel, template: Template, model: Siglip, marks: torch.Tensor) -> None:
        settings = family.settings
        super().__init__(family.capabilities, family.voices, template)
        self._placeholder = template.picture_marks[0]
        self._vision = PictureEncoder(model, marks, self.pool)
        self._context = min(family.config.llm.max_position_embeddings, settings.of("thinker").max_model_len)
        self._slots = Budget(PICTURES_AT_ONCE)
        least = smallest_charge(settings.encoder_cache_bytes)
        self._cache = ContentCache[SharedArray](settings.encoder_cache_bytes, lambda each: max(each.bytes, least))
        if model.device.is_cuda:
            run_alone(self, lambda _: self._vision.encode(Image.new("RGB", (FOR_VAE.longest,) * 2)))
            model.device.release_unused()

    async def chat(self, job: EncoderJob, chat: Chat, voice: str | None) -> None:
        """Pictures go one at a time, so that no more work is done for a prompt than the context has room for."""
        chat = replace(chat, turns=[replace(turn, parts=[*turn.parts, *turn.images], images=[]) for turn in chat.turns])
        prompt = await self.prompt(chat, voice)
        files = await identified(self.pool, attachments(chat))
        if prompt.tokens.count(self._placeholder) != len(files):
            raise RequestError(chat.field, "the prompt does not give each file a place")
        tokens: list[int] = []
        media: list[Media] = []
        held = []  # until the thinker has read them
        for token in prompt.tokens:
            if token != self._placeholder:
                tokens.append(token)
                continue
            file = files[len(media)]
            file = replace(file, detail=file.detail or chat.parameters.detail)
            key = file.digest + bytes([file.detail == "low"])
            held.append(await self._cache.compute(key, partial(self._encode, job, file)))
            media.append(_media(len(tokens), key, held[-1]))
            tokens += [token] * held[-1].array.shape[0]
            check_fits(file.field, len(tokens), self._context)
        job.port.forward(replace(prompt, tokens=tokens, media=media))
        if media:
            await wait(job.consumed)
        job.port.finish()

    def encode(self) -> bool:
        return self._vision.turns.step()

    def patience(self) -> float | None:
        return self._vision.turns.patience

    def counters(self) -> dict[str, int]:
        return {"cache_hits": self._cache.hits, "cache_bytes": self._cache.bytes}

    async def _encode(self, job: EncoderJob, file: Attachment) -> SharedArray:
        with self._slots.reserve(1) as granted:
            await wait(granted)
            picture = await wait(self.pool.call(read_picture, await job.with_data(file)))
            return await self._vision.encode(picture, LOW_DETAIL if file.detail == "low" else FOR_VIT)


def picture_mark(key: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(key, digest_size=7).digest(), "big")


def _media(start: int, key: bytes, vectors: SharedArray) -> Media:
    """All its rows have one rotary position."""
    return Media(start, picture_mark(key), vectors.array, to_array(torch.zeros(vectors.array.shape[0], 3)), extent=1)
