"""The cascade's encoder stage: Whisper turns recordings into words, and the chat template does the rest."""

from concurrent.futures import CancelledError
from typing import Any

import numpy as np
import torch
import transformers
from msgspec.structs import replace
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from omnitriton import media
from omnitriton.errors import RequestError
from omnitriton.families.cascade.thinking import chat_tokenizer
from omnitriton.families.cascade.voices import Piper, check_parameters
from omnitriton.families.chat_format import ChatFormat
from omnitriton.families.checkpoint import Checkpoint
from omnitriton.families.encoder import EncoderWorker
from omnitriton.families.family import Family
from omnitriton.families.loading import read_config
from omnitriton.layers.device import Device
from omnitriton.messages import Attachment, Chat, Prompt, Text, Transcription
from omnitriton.worker import Port

RATE, WINDOW = 16_000, 30  # Whisper hears 30 seconds at a time
POSITIONS_A_SECOND = 50


class Whisper:
    def __init__(self, name: str, device: Device) -> None:
        checkpoint = Checkpoint(name)
        checkpoint.weight_files()
        self._processor = transformers.WhisperProcessor.from_pretrained(checkpoint.folder)
        self._model = transformers.WhisperForConditionalGeneration.from_pretrained(
            checkpoint.folder, dtype=device.dtype
        )
        self._model.to(device.place)
        tokens = getattr(self._model.generation_config, "lang_to_id", None) or ()
        self.languages = [token.strip("<|>") for token in tokens]  # none if it knows English alone

    def hear(self, samples: np.ndarray, language: str | None, port: Port | None = None) -> tuple[str, int]:
        """The words, and their number of tokens. It gives up between windows if `port` has closed."""
        if np.abs(samples).max() < media.QUIET:  # Whisper would invent words
            return "", 0

        def check_port(_: Any) -> None:
            if port and port.closed:
                raise CancelledError

        long = len(samples) > WINDOW * RATE
        inputs = self._processor.feature_extractor(
            samples,
            sampling_rate=RATE,
            truncation=False,
            padding="longest" if long else "max_length",
            return_attention_mask=True,
            return_tensors="pt",
        ).to(self._model.device, self._model.dtype)
        options = {"task": "transcribe", "language": language} if self.languages else {}
        tokens = self._model.generate(**inputs, **options, return_timestamps=long, monitor_progress=check_port)[0]
        return self._processor.tokenizer.decode(tokens, skip_special_tokens=True).strip(), len(tokens)


class CascadeEncoder(EncoderWorker):
    """With a Piper voice, a chat is heard in the one language that its reply can be spoken in."""

    def __init__(self, family: Family, piper: Piper | None) -> None:
        device = Device.open(family.settings)
        super().__init__(family, device)
        self._format = ChatFormat(chat_tokenizer(family.checkpoint, read_config(family.checkpoint)))
        self._whisper = Whisper(family.settings.transcriber, device)
        self._piper, self._language = (
            piper,
            piper.language if piper and piper.language in self._whisper.languages else None,
        )
        with torch.inference_mode():
            self._whisper.hear(np.sin(np.arange(RATE, dtype=np.float32) / 10), self._language)

    def chat(self, port: Port, chat: Chat, voice: str | None) -> None:
        if voice and self._piper:
            check_parameters(chat.parameters)
        turns = [replace(turn, parts=[self._words(part, port) for part in turn.parts]) for turn in chat.turns]
        tokens = self._format.prompt(replace(chat, turns=turns))
        port.forward(Prompt(tokens, chat.field, chat.parameters, voice=voice, tools=bool(chat.tools)))
        port.finish()

    def transcribe(self, port: Port, request: Transcription) -> None:
        request.parameters.refuse(
            ("max_tokens", "min_tokens", "ignore_eos", "stop"), "Whisper writes all that it hears"
        )
        language, known = (request.language or "").strip().lower(), self._whisper.languages or ["en"]
        if language and TO_LANGUAGE_CODE.get(language, language) not in known:
            raise RequestError("language", f"expected a language's English name, or one of {', '.join(sorted(known))}")
        samples = media.read_audio(request.audio, RATE)
        words, tokens = self._whisper.hear(samples, language or None, port)
        port.reply(Text(words))
        port.finish(usage=(len(samples) * POSITIONS_A_SECOND // RATE, tokens))

    def _words(self, part: str | Attachment, port: Port) -> str:
        return (
            part if isinstance(part, str) else self._whisper.hear(media.read_audio(part, RATE), self._language, port)[0]
        )
