"""More passes over a window, each after other text from the windows before it. Windows go through them side by side.

Earlier text helps with what is hard to hear, and now and then tempts Whisper to copy it. So where two passes differ,
the surer one is kept.
"""

from collections.abc import Iterator
from concurrent.futures import Future
from difflib import SequenceMatcher
from statistics import fmean
from typing import NamedTuple

from omnitriton.families.whisper.vocabulary import Vocabulary
from omnitriton.stages.tasks import resolve, wait

REVISIONS = 2


class TextRelay:
    """Hands a recording's tokens on from one window to the next, as they stand before each revision.

    The engine thread runs it. A window waits only for earlier ones, which got their slots before it.
    """

    def __init__(self, context_tokens: int, before: list[Future[list[int]]] | None = None) -> None:
        self._context_tokens = context_tokens
        self._before = before
        self._after: list[Future[list[int]]] = [Future() for _ in range(REVISIONS)]

    def following(self) -> "TextRelay":
        return TextRelay(self._context_tokens, self._after)

    def for_piece(self) -> "TextRelay":
        """For a part of its window, once the whole one has been through every revision."""
        return TextRelay(self._context_tokens, self._before)

    async def exchange(self, revision: int, tokens: list[int]) -> list[int]:
        """The text to read first. Each revision reads further back, so that its errors are not the last one's."""
        before = await wait(self._before[revision]) if self._before else []
        resolve(self._after[revision], (before + tokens)[-(revision + 1) * self._context_tokens :])
        return before[: self._context_tokens]


class Pass(NamedTuple):
    tokens: list[int]
    logprobs: list[float]  # of those, and then of their end


def surer_runs(vocabulary: Vocabulary, draft: Pass, revision: Pass) -> Iterator[tuple[bool, slice]]:
    """The runs of tokens that make up the result, each with whether it is the revision's."""
    draft_words, draft_edges = _words(vocabulary, draft)
    revised_words, revised_edges = _words(vocabulary, revision)
    for _, *bounds in SequenceMatcher(None, draft_words, revised_words, autojunk=False).get_opcodes():
        drafted = slice(draft_edges[bounds[0]], draft_edges[bounds[1]])
        revised = slice(revised_edges[bounds[2]], revised_edges[bounds[3]])
        is_surer = _confidence(revision, revised) > _confidence(draft, drafted)
        yield is_surer, revised if is_surer else drafted


def _words(vocabulary: Vocabulary, heard: Pass) -> tuple[list[str], list[int]]:
    """With the token at which each starts, and the end."""
    words = list(vocabulary.words(heard.tokens))
    return [text for text, _ in words], [*(tokens.start for _, tokens in words), len(heard.tokens)]


def _confidence(heard: Pass, run: slice) -> float:
    """With the token that follows, so that an empty run has one too. A sum would favour leaving words out."""
    return fmean(heard.logprobs[run.start : run.stop + 1])
