"""The encoder stage. A file's run has its marks, and a video's has each frame's time as text."""

import numpy as np
import torch
from torch import Tensor

from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Attachment, Chat
from omnitriton.stages.encoder.multimodal import MultimodalEncoder
from omnitriton.stages.encoder.pool import Slices
from omnitriton.stages.encoder.preprocessing import Decoded, Plan, Preprocessor
from omnitriton.stages.encoder.vision_tower import Frame
from omnitriton.stages.encoder.worker import EncoderJob, attachments


class MingPreprocessor(Preprocessor):
    """A frame takes one rotary time, and its rows and columns count from its middle."""

    def plan(self, file: Attachment, with_sound: bool, keep: bool) -> Slices[Plan]:
        plan = yield from super().plan(file, with_sound, keep)
        return plan._replace(positions=plan.positions + 2)

    def sound(self, blocks: list[np.ndarray]) -> Decoded | None:
        if not (bare := super().sound(blocks)):
            return None
        tokens = [*self.template.markup("<audio>"), *bare.tokens, *self.template.markup("</audio>")]
        return bare._replace(tokens=tokens, offsets=_counting(0, len(tokens)), audio_positions=bare.audio_positions + 1)

    def picture(self, frame: Frame) -> Decoded:
        return self._between(["<image>", "</image>"], [frame], self.towers.config.image_token_id)

    def video(self, frames: list[Frame], fps: float) -> Decoded:
        together = self.towers.vision.frames
        middles = [(at * together + (together - 1) / 2) / fps for at in range(len(frames))]
        first, *others = [f"<{seconds:.1f} seconds><image>" for seconds in middles]
        texts = [f"<video>{first}", *(f"</image>{text}" for text in others), "</image></video>"]
        return self._between(texts, frames, self.towers.config.video_token_id)

    def _between(self, texts: list[str], frames: list[Frame], placeholder: int) -> Decoded:
        """Each frame stands between two of the texts."""
        grid = (frames[0].places[0, 2:] // self.towers.vision.merge).tolist()
        cells = torch.cartesian_prod(torch.zeros(1), *(torch.arange(side).float() - (side - 1) // 2 for side in grid))
        tokens: list[int] = []
        offsets = []
        time = 0
        for at, text in enumerate(texts):
            if at:
                tokens += [placeholder] * len(cells)
                offsets.append(cells + time)
                time += 1
            own = self.template.markup(text)
            tokens += own
            offsets.append(_counting(time, len(own)))
            time += len(own)
        positions = np.flatnonzero(np.array(tokens) == placeholder)
        return Decoded(tokens, torch.cat(offsets), frames, positions, None, positions[:0])


class MingEncoder(MultimodalEncoder):
    preprocessor_type = MingPreprocessor

    async def chat(self, job: EncoderJob, chat: Chat, voice: str | None) -> None:
        if chat.parameters.use_audio_in_video and any(file.kind == "video" for file in attachments(chat)):
            problem = "this model does not hear a video: send the same file as audio too"
            raise RequestError("sampling_parameters.use_audio_in_video", problem)
        await super().chat(job, chat, voice)


def _counting(first: int, count: int) -> Tensor:
    return torch.arange(first, first + count).float()[:, None].repeat(1, 3)
