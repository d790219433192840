"""The talker stage. The model writes out whatever it says, five tokens before every five patches."""

import numpy as np

from omnitriton.engine.generation import Generation
from omnitriton.families.mimo_audio import MimoAudio
from omnitriton.families.mimo_audio.dialogue import DialogueJob
from omnitriton.families.mimo_audio.model import TalkerModel
from omnitriton.families.mimo_audio.prompt import Prompts
from omnitriton.families.mimo_audio.template import Template
from omnitriton.families.mimo_audio.windows import fills_a_window
from omnitriton.protocol.messages import Array, Open, Silence, Speech, TalkerRequest
from omnitriton.protocol.parameters import LARGEST, Parameters, Sampling
from omnitriton.stages.context import StageContext
from omnitriton.stages.talker.passage_talker import PassageJob, PassageTalker
from omnitriton.stages.talker.prompt import NO_TEXT, Codes
from omnitriton.stages.talker.worker import TalkerDefaults
from omnitriton.stages.thinker.worker import check_prompt
from omnitriton.stages.worker import Job, Port

WORDS = Sampling(temperature=0.6)  # these two are the makers'
PATCHES = Sampling(temperature=0.9, top_p=0.95)
LONGEST_THOUGHT = 1024  # tokens that it may write for a passage, besides twice the passage's own


class _SpeechJob(PassageJob):
    """Only patches count as its frames."""

    def start(self, generation: Generation, urgent: bool = False) -> None:
        generation.max_samples = LARGEST
        generation.min_samples += bool(generation.min_samples)  # for the sample that may be in flight
        generation.awaited = False
        super().start(generation, urgent)

    def take(self, generation: Generation, sample: list[int]) -> None:
        if sample[0] == self._worker.model.marks.patch or sample[0] in self._worker.stops:
            return super().take(generation, sample)
        generation.min_samples += bool(generation.min_samples)
        written = generation.samples - len(self._passage.codes)
        runaway = written > LONGEST_THOUGHT + 2 * len(self._passage.tokens)
        if runaway or generation.samples == generation.max_samples:
            self._worker.runaways += runaway
            self._end_passage(cut=True)

    def _is_chunk(self, generation: Generation) -> bool:
        size = self._worker.model.patch_frames
        return fills_a_window(size * len(self._passage.codes), size * len(self._unsent))

    def _pause(self, seconds: float) -> None:
        """Even with no pause, the decoder has to know that a passage has ended."""
        if self._passage.codes and not seconds:
            self.port.forward(Silence(0))
        super()._pause(seconds)


class MimoTalker(PassageTalker[TalkerModel]):
    job_type = _SpeechJob

    def __init__(
        self, context: StageContext[MimoAudio], model: TalkerModel, prompts: Prompts, template: Template
    ) -> None:
        family = context.family
        defaults = TalkerDefaults(WORDS, PATCHES, NO_TEXT, NO_TEXT, family.capabilities.frame_seconds)
        super().__init__(context, model, prompts, defaults, family.config.max_position_embeddings)
        self._template = template

    def open(self, port: Port, opening: Open) -> Job:
        if isinstance(opening, Speech):
            _check(opening.parameters)
        if not isinstance(opening, TalkerRequest):
            return super().open(port, opening)
        prompt = opening.prompt
        _check(prompt.parameters)
        check_prompt(prompt, len(self.model.table), self.model)
        job = DialogueJob(self, self._template, port, prompt)
        self._prompts.prepare(port, Speech("", prompt.parameters, voice=prompt.voice), job.begin)
        return job

    def to_array(self, samples: Codes) -> Array:
        frames = np.array(samples, np.int16)[:, 1:].reshape(len(samples) * self.model.patch_frames, -1)
        return Array("int16", frames.shape, frames.tobytes())


def _check(parameters: Parameters) -> None:
    if parameters.predictor.repetition_penalty != 1:
        parameters.predictor.refuse(("repetition_penalty",), "this model's predictor has none", "predictor.")
