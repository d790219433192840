"""A request's `sampling_parameters`. A key left out, or null, means the loaded model's default."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from omnitriton.errors import RequestError

LARGEST = 2**31 - 1
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, Meta(ge=1, le=LARGEST)]
Guidance = Annotated[float, Meta(ge=0, le=100)]
Speed = Annotated[float, Meta(ge=0.25, le=4)]
StopText = Annotated[str, Meta(min_length=1, max_length=256)]


class Sampling(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """How one autoregressive model draws its tokens, and how many."""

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
    modalities: Annotated[list[Literal["text", "audio"]], Meta(min_length=1)] | None = None
    use_audio_in_video: bool = False
    stop: StopText | Annotated[list[StopText], Meta(max_length=64)] | None = None
    speed: Speed = 1.0
    talker: Sampling = Sampling()
    predictor: Sampling = Sampling()

    @property
    def stop_texts(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


class DrawParameters(Sampling, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """For `image` and `video`. The inherited keys are the autoregressive stage's."""

    seed: Seed = 0
    width: Count | None = None
    height: Count | None = None
    n: Annotated[int, Meta(ge=1, le=10)] = 1
    num_inference_steps: Count | None = None
    guidance_scale: Guidance | None = None
    true_cfg_scale: Guidance | None = None
    negative_prompt: str | None = None
    strength: Annotated[float, Meta(gt=0, le=1)] | None = None
    lora: str | None = None
    lora_scale: Annotated[float, Meta(ge=-10, le=10)] | None = None
    num_frames: Count | None = None
    seconds: Annotated[float, Meta(gt=0, le=3600)] | None = None
    fps: Annotated[int, Meta(ge=1, le=120)] | None = None
    lossless: bool = False
    bot_task: Literal["image", "recaption", "think", "think_recaption"] | None = None  # what is written before drawing
