"""Applies rules to text as it arrives. Ordinary words pass at once, and anything else waits for a few more."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import regex

from omnitriton.text.segmenter import NOT_AN_END, UNSPACED, WIDE_COMMAS, WIDE_STOPS

BEHIND = 120  # characters that a rule may look back
AHEAD = 300  # characters that it may look ahead
WORDS_AHEAD = 6
SETTLED = re.compile(rf"(?s).*[\s{UNSPACED}{WIDE_STOPS}{WIDE_COMMAS}]")
WORD = re.compile(rf"([^\s{WIDE_STOPS}{WIDE_COMMAS}]*)[\s{WIDE_STOPS}{WIDE_COMMAS}]")
LAST_WORD = re.compile(
    r"^(?!thousand|.*illion)[a-z]{4,}$|[.!?,;][\"')\u201d\u2019]*$"
)  # after which no rule needs to see more
SHORT_FORM = re.compile(  # besides those that never end a sentence
    r"(?i:\b|\d)(?i:nos?|lbs?|oz|ft|in|sq|fl|min|hrs?|tb?sp|[ap]\.m|p|ca?|v|apt)\.$"
    r"|^(?:Mon|Tues?|Wed|Thur?s?|Fri|Sat|Sun)\.?,$|^Sun\.$"
)


class Rule(NamedTuple):
    pattern: regex.Pattern
    say: Callable[[regex.Match], str | None]  # None leaves the text to the rules after it


def rule(pattern: str, say: Callable[[regex.Match], str | None] | str) -> Rule:
    return Rule(regex.compile(pattern), (lambda _: say) if isinstance(say, str) else say)


class Grammar(NamedTuple):
    trigger: re.Pattern[str]  # where a rule may start. It looks no further than its own word
    rules: Callable[[str, int], Sequence[Rule]]  # for a text and a place in it


MISSING_SPACE = r"[.!?](?=[A-Z])"
SENTENCE_GAP = rule(  # "check.The", but not an address, a file's name or "Amazon.Com"
    r"(?<=(?:\p{Ll}{2}|\d|[)\"\u201d%]))(?<!(?:[/@]|www\.)\S{0,80})[.!?]"
    r"(?!(?:Com|Org|Net|Js)\b)(?=(?:[A-Z]\p{Ll}*(?:['\u2019]\p{Ll}+)?|OK)(?:[ ,!?:;-]|\.(?!\p{Ll})|$))",
    lambda match: f"{match[0]} ",
)
SPACING = Grammar(re.compile(MISSING_SPACE), lambda text, at: [SENTENCE_GAP])


class Rewriter:
    """Owns the end of one text: what waits, and what a rule may look back at.

    How far a rule sees depends only on the text from its own place on, and never on how much more has come.
    """

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._text = ""
        self._at = 0
        self._last = " "  # character that was passed on

    def feed(self, text: str, final: bool) -> str:
        keep = max(0, self._at - BEHIND)
        self._text = self._text[keep:] + text
        self._at -= keep
        words = SETTLED.match(self._text, self._at)
        settled = len(self._text) if final else max(words.end() if words else 0, len(self._text) - AHEAD)
        said = []
        while self._at < settled:
            trigger = self._grammar.trigger.search(self._text, self._at)
            start = min(trigger.start(), settled) if trigger else settled
            said.append(self._pass(self._text[self._at : start], start))
            if start == settled or not (horizon := self._horizon(final)):
                break
            said.append(self._rewrite(horizon))
        if final:
            self._text += "\n"
            self._at += 1
            self._last = " "
        return "".join(said)

    def _horizon(self, final: bool) -> int | None:
        limit = self._at + AHEAD
        end = self._at
        for count in range(1, WORDS_AHEAD + 1):
            if not (word := WORD.match(self._text, end, limit)):
                return min(limit, len(self._text)) if final or limit <= len(self._text) else None
            end = word.end()
            abbreviated = NOT_AN_END.search(f"-{word[1]}") or SHORT_FORM.search(word[1])
            if count == WORDS_AHEAD or word[0][-1] != " " or (LAST_WORD.search(word[1]) and not abbreviated):
                break
        return end

    def _rewrite(self, horizon: int) -> str:
        first = max(0, self._at - BEHIND)
        window = self._text[first:horizon]
        at = self._at - first
        for pattern, say in self._grammar.rules(window, at):
            if (match := pattern.match(window, at)) and (words := say(match)) is not None:
                return self._pass(self._spaced(words, window[match.end() : match.end() + 1]), first + match.end())
        return self._pass(window[at], self._at + 1)

    def _spaced(self, words: str, following: str) -> str:
        """Keeps words apart from the letters on either side, as in "H2O". A hyphen keeps "A" the name of a letter."""
        if words[:1].isascii() and words[:1].isalnum() and (self._last.isalnum() or self._last in ",;"):
            words = ("-" if self._last == "A" else " ") + words
        if words[-1:].isascii() and words[-1:].isalnum() and following.isalpha():
            words += " "
        return words

    def _pass(self, words: str, end: int) -> str:
        self._at = end
        self._last = words[-1:] or self._last
        return words
