"""Qwen3-TTS's talker stage: it checks a request, and works out who is to speak."""

from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from omnitriton.engine.engine import Engine
from omnitriton.errors import RequestError
from omnitriton.families.chat_format import ChatFormat
from omnitriton.families.clips import ClipLane, named_voice, read_embedding
from omnitriton.families.generating import check_fits
from omnitriton.families.qwen3_tts import Qwen3TTS
from omnitriton.families.qwen3_tts.casting import Example, Role, TTSCasting
from omnitriton.families.script import WrittenScript
from omnitriton.families.talker import Manner, TalkerWorker, Utterance
from omnitriton.families.talker_model import TalkerModel
from omnitriton.messages import Open, Speech
from omnitriton.parameters import Sampling
from omnitriton.worker import Job, Port

if TYPE_CHECKING:
    from omnitriton.families.qwen3_tts.cloning import Cloner, Reference

LANGUAGE_CODES = {"zh": "chinese", "en": "english", "de": "german", "it": "italian", "pt": "portuguese"}
LANGUAGE_CODES |= {"es": "spanish", "ja": "japanese", "ko": "korean", "fr": "french", "ru": "russian"}


def read_manner(family: Qwen3TTS) -> Manner:
    given = family.checkpoint.json("generation_config.json", required=False)

    def sampling(prefix: str, switch: str, penalty: float) -> Sampling:
        temperature = given.get(f"{prefix}temperature", 0.9) if given.get(switch, True) else 0
        top_k, top_p = given.get(f"{prefix}top_k", 50), given.get(f"{prefix}top_p")
        return Sampling(temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=penalty)

    talker = sampling("", "do_sample", given.get("repetition_penalty", 1.05))
    predictor = sampling("subtalker_", "subtalker_dosample", 1)
    return Manner(talker, predictor, family.config.tts_eos_token_id, family.config.tts_pad_token_id, fewest_frames=2)


class TTSTalker(TalkerWorker[TalkerModel]):
    def __init__(
        self, family: Qwen3TTS, engine: Engine, model: TalkerModel, text: ChatFormat, cloner: "Cloner | None"
    ) -> None:
        super().__init__(engine, model, read_manner(family))
        self._family, self._talker, self._format = family, family.config.talker_config, text
        self._padding, self._assistant = model.words[self.manner.padding].cpu(), text.markup("<|im_start|>assistant\n")
        self._clips = ClipLane(cloner, family.voices.store, model.device) if cloner else None

    def open(self, port: Port, opening: Open) -> Job:
        if not isinstance(opening, Speech):
            raise self.refusal()
        self._family.check_speech(opening)
        voice, from_clip = named_voice(opening, self._family.voices)
        role = Role(
            self._header(opening.instructions),
            self._language(opening.language, voice),
            self._talker.speakers.get(voice),
        )
        # An example's frames each need a token of text before the talker can start, or else the passage's end.
        script = WrittenScript(opening, self._format, brisk=from_clip)
        utterance = Utterance(self, port, script, opening.parameters, "text_input")
        if from_clip and self._clips:
            self._clips.cast(utterance, opening, voice, partial(self._clone, opening, role))
        else:
            if opening.speaker_embedding:
                embedding = read_embedding(opening.speaker_embedding, len(self._padding))
                role = role._replace(speaker=self._speaker_input(embedding))
            utterance.cast(self._casting(opening, role))
        return utterance

    def counters(self) -> dict[str, int]:
        return super().counters() | ({"clips_encoded": self._clips.encoded} if self._clips else {})

    def _casting(self, speech: Speech, role: Role) -> TTSCasting:
        return TTSCasting(self.model, self._family.config, role, streaming=speech.live or self._clips is not None)

    def _clone(self, speech: Speech, role: Role, reference: "Reference", transcript: str) -> TTSCasting:
        example = Example(self._tokens("ref_text", transcript), reference.codes) if transcript else None
        return self._casting(speech, role._replace(speaker=self._speaker_input(reference.embedding), example=example))

    def _tokens(self, field: str, text: str) -> list[int]:
        check_fits(field, len(tokens := self._format.plain(text[:100_000])), self.engine.context // 2)
        return tokens

    def _header(self, instructions: str | None) -> list[int]:
        if not instructions:
            return self._assistant
        self._tokens("instructions", instructions)
        return (
            self._format.markup(f"<|im_start|>user\n{self._format.defuse(instructions)}<|im_end|>\n") + self._assistant
        )

    def _language(self, asked: str | None, voice: str) -> int | None:
        language, known = (asked or "auto").strip().lower(), self._family.capabilities.languages
        language = LANGUAGE_CODES.get(language, language)
        if language not in known:
            raise RequestError("language", f"there is no language {language[:80]!r}; choose from {', '.join(known)}")
        dialect = (self._talker.spk_is_dialect or {}).get(voice)
        spoken = dialect if isinstance(dialect, str) and language in ("auto", "chinese") else language
        return (self._talker.codec_language_id or {}).get(spoken)

    def _speaker_input(self, embedding: Tensor) -> Tensor:
        return self._padding + embedding.to(self._padding.dtype)
