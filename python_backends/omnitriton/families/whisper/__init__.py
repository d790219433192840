"""Whisper. Served alone it transcribes and translates, and in the cascade it hears for a chat model."""

from omnitriton.families.base import Family, Refusal, stages_in
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.messages import Capabilities
from omnitriton.protocol.settings import Settings
from omnitriton.stages.worker import Worker


class Whisper(Family):
    model_types = ("whisper",)
    stages = stages_in("omnitriton.families.whisper.asr", "encoder")

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        self.capabilities = Capabilities(
            family="whisper",
            model=settings.model,
            fronts=["transcribe"],
            inputs=["audio"],
            outputs=["text"],
            voices=[],
            transcriber=settings.model,
        )

    def refusal(self, stage: str) -> Worker:
        return Refusal(only_transcribes(self.checkpoint))


def only_transcribes(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.name} only transcribes: call transcribe, or make it the transcriber of a chat model"
