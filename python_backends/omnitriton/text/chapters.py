"""A book's chapters: one for each Markdown heading, and for each paragraph that is only a line like "Chapter 4"."""

import re
from itertools import pairwise
from typing import NamedTuple

from markdown_it.token import Token

from omnitriton.text.markdown import PARSER, plain_text

COUNT = (
    r"\d+|[IVXLC]+|(?i:(?:twenty|thirty|forty|fifty)(?:[- ]\w+)?|\w+teen|"
    r"one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve)"
)
PLAIN_HEADING = re.compile(
    rf"(?:(?i:chapter|part|book) (?:{COUNT})|(?i:prologue|epilogue|preface|introduction))\b"
    r"(?: ?[.:\u2013\u2014-].{0,80}| [A-Z].{0,80})?"
)


class Chapter(NamedTuple):
    title: str
    text: str  # with its heading


def split_chapters(text: str, opening: str) -> list[Chapter]:
    """What comes before the first heading has the title `opening`."""
    lines = re.split(r"\r\n?|\n", text)
    titles = {0: opening}
    for block, inline in pairwise(PARSER.parse(text)):
        if block.level == 0 and block.map and (title := _title(block.type, block.content, inline)):
            titles[block.map[0]] = title
    starts = [*titles, len(lines)]
    chapters = [Chapter(titles[start], "\n".join(lines[start:end])) for start, end in pairwise(starts)]
    return [chapter for chapter in chapters if chapter.text.strip()]


def _title(kind: str, content: str, inline: Token) -> str:
    """To Markdown, a centred line is code."""
    words = " ".join((content or plain_text(inline.children or ())).split())
    plain = kind in ("paragraph_open", "code_block") and PLAIN_HEADING.fullmatch(words)
    return words if kind == "heading_open" or plain else ""
