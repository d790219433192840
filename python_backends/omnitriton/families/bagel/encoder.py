"""The encoder stage: a chat's prompt, with each picture's placeholder grown into its vectors."""

import torch
from msgspec.structs import replace
from PIL import Image

from omnitriton.families.bagel import Bagel
from omnitriton.families.bagel.pictures import FOR_VAE, FOR_VIT, LOW_DETAIL, read_picture
from omnitriton.families.bagel.template import Template
from omnitriton.families.bagel.vision import PictureEncoder, Siglip
from omnitriton.protocol.messages import Attachment, Chat
from omnitriton.stages.encoder.placeholders import PlaceholderEncoder
from omnitriton.stages.encoder.warm_up import run_alone
from omnitriton.stages.encoder.worker import EncoderJob
from omnitriton.stages.shared_array import SharedArray
from omnitriton.stages.tasks import wait


class BagelEncoder(PlaceholderEncoder):
    """Owns the vision encoder, on the engine thread."""

    def __init__(self, family: Bagel, template: Template, model: Siglip, marks: torch.Tensor) -> None:
        super().__init__(family, template, template.picture_marks[0], family.config.llm.max_position_embeddings)
        self._vision = PictureEncoder(model, marks, self.pool)
        if model.device.is_cuda:
            run_alone(self, lambda _: self._vision.encode(Image.new("RGB", (FOR_VAE.longest,) * 2)))
            model.device.release_unused()

    async def chat(self, job: EncoderJob, chat: Chat, voice: str | None) -> None:
        turns = [replace(turn, parts=[*turn.parts, *turn.images], images=[]) for turn in chat.turns]
        await super().chat(job, replace(chat, turns=turns), voice)

    async def vectors(self, job: EncoderJob, file: Attachment) -> SharedArray:
        picture = await wait(self.pool.call(read_picture, file))
        return await self._vision.encode(picture, LOW_DETAIL if file.detail == "low" else FOR_VIT)

    def rotary_offsets(self, positions: int) -> torch.Tensor:
        """All of a picture's rows have one position."""
        return torch.zeros(positions)

    def encode(self) -> bool:
        return self._vision.turns.step()

    def patience(self) -> float | None:
        return self._vision.turns.patience
