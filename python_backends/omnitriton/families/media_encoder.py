"""The encoder stage of thinkers that hear and see: the chat template, with its placeholders grown into vectors."""

import hashlib
from itertools import takewhile

import numpy as np
import torch
from PIL import Image

from omnitriton import media
from omnitriton.errors import RequestError
from omnitriton.families.arrays import to_array
from omnitriton.families.chat_format import ChatFormat
from omnitriton.families.encoder import EncoderWorker, attachments
from omnitriton.families.family import Family
from omnitriton.families.generating import check_fits
from omnitriton.families.towers import RATE, Piece, Towers
from omnitriton.messages import Attachment, Chat, Media, Prompt, Transcription, Turn
from omnitriton.parameters import Parameters
from omnitriton.worker import Port


class MediaEncoder(EncoderWorker):
    def __init__(self, family: Family, towers: Towers) -> None:
        super().__init__(family, towers.device)
        self._towers, thinker, processor = towers, towers.config, towers.processor
        self._format = ChatFormat(processor.tokenizer, processor.chat_template)
        self._placeholders = {thinker.audio_token_id, thinker.image_token_id, thinker.video_token_id}
        self._sound_marks = self._format.markup(processor.audio_bos_token + processor.audio_eos_token)
        self._context = min(thinker.text_config.max_position_embeddings, family.settings.max_model_len)
        self._slow_lane.submit(self._warm_up).result()

    def transcribe(self, port: Port, request: Transcription) -> None:
        task = f"Transcribe the {request.language + ' ' if request.language else ''}audio into text."
        self.chat(port, Chat([Turn("user", [request.audio, task])], "audio", request.parameters), None)

    def chat(self, port: Port, chat: Chat, voice: str | None) -> None:
        files, written = attachments(chat), self._format.prompt(chat)
        if sum(token in self._placeholders for token in written) != len(files):
            raise RequestError(chat.field, "the model's chat template did not give each file a place")
        tokens: list[int] = []
        placed: list[tuple[int, Attachment, Piece]] = []
        for token in written:
            if token not in self._placeholders:
                tokens.append(token)
                continue
            file = files[len(placed)]
            piece = self._measure(file, chat.parameters.use_audio_in_video)
            before, after = (self._sound_marks[:1], self._sound_marks[1:]) if _is_mixed(piece) else ([], [])
            placed.append((len(tokens) + len(before), file, piece))
            tokens += before + piece.tokens + after
            check_fits(file.field, len(tokens), self._context)
        check_fits(chat.field, len(tokens), self._context)
        digest, runs = hashlib.blake2b(digest_size=7), []
        for start, file, piece in placed:
            if port.closed:
                return
            digest.update(np.array(tokens[: start + len(piece.tokens)]).tobytes() + file.data)
            runs.append(self._encode(start, int.from_bytes(digest.digest(), "big"), piece))
        port.forward(Prompt(tokens, chat.field, chat.parameters, runs, voice, bool(chat.tools)))
        port.finish()

    def _measure(self, file: Attachment, with_sound: bool) -> Piece:
        if file.kind == "audio":
            return self._towers.sound(media.read_audio(file, RATE))
        content = media.read_image(file) if file.kind == "image" else media.read_video(file)
        try:
            piece = self._towers.video(content) if isinstance(content, media.Video) else self._towers.picture(content)
        except ValueError as error:  # such as a shape too thin to cut into patches
            raise RequestError(file.field, str(error)) from None
        if file.kind == "video" and with_sound and len(samples := media.read_soundtrack(file, RATE)):
            return self._towers.interleave(piece, self._towers.sound(samples))
        return piece

    def _encode(self, start: int, mark: int, piece: Piece) -> Media:
        # After a video with sound, transformers counts on from whichever of the two ends last, and ignores the other.
        tail = sum(1 for _ in takewhile(lambda token: token == piece.tokens[-1], reversed(piece.tokens)))
        extent, mixed = float(piece.offsets[-tail:].max()) + 1, _is_mixed(piece)
        arrays = to_array(piece.encode()), to_array(piece.offsets)
        return Media(start, mark, *arrays, extent, mixed, mixed and self._towers.pairs_markers)

    def _warm_up(self) -> None:
        with torch.inference_mode():
            self._towers.sound(np.zeros(2 * RATE, np.float32)).encode()
            self._towers.picture(Image.new("RGB", (256, 256))).encode()
        self._format.prompt(Chat([Turn("user", ["Hello"])], "", Parameters()))


def _is_mixed(piece: Piece) -> bool:
    return len(set(piece.tokens)) > 1
