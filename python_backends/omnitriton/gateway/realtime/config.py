"""A session's settings, in OpenAI's form."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_serializer

from omnitriton.gateway import tools
from omnitriton.gateway.errors import bad
from omnitriton.gateway.serialization import Fields, Voice, merged, parse
from omnitriton.gateway.tools import Tool, ToolChoice
from omnitriton.gateway.transcripts import Hints

Milliseconds = Annotated[int, Field(ge=0, le=10_000)]
PAUSES = {"low": 1200, "medium": 500, "auto": 500, "high": 300}  # what each `eagerness` waits, in milliseconds
BETA_FORMATS = {"pcm16": "audio/pcm", "g711_ulaw": "audio/pcmu", "g711_alaw": "audio/pcma"}


class Format(Fields):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"

    neutral = {"rate": (24_000,)}

    @property
    def law(self) -> str | None:
        """G.711's, by libsndfile's name."""
        return {"audio/pcmu": "ULAW", "audio/pcma": "ALAW"}.get(self.type)

    @property
    def rate(self) -> int:
        return 8000 if self.law else 24_000


class Detection(Fields):
    """Both types listen for a pause. Neither reads the words."""

    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: Annotated[float, Field(gt=0, le=1)] = 0.5
    prefix_padding_ms: Milliseconds = 300
    silence_duration_ms: Milliseconds = 500
    eagerness: Literal["low", "medium", "high", "auto"] | None = None
    create_response: bool = True
    interrupt_response: bool = True
    idle_timeout_ms: Annotated[int, Field(ge=1000, le=3_600_000)] | None = None

    @property
    def pause_ms(self) -> int:
        return PAUSES[self.eagerness or "auto"] if self.type == "semantic_vad" else self.silence_duration_ms


class Transcription(Hints):
    model: str | None = None

    passed_over = {"delay"}

    @model_serializer
    def _given_only(self) -> dict[str, Any]:
        """Pipecat stops at a key that it does not know, such as `languages`."""
        return {name: value for name, value in self if value}


class Input(Fields):
    format: Format = Format()
    transcription: Transcription | None = None
    turn_detection: Detection | None = None

    passed_over = {"noise_reduction"}


class Output(Fields):
    format: Format = Format()
    voice: Voice | None = None
    speed: Annotated[float, Field(ge=0.25, le=4)] = 1.0


class Audio(Fields):
    input: Input = Input()
    output: Output = Output()


class Config(Fields):
    """A session's settings, or one response's. It is replaced and never changed, on the gateway's event loop."""

    type: Literal["realtime"] = "realtime"
    instructions: str = ""
    output_modalities: Annotated[list[Literal["text", "audio"]], Field(min_length=1)] = ["audio"]
    audio: Audio = Audio(input=Input(turn_detection=Detection()))
    tools: list[Tool] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: float | None = None
    sampling_parameters: dict[str, Any] = {}

    passed_over = {"id", "object", "model", "expires_at", "tracing", "truncation", "reasoning"}
    neutral = {"max_output_tokens": ("inf",), "include": ([],)}

    def updated(self, changes: dict[str, Any]) -> "Config":
        """A key that is left out stays as it is, and a null turns its setting off."""
        return parse(Config, _overlaid(self.model_dump(), changes))

    @property
    def speaks(self) -> bool:
        return "audio" in self.output_modalities

    def shown(self) -> dict[str, Any]:
        shown = self.model_dump(exclude={"temperature", "sampling_parameters"})
        return _with_rates(shown) | {"max_output_tokens": self.max_output_tokens or "inf"}

    def sampling(self) -> dict[str, Any]:
        return merged(self.sampling_parameters, {"max_tokens": self.max_output_tokens, "temperature": self.temperature})

    def options(self) -> dict[str, Any]:
        """The SDK's keywords for a reply."""
        return tools.options([tool.for_chat() for tool in self.tools], self.tool_choice, self.parallel_tool_calls) | {
            "voice": self.audio.output.voice if self.speaks else None,
            "modalities": ["text", "audio"] if self.speaks else ["text"],
            "speed": self.audio.output.speed,
            "sampling_parameters": self.sampling(),
        }


class CaptionAudio(Fields):
    input: Input = Input(transcription=Transcription(), turn_detection=Detection())


class CaptionConfig(Fields):
    """A transcription session's settings. Like `Config`, it is replaced and never changed."""

    type: Literal["transcription"] = "transcription"
    audio: CaptionAudio = CaptionAudio()

    passed_over = {"id", "object", "model", "expires_at"}
    neutral = {"include": ([],)}

    def updated(self, changes: dict[str, Any]) -> "CaptionConfig":
        config = parse(CaptionConfig, _overlaid(self.model_dump(), changes))
        if (detection := config.audio.input.turn_detection) and detection.idle_timeout_ms:
            raise bad("audio.input.turn_detection.idle_timeout_ms", "a transcription session never responds")
        return config

    def shown(self) -> dict[str, Any]:
        return _with_rates(self.model_dump()) | {"object": "realtime.transcription_session"}

    def shown_as_beta(self) -> dict[str, Any]:
        settings = self.audio.input.model_dump()
        names = {kind: name for name, kind in BETA_FORMATS.items()}
        return {
            "object": "realtime.transcription_session",
            "input_audio_format": names[self.audio.input.format.type],
            "input_audio_transcription": settings["transcription"],
            "turn_detection": settings["turn_detection"],
            "client_secret": {"value": "", "expires_at": 0},  # the beta's type demands one, but not a usable one
        }


def from_beta(changes: dict[str, Any]) -> dict[str, Any]:
    """A `transcription_session.update`'s settings, as a `session.update` gives them."""
    rest = {key: value for key, value in changes.items() if key not in ("modalities", "client_secret")}
    own = [key for key in rest if key.startswith("input_audio_") or key == "turn_detection"]
    settings = {key.removeprefix("input_audio_"): rest.pop(key) for key in own}
    if name := settings.get("format"):
        if str(name) not in BETA_FORMATS:
            raise bad("input_audio_format", f"expected one of {', '.join(BETA_FORMATS)}")
        settings["format"] = {"type": BETA_FORMATS[name]}
    return rest | {"audio": {"input": settings}}


def _with_rates(shown: dict[str, Any]) -> dict[str, Any]:
    for side in shown["audio"].values():
        side["format"] |= {"rate": 24_000} if side["format"]["type"] == "audio/pcm" else {}
    return shown


def _overlaid(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _overlaid(old.get(key), value) for key, value in new.items()}
