"""A session's settings, in OpenAI's form."""

from typing import Annotated, Any, Literal

from pydantic import Field

from omnitriton.gateway.framing import Fields, Voice, merged, parse

Milliseconds = Annotated[int, Field(ge=0, le=10_000)]
PAUSES = {"low": 1200, "medium": 500, "auto": 500, "high": 300}  # what each `eagerness` waits, in milliseconds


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

    @property
    def pause_ms(self) -> int:
        return PAUSES[self.eagerness or "auto"] if self.type == "semantic_vad" else self.silence_duration_ms


class Transcription(Fields):
    model: str | None = None
    language: str | None = None

    passed_over = {"prompt", "keywords", "delay"}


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


class Tool(Fields):
    type: Literal["function"] = "function"
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None

    passed_over = {"strict"}


class Config(Fields):
    type: Literal["realtime"] = "realtime"
    instructions: str = ""
    output_modalities: Annotated[list[Literal["text", "audio"]], Field(min_length=1)] = ["audio"]
    audio: Audio = Audio(input=Input(turn_detection=Detection()))
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: float | None = None
    sampling_parameters: dict[str, Any] = {}

    passed_over = {"id", "object", "model", "expires_at", "tracing", "truncation", "reasoning"}
    neutral = {"max_output_tokens": ("inf",), "include": ([],), "parallel_tool_calls": (True,)}

    def updated(self, changes: dict[str, Any]) -> "Config":
        """A key that is left out stays as it is, and a null turns its setting off."""
        return parse(Config, _overlaid(self.model_dump(), changes))

    @property
    def speaks(self) -> bool:
        return "audio" in self.output_modalities

    def shown(self) -> dict[str, Any]:
        shown = self.model_dump(exclude={"temperature", "sampling_parameters"})
        for side in shown["audio"].values():
            side["format"] |= {"rate": 24_000} if side["format"]["type"] == "audio/pcm" else {}
        return shown | {"max_output_tokens": self.max_output_tokens or "inf"}

    def options(self) -> dict[str, Any]:
        """The SDK's keywords for a reply."""
        tools = [
            {"type": "function", "function": tool.pick("name", "description", "parameters")} for tool in self.tools
        ]
        sampling = {"max_tokens": self.max_output_tokens, "temperature": self.temperature}
        return {
            "voice": self.audio.output.voice if self.speaks else None,
            "tools": tools if self.tool_choice == "auto" else None,
            "modalities": ["text", "audio"] if self.speaks else ["text"],
            "speed": self.audio.output.speed,
            "sampling_parameters": merged(self.sampling_parameters, sampling),
        }


def _overlaid(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _overlaid(old.get(key), value) for key, value in new.items()}
