"""The thinker stage: a language model on the engine, whose text goes to the front and to the talker."""

import json
import time
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace

from omnitriton.engine.engine import Engine
from omnitriton.engine.generation import STOP_TOKEN, Generation, Injection, pack_sampling
from omnitriton.engine.logits_rules import LogitsRules
from omnitriton.engine.model import Model
from omnitriton.layers.decoder import Decoder, DecoderVariant
from omnitriton.layers.weights import Weights
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import (
    Body,
    Consumed,
    Open,
    Prompt,
    Reason,
    Speech,
    TalkerRequest,
    Text,
    TokenLogprob,
    ToolCalls,
)
from omnitriton.protocol.parameters import LARGEST, Sampling
from omnitriton.stages.arrays import rotary_positions, to_tensor
from omnitriton.stages.autoregressive import AutoregressiveJob, AutoregressiveWorker, check_fits
from omnitriton.stages.cache import ContentCache
from omnitriton.stages.shared_array import SharedArray, smallest_charge
from omnitriton.stages.thinker.pace import TextPace, slack
from omnitriton.stages.thinker.rules import RuleCompiler, check_matcher, rules_for
from omnitriton.stages.worker import Job, Port, Task
from omnitriton.text.detokenizer import Detokenizer
from omnitriton.text.grammar import Tool, read_tools

COMPILE_WAIT = 1.0  # seconds between steps while only grammars are under way. Each wakes the thread when it is done


def language_model(
    weights: Weights, config: Any, variant: DecoderVariant, stops: set[int], vocabulary: int | None = None
) -> Model:
    """`vocabulary` is for a config that has no `vocab_size`."""
    vocabulary = vocabulary or config.vocab_size
    shape = vocabulary, config.hidden_size
    decoder = Decoder(weights.in_saved_form() / "model", config, variant)
    table = weights.kept(weights.take("model.embed_tokens.weight", *shape))
    head = table if getattr(config, "tie_word_embeddings", False) else weights.take("lm_head.weight", *shape)
    bans = torch.zeros(vocabulary, dtype=torch.int8)
    bans[[token for token in stops if token < vocabulary]] = STOP_TOKEN
    return Model(decoder, table, weights.linear(head, norm=decoder.norm), bans.to(weights.device.place))


def default_sampling(checkpoint: Checkpoint, max_tokens: int, file: str = "generation_config.json") -> Sampling:
    """As transformers reads generation_config.json: greedy unless it asks for sampling."""
    given = {"temperature": 1.0} | checkpoint.json(file, required=False)
    keys = ["repetition_penalty", *(["temperature", "top_k", "top_p"] if given.get("do_sample") else [])]
    defaults: dict[str, Any] = {key: given.get(key) for key in keys}
    return Sampling(max_tokens=max_tokens, **defaults)


class ThinkerWorker(AutoregressiveWorker):
    def __init__(self, engine: Engine, tokenizer: Any, defaults: Sampling, tap_cache_bytes: int = 0) -> None:
        """It keeps the media's states that it has given a talker, since a conversation's next turn needs them too."""
        super().__init__(engine)
        least = smallest_charge(tap_cache_bytes)
        self.taps = ContentCache[SharedArray](tap_cache_bytes, lambda states: max(states.bytes, least))
        self.tokenizer = tokenizer.backend_tokenizer
        self.defaults = defaults
        self.stops = set((engine.model.bans == STOP_TOKEN).nonzero()[:, 0].tolist())
        self.compiler = RuleCompiler(tokenizer, len(engine.model.bans), self.stops)
        self.compiling: set[ThinkerJob] = set()
        engine.allow_rules()
        if engine.model.device.is_cuda:  # on a CPU it can wait for the first request that needs it
            self.compiler.warm_up()

    def open(self, port: Port, opening: Open) -> Job:
        if not isinstance(opening, Prompt):
            raise self.refusal()
        check_fits(opening.field, len(opening.tokens), self.engine.context)
        check_prompt(opening, len(self.engine.model.table), self.engine.model)
        self.compiler.check(opening.parameters)
        return self.new_job(port, opening)

    def new_job(self, port: Port, prompt: Prompt) -> Job:
        return ThinkerJob(self, port, prompt)

    def step(self) -> bool:
        self.engine.slack = slack(self._paces())
        return super().step()

    def patience(self) -> float | None:
        return max(
            (pace.rest for pace in self._paces()), default=COMPILE_WAIT if self.compiling else super().patience()
        )

    def _paces(self) -> list[TextPace]:
        return [job.pace for job in self.jobs.values() if isinstance(job, ThinkerJob) and job.pace]


def check_prompt(prompt: Prompt, vocabulary: int, model: Model) -> None:
    """Anyone can call a stage, and an index out of range on the device would stop it for everyone."""
    if not prompt.tokens or not 0 <= min(prompt.tokens) <= max(prompt.tokens) < vocabulary:
        raise RequestError(prompt.field, "the prompt has tokens that the model does not know")
    end = 0
    for run in prompt.media:
        count, depth, width = run.vectors.shape
        fits = count >= 1 and 1 <= depth <= model.injection_depth and width == model.decoder.width
        if run.start < end or not fits or not 0 <= run.mark < 2**62:
            raise RequestError(prompt.field, "the prompt's media do not fit the model")
        end = run.start + count
    if end > len(prompt.tokens):
        raise RequestError(prompt.field, "the prompt's media run past its end")


class ThinkerJob(AutoregressiveJob):
    """Owns a reply's generation, its detokenizer, and the media's states that its talker has yet to read.

    The thinker's engine thread runs it.
    """

    wants_states = False  # then its last sample is only taken for the state of the token before

    def __init__(self, worker: ThinkerWorker, port: Port, prompt: Prompt) -> None:
        super().__init__(worker, port)
        parameters = prompt.parameters
        self._prompt = prompt
        self._sampling = parameters.over(worker.defaults)
        self._stops = set() if self._sampling.ignore_eos else worker.stops
        tools = read_tools(parameters.offered_tools)
        calls = prompt.tools and parameters.tool_choice != "none"
        bare_names = worker.compiler.bare_names(parameters, tools)
        self._detokenizer = Detokenizer(worker.tokenizer, parameters.stop_texts, calls, bare_names)
        self._compiler = worker.compiler
        self._compiling = worker.compiling
        self._logprobs: list[TokenLogprob] = []  # of the tokens whose text has not been sent
        self._released = 0  # how many of those the detokenizer has let go
        self._writes = "text" in (parameters.modalities or ["text"])
        self.pace: TextPace | None = None
        self._opened = time.monotonic()
        self._taps = worker.taps
        tapping = prompt.voice and self.engine.model.tap is not None
        self._tapped = {run.mark: self._taps.get(run.mark) for run in prompt.media if tapping}
        self._untapped = [run for run in prompt.media if tapping and not self._tapped[run.mark]]
        self._finish: Task | None = None  # once the text has ended, while the talker has yet to take those
        rows: list[tuple[int, ...]] = [(token,) for token in prompt.tokens]
        for run in prompt.media:
            rows[run.start : run.start + run.vectors.shape[0]] = [(-1 - run.mark,)] * run.vectors.shape[0]
        generation = Generation(
            rows,
            sampler_rows=pack_sampling(self._sampling, parameters.seed or 0, "thinker")[None],
            min_samples=self._sampling.min_tokens or 0,
            max_samples=(self._sampling.max_tokens or LARGEST) + self.wants_states,
            wants_states=self.wants_states,
            history=list(prompt.tokens),
            conditioning=lambda: None if self.pace and len(self._jobs) == 1 and self.pace.rest else 0,
            positions=rotary_positions(len(rows), prompt.media),
            injections=[Injection(run.start, to_tensor(run.vectors)) for run in prompt.media],
            taps=[range(run.start, run.start + run.vectors.shape[0]) for run in self._untapped],
        )
        constrained = self._compiler.constrains(parameters, self._sampling, tools)
        if constrained or parameters.logprobs:
            self._compiler.load()
            self._compiler.threads.submit_for(port, partial(self._compile, generation, tools, constrained))
            self._compiling.add(self)
            return
        if parameters.logit_bias or parameters.presence_penalty or parameters.frequency_penalty:
            generation.rules = rules_for(parameters)
        self.start(generation)

    def _compile(self, generation: Generation, tools: list[Tool], constrained: bool) -> None:
        """On a side thread."""
        generation.rules = self._compiler.compile(self._prompt.parameters, tools, constrained)
        self.port.defer(partial(self._start_compiled, generation))

    def _start_compiled(self, generation: Generation) -> None:
        self._compiling.discard(self)
        self._opened = time.monotonic()
        self.start(generation)

    def release(self) -> None:
        self._compiling.discard(self)
        super().release()

    def feed(self, body: Body) -> None:
        if isinstance(body, Consumed):
            self._tapped.clear()
            if self._finish:
                self._finish()

    def take(self, generation: Generation, sample: list[int]) -> None:
        if generation.rules:
            self._follow(generation.rules, sample[0])
        if generation.samples == 1 and self._prompt.voice:
            self._open_talker(generation)
        if self.pace:
            self.pace.add_token()
        stopped = sample[0] in self._stops
        if not stopped:
            self._send(self._detokenizer.push(sample[0]))
        # No sooner, so that the encoder keeps to its budget. And after the rest, or it would take the waiting envelope.
        if generation.samples == 1 and self._prompt.media:
            self.port.acknowledge()
        if stopped or self._detokenizer.stopped:
            self._end("stop", generation.samples)
        elif generation.samples == generation.max_samples:
            self._end("length", generation.samples)

    def _follow(self, rules: LogitsRules, token: int) -> None:
        if rules.matcher:
            check_matcher(rules.matcher, self._prompt.parameters)
        if rules.logprobs:
            self._logprobs.append(self._compiler.describe(token, rules.logprobs))

    def _open_talker(self, generation: Generation) -> None:
        if self.engine.model.tap is None:  # a talker that was not trained with this thinker needs only the words
            prompt = self._prompt
            slow = not self.engine.model.device.is_cuda
            return self.port.forward(Speech("", prompt.parameters, live=True, voice=prompt.voice, slow=slow))
        for run, hidden in zip(self._untapped, generation.tapped, strict=True):
            states = SharedArray.of(hidden[:, None])
            self._tapped[run.mark] = states
            self._taps.put(run.mark, states)
        generation.tapped = []
        media = [replace(run, vectors=held.array) for run in self._prompt.media if (held := self._tapped[run.mark])]
        if self.engine.model.device.queues:  # a CPU may never keep pace
            prompts = any(not other.samples for other in self._jobs)
            self.pace = TextPace(time.monotonic() - self._opened, len(self._jobs), prompts)
        first_chunk = self.pace.first_chunk if self.pace else None
        self.port.forward(TalkerRequest(replace(self._prompt, media=media), first_chunk=first_chunk))

    def _send(self, text: Text) -> None:
        if self._prompt.voice and (text.text or text.tokens):
            self._speak(text)
        if self._logprobs:
            self._send_with_logprobs(text)
        elif self._writes and text.text:
            self.port.reply(Text(text.text))

    def _send_with_logprobs(self, text: Text) -> None:
        """A token that is only part of a character waits for the rest."""
        self._released += len(text.tokens)
        if text.text:
            self.port.reply(Text(text.text, logprobs=self._logprobs[: self._released]))
            del self._logprobs[: self._released]
            self._released = 0

    def _speak(self, text: Text) -> None:
        self.port.forward(text)

    def _end(self, reason: Reason, tokens: int) -> None:
        rest, calls = self._detokenizer.end()
        self._send(rest)
        if calls:
            single = self._prompt.parameters.parallel_tool_calls is False
            self.port.reply(ToolCalls(json.dumps(calls[:1] if single else calls)))
        usage = len(self._prompt.tokens), tokens
        self._finish = partial(self.port.finish, "tool_calls" if calls and reason == "stop" else reason, usage)
        if self._tapped:
            self.release()
        else:
            self._finish()
