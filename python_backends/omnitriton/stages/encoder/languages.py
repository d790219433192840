"""Languages as clients name them: by a tag such as en-US or pt_BR, or in English."""

import re

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

# Tags for which Whisper has another code.
ALIASES = {"nb": "no", "iw": "he", "in": "id", "jv": "jw", "fil": "tl", "cmn": "zh"}


def language_codes(given: str | None) -> list[str]:
    """Whisper's code for each of a list with commas. One that it has no code for stays as it was written."""
    names = [name.strip() for name in (given or "").split(",")]
    return list(dict.fromkeys(_code(name) for name in names if name and name.lower() != "auto"))


def language_name(code: str) -> str:
    return LANGUAGES[code].title() if code in LANGUAGES else code


def _code(name: str) -> str:
    primary = re.split("[-_]", name.lower())[0]
    code = TO_LANGUAGE_CODE.get(primary) or ALIASES.get(primary, primary)
    return code if code in LANGUAGES else name
