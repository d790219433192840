"""Text normalisation: which rules turn a language's numbers, signs and abbreviations into words."""

import re
from collections.abc import Sequence
from functools import cache, partial

import regex

from omnitriton.text import english_numbers, english_words
from omnitriton.text.number_words import read
from omnitriton.text.rewriter import MISSING_SPACE, SENTENCE_GAP, SPACING, Grammar, Rule, rule

TRIGGER = re.compile(
    rf"(?<![^\W\u2e80-\u9fff])(?:{english_numbers.WORD_TRIGGER}|{english_words.WORD_TRIGGER})"
    rf"|(?![a-wyzA-Z ])(?:{english_numbers.TRIGGER}|{english_words.TRIGGER}|{MISSING_SPACE})"
)
EXPRESSION = r"(?:[-$¥€£]?[0-9](?:[0-9.,:/~\u2013-]*[0-9])?[%°A-Za-z℃/²]{0,5}[\p{Han}\p{Hiragana}\p{Katakana}]{0,2})+"
NEAR = 12  # characters on each side of a number, whose script is taken for the number's
HAN = regex.compile(r"\p{Han}")
KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")
OTHER_SCRIPT = regex.compile(r"[^\P{L}\p{Latin}\p{Greek}\p{Common}]")
ENGLISH = re.compile(r"(?i)\b(?:the|and|of|to|is|was|it|that|for|with|you|are|at|on|this|have|from|he|she|we|my)\b")
NOT_ENGLISH = re.compile(  # common words of the other languages in Latin letters that the talkers speak
    r"(?i)\b(?:der|das|und|ist|ich|nicht|eine?|mit|für|um|uhr|sind|wir|es|le|les|et|est|une?|du|des|je|il|pour|à|nous|"
    r"el|la|los|las|y|en|que|por|una|con|del|de|di|che|è|sono|não|uma|em|são|os|"
    r"habe|haben|kostet|tengo|tiene|hay|cuesta|j'ai|avons|sont|coûte|ho|abbiamo|tenho)\b(?![.'-]\w)|[¿¡ß]"
)


@cache
def grammar(language: str | None) -> Grammar:
    """For a code such as "en-us" or "zh". With none, each number's neighbours decide.

    Other languages keep their digits, which their voices read better than they would read English words.
    """
    if not language:
        return Grammar(TRIGGER, lambda text, at: _rules(_guess(text, at)))
    if len(_rules(language)) == 1:
        return SPACING
    return Grammar(TRIGGER, lambda text, at: _rules(language))


@cache
def _rules(language: str) -> Sequence[Rule]:
    code = language.partition("-")[0]
    if code == "en":
        numbers = english_numbers.rules(day_first=language.startswith("en-gb"))
        return [english_words.ADDRESS, *numbers, *english_words.RULES, SENTENCE_GAP]
    if code in ("zh", "cmn", "ja"):
        return [rule(EXPRESSION, partial(_expression, "ja" if code == "ja" else "zh")), SENTENCE_GAP]
    return [SENTENCE_GAP]


def _expression(language: str, match: regex.Match) -> str:
    return read(match[0].replace("\u2013", "~"), language)


def _guess(text: str, at: int) -> str:
    near = text[max(0, at - NEAR) : at + NEAR]
    english = len(ENGLISH.findall(text))
    if OTHER_SCRIPT.search(near) and len(OTHER_SCRIPT.findall(text)) > 2 * english:
        return "ja" if KANA.search(text) else "zh" if HAN.search(near) else "other"
    return "other" if len(NOT_ENGLISH.findall(text)) > english else "en-us"
