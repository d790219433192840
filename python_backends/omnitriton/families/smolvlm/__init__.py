"""SmolVLM: the cascade, with a chat model that sees pictures."""

from omnitriton.families.base import stages_in
from omnitriton.families.cascade import Cascade


class SmolVlm(Cascade):
    model_types = ("idefics3", "smolvlm")
    inputs = ("text", "audio", "image")
    stages = {**Cascade.stages, **stages_in("omnitriton.families.smolvlm.encoder", "encoder")}
