"""Qwen3-Omni's talker stage: it reads the user's turns, then makes one frame of codes for each token of the reply."""

from collections import deque
from typing import Any

from msgspec.structs import replace

from omnitriton.engine.engine import Engine
from omnitriton.engine.generation import Injection
from omnitriton.families.arrays import rotary_positions, to_tensor
from omnitriton.families.chat_format import ChatFormat
from omnitriton.families.family import Family
from omnitriton.families.qwen3_omni.models import OmniTalkerModel
from omnitriton.families.script import Script, ThoughtScript, WrittenScript
from omnitriton.families.talker import Casting, Manner, Opening, TalkerWorker, Utterance
from omnitriton.families.thinker import check_prompt
from omnitriton.messages import Open, Prompt, Speech, Voicing
from omnitriton.parameters import Sampling
from omnitriton.worker import Job, Port

TALKER = Sampling(temperature=0.9, top_k=50, repetition_penalty=1.05)
PREDICTOR = Sampling(temperature=1.0, top_k=50, top_p=0.8)
HEADER = 3  # tokens that open a turn: the marker, the role and a line break
READ_ALOUD = "<|im_start|>user\nRead this aloud.<|im_end|>\n<|im_start|>assistant\n"


class OmniTalker(TalkerWorker[OmniTalkerModel]):
    def __init__(self, family: Family, engine: Engine, model: OmniTalkerModel, config: Any, text: ChatFormat) -> None:
        super().__init__(engine, model, Manner(TALKER, PREDICTOR, config.tts_eos_token_id, config.tts_pad_token_id))
        self._family, self._model, self._config, self._format = family, model, config, text

    def open(self, port: Port, opening: Open) -> Job:
        if isinstance(opening, Voicing):
            prompt = replace(opening.prompt, voice=self._family.voices.resolve(opening.prompt.voice))
            check_prompt(prompt, len(self.model.words), self._config.talker_config.thinker_hidden_size)
        elif isinstance(opening, Speech):
            self._family.check_speech(opening)
            voice = self._family.voices.resolve(opening.voice)
            prompt = Prompt(self._format.markup(READ_ALOUD), "text_input", opening.parameters, voice=voice)
        else:
            raise self.refusal()
        reply_at = len(prompt.tokens) - 1 - prompt.tokens[::-1].index(self._config.im_start_token_id) + HEADER
        script: Script = (
            WrittenScript(opening, self._format)
            if isinstance(opening, Speech)
            else ThoughtScript(prompt.tokens[reply_at:], len(self.model.words))
        )
        utterance = Utterance(self, port, script, prompt.parameters, prompt.field)
        utterance.cast(_Reply(self._model, self._config, prompt, prompt.tokens[reply_at - HEADER : reply_at]))
        return utterance


class _Reply(Casting):
    def __init__(self, model: OmniTalkerModel, config: Any, prompt: Prompt, header: list[int]) -> None:
        self._model, self._talker = model, config.talker_config
        talker, self._opening = self._talker, _user_turns(model, config, prompt)
        codes = talker.codec_nothink_id, talker.codec_think_bos_id, talker.codec_think_eos_id
        self._opening.rows.extend(model.row(token) for token in header)
        self._opening.rows.extend(
            model.row(config.tts_pad_token_id, code) for code in (*codes, talker.speaker_id[prompt.voice])
        )
        self._opening.rows.append(model.row(config.tts_bos_token_id, talker.codec_pad_id))

    def opening(self, text: deque[int], ended: bool) -> Opening:
        return self._opening._replace(
            rows=[*self._opening.rows, self._model.row(text.popleft(), self._talker.codec_bos_id)]
        )


def _user_turns(model: OmniTalkerModel, config: Any, prompt: Prompt) -> Opening:
    tokens, kept, role, device = prompt.tokens, [], None, model.device
    for at, token in enumerate(tokens[:-1]):
        role = tokens[at + 1] if token == config.im_start_token_id else role
        if role == config.user_token_id:
            kept.append(at)
    rows, place = [model.row(tokens[at]) for at in kept], {at: index for index, at in enumerate(kept)}
    media, injections = [replace(run, start=place[run.start]) for run in prompt.media], []
    for run in media:
        vectors = model.hidden_projection(to_tensor(run.vectors).to(device.place, device.dtype))
        injections.append(Injection(run.start, vectors.cpu()))
        rows[run.start : run.start + len(vectors)] = [model.stand_in_row(run.mark)] * len(vectors)
    # transformers gives the talker plain consecutive positions for a video with sound.
    return Opening(
        rows, rotary_positions(len(rows) + 1, [run for run in media if not run.interleaved]), tuple(injections)
    )
