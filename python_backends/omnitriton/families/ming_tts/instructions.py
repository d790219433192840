"""A request's instructions, as the JSON caption that Ming was trained on."""

import json
from typing import Any

import msgspec

from omnitriton.protocol.errors import RequestError

STYLE = "风格"
KEYS = {"dialect": "方言", "style": STYLE, "speed": "语速", "pitch": "基频", "volume": "音量", "emotion": "情感"}
BACKGROUND = ("Genre", "Mood", "Instrument", "Theme", "ENV", "SNR")
ORDER_WITH_BACKGROUND = ("序号", "说话人", "BGM", "情感", "方言", STYLE, "语速", "基频", "音量", "IP")


def caption(instructions: str) -> str:
    """Plain text is a style. A JSON object sets attributes, by the makers' keys or by those of `KEYS`."""
    item: dict[str, Any] = {"序号": 1, "说话人": "speaker_1", **dict.fromkeys(KEYS.values())}
    item |= {"BGM": dict.fromkeys(BACKGROUND), "IP": None}
    given = _attributes(instructions) if instructions.lstrip().startswith("{") else {STYLE: instructions}
    if unknown := given.keys() - item.keys():
        known = ", ".join([*KEYS, *KEYS.values(), "BGM", "IP"])
        raise RequestError("instructions", f"there is no attribute {min(unknown)[:80]!r}; choose from {known}")
    item |= given
    if isinstance(item["BGM"], dict) and item["BGM"].get("SNR") is not None:
        item = {key: item[key] for key in ORDER_WITH_BACKGROUND}
    return json.dumps({"audio_sequence": [item]}, ensure_ascii=False)


def _attributes(text: str) -> dict[str, Any]:
    try:
        given = msgspec.json.decode(
            text, type=dict[str, str | int | float | dict[str, str | int | float | None] | None]
        )
    except msgspec.DecodeError as error:
        raise RequestError("instructions", f"expected plain text, or a JSON object of attributes: {error}") from None
    return {KEYS.get(key, key): value for key, value in given.items()}
