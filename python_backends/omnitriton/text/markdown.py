"""Markdown, and the layout of plain text, as words and pauses.

markdown-it reads each link, tag, entity and code span once it is whole. It needs all of a document to find its blocks,
and speech cannot wait for that, so lines are known here by how they start.
"""

from collections.abc import Callable, Collection, Iterable
from functools import lru_cache

import regex
from markdown_it import MarkdownIt
from markdown_it.common.html_blocks import block_names
from markdown_it.token import Token
from regex import Match

from omnitriton.text import pauses
from omnitriton.text.pauses import Pause

END = "\0"  # follows the text, so that no pattern waits for more. The cleaner lets none through
BEHIND = 8  # characters that a pattern may look back
LONGEST_CLOSER = 128  # characters in what ends a skipped stretch
NARROWEST = 40  # columns at which prose is taken to be wrapped
WIDEST = 120
SHORT_ITEM = 24  # characters in a line that is an item even if the next starts in lower case

PARSER = MarkdownIt("commonmark").enable("strikethrough")
PLAIN = regex.compile(r"[^\n\0*_~`\[<&\\!|#]+")
SPACES = regex.compile("  +")
UNFINISHED = regex.compile(r"(?:\b(?:an?|the|of|to|in|on|at|by|for|from|with|and|or|but|that|Mrs?\.|Dr\.)|\w-) ?$")
FINISHED = regex.compile(r"[.!?:\u2026\u3002\uff01\uff1f][\"')\u201d\u2019\u300d]* ?$")
NO_SPACE_AFTER = regex.compile(r"(?:\w-|[\p{Han}\p{Hiragana}\p{Katakana}])$")
TAG_NAME = regex.compile(r"</?([\w-]+)")
BLOCK_TAGS = {*block_names, "br", "pre"}
INLINE_TAGS = {"a", "abbr", "b", "cite", "code", "del", "em", "font", "i", "img", "ins", "kbd", "mark", "s", "small"}
INLINE_TAGS |= {"span", "strong", "sub", "sup", "u", "speak", "prosody", "emphasis", "say-as", "phoneme", "voice"}
LABEL = r"(?:[^\[\]\n\0]|\n(?=[^\n])|\[[^\[\]\n\0]{0,200}\]){0,300}+"

Rules = list[tuple[regex.Pattern, Callable[["Markdown", Match], None]]]


def plain_text(tokens: Iterable[Token]) -> str:
    """The words of markdown-it's inline tokens. A picture's are its description."""
    words = []
    for token in tokens:
        if token.children:
            words.append(plain_text(token.children))
        elif token.type in ("softbreak", "hardbreak"):
            words.append(" ")
        elif token.type != "html_inline" or _tag_name(token.content) not in BLOCK_TAGS | INLINE_TAGS:
            words.append(token.content)
    return "".join(words)


@lru_cache(1024)
def _inline(source: str) -> str:
    return plain_text(PARSER.parseInline(source))


def _tag_name(tag: str) -> str:
    name = TAG_NAME.match(tag)
    return name[1].lower() if name else ""


def _rules(*rules: tuple[str, Callable[["Markdown", Match], None]]) -> Rules:
    return [(regex.compile(pattern), action) for pattern, action in rules]


class Markdown:
    """Owns what has come of one text and cannot be read yet, and the state of its current line.

    Rules are tried in order, and one that more text could still satisfy makes the others wait. No rule's match can grow
    once it is complete. So the result does not depend on how the text is divided.
    """

    def __init__(self, marks: Collection[str] = ()) -> None:
        """`marks` are the model's own, and pass through."""
        self._marks = marks
        self._text = ""
        self._at = 0
        self._characters = 0
        self._items: list[str | Pause] = []
        self._closer: regex.Pattern | None = None  # of what is being skipped
        self._line_start = True
        self._width = 0  # of the current line, or at a line's start of the one before
        self._wrapped_at = 0  # the width of the line before that, if it ran on
        self._after_line = 0.0  # the pause that the current line's kind asks for
        self._in_list = False
        self._tail = ""  # the latest that was said
        self._has_spoken = False  # since the last pause
        self._due = 0.0  # the pause that comes before any more is said
        self._asked = 0.0

    def feed(self, text: str, final: bool) -> list[str | Pause]:
        keep = max(0, self._at - BEHIND)
        self._text = self._text[keep:] + text + END * final
        self._at -= keep
        self._characters += len(text)
        self._items = []
        while self._at < len(self._text) and self._text[self._at] != END and self._step():
            pass
        return self._items

    def _step(self) -> bool:
        """False if it has to wait."""
        if self._closer:
            return self._skip(self._closer)
        if self._line_start:
            if not self._text[self._at].isalpha():
                return self._apply(self.LINE_RULES)
            self._open_prose(self._text[self._at])
        if plain := PLAIN.match(self._text, self._at):
            self._consume(plain)
            self._say(plain[0])
            return True
        return self._apply(self.INLINE_RULES)

    def _apply(self, rules: Rules) -> bool:
        for pattern, action in rules:
            if match := pattern.match(self._text, self._at, partial=True):
                if match.partial:
                    return False
                self._consume(match)
                action(self, match)
                return True
        raise AssertionError("the last rule takes any character")

    def _consume(self, match: Match) -> None:
        self._at = match.end()
        if not self._line_start:
            self._width += len(match[0])

    def _skip(self, closer: regex.Pattern) -> bool:
        if found := closer.search(self._text, self._at):
            self._at = found.end()
            self._closer = None
        else:
            self._at = max(self._at, len(self._text) - LONGEST_CLOSER)
        return bool(found)

    def _say(self, text: str) -> None:
        text = SPACES.sub(" ", text) if "  " in text else text
        if self._tail.endswith(" "):
            text = text.removeprefix(" ")
        if self._due and text.strip():
            self._space()
            self._items.append(Pause(self._due))
            self._due = 0
            text = text.lstrip(" ")
        if text:
            self._items.append(text)
            self._tail = (self._tail + text)[-16:]
            self._has_spoken = self._has_spoken or not text.isspace()

    def _space(self) -> None:
        if not self._tail.endswith(" "):
            self._items.append(" ")
            self._tail += " "

    def _pause(self, seconds: float) -> None:
        """The layout's pauses come only between words, and the longest of a run stands for it."""
        if self._has_spoken:
            self._due = max(self._due, seconds)

    def _open_line(self, before: float = 0, after: float = 0) -> None:
        self._pause(before)
        self._after_line = after
        self._line_start = False
        self._wrapped_at = 0 if self._due else self._width
        self._width = 0

    def _open_prose(self, first: str) -> None:
        if self._width > WIDEST and FINISHED.search(self._tail):
            self._open_line(pauses.PARAGRAPH)
        else:
            self._open_line(0 if self._runs_on(first) else pauses.LINE)

    def _runs_on(self, first: str) -> bool:
        """Whether the line before was only wrapped, given this one's first character."""
        if not self._width or UNFINISHED.search(self._tail):
            return True
        if first.islower():
            return self._width > SHORT_ITEM or self._tail.rstrip().endswith(",")
        if self._wrapped_at > SHORT_ITEM and self._width >= min(self._wrapped_at - 10, NARROWEST):
            return True
        return self._width >= NARROWEST

    def _drop(self, _: Match) -> None:
        pass

    def _keep(self, match: Match) -> None:
        self._say(match[0])

    def _indent(self, _: Match) -> None:
        self._say(" ")

    def _blank_line(self, _: Match) -> None:
        self._pause(pauses.PARAGRAPH)
        self._width = 0
        self._in_list = False

    def _ruled_line(self, match: Match) -> None:
        """A table's, the one under a heading, or a scene break."""
        if "|" not in match[0]:
            underlines = self._width and match[0][0] in "=-"
            self._pause(pauses.PARAGRAPH if underlines else pauses.SCENE)

    def _fence(self, match: Match) -> None:
        self._closer = regex.compile(rf"\n[ >]{{0,40}}{match[1]}{match[1][0]}{{0,20}} {{0,40}}(?=[\n\0])")
        if self._has_spoken:  # what came before need not wait for the block's end
            self._items.append(Pause(0))
        self._pause(pauses.PARAGRAPH)

    def _hidden_element(self, match: Match) -> None:
        self._closer = regex.compile(f"(?i)</{match[1]}>")

    def _comment(self, _: Match) -> None:
        self._closer = regex.compile("-->")

    def _heading(self, _: Match) -> None:
        self._open_line(pauses.HEADING, pauses.PARAGRAPH)

    def _row(self, _: Match) -> None:
        self._open_line(pauses.LINE, pauses.LINE)

    def _item(self, match: Match) -> None:
        number = match.groupdict().get("number")
        wrapped = self._width >= NARROWEST and not self._in_list and not FINISHED.search(self._tail)
        if number and number != "1" and wrapped:  # a sentence's last word
            self._open_line()
            self._say(match[0])
            return
        self._open_line(pauses.LINE)
        self._in_list = True
        self._say(f"{number}, " if number else "")

    def _prose(self, match: Match) -> None:
        self._open_prose(match[1])

    def _newline(self, _: Match) -> None:
        self._line_start = True
        self._pause(self._after_line)
        if self._has_spoken and not NO_SPACE_AFTER.search(self._tail):
            self._space()

    def _asked_pause(self, match: Match) -> None:
        seconds = pauses.asked_seconds(match[0])
        self._asked += seconds
        pauses.check_allowance(self._asked, self._characters)
        self._items.append(Pause(seconds))
        self._due = 0
        self._has_spoken = False

    def _parsed(self, match: Match) -> None:
        self._say(_inline(match[0]))

    def _tag(self, match: Match) -> None:
        if match[0] in self._marks:
            self._say(match[0])
        elif _tag_name(match[0]) in BLOCK_TAGS:
            self._pause(pauses.LINE)
        else:
            self._parsed(match)

    def _numbered_mark(self, match: Match) -> None:
        self._say(match[0] if match[0] in self._marks else match[0].replace("|", ", "))

    def _embedded_file(self, match: Match) -> None:
        self._say(_inline(match[1]))
        self._closer = regex.compile(r"\)|(?=\n)")

    def _reference_link(self, match: Match) -> None:
        self._say(match[0] if f"[{match[1]}]" in self._marks else _inline(match[1]))

    def _cell(self, _: Match) -> None:
        self._say(", ")

    LINE_RULES = _rules(
        (r" +|>(?=\D)", _indent),
        (r"\n", _blank_line),
        (r"(`{3,20}+)[^`\n\0]{0,200}+(?=[\n\0])", _fence),
        (r"(~{3,20}+) ?\w[^\n\0]{0,200}+(?=[\n\0])", _fence),  # with no language, it is as likely a book's scene break
        (r"[-*_=~#|:+•·⁂][-*_=~#|:+•·⁂ ]{0,300}+(?:\n|(?=\0))", _ruled_line),
        (r"\[[^\[\]\n\0^]{1,100}\]: +<?(?:http|[/#.])[^\n\0]{0,2000}+(?=[\n\0])", _drop),
        (r"(?i)<(think|script|style)(?: [^<>\n\0]{0,200})?>", _hidden_element),
        (r"#{1,6} ", _heading),
        (r"[-*+•] \[[ xX]\] ", _item),
        (r"[-*+•‣·] ", _item),
        (r"(?P<number>[0-9]{1,3})[.)] ", _item),
        (r"\|", _row),
        (r"(?=[*_\"'(\u201c\u2018]{0,4}+([\s\S]))", _prose),
    )
    INLINE_RULES = _rules(
        (r"\\?\n", _newline),
        (r"(?<=\d ?)\*(?= ?\d)|(?<=\w)_(?=[^\W_])|(?<!~)~(?=[^~])", _keep),  # a product, a name, "about"
        (r"[*_~]", _drop),
        (r"(?i)<break(?:[ /][^<>\n\0]{0,80})?>", _asked_pause),
        (r"(?i)\[pause(?:[:= ] ?[0-9.,]{1,12} ?(?:ms|s|secs?|seconds?|min)?)?\](?=[^(])", _asked_pause),
        (r"<!--", _comment),
        (r"<\|\w{1,20}:[0-9]{1,3}\|>", _numbered_mark),
        (r"</?[a-zA-Z][^<>\n\0]{0,500}>", _tag),
        (r"`[^`\n\0]{1,200}`|&#?\w{1,32};|\\[^\w\s\0]", _parsed),
        (rf"!?\[({LABEL})\]\(data:", _embedded_file),
        (rf"!?\[{LABEL}\]\((?:[^()\n\0]|\([^()\n\0]{{0,200}}\)){{0,2000}}+\)", _parsed),
        (r"\[\^\w{1,20}\]|\[[1-9][0-9]{0,2}(?:[,\u2013-] ?[0-9]{1,3}){0,8}\]", _drop),  # a note's number
        (r"!?\[([^\[\]\n\0]{1,200})\]\[[^\[\]\n\0]{0,100}\]", _reference_link),
        (r"(?:\||(?<= )#{1,6}+) {0,40}+(?=[\n\0])", _drop),
        (r"\|", _cell),
        (r"`", _drop),
        (r".", _keep),
    )
