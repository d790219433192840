"""The talker stage of families whose engine reads a whole passage, and then samples its frames."""

from omnitriton.engine.engine import Engine
from omnitriton.engine.model import Model
from omnitriton.protocol.messages import Array, Open, Speech
from omnitriton.protocol.parameters import Parameters, Sampling
from omnitriton.stages.context import StageContext
from omnitriton.stages.playback import Pace
from omnitriton.stages.talker.latent_model import LatentModel
from omnitriton.stages.talker.passage_prompts import PassagePromptBuilder, PassagePrompts
from omnitriton.stages.talker.prompt import NO_TEXT, Codes, PromptBuilder, TalkerPrompt
from omnitriton.stages.talker.worker import M, TalkerDefaults, TalkerJob, TalkerWorker
from omnitriton.stages.worker import Job, Port

CONTEXT = 6144  # holds the longest passage at its frame budget, after an example
USUAL_CONTEXT = 1024  # the cache takes this much for each stream, and leaves the rest of the GPU alone
GREEDY = Sampling(temperature=0)
UNIT_NOISE = Sampling(temperature=1)


class PassageJob(TalkerJob):
    def _prompt(self, prompt_builder: PromptBuilder) -> TalkerPrompt | None:
        assert isinstance(prompt_builder, PassagePromptBuilder)
        if not self._passage.ended:
            return None
        self._passage.unread.clear()
        return prompt_builder.open_passage(self._passage.text)


class PassageTalker(TalkerWorker[M]):
    """Owns the talker's engine. The stage's engine thread runs it."""

    job_type = PassageJob

    def __init__(
        self, context: StageContext, model: M, prompts: PassagePrompts, defaults: TalkerDefaults, longest: int = CONTEXT
    ) -> None:
        super().__init__(_open_engine(context, model, longest), model, defaults)
        self._prompts = prompts
        self._pace = Pace(defaults.frame_seconds)

    def open(self, port: Port, opening: Open) -> Job:
        if not isinstance(opening, Speech):
            raise self.refusal()
        job = self.job_type(self, port, self._prompts.text_source(opening), opening.parameters, "text_input")
        self._prompts.prepare(port, opening, job.set_prompt_builder)
        return job

    def counters(self) -> dict[str, int]:
        return super().counters() | self._prompts.counters()


class FlowHeadTalker(PassageTalker[M]):
    """Its first sampler is greedy unless asked otherwise, and a flow makes the rest of a frame from noise."""

    def __init__(
        self,
        context: StageContext,
        model: M,
        prompts: PassagePrompts,
        fewest_frames: int = 0,
        stop_is_frame: bool = False,
    ) -> None:
        frame_seconds = context.family.capabilities.frame_seconds
        defaults = TalkerDefaults(GREEDY, UNIT_NOISE, NO_TEXT, NO_TEXT, frame_seconds, fewest_frames, stop_is_frame)
        super().__init__(context, model, prompts, defaults)

    def open(self, port: Port, opening: Open) -> Job:
        if isinstance(opening, Speech):
            reason = "this model's predictor is a flow, which takes only a temperature"
            opening.parameters.predictor.refuse(("top_k", "top_p", "repetition_penalty"), reason, "predictor.")
        return super().open(port, opening)

    def varies(self, parameters: Parameters) -> bool:
        return super().varies(parameters) or bool(parameters.predictor.over(UNIT_NOISE).temperature)


class LatentTalker(FlowHeadTalker[LatentModel]):
    def __init__(self, context: StageContext, model: LatentModel, prompts: PassagePrompts, fewest_patches: int) -> None:
        super().__init__(context, model, prompts, fewest_patches - 1, stop_is_frame=True)

    def to_array(self, samples: Codes) -> Array:
        frames = self.model.frames_of(samples)
        return Array("float32", frames.shape, frames.tobytes())


def _open_engine(context: StageContext, model: Model, longest: int) -> Engine:
    positions = max(context.settings.sequences * USUAL_CONTEXT, longest)
    return context.open_engine(model, longest, max_cache_bytes=positions * model.bytes_per_position)
