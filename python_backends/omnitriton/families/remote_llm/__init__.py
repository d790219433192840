"""The cascade around an LLM that is served elsewhere, which `llm_url` names."""

import os

from msgspec.structs import replace

from omnitriton.families.base import Family, StageSpec
from omnitriton.families.cascade import Cascade
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.lazy import lazy
from omnitriton.protocol.settings import Settings

KEY_VARIABLE = "OMNITRITON_LLM_API_KEY"  # not a setting, since Triton shows those to every client


class RemoteCascade(Cascade):
    """Its thinker holds no weights. The checkpoint is the tokenizer's, and only an LLM in Triton has one."""

    stages = {
        "encoder": StageSpec(
            lazy("omnitriton.families.remote_llm.encoder:RemoteEncoder"), Cascade.stages["encoder"].need
        ),
        "thinker": StageSpec(lazy("omnitriton.families.remote_llm.thinker:thinker")),
    }

    def __init__(self, settings: Settings, speaker: Family | None) -> None:
        checkpoint = Checkpoint(settings.llm_tokenizer or ".")  # a folder, so that nothing is fetched
        super().__init__(settings, checkpoint, speaker)
        sees = not settings.llm_in_triton or "vision_config" in checkpoint.json("config.json", required=False)
        inputs = self.capabilities.inputs + ["image"] * sees
        self.capabilities = replace(self.capabilities, model=settings.llm_model or "", inputs=inputs)

    def download_llm(self) -> None:
        api_key()  # a launcher fails early


def api_key() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise SetupError(f"{KEY_VARIABLE} holds a character that cannot be sent in a header")
    return key
