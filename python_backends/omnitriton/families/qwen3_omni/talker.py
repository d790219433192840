"""Qwen3-Omni's talker stage: it reads the user's turns, then makes one frame of codes for each token of the reply."""

from collections import deque
from typing import Any

import numpy as np
from msgspec.structs import replace

from omnitriton.engine.engine import Engine
from omnitriton.engine.generation import Generation, Injection, draw_settings
from omnitriton.engine.sequence import Row
from omnitriton.errors import RequestError
from omnitriton.families.arrays import rotary_positions, to_tensor
from omnitriton.families.chat_format import ChatFormat
from omnitriton.families.family import pick_voice, refuse_speech_options
from omnitriton.families.generating import GeneratingJob, GeneratingWorker, check_fits
from omnitriton.families.playback import Playback
from omnitriton.families.qwen3_omni.models import TalkerModel
from omnitriton.families.thinker import check_prompt
from omnitriton.messages import (
    Array,
    Body,
    Capabilities,
    Close,
    Decoding,
    Frames,
    Open,
    Prompt,
    Reason,
    Speech,
    Text,
    Voicing,
)
from omnitriton.parameters import Sampling
from omnitriton.topology import FRAME_SECONDS
from omnitriton.worker import Job, Port

TALKER = Sampling(max_tokens=4096, temperature=0.9, top_k=50, repetition_penalty=1.05)
PREDICTOR = Sampling(temperature=1.0, top_k=50, top_p=0.8)
HEADER = 3  # tokens that open a turn: the marker, the role and a line break
READ_ALOUD = "<|im_start|>user\nRead this aloud.<|im_end|>\n<|im_start|>assistant\n"


class TalkerWorker(GeneratingWorker):
    def __init__(self, engine: Engine, model: TalkerModel, config: Any, text: ChatFormat, able: Capabilities) -> None:
        super().__init__(engine)
        self.model, self.config, self._format, self._capabilities = model, config, text, able
        self.vocabulary = config.thinker_config.text_config.vocab_size

    def open(self, port: Port, opening: Open) -> Job:
        if isinstance(opening, Voicing):
            check_prompt(opening.prompt, self.vocabulary, self.config.talker_config.thinker_hidden_size)
            return _Utterance(self, port, opening.prompt)
        if not isinstance(opening, Speech):
            raise self.refusal()
        refuse_speech_options(self._capabilities, opening)
        voice, tokens = pick_voice(self._capabilities, opening.voice), self._format.plain(opening.text)
        prompt = Prompt(self._format.markup(READ_ALOUD), "text_input", opening.parameters, voice=voice)
        check_fits("text_input", len(prompt.tokens) + len(tokens), self.engine.context)
        return _Utterance(self, port, prompt, tokens)

    def row(self, text: int, codes: list[int]) -> Row:
        *offsets, text_offset = self.model.offsets
        ids = [code + offset for code, offset in zip(codes, offsets, strict=False)]
        return (text + text_offset, *ids, *[-1] * (len(offsets) - len(ids)))

    def user_turns(self, prompt: Prompt) -> tuple[list[Row], np.ndarray | None, list[Injection]]:
        """Their rows, their rotary positions with room for what follows, and their media's vectors."""
        config, tokens, kept, role = self.config, prompt.tokens, [], None
        for at, token in enumerate(tokens[:-1]):
            role = tokens[at + 1] if token == config.im_start_token_id else role
            if role == config.user_token_id:
                kept.append(at)
        rows, place = [self.row(tokens[at], []) for at in kept], {at: index for index, at in enumerate(kept)}
        media, injections, device = (
            [replace(run, start=place[run.start]) for run in prompt.media],
            [],
            self.model.device,
        )
        for run in media:
            vectors = self.model.hidden_projection(to_tensor(run.vectors).to(device.place, device.dtype))
            injections.append(Injection(run.start, vectors.cpu()))
            rows[run.start : run.start + len(vectors)] = [(-1 - run.mark,) * self.model.parts] * len(vectors)
        # transformers gives the talker plain consecutive positions for a video with sound.
        return rows, rotary_positions(len(rows) + 1, [run for run in media if not run.interleaved]), injections

    def reply_opening(self, header: list[int], voice: str, first_token: int) -> list[Row]:
        config, talker = self.config, self.config.talker_config
        codes = [
            talker.codec_nothink_id,
            talker.codec_think_bos_id,
            talker.codec_think_eos_id,
            talker.speaker_id[voice],
        ]
        return [
            *(self.row(token, []) for token in header),
            *(self.row(config.tts_pad_token_id, [code]) for code in codes),
            self.row(config.tts_bos_token_id, [talker.codec_pad_id]),
            self.row(first_token, [talker.codec_bos_id]),
        ]


class _Utterance(GeneratingJob):
    """When the thinker lags, this waits: padding the text would tell the talker that the reply is over."""

    def __init__(self, worker: TalkerWorker, port: Port, prompt: Prompt, whole_text: list[int] | None = None) -> None:
        super().__init__(worker, port)
        self._worker, self._prompt, self._sampling = worker, prompt, prompt.parameters.talker.over(TALKER)
        opened = len(prompt.tokens) - 1 - prompt.tokens[::-1].index(worker.config.im_start_token_id)
        self._header, self._text = prompt.tokens[opened : opened + HEADER], deque(prompt.tokens[opened + HEADER :])
        self._text_ended, self._text_tokens = False, len(whole_text or ())
        self._latest: list[int] | None = None  # the frame that waits for its text token
        self._unsent: list[list[int]] = []
        self._frames, self._playback = 0, Playback()
        port.forward(Decoding(prompt.voice or ""))
        if whole_text is not None:
            self._text += whole_text
            self.feed(Close())

    def feed(self, body: Body) -> None:
        if isinstance(body, Text):
            if not all(0 <= token < self._worker.vocabulary for token in body.tokens):
                raise RequestError("in", "the text has tokens that the model does not know")
            self._text += body.tokens
        elif isinstance(body, Close):
            if not self.generation and not self._text:
                return self._end("stop")
            self._text.append(self._worker.config.tts_eos_token_id)
            self._text_ended = True
        if self.generation:
            self._continue(self.generation)
        elif self._text:
            self._begin()

    def take(self, generation: Generation, sample: list[int]) -> None:
        if sample[0] == self._worker.config.talker_config.codec_eos_token_id:
            return self._end("stop")
        self._unsent.append(sample)
        self._frames, self._latest = self._frames + 1, sample
        if self._frames == self._sampling.max_tokens or len(generation.rows) == self.engine.context:
            return self._end("length")
        self._continue(generation)
        if self._playback.wants(len(self._unsent), self.engine.running, stalled=not generation.ready):
            self._flush()

    def _begin(self) -> None:
        prompt, parameters, sampling = self._prompt, self._prompt.parameters, self._sampling
        rows, positions, injections = self._worker.user_turns(prompt)
        rows += self._worker.reply_opening(self._header, prompt.voice or "", self._text.popleft())
        check_fits(prompt.field, len(rows), self.engine.context)
        samplers = {"talker": sampling, "predictor": parameters.predictor.over(PREDICTOR)}
        self.start(
            Generation(
                rows,
                draws=np.stack([draw_settings(each, parameters.seed or 0, name) for name, each in samplers.items()]),
                min_samples=self.engine.context if sampling.ignore_eos else sampling.min_tokens or 0,
                positions=positions,
                injections=injections,
            )
        )

    def _continue(self, generation: Generation) -> None:
        if self._latest and (self._text or self._text_ended):
            token = self._text.popleft() if self._text else self._worker.config.tts_pad_token_id
            generation.rows.append(self._worker.row(token, self._latest))
            self._latest = None

    def _flush(self) -> None:
        if self._unsent:
            codes = np.array(self._unsent, np.int16)
            self.port.forward(Frames(Array("int16", codes.shape, codes.tobytes())))
            self._playback.add(len(codes) * FRAME_SECONDS)
            self._unsent.clear()

    def _end(self, reason: Reason) -> None:
        self._flush()
        self.port.finish(reason, (self._text_tokens, self._frames))
