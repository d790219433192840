"""The thinker stage: a language model on the engine, whose text goes to the front and to the talker."""

import json
from typing import Any

import torch
from msgspec.structs import replace

from omnitriton.engine.engine import Engine
from omnitriton.engine.generation import STOP_TOKEN, Generation, Injection, draw_settings
from omnitriton.engine.model import Model
from omnitriton.errors import RequestError
from omnitriton.families.arrays import rotary_positions, to_array, to_tensor
from omnitriton.families.checkpoint import Checkpoint
from omnitriton.families.generating import GeneratingJob, GeneratingWorker, check_fits
from omnitriton.families.reply import Reply
from omnitriton.layers.decoder import Decoder, Variant
from omnitriton.layers.weights import Weights
from omnitriton.messages import Open, Prompt, Reason, Speech, Text, ToolCalls, Voicing
from omnitriton.parameters import LARGEST, Sampling
from omnitriton.worker import Job, Port


def language_model(weights: Weights, config: Any, variant: Variant, stops: set[int], tap: int | None = None) -> Model:
    shape = config.vocab_size, config.hidden_size
    decoder, table = Decoder(weights / "model", config, variant), weights.take("model.embed_tokens.weight", *shape)
    head = table if getattr(config, "tie_word_embeddings", False) else weights.take("lm_head.weight", *shape)
    bans = torch.zeros(config.vocab_size, dtype=torch.int8)
    bans[[token for token in stops if token < config.vocab_size]] = STOP_TOKEN
    return Model(decoder, table, weights.linear(head, norm=decoder.norm), bans.to(weights.device.place), tap)


def default_sampling(checkpoint: Checkpoint, max_tokens: int) -> Sampling:
    """As transformers reads generation_config.json: greedy unless it asks for sampling."""
    given = {"temperature": 1.0} | checkpoint.json("generation_config.json", required=False)
    keys = ["repetition_penalty", *(["temperature", "top_k", "top_p"] if given.get("do_sample") else [])]
    defaults: dict[str, Any] = {key: given.get(key) for key in keys}
    return Sampling(max_tokens=max_tokens, **defaults)


class ThinkerWorker(GeneratingWorker):
    def __init__(self, engine: Engine, tokenizer: Any, defaults: Sampling) -> None:
        super().__init__(engine)
        self.tokenizer, self.defaults = tokenizer.backend_tokenizer, defaults
        self.stops = set((engine.model.bans == STOP_TOKEN).nonzero()[:, 0].tolist())

    def open(self, port: Port, opening: Open) -> Job:
        if not isinstance(opening, Prompt):
            raise self.refusal()
        check_fits(opening.field, len(opening.tokens), self.engine.context)
        check_prompt(opening, len(self.engine.model.table), self.engine.model.decoder.width)
        return self.think(port, opening)

    def think(self, port: Port, prompt: Prompt) -> Job:
        return Thought(self, port, prompt)


def check_prompt(prompt: Prompt, vocabulary: int, width: int) -> None:
    """Anyone can call a stage, and an index out of range on the device would stop it for everyone."""
    if not prompt.tokens or not 0 <= min(prompt.tokens) <= max(prompt.tokens) < vocabulary:
        raise RequestError(prompt.field, "the prompt has tokens that the model does not know")
    end = 0
    for run in prompt.media:
        count, depth, its_width = run.vectors.shape
        if run.start < end or min(count, depth) < 1 or its_width != width or not 0 <= run.mark < 2**62:
            raise RequestError(prompt.field, "the prompt's media do not fit the model")
        end = run.start + count
    if end > len(prompt.tokens):
        raise RequestError(prompt.field, "the prompt's media run past its end")


class Thought(GeneratingJob):
    wants_states = False  # then its last sample is only drawn for the state of the token before

    def __init__(self, worker: ThinkerWorker, port: Port, prompt: Prompt) -> None:
        super().__init__(worker, port)
        parameters = prompt.parameters
        self._prompt, self._sampling = prompt, parameters.over(worker.defaults)
        self._stops = set() if self._sampling.ignore_eos else worker.stops
        self._reply = Reply(worker.tokenizer, parameters.stop_texts, prompt.tools)
        self._writes = "text" in (parameters.modalities or ["text"])
        rows: list[tuple[int, ...]] = [(token,) for token in prompt.tokens]
        for run in prompt.media:
            rows[run.start : run.start + run.vectors.shape[0]] = [(-1 - run.mark,)] * run.vectors.shape[0]
        self.start(
            Generation(
                rows,
                draws=draw_settings(self._sampling, parameters.seed or 0, "thinker")[None],
                min_samples=self._sampling.min_tokens or 0,
                max_samples=(self._sampling.max_tokens or LARGEST) + self.wants_states,
                wants_states=self.wants_states,
                history=list(prompt.tokens),
                positions=rotary_positions(len(rows), prompt.media),
                injections=[Injection(run.start, to_tensor(run.vectors)) for run in prompt.media],
            )
        )

    def take(self, generation: Generation, sample: list[int]) -> None:
        if generation.samples == 1 and self._prompt.voice:
            self._open_talker(generation)
        if (token := sample[0]) in self._stops:
            return self._end("stop", generation.samples)
        self._send(self._reply.push(token))
        if self._reply.stopped:
            self._end("stop", generation.samples)
        elif generation.samples == generation.max_samples:
            self._end("length", generation.samples)

    def _open_talker(self, generation: Generation) -> None:
        if self.engine.model.tap is None:  # a talker that was not trained with this thinker needs only the words
            return self.port.forward(Speech("", self._prompt.parameters, live=True, voice=self._prompt.voice))
        tapped, generation.tapped = generation.tapped, []
        media = [
            replace(run, vectors=to_array(hidden[:, None]))
            for run, hidden in zip(self._prompt.media, tapped, strict=True)
        ]
        self.port.forward(Voicing(replace(self._prompt, media=media)))

    def _send(self, text: Text) -> None:
        if self._prompt.voice and (text.text or text.tokens):
            self._speak(text)
        if self._writes and text.text:
            self.port.reply(Text(text.text))

    def _speak(self, text: Text) -> None:
        self.port.forward(text)

    def _end(self, reason: Reason, tokens: int) -> None:
        rest, calls = self._reply.end()
        self._send(rest)
        if calls:
            self.port.reply(ToolCalls(json.dumps(calls)))
        usage = len(self._prompt.tokens), tokens
        self.port.finish("tool_calls" if calls and reason == "stop" else reason, usage)
