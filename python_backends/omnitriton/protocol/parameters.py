"""A request's `sampling_parameters`. A key left out, or null, means the loaded model's default."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.topology import SAMPLE_RATE

LARGEST = 2**31 - 1
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, Meta(ge=1, le=LARGEST)]
Guidance = Annotated[float, Meta(ge=0, le=100)]
Detail = Literal["auto", "low", "high"]  # how large a picture or a video the model is shown
Normalize = Literal["auto", "full", "markup", "off"]  # how much of a text is rewritten before it is spoken
Speed = Annotated[float, Meta(ge=0.25, le=4)]
SampleRate = Literal[8000, 16000, 22050, 24000, 32000, 44100, 48000]
StopText = Annotated[str, Meta(min_length=1, max_length=256)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
LogitBias = Annotated[
    dict[Annotated[int, Meta(ge=0, le=LARGEST)], Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=1024)
]
BACKGROUND = "background"  # a parameter of Triton's request, with which it lets other requests go first
MOST_LOGPROBS = 20
LARGEST_SCHEMA = 100_000  # bytes of compact JSON


class PlainText(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag="text"):
    """A `response_format`, as are `JsonObject` and `JsonSchema`."""


class NamedSchema(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class JsonObject(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag="json_object"):
    pass


class JsonSchema(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag="json_schema"):
    json_schema: NamedSchema


class FunctionName(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str


class NamedTool(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag="function"):
    function: FunctionName


class Sampling(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """How one autoregressive model samples its tokens, and how many."""

    max_tokens: Count | None = None
    min_tokens: Annotated[int, Meta(ge=0, le=LARGEST)] | None = None
    ignore_eos: bool | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=LARGEST)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None

    def over(self, defaults: "Sampling") -> "Sampling":
        """These settings with the gaps filled. Asking for top-k or top-p turns a greedy default into sampling."""
        given = {key: getattr(self, key) for key in Sampling.__struct_fields__ if getattr(self, key) is not None}
        if not defaults.temperature and given.keys() & {"top_k", "top_p"}:
            given.setdefault("temperature", 1.0)
        if self.max_tokens is None and (self.min_tokens or 0) > (defaults.max_tokens or LARGEST):
            given["max_tokens"] = self.min_tokens
        return msgspec.structs.replace(defaults, **given)

    def refuse(self, keys: tuple[str, ...], reason: str, scope: str = "") -> None:
        """Fails if one of `keys` is set, since a limit that is silently ignored misleads."""
        for key in keys:
            if getattr(self, key):
                raise RequestError(f"sampling_parameters.{scope}{key}", reason)


class Parameters(Sampling, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The inherited keys are the thinker's."""

    seed: Seed | None = None
    modalities: Annotated[list[Literal["text", "audio", "image"]], Meta(min_length=1)] | None = None
    use_audio_in_video: bool = False
    detail: Detail = "auto"
    stop: StopText | Annotated[list[StopText], Meta(max_length=64)] | None = None
    speed: Speed = 1.0
    sample_rate: SampleRate = SAMPLE_RATE  # of the speech that the caller gets
    normalize: Normalize = "auto"
    trim_silence: bool = True  # before the speech
    buffered: bool = False  # nobody listens as it comes, so each passage is kept until it has ended well
    talker: Sampling = Sampling()
    predictor: Sampling = Sampling()
    # For a chat's reply, as OpenAI has them:
    response_format: PlainText | JsonObject | JsonSchema | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: LogitBias | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=MOST_LOGPROBS)] | None = None
    offered_tools: str | None = None  # no caller's: the front's copy of `tools`, unless the choice is none
    image_parameters: dict[str, Any] | None = None  # `DiffusionParameters`, for a chat whose reply is a picture

    @property
    def wants_image(self) -> bool:
        return "image" in (self.modalities or ())

    @property
    def wants_json(self) -> bool:
        return isinstance(self.response_format, JsonObject | JsonSchema)

    @property
    def requires_call(self) -> bool:
        return self.tool_choice == "required" or isinstance(self.tool_choice, NamedTool)

    def refuse_chat_keys(self, reason: str) -> None:
        """A value that asks for nothing is let through."""
        self.refuse(("response_format",) * self.wants_json + ("tool_choice",) * self.requires_call, reason)
        self.refuse(("presence_penalty", "frequency_penalty", "logit_bias", "logprobs", "top_logprobs"), reason)

    @property
    def trims(self) -> bool:
        """A caller who forces a length gets all of it. Two frames are only the floor that Qwen's makers set."""
        return self.trim_silence and not ((self.talker.min_tokens or 0) > 2 or self.talker.ignore_eos)

    @property
    def stop_texts(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


class TranscriptionParameters(Parameters, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    task: Literal["transcribe", "translate"] = "transcribe"
    timestamps: Literal["segment", "word"] | None = None
    vad_filter: bool = True
    condition_on_previous_text: bool | None = None

    @property
    def for_chat(self) -> Parameters:
        return Parameters(**{key: getattr(self, key) for key in Parameters.__struct_fields__})


class DiffusionParameters(Sampling, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """For `image` and `video`. The inherited keys are the autoregressive stage's."""

    seed: Seed = 0
    width: Count | None = None
    height: Count | None = None
    n: Annotated[int, Meta(ge=1, le=10)] = 1
    num_inference_steps: Count | None = None
    guidance_scale: Guidance | None = None
    guidance_scale_2: Guidance | None = None  # for the second of two DiTs, which takes the steps with little noise
    boundary_ratio: Annotated[float, Meta(ge=0, le=1)] | None = None  # the noise level at which that one takes over
    flow_shift: Annotated[float, Meta(ge=1e-7, le=1000)] | None = None  # less divides by zero in float32
    true_cfg_scale: Guidance | None = None
    negative_prompt: str | None = None
    strength: Annotated[float, Meta(gt=0, le=1)] | None = None
    lora: str | None = None
    lora_scale: Annotated[float, Meta(ge=-10, le=10)] | None = None
    num_frames: Count | None = None
    seconds: Annotated[float, Meta(gt=0, le=3600)] | None = None
    fps: Annotated[int, Meta(ge=1, le=120)] | None = None
    lossless: bool = False
    bot_task: Literal["image", "recaption", "think", "think_recaption"] | None = None  # the text before the image
    image_guidance_scale: Guidance | None = None  # towards the pictures that were sent
    ar_guidance_scale: Guidance | None = None  # of the autoregressive stage's picture tokens
    audio_guidance_scale: Guidance | None = None  # as `guidance_scale`, for a video's sound
    audio_negative_prompt: str | None = None
    voice_guidance_scale: Guidance | None = None  # towards the voices that were sent
