"""The front end's first step: one spelling for each character, and none that is only for the eye."""

import unicodedata

import regex

from omnitriton.text.segmenter import WIDE_COMMAS, WIDE_STOPS

JOINING = r"[\p{M}\u1160-\u11ff\u200d]"  # what may become one with the character before it
PILE = regex.compile(rf"({JOINING}{{16}}){JOINING}+")  # NFC's time grows with the square of such a run
LAST_CHARACTER = regex.compile(rf"(?rs).?{JOINING}*")
COMPLETE = tuple(f" \n{WIDE_STOPS}{WIDE_COMMAS}")
PICTURE = r"[[\p{Extended_Pictographic}\p{Emoji_Modifier}\p{Regional_Indicator}\u2500-\u27bf]--[©®™‼⁉]]"
NEWLINE = regex.compile(r"\r\n?|[\v\f\x85\u2028\u2029]")
BLANK = regex.compile(rf"(?V1){PICTURE}{JOINING}*|[[\p{{Cc}}\p{{Zs}}]--[ \n]]")
INVISIBLE = regex.compile(r"(?V1)[[\p{Cf}\p{Variation_Selector}\u20e3\ufffc\ufffd]--[\u200c\u200d]]")
STYLED = regex.compile(r"[\ufb00-\ufb06\uff10-\uff19\U0001d400-\U0001d7ff]")  # ligatures, wide digits, bold letters


class Cleaner:
    """Gives NFC with plain spaces and newlines, and without emoji or control characters."""

    def __init__(self) -> None:
        self._held = ""

    def feed(self, text: str, final: bool) -> str:
        text = self._held + text
        if text.isascii() and text.isprintable():
            return self._release(text, final)
        text = self._release(PILE.sub(r"\1", text), final)
        text = unicodedata.normalize("NFC", NEWLINE.sub("\n", text))
        text = INVISIBLE.sub("", BLANK.sub(" ", text))
        return STYLED.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)

    def _release(self, text: str, final: bool) -> str:
        """The last character waits, since an accent may follow it."""
        cut = len(text) if final or text.endswith(COMPLETE) else LAST_CHARACTER.match(text).start()
        self._held = text[cut:]
        return text[:cut]
