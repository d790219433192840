"""What a request asks of its reply's logits, made ready beside the engine thread."""

from concurrent.futures import Future, wait
from functools import cached_property, lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from omnitriton.engine.logits_rules import LogitsRules, Logprobs
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import TokenLogprob, TopLogprob
from omnitriton.protocol.parameters import Parameters, Sampling
from omnitriton.stages.side_threads import SideThreads
from omnitriton.text.grammar import THINKING, GrammarWriter, Tool
from omnitriton.text.schemas import summary
from omnitriton.text.tool_calls import HERMES, MARKERS, call_format

THREADS = 2  # so that one slow schema holds up no other
KEPT_GRAMMARS = 32
LIMITS = LLParserLimits(max_items_in_row=10_000, verbose_errors=False)  # an optional property is four items


class RuleCompiler:
    """Owns llguidance's view of the vocabulary, the latest grammars, and the threads that compile them.

    `compile` is for those threads, and the rest for the stage's engine thread.
    """

    def __init__(self, tokenizer: Any, size: int, stops: set[int]) -> None:
        """`size` is the number of logits."""
        self.threads = SideThreads("grammar", THREADS)
        self._tokenizer: Tokenizer = tokenizer.backend_tokenizer
        self._size = size
        self._stops = sorted(stops)
        self._format = call_format(str(tokenizer.chat_template))
        self._untrained = self._format is HERMES and self._tokenizer.token_to_id(HERMES.opening[0]) is None
        self._matcher = lru_cache(KEPT_GRAMMARS)(self._new_matcher)

    def warm_up(self) -> None:
        """Reading a large vocabulary takes a second. If it fails, so do only the requests that need it."""
        wait([self.load()])

    def constrains(self, parameters: Parameters, sampling: Sampling, tools: list[Tool]) -> bool:
        """Calls that are the model's choice are constrained if a tool is strict, or the model was only told how."""
        if parameters.wants_json or parameters.requires_call:
            sampling.refuse(("min_tokens", "ignore_eos"), "a reply with a format or a required call ends by itself")
            return True
        forced = sampling.min_tokens or sampling.ignore_eos
        return bool(tools) and not forced and (self._untrained or any(tool.strict for tool in tools))

    def bare_names(self, parameters: Parameters, tools: list[Tool]) -> list[str]:
        """The tools that a call with no marker may name. JSON that was asked for is no call, if calls have markers."""
        return [] if parameters.wants_json and self._format.opening else [tool.name for tool in tools]

    def check(self, parameters: Parameters) -> None:
        if (token := max(parameters.logit_bias or [0])) >= self._size:
            raise RequestError(
                "sampling_parameters.logit_bias", f"there is no token {token}: ids end at {self._size - 1}"
            )

    def load(self) -> Future[LLTokenizer]:
        """Starts reading the vocabulary, once. Call it before `compile` is given to a thread, which waits for it."""
        return self._vocabulary

    def compile(self, parameters: Parameters, tools: list[Tool], constrained: bool) -> LogitsRules:
        vocabulary = self._vocabulary.result()
        matcher = None
        if constrained:
            ids = {marker: self._tokenizer.token_to_id(marker) for marker in (*MARKERS, *THINKING)}
            special = {text: at for text, at in ids.items() if at is not None and vocabulary.is_special_token(at)}
            matcher = self._matcher(GrammarWriter(self._format, special).write(parameters, tools)).deep_copy()
            check_matcher(matcher, parameters)
        return rules_for(parameters, matcher)

    def describe(self, token: int, logprobs: Logprobs) -> TokenLogprob:
        """For a generation whose rules were compiled here."""
        top = [TopLogprob(*self._spelled(*each)) for each in logprobs.top]
        return TokenLogprob(*self._spelled(token, logprobs.sampled), top)

    def _spelled(self, token: int, logprob: float) -> tuple[str, float, list[int]]:
        data = self._vocabulary.result().decode_bytes([token])
        return data.decode(errors="replace"), logprob, list(data)

    @cached_property
    def _vocabulary(self) -> Future[LLTokenizer]:
        return self.threads.submit(self._read_vocabulary)

    def _read_vocabulary(self) -> LLTokenizer:
        copy = Tokenizer.from_str(self._tokenizer.to_str())
        copy.no_padding()
        copy.no_truncation()
        return LLTokenizer(copy.to_str(), self._size, self._stops or None)

    def _new_matcher(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._vocabulary.result(), grammar, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()  # the first is the slowest
        return matcher


def rules_for(parameters: Parameters, matcher: LLMatcher | None = None) -> LogitsRules:
    return LogitsRules(
        matcher,
        parameters.logit_bias or {},
        parameters.presence_penalty or 0,
        parameters.frequency_penalty or 0,
        (parameters.top_logprobs or 0) if parameters.logprobs else None,
    )


def check_matcher(matcher: LLMatcher, parameters: Parameters) -> None:
    """A grammar may pass llguidance's limits on work at any token."""
    if matcher.is_error():
        by_format = parameters.wants_json and not parameters.requires_call
        field = "sampling_parameters.response_format" if by_format else "tools"
        raise RequestError(field, f"the schema cannot be followed: {summary(matcher.get_error())}")
