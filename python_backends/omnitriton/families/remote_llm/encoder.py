"""The encoder stage before a remote LLM: recordings become words, and pictures become files that any server reads."""

import io
import math

from msgspec.structs import replace

from omnitriton.families.cascade.asr import CascadeEncoder
from omnitriton.media.image import open_picture, picture_size, read_image
from omnitriton.protocol.messages import Attachment, Chat
from omnitriton.stages.cache import ContentCache
from omnitriton.stages.context import StageContext
from omnitriton.stages.encoder.worker import EncoderJob, attachments, identified, with_files
from omnitriton.stages.tasks import wait

LOW_DETAIL = 512 * 512  # pixels, as at OpenAI
HIGH_DETAIL = 2048 * 2048
JPEG_QUALITY = 90


class RemoteEncoder(CascadeEncoder):
    """Owns the cache of pictures, since every turn of a conversation sends them all to the LLM."""

    def __init__(self, context: StageContext) -> None:
        super().__init__(context.family, None)
        usual = context.settings.image_pixel_budget
        self._budgets = {"low": LOW_DETAIL, "auto": usual, "high": max(usual, HIGH_DETAIL)}
        self._pictures = ContentCache[bytes](context.settings.encoder_cache_bytes, len)

    async def ask(self, job: EncoderJob, chat: Chat, voice: str | None) -> None:
        """Forwards the `Chat`. Its `voice` is now set only if the reply is spoken."""
        files = await identified(self.pool, attachments(chat))
        pictures = [
            await self._picture(job, replace(file, detail=file.detail or chat.parameters.detail)) for file in files
        ]
        job.port.forward(replace(with_files(chat, pictures), voice=voice))
        job.port.finish()

    async def _picture(self, job: EncoderJob, file: Attachment) -> Attachment:
        budget = self._budgets[file.detail or "auto"]

        async def convert() -> bytes:
            return await wait(self.pool.call(_converted, await job.with_data(file), budget))

        return replace(file, data=await self._pictures.compute((file.digest, budget), convert))


def _converted(file: Attachment, most_pixels: int) -> bytes:
    """Upright, scaled down, and without its metadata. A PNG stays one, and any other becomes a JPEG."""
    stored = picture_size(file)
    picture = read_image(file, _within(stored, most_pixels))
    output = io.BytesIO()
    kind = "PNG" if open_picture(file).format == "PNG" else "JPEG"
    picture.info.clear()
    picture.resize(_within(picture.size, most_pixels)).save(output, kind, quality=JPEG_QUALITY)
    return output.getvalue()


def _within(size: tuple[int, int], most_pixels: int) -> tuple[int, int]:
    scale = min(1.0, math.sqrt(most_pixels / math.prod(size)))
    return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))
