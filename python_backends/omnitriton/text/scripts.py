"""Which writing systems a voice of one language can read. espeak would name the letters of any other."""

from collections import Counter
from functools import cache

import regex
from anyascii import anyascii

from omnitriton.protocol.errors import RequestError

SCRIPTS = {  # and the languages that use each. Every voice reads Latin letters
    **{"Han": "cmn yue zh ja", "Hiragana": "ja", "Katakana": "ja", "Hangul": "ko", "Thai": "th", "Greek": "el"},
    **{"Cyrillic": "ru uk be bg sr mk kk ky tt", "Arabic": "ar fa ur ku", "Hebrew": "he", "Devanagari": "hi ne mr"},
    **{"Bengali": "bn as", "Tamil": "ta", "Telugu": "te", "Malayalam": "ml", "Kannada": "kn", "Gujarati": "gu"},
    **{"Gurmukhi": "pa", "Sinhala": "si", "Georgian": "ka", "Armenian": "hy", "Ethiopic": "am", "Myanmar": "my"},
}
NAMES = {"Han": "Chinese characters", "Hiragana": "Japanese kana", "Katakana": "Japanese kana", "Hangul": "Korean"}
WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]{1,2}|\p{Thai}{1,5}|\p{Latin}+|[^\P{L}\p{Common}][\p{L}\p{M}]*")
FEW = 3  # foreign words that one word of the voice's own makes no error
MANY = 8  # that are enough to judge a text by before its end


@cache
def _foreign(language: str) -> regex.Pattern:
    """A lone Greek letter is a symbol, which espeak names as a person would."""
    own = "".join(rf"\p{{{script}}}" for script, languages in SCRIPTS.items() if language in languages.split())
    letter = rf"[^\P{{L}}\p{{Latin}}\p{{Common}}{own}]"
    return regex.compile(rf"(?!\p{{Greek}}(?!\p{{Greek}})){letter}(?:{letter}|[\p{{M}}\u30fc])*")


def romanized(text: str, language: str) -> str:
    """With its foreign words in Latin letters."""
    return text if text.isascii() else _foreign(language).sub(_in_latin_letters, text)


def _in_latin_letters(word: regex.Match) -> str:
    before = " " * word.string[: word.start()][-1:].isalnum()
    after = " " * word.string[word.end() :][:1].isalnum()
    return before + anyascii(word[0]).capitalize() + after


class ScriptCheck:
    """Counts the words of one text that its voice can read, and those that it cannot."""

    def __init__(self, voice: str, language: str) -> None:
        self._voice = voice
        self._language = language
        self._own = 0
        self._foreign: Counter[str] = Counter()  # by their first letters

    @property
    def in_doubt(self) -> bool:
        """Whether all the words so far are foreign."""
        return bool(self._foreign) and not self._own

    def add(self, text: str, final: bool) -> None:
        """Refuses a text that is mostly foreign."""
        if text.isascii():
            self._own += len(text.split()) if any(map(str.isalpha, text)) else 0
        else:
            words = WORD.findall(text)
            foreign = [word[0] for word in words if _foreign(self._language).match(word)]
            self._foreign.update(foreign)
            self._own += len(words) - len(foreign)
        allowed = (FEW if self._own else 0) if final else MANY
        if self._foreign.total() > max(allowed, self._own):
            letter = self._foreign.most_common(1)[0][0]
            script = next((name for name in SCRIPTS if regex.match(rf"\p{{{name}}}", letter)), "another")
            problem = f"the text is in {NAMES.get(script, f'{script} script')} ({letter}), which the voice"
            raise RequestError(
                "text_input", f"{problem} {self._voice!r} cannot speak: its language is {self._language}"
            )
