"""Qwen3-TTS's talker stage: it checks a request, and works out who is to speak."""

from functools import partial

import torch
from torch import Tensor

from omnitriton.engine.engine import Engine
from omnitriton.families.qwen3_tts import Qwen3TTS
from omnitriton.families.qwen3_tts.prompt import Example, Role, TTSPromptBuilder
from omnitriton.families.qwen3_tts.reference_audio import Reference, ReferenceEncoder
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Open, Speech
from omnitriton.protocol.parameters import Sampling
from omnitriton.stages.autoregressive import check_fits
from omnitriton.stages.talker.model import TalkerModel
from omnitriton.stages.talker.reference_audio import ReferenceAudio
from omnitriton.stages.talker.speaker import named_voice, read_embedding
from omnitriton.stages.talker.text_source import SegmentedText
from omnitriton.stages.talker.worker import TalkerDefaults, TalkerJob, TalkerWorker
from omnitriton.stages.worker import Job, Port
from omnitriton.text.chat_template import ChatTemplate
from omnitriton.text.front_end import TextRules

LANGUAGE_CODES = {"zh": "chinese", "en": "english", "de": "german", "it": "italian", "pt": "portuguese"}
LANGUAGE_CODES |= {"es": "spanish", "ja": "japanese", "ko": "korean", "fr": "french", "ru": "russian"}
CODES_BY_NAME = {name: code for code, name in LANGUAGE_CODES.items()}


def read_defaults(family: Qwen3TTS) -> TalkerDefaults:
    given = family.checkpoint.json("generation_config.json", required=False)

    def sampling(prefix: str, switch: str, penalty: float) -> Sampling:
        temperature = given.get(f"{prefix}temperature", 0.9) if given.get(switch, True) else 0
        top_k = given.get(f"{prefix}top_k", 50)
        top_p = given.get(f"{prefix}top_p")
        return Sampling(temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=penalty)

    talker = sampling("", "do_sample", given.get("repetition_penalty", 1.05))
    predictor = sampling("subtalker_", "subtalker_dosample", 1)
    markers = family.config.tts_eos_token_id, family.config.tts_pad_token_id
    return TalkerDefaults(talker, predictor, *markers, family.capabilities.frame_seconds, fewest_frames=2)


class TTSTalker(TalkerWorker[TalkerModel]):
    """Owns the talker's engine and any reference clips' threads. The engine thread runs all but `_clone`."""

    def __init__(
        self,
        family: Qwen3TTS,
        engine: Engine,
        model: TalkerModel,
        text: ChatTemplate,
        reference_encoder: ReferenceEncoder | None,
    ) -> None:
        super().__init__(engine, model, read_defaults(family))
        self._family = family
        self._talker = family.config.talker_config
        self._format = text
        self._padding = model.words[self.defaults.padding].cpu()
        self._assistant = text.markup("<|im_start|>assistant\n")
        self._rules = TextRules(family.settings.pronunciations, reads_numbers=True)
        silence = family.settings.ref_audio_silence
        self._clips = reference_encoder and ReferenceAudio(
            reference_encoder, family.voices.store, model.device, silence
        )

    def open(self, port: Port, opening: Open) -> Job:
        if not isinstance(opening, Speech):
            raise self.refusal()
        self._family.check_speech(opening)
        language = self._language(opening.language)
        code = CODES_BY_NAME.get(language)
        voice, from_clip = named_voice(opening, self._family.voices, code)
        role = Role(
            self._header(opening.instructions),
            self._language_id(language, voice),
            self._talker.speakers.get(voice),
        )
        # An example's frames each need a token of text before the talker can start, or else the passage's end.
        text_source = SegmentedText(opening, self._format, self._rules, low_latency=from_clip, language=code)
        job = TalkerJob(self, port, text_source, opening.parameters, "text_input")
        if from_clip and self._clips:
            self._clips.submit(port, opening, voice, partial(self._clone, job, opening, role))
        else:
            if opening.speaker_embedding:
                embedding = read_embedding(opening.speaker_embedding, len(self._padding))
                role = role._replace(speaker=self._speaker_input(embedding))
            job.set_prompt_builder(self._prompt_builder(opening, role))
        return job

    def counters(self) -> dict[str, int]:
        return super().counters() | ({"clips_encoded": self._clips.encoded} if self._clips else {})

    def _prompt_builder(self, speech: Speech, role: Role) -> TTSPromptBuilder:
        return TTSPromptBuilder(self.model, self._family.config, role, streaming=speech.live)

    def _clone(self, job: TalkerJob, speech: Speech, role: Role, reference: Reference, transcript: str) -> None:
        """On a side thread of `ReferenceAudio`."""
        speaker = self._speaker_input(torch.from_numpy(reference.embedding))
        example = Example(self._tokens("ref_text", transcript), reference.codes.tolist()) if transcript else None
        prompt_builder = self._prompt_builder(speech, role._replace(speaker=speaker, example=example))
        job.port.defer(partial(job.set_prompt_builder, prompt_builder))

    def _tokens(self, field: str, text: str) -> list[int]:
        tokens = self._format.plain(text[:100_000])
        check_fits(field, len(tokens), self.engine.context // 2)
        return tokens

    def _header(self, instructions: str | None) -> list[int]:
        if not instructions:
            return self._assistant
        self._tokens("instructions", instructions)
        return (
            self._format.markup(f"<|im_start|>user\n{self._format.escape_specials(instructions)}<|im_end|>\n")
            + self._assistant
        )

    def _language(self, asked: str | None) -> str:
        language = (asked or "auto").strip().lower()
        known = self._family.capabilities.languages
        language = LANGUAGE_CODES.get(language, language)
        if language not in known:
            raise RequestError("language", f"there is no language {language[:80]!r}; choose from {', '.join(known)}")
        return language

    def _language_id(self, language: str, voice: str) -> int | None:
        dialect = (self._talker.spk_is_dialect or {}).get(voice)
        spoken = dialect if isinstance(dialect, str) and language in ("auto", "chinese") else language
        return (self._talker.codec_language_id or {}).get(spoken)

    def _speaker_input(self, embedding: Tensor) -> Tensor:
        return self._padding + embedding.to(self._padding.dtype)
