"""The prompts of talkers that read a whole passage before they speak it."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Generic, NamedTuple, Protocol

from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Speech
from omnitriton.protocol.settings import Settings
from omnitriton.stages.autoregressive import check_fits
from omnitriton.stages.talker.prompt import Codes, PromptBuilder, TalkerPrompt
from omnitriton.stages.talker.reference_audio import PADDED_SECONDS, E, ReferenceAudio, SerialClipEncoder
from omnitriton.stages.talker.speaker import named_voice
from omnitriton.stages.talker.text_source import SegmentedText
from omnitriton.stages.talker.voices import VoiceResolver
from omnitriton.stages.worker import Port
from omnitriton.text.chat_template import ChatTemplate
from omnitriton.text.front_end import TextRules
from omnitriton.text.segmenter import weight

SHORTEST_EXAMPLE = 40  # letters: a heading alone is too little to know a voice by
LONGEST_INPUT = 1024  # tokens of a transcript or of instructions


class Example(NamedTuple):
    """Speech whose voice the talker is to keep."""

    text: str
    codes: Codes


NO_EXAMPLE = Example("", [])


class PassagePromptBuilder(PromptBuilder):
    """Owns one stream's example. A side thread may make it, and the engine thread uses it.

    Where nothing fixes the voice, it `drifts`: each passage would get one of its own. So the first become the example.
    """

    def __init__(self, example: Example, drifts: bool) -> None:
        self.example = example
        self._drifts = drifts
        self._latest = ""

    def open_passage(self, text: str) -> TalkerPrompt:
        self._latest = text
        return self.prompt(text)

    def prompt(self, text: str) -> TalkerPrompt:
        raise NotImplementedError

    def remember(self, tokens: list[int], codes: Codes) -> None:
        if self._drifts and weight(self.example.text) < SHORTEST_EXAMPLE:
            self.example = Example(f"{self.example.text}{self._latest} ", self.example.codes + codes)


class SpeechFamily(Protocol):
    settings: Settings

    @property
    def voices(self) -> VoiceResolver: ...

    def check_speech(self, speech: Speech) -> None: ...


class PassagePrompts(Generic[E]):
    """Checks a request, and works out who is to speak. It owns the text rules, and any reference clips' threads.

    The talker's engine thread calls it, but one of those threads calls `prompt_builder` where there is a clip.
    """

    needs_transcript = False  # of a clip

    def __init__(self, family: SpeechFamily, tokenizer: ChatTemplate, marks: Collection[str] = ()) -> None:
        self.tokenizer = tokenizer
        self._family = family
        self._rules = TextRules(family.settings.pronunciations, reads_numbers=True, marks=marks)
        self._clips: ReferenceAudio[E] | None = None

    def clone_with(self, encoder: SerialClipEncoder[E]) -> None:
        silence = self._family.settings.ref_audio_silence
        self._clips = ReferenceAudio(encoder, self._family.voices.store, encoder.device, silence, encoder.sample_rate)
        for seconds in reversed(PADDED_SECONDS) if encoder.device.is_cuda else ():
            self._clips.warm_up(seconds - 0.5)

    def prompt_builder(self, speech: Speech, voice: str, clip: E | None, transcript: str) -> PassagePromptBuilder:
        raise NotImplementedError

    def language(self, speech: Speech) -> str | None:
        """Its code, if the family takes one."""
        return None

    def text_source(self, speech: Speech) -> SegmentedText:
        """Live text is spoken a sentence at a time."""
        self._family.check_speech(speech)
        return SegmentedText(speech, self.tokenizer, self._rules, low_latency=True, language=self.language(speech))

    def prepare(self, port: Port, speech: Speech, then: Callable[[PassagePromptBuilder], None]) -> None:
        """`then` is called on the engine thread: at once, or when the request's clip has been encoded."""
        voice, from_clip = named_voice(speech, self._family.voices, self.language(speech))
        self._check_length("instructions", speech.instructions or "")
        if from_clip and self._clips:
            self._clips.submit(port, speech, voice, partial(self._clone, port, speech, voice, then))
        else:
            then(self.prompt_builder(speech, voice, None, ""))

    def counters(self) -> dict[str, int]:
        return {"clips_encoded": self._clips.encoded} if self._clips else {}

    def _clone(
        self,
        port: Port,
        speech: Speech,
        voice: str,
        then: Callable[[PassagePromptBuilder], None],
        clip: E,
        transcript: str,
    ) -> None:
        if self.needs_transcript and not transcript.strip():
            remedy = f"add the voice {voice!r} again with one" if voice else "send it too"
            raise RequestError("ref_text", f"this model clones only from a clip with its transcript: {remedy}")
        self._check_length("ref_text", transcript)
        port.defer(partial(then, self.prompt_builder(speech, voice, clip, transcript)))

    def _check_length(self, field: str, text: str) -> None:
        check_fits(field, len(self.tokenizer.plain(text[:100_000])), LONGEST_INPUT)
