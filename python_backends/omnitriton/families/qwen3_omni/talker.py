"""Qwen3-Omni's talker stage: it reads the user's turns, then makes one frame of codes for each token of the reply."""

from collections import deque
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from omnitriton.engine.engine import Engine
from omnitriton.engine.generation import Injection
from omnitriton.engine.sequence import Row
from omnitriton.families.base import Family
from omnitriton.families.qwen3_omni.models import OmniTalkerModel
from omnitriton.protocol.messages import Media, Open, Prompt, Speech, TalkerRequest
from omnitriton.protocol.parameters import Sampling
from omnitriton.stages.arrays import rotary_positions, to_tensor
from omnitriton.stages.talker.prompt import PromptBuilder, TalkerPrompt
from omnitriton.stages.talker.text_source import SegmentedText, TextSource, ThinkerTokens
from omnitriton.stages.talker.worker import TalkerDefaults, TalkerJob, TalkerWorker
from omnitriton.stages.thinker.worker import check_prompt
from omnitriton.stages.worker import Job, Port
from omnitriton.text.chat_template import ChatTemplate
from omnitriton.text.front_end import TextRules

TALKER = Sampling(temperature=0.9, top_k=50, repetition_penalty=1.05)
PREDICTOR = Sampling(temperature=1.0, top_k=50, top_p=0.8)
HEADER = 3  # tokens that open a turn: the marker, the role and a line break
READ_ALOUD = "<|im_start|>user\nRead this aloud.<|im_end|>\n<|im_start|>assistant\n"


class OmniTalker(TalkerWorker[OmniTalkerModel]):
    def __init__(self, family: Family, engine: Engine, model: OmniTalkerModel, config: Any, text: ChatTemplate) -> None:
        markers = config.tts_eos_token_id, config.tts_pad_token_id
        super().__init__(engine, model, TalkerDefaults(TALKER, PREDICTOR, *markers, family.capabilities.frame_seconds))
        self._family = family
        self._model = model
        self._config = config
        self._format = text
        self._rules = TextRules(family.settings.pronunciations, reads_numbers=True)

    def open(self, port: Port, opening: Open) -> Job:
        if isinstance(opening, TalkerRequest):
            prompt = replace(opening.prompt, voice=self._family.voices.resolve(opening.prompt.voice))
            check_prompt(prompt, len(self.model.words), self.model)
        elif isinstance(opening, Speech):
            self._family.check_speech(opening)
            voice = self._family.voices.resolve(opening.voice)
            prompt = Prompt(self._format.markup(READ_ALOUD), "text_input", opening.parameters, voice=voice)
        else:
            raise self.refusal()
        reply_at = len(prompt.tokens) - 1 - prompt.tokens[::-1].index(self._config.im_start_token_id) + HEADER
        text_source: TextSource = (
            SegmentedText(opening, self._format, self._rules)
            if isinstance(opening, Speech)
            else ThinkerTokens(prompt.tokens[reply_at:], len(self.model.words))
        )
        job = TalkerJob(self, port, text_source, prompt.parameters, prompt.field)
        job.first_chunk = opening.first_chunk if isinstance(opening, TalkerRequest) else None
        job.set_prompt_builder(
            _ReplyPromptBuilder(self._model, self._config, prompt, prompt.tokens[reply_at - HEADER : reply_at])
        )
        if prompt.media:
            port.acknowledge()
        return job


class _ReplyPromptBuilder(PromptBuilder):
    def __init__(self, model: OmniTalkerModel, config: Any, prompt: Prompt, header: list[int]) -> None:
        talker = config.talker_config
        self._model = model
        self._talker = talker
        self._opening = _user_turns(model, config, prompt)
        codes = talker.codec_nothink_id, talker.codec_think_bos_id, talker.codec_think_eos_id
        self._opening.rows.extend(model.row(token) for token in header)
        self._opening.rows.extend(
            model.row(config.tts_pad_token_id, code) for code in (*codes, talker.speaker_id[prompt.voice])
        )
        self._opening.rows.append(model.row(config.tts_bos_token_id, talker.codec_pad_id))

    def build(self, text: deque[int], ended: bool) -> TalkerPrompt:
        return self._opening._replace(
            rows=[*self._opening.rows, self._model.row(text.popleft(), self._talker.codec_bos_id)]
        )


def _user_turns(model: OmniTalkerModel, config: Any, prompt: Prompt) -> TalkerPrompt:
    tokens = prompt.tokens
    opener = config.im_start_token_id  # a config's attributes are too slow to read in the loops
    user = config.user_token_id
    starts = [at for at, token in enumerate(tokens[:-1]) if token == opener]
    rows: list[Row] = []
    media: list[Media] = []
    for start, end in pairwise([*starts, len(tokens) - 1]):
        if tokens[start + 1] == user:
            media += [
                replace(run, start=run.start - start + len(rows)) for run in prompt.media if start <= run.start < end
            ]
            rows += model.text_rows(tokens[start:end])
    injections = [Injection(run.start, to_tensor(run.vectors)) for run in media]
    for run, (_, vectors) in zip(media, injections, strict=True):
        rows[run.start : run.start + len(vectors)] = [model.stand_in_row(run.mark)] * len(vectors)
    # transformers gives the talker plain consecutive positions for a video with sound.
    return TalkerPrompt(
        rows, rotary_positions(len(rows) + 1, [run for run in media if not run.interleaved]), tuple(injections)
    )
