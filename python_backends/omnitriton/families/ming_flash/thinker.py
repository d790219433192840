"""The thinker stage. Text, pictures and sound each have a router of their own, over the same experts."""

from typing import Any

import numpy as np

from omnitriton.engine.engine import Engine
from omnitriton.engine.generation import Generation
from omnitriton.engine.model import Model
from omnitriton.families.ming_flash.config import Thinker
from omnitriton.families.ming_flash.template import placeholder_ids
from omnitriton.families.ming_tts.model import BAILING_SPELLINGS
from omnitriton.layers.decoder import DecoderVariant
from omnitriton.layers.weights import Weights
from omnitriton.protocol.messages import Prompt
from omnitriton.protocol.parameters import Sampling
from omnitriton.stages.thinker.worker import ThinkerJob, ThinkerWorker, language_model
from omnitriton.stages.worker import Job, Port

VARIANT = DecoderVariant(
    joined_qkv=True, shared_expert=True, shared_gate=False, routers=("gate", "image_gate", "audio_gate")
)
ROUTER_OF = {"image": 1, "video": 1, "audio": 2}


def thinker_model(weights: Weights, config: Thinker) -> Model:
    own = weights.spelt(BAILING_SPELLINGS) / "model"
    model = language_model(own, config.decoder, VARIANT, {config.eos_token_id}, config.vocab_size)
    model.injection_depth = 1
    model.has_routers = True
    return model


class MingThinker(ThinkerWorker):
    def __init__(self, engine: Engine, tokenizer: Any, defaults: Sampling) -> None:
        super().__init__(engine, tokenizer, defaults)
        self._routers = np.zeros(len(engine.model.table), np.int32)  # by token
        for kind, token in placeholder_ids(tokenizer).items():
            self._routers[token] = ROUTER_OF[kind]

    def new_job(self, port: Port, prompt: Prompt) -> Job:
        return _Job(self, port, prompt, self._routers[prompt.tokens])


class _Job(ThinkerJob):
    def __init__(self, worker: MingThinker, port: Port, prompt: Prompt, routers: np.ndarray) -> None:
        self._routers = routers
        super().__init__(worker, port, prompt)

    def start(self, generation: Generation, urgent: bool = False) -> None:
        """The text within a file's run keeps its tokens. Its vectors are zeros."""
        generation.routers = self._routers
        for at in np.flatnonzero(self._routers == 0):
            generation.rows[at] = (self._prompt.tokens[at],)
        super().start(generation, urgent)
