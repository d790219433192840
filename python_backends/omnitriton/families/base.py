"""What a family declares: the checkpoints that it serves, what it can do, and the stages that it fills."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

from omnitriton.loading.adapter import WEIGHTS, Adapter
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.memory import MemoryNeed
from omnitriton.loading.memory_plan import MemoryPlan, NeedOn
from omnitriton.protocol.errors import RequestError, SetupError, serves
from omnitriton.protocol.lazy import lazy
from omnitriton.protocol.messages import Capabilities, Speech
from omnitriton.protocol.settings import Settings
from omnitriton.protocol.topology import SETTING_OF
from omnitriton.stages.context import StageContext
from omnitriton.stages.talker.voices import Preset, VoiceResolver
from omnitriton.stages.worker import Worker

SPEECH_INPUTS = ("instructions", "language", "ref_audio", "ref_text", "speaker_embedding")
REFUSALS = {
    "encoder": "only speaks: call speech, or serve a chat model before it",
    "thinker": "writes no text",
    "talker": "cannot speak",
    "code2wav": "cannot speak",
}
CHAT_AND_IMAGE_STAGES = ("encoder", "thinker", "ar", "dit", "vae")
UNSHARED_SETTINGS = {
    "model": ("quantization", "tensor_parallel_size", "enable_expert_parallel"),
    "image_model": (
        *("loras", "vae_use_tiling", "enable_cpu_offload", "dit_quantization", "cache_backend", "enable_kv_hand_over"),
        *("tensor_parallel_size", "enable_expert_parallel", "cfg_parallel_size", "ulysses_degree"),
    ),
}


class StageSpec(NamedTuple):
    """How a family fills one stage."""

    build: Callable[[StageContext], Worker]  # called only in that stage's process
    need: Callable[[Any, Any], MemoryNeed] | None = None  # from the family and a device, before anything is loaded


def stages_in(module: str, *stages: str) -> dict[str, StageSpec]:
    """For a module that has, say, `talker(context)` and `talker_need(family, device)`."""
    return {stage: StageSpec(lazy(f"{module}:{stage}"), lazy(f"{module}:{stage}_need")) for stage in stages}


class Family:
    """One checkpoint, which may fill both speech and diffusion stages. The others refuse every stream.

    Every stage's process makes it, and so do the launcher and the memory plan. So it reads configs, and no weights.
    It owns no thread, and a stage's engine and side threads only read it.
    """

    model_types: ClassVar[tuple[str, ...]] = ()
    stages: Mapping[str, StageSpec] = {"talker": StageSpec(lambda context: context.family.talker())}
    split_stages: ClassVar[tuple[str, ...]] = ()  # that --tensor-parallel-size splits, if not only the first
    numbered_stages: ClassVar[tuple[str, ...]] = ()  # in a deploy file, if they are not those of its longest chain
    presets: Mapping[str, Preset] = {}  # what is known of its voices, for OpenAI's names to find their like
    system_prompt = ""  # for a spoken chat that has none
    takes_adapter: ClassVar[bool] = False
    float16_overflows: tuple[str, ...] = ()  # the stages whose trained activations pass 65,504
    adapter: Adapter | None = None  # which the registry gives it
    capabilities: Capabilities

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.description().get("model_type") in cls.model_types

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        self.settings = settings
        self.checkpoint = checkpoint

    @cached_property
    def voices(self) -> VoiceResolver:
        return VoiceResolver(self.capabilities, self.settings, self.presets)

    @property
    def spoken_system_prompt(self) -> str:
        given = self.settings.spoken_system_prompt
        return {"auto": self.system_prompt, "none": ""}.get(given, given)

    def download(self) -> None:
        """Fetches whatever the stages will read, so that a launcher can show progress and fail early."""
        self.checkpoint.weight_files()
        if self.adapter:
            self.adapter.checkpoint.files(WEIGHTS)

    def check_speech(self, speech: Speech) -> None:
        for name in SPEECH_INPUTS:
            if getattr(speech, name) and name not in self.capabilities.speech_inputs:
                raise RequestError(name, f"this {self.capabilities.family} checkpoint does not take that input")

    def talker(self) -> Worker:
        """A family that has only a talker may override this, and leave `stages` alone."""
        return self.refusal("talker")

    def refusal(self, stage: str) -> Worker:
        lack = REFUSALS.get(stage, f"has no {stage} stage")
        instead = "" if stage == "encoder" else serves(self.capabilities.fronts)
        return Refusal(f"{self.checkpoint.name} {lack}{instead}")

    def need(self, stage: str) -> NeedOn | None:
        spec = self.stages.get(stage)
        return partial(spec.need, self) if spec and spec.need else None

    def worker(self, stage: str, plan: MemoryPlan) -> Worker:
        if stage not in self.stages:
            return self.refusal(stage)
        context = StageContext(self, self.settings, self.checkpoint, plan, plan.reserve(stage), self.adapter)
        worker = self.stages[stage].build(context)
        plan.enforce(stage)
        return worker


def refuse_settings(settings: Settings, keys: Iterable[str], model: str) -> None:
    for key in keys:
        if getattr(settings, key) != getattr(Settings(), key):
            raise SetupError(f"{key}: {model} does not have that; devices can put its stages on several cards")


class ChatAndImageFamily(Family):
    """One checkpoint chats about pictures and makes them, from weights that its stages share, whole and unquantised."""

    title: ClassVar[str]
    numbered_stages = ("thinker", "dit")

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        for stage in self.stages:
            own = settings.of(stage)
            setting = SETTING_OF[stage]
            if getattr(own, setting) == checkpoint.name:  # and not another checkpoint, that is served beside it
                refuse_settings(own, UNSHARED_SETTINGS[setting], self.title)
        media = ["text", "image"]
        self.capabilities = Capabilities(self.model_types[0], checkpoint.name, ["chat", "image"], media, media, [])


class Refusal(Worker):
    def __init__(self, reason: str) -> None:
        self._reason = reason

    def refusal(self) -> RequestError:
        return RequestError("model", self._reason)
