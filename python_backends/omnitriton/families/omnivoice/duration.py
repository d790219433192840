"""How many frames a text will take. OmniVoice is told that before it speaks, and the makers reckon it by script."""

import regex

INDIC = (
    "Devanagari Bengali Gurmukhi Gujarati Oriya Tamil Telugu Kannada Malayalam Sinhala Tibetan Limbu Tai_Le "
    "Buginese Tai_Tham Balinese Sundanese Batak Lepcha Ol_Chiki Syloti_Nagri Saurashtra Kayah_Li Rejang Javanese Cham "
    "New_Tai_Lue Tai_Viet Meetei_Mayek"
)
SCRIPTS = {
    "Hiragana Katakana": 2.2,
    "Han Bopomofo Ethiopic Yi": 3.0,
    "Hangul": 2.5,
    f"Khmer Myanmar {INDIC}": 1.8,
    "Thai Lao Arabic Syriac Thaana Nko Hebrew": 1.5,
}
CLASSES = {r"\p{M}\u0640": 0.0, r"\p{P}\p{S}": 0.5, r"\p{Z}": 0.2, r"\p{N}": 3.5, r"\x00-\u02ff": 1.0}
CLASSES |= {"".join(rf"\p{{scx={name}}}" for name in names.split()): weight for names, weight in SCRIPTS.items()}
CHARACTER = regex.compile("|".join(f"([{members}])" for members in CLASSES) + "|(.)", regex.DOTALL)
WEIGHTS = [*CLASSES.values(), 1.0]  # of each group of that pattern, against a Latin letter
USUAL_TEXT = "Nice to meet you."
USUAL_FRAMES = 25  # that it takes
SHORT = 50  # frames, under which a text is given more than its share


def estimate_frames(text: str, example_text: str, example_frames: int) -> int:
    """At the example's pace, if there is one."""
    if not _weight(example_text):
        return estimate_frames(text, USUAL_TEXT, USUAL_FRAMES)
    frames = _weight(text) / (_weight(example_text) / example_frames)
    return max(1, int(SHORT * (frames / SHORT) ** (1 / 3) if frames < SHORT else frames))


def _weight(text: str) -> float:
    return sum(WEIGHTS[(match.lastindex or 0) - 1] for match in CHARACTER.finditer(text))
