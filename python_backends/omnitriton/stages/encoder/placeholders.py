"""The encoder stage of a model whose template gives each file one token, which is grown into the file's vectors."""

import hashlib
from functools import partial
from typing import Protocol

import torch
from msgspec.structs import replace

from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Attachment, Capabilities, Chat, Media
from omnitriton.protocol.settings import Settings
from omnitriton.stages.arrays import to_array
from omnitriton.stages.autoregressive import check_fits
from omnitriton.stages.cache import ContentCache
from omnitriton.stages.encoder.worker import EncoderJob, EncoderWorker, attachments, identified
from omnitriton.stages.shared_array import SharedArray, smallest_charge
from omnitriton.stages.talker.voices import VoiceResolver
from omnitriton.stages.tasks import Budget, wait
from omnitriton.text.chat_template import ChatTemplate

FILES_AT_ONCE = 8  # that are being decoded or encoded, which bounds the host's memory


class ChatFamily(Protocol):
    settings: Settings
    capabilities: Capabilities

    @property
    def voices(self) -> VoiceResolver: ...


class PlaceholderEncoder(EncoderWorker):
    """Owns the cache of files' vectors, on the engine thread."""

    def __init__(self, family: ChatFamily, template: ChatTemplate, placeholder: int, positions: int) -> None:
        """`positions` are the most that the model takes."""
        settings = family.settings
        super().__init__(family.capabilities, family.voices, template)
        self.context = min(positions, settings.of("thinker").max_model_len)
        self._placeholder = placeholder
        self._slots = Budget(FILES_AT_ONCE)
        least = smallest_charge(settings.encoder_cache_bytes)
        self._cache = ContentCache[SharedArray](settings.encoder_cache_bytes, lambda each: max(each.bytes, least))

    async def vectors(self, job: EncoderJob, file: Attachment) -> SharedArray:
        """[positions, 1, width]"""
        raise NotImplementedError

    def rotary_offsets(self, positions: int) -> torch.Tensor:
        """Of a file's vectors. These count up as text's do."""
        return torch.arange(positions).float()

    async def chat(self, job: EncoderJob, chat: Chat, voice: str | None) -> None:
        """Files go one at a time, so that no more work is done for a prompt than the context has room for."""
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
            media.append(self._media(len(tokens), key, held[-1]))
            tokens += [token] * held[-1].array.shape[0]
            check_fits(file.field, len(tokens), self.context)
        job.port.forward(replace(prompt, tokens=tokens, media=media))
        if media:
            await wait(job.consumed)
        job.port.finish()

    def counters(self) -> dict[str, int]:
        return {"cache_hits": self._cache.hits, "cache_bytes": self._cache.bytes}

    async def _encode(self, job: EncoderJob, file: Attachment) -> SharedArray:
        with self._slots.reserve(1) as granted:
            await wait(granted)
            return await self.vectors(job, await job.with_data(file))

    def _media(self, start: int, key: bytes, vectors: SharedArray) -> Media:
        offsets = self.rotary_offsets(vectors.array.shape[0])
        on_each_axis = to_array(offsets[:, None].repeat(1, 3))
        return Media(start, file_mark(key), vectors.array, on_each_axis, extent=float(offsets[-1]) + 1)


def file_mark(key: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(key, digest_size=7).digest(), "big")
