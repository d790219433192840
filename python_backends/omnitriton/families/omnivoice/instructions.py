"""The attributes by which an OmniVoice voice is designed. It was trained on these words and no others."""

import re

from omnitriton.protocol.errors import RequestError

HAN = re.compile("[\u4e00-\u9fff]")
WIDE_COMMA = "\uff0c"
TRANSLATED = (
    {"male": "男", "female": "女"},
    {"child": "儿童", "teenager": "少年", "young adult": "青年", "middle-aged": "中年", "elderly": "老年"},
    {
        "very low pitch": "极低音调",
        "low pitch": "低音调",
        "moderate pitch": "中音调",
        "high pitch": "高音调",
        "very high pitch": "极高音调",
    },
    {"whisper": "耳语"},
)
ACCENTS = [
    f"{name} accent"
    for name in "american australian british canadian chinese indian japanese korean portuguese russian".split()  # noqa: SIM905
]
DIALECTS = [f"{name}话" for name in "东北 云南 四川 宁夏 桂林 河南 济南 甘肃 石家庄 贵州 陕西 青岛".split()]  # noqa: SIM905
KINDS = [*TRANSLATED, ACCENTS + DIALECTS]  # a voice has at most one of each
CHINESE = {english: chinese for kind in TRANSLATED for english, chinese in kind.items()}
ENGLISH = {chinese: english for english, chinese in CHINESE.items()}


def read_attributes(instructions: str) -> list[str]:
    """In English, but for a dialect."""
    given = [each.strip().lower() for each in re.split(f"[,{WIDE_COMMA}]", instructions) if each.strip()]
    attributes = [ENGLISH.get(each, each) for each in given]
    known = [name for kind in KINDS for name in kind]
    if unknown := [each for each in attributes if each not in known]:
        raise RequestError(
            "instructions", f"there is no attribute {unknown[0][:80]!r}; list some of {', '.join(known)}"
        )
    for kind in KINDS:
        if len(alike := [each for each in attributes if each in kind]) > 1:
            raise RequestError("instructions", f"{alike[0]!r} and {alike[1]!r} cannot go together")
    return attributes


def written(attributes: list[str], text: str) -> str:
    """In the language of a dialect or an accent, or else in the text's."""
    has_accent = any(each in ACCENTS for each in attributes)
    if any(each in DIALECTS for each in attributes) or (HAN.search(text) and not has_accent):
        return WIDE_COMMA.join(CHINESE.get(each, each) for each in attributes)
    return ", ".join(attributes)
