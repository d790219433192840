"""The cascade: Whisper for ASR, a chat model on our engine, and Piper or any speech family for TTS."""

from typing import ClassVar

from msgspec.structs import replace

from omnitriton.families.base import Family, stages_in
from omnitriton.families.piper import Piper
from omnitriton.families.whisper.files import transcriber_checkpoint
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.memory_plan import MemoryPlan, NeedOn
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.settings import Settings
from omnitriton.stages.worker import Worker


class Cascade(Family):
    """The checkpoint is the chat model. `--load-format dummy` does not apply to Piper."""

    takes_adapter = True
    model_types: ClassVar[tuple[str, ...]] = (
        "llama",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "mistral",
        "gemma3_text",
        "gemma3",
        "phi3",
    )
    inputs: ClassVar[tuple[str, ...]] = ("text", "audio")
    stages = stages_in("omnitriton.families.cascade.asr", "encoder") | stages_in(
        "omnitriton.families.cascade.llm", "thinker"
    )

    def __init__(self, settings: Settings, checkpoint: Checkpoint, speaker: Family | None = None) -> None:
        super().__init__(settings, checkpoint)
        if speaker and (isinstance(speaker, Cascade) or "speech_live" not in speaker.capabilities.fronts):
            raise SetupError(f"{speaker.settings.model} is not a speech model")
        if speaker and speaker.capabilities.thinker_reads:
            raise SetupError(f"{speaker.settings.model} speaks only for its own thinker: serve it alone")
        if str(checkpoint.json("config.json", required=False).get("model_type")).startswith("gemma3"):
            self.float16_overflows = ("thinker",)
        self.speaker = speaker or Piper(settings, checkpoint)
        self.capabilities = replace(
            self.speaker.capabilities,
            family="cascade",
            model=settings.model,
            fronts=["chat", "transcribe", "speech", "speech_live"],
            inputs=[*self.inputs],
            outputs=["text", "audio"],
            transcriber=settings.transcriber,
        )

    def download(self) -> None:
        self.download_llm()
        self.speaker.download()
        transcriber_checkpoint(self.settings).weight_files()

    def download_llm(self) -> None:
        super().download()

    def need(self, stage: str) -> NeedOn | None:
        return super().need(stage) if stage in self.stages else self.speaker.need(stage)

    def worker(self, stage: str, plan: MemoryPlan) -> Worker:
        return super().worker(stage, plan) if stage in self.stages else self.speaker.worker(stage, plan)
