"""MammothModa2's tokenizer, saved in tiktoken's format, and its chat template, which also asks for pictures."""

import base64
from typing import Any

from transformers import Qwen2Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.tokenization_utils_base import generate_merges

from omnitriton.families.mammoth import Mammoth
from omnitriton.families.mammoth.config import VOCABULARY_FILES
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.tokenizer import stand_in_tokenizer
from omnitriton.protocol.errors import SetupError
from omnitriton.text.chat_template import ChatTemplate

# Those that follow the words, in order. Unused ones come next, and then the picture's.
MARKS = [
    f"<|{name}|>"
    for name in (
        *("endoftext", "im_start", "im_end", "object_ref_start", "object_ref_end", "box_start", "box_end"),
        *("quad_start", "quad_end", "vision_start", "vision_end", "vision_pad", "image_pad", "video_pad"),
    )
]
TAGS = ["<tool_call>", "</tool_call>"]
QWEN3_TAGS = {"<tool_response>": 22, "</tool_response>": 23, "<think>": 24, "</think>": 25}  # from the first mark
UNSAVED_PICTURE_MARKS = 5  # the picture tokens before those in the file
PICTURE_MARKS = ("<|image start|>", "<|image end|>", "<|image token|>")
PUBLISHED_WORDS = 151_643

STAND_IN = """\
{%- if messages[0].role != 'system' %}
    {{- '<|im_start|>system\\nYou are a helpful ' + ('image generator' if t2i_generate else 'assistant') }}
    {{- '.<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- for part in ([{'text': message.content}] if message.content is string else message.content) %}
        {{- '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
    {%- if t2i_generate %}<|image start|>{{ ar_width }}*{{ ar_height }}<|image token|>{% endif %}
{%- endif %}"""


class Template(ChatTemplate):
    def __init__(self, family: Mammoth) -> None:
        self.tokenizer = _read_tokenizer(family)
        self.source = _read_template(family.checkpoint)
        super().__init__(self.tokenizer, self.source)
        self.stops = set(self.markup("<|endoftext|><|im_end|>"))
        _, self.picture_end, self.grid_start = self.markup("".join(PICTURE_MARKS))

    def picture_prompt(self, text: str, rows: int, columns: int) -> list[int]:
        return self.render([{"role": "user", "content": text}], t2i_generate=True, ar_height=rows, ar_width=columns)

    def negative_prompt(self, text: str) -> list[int]:
        system = {"role": "system", "content": "You are a helpful image generator."}
        return self.render([system, {"role": "user", "content": text}], add_generation_prompt=False)


def _read_tokenizer(family: Mammoth) -> Any:
    checkpoint = family.checkpoint
    first_saved = family.config.llm_config.first_picture_token + UNSAVED_PICTURE_MARKS
    if checkpoint.dummy and not checkpoint.has(*VOCABULARY_FILES):
        marks = _numbered(MARKS, PUBLISHED_WORDS) | _numbered([*PICTURE_MARKS], first_saved)
        return stand_in_tokenizer(first_saved + len(PICTURE_MARKS), marks)
    checkpoint.files(*VOCABULARY_FILES)
    try:
        ranks, names = ((checkpoint.folder / file).read_text("utf-8") for file in VOCABULARY_FILES)
        words = _read_ranks(ranks)
        saved = _numbered([name.strip() for name in names.splitlines() if name.strip()], first_saved)
        marks = _numbered(MARKS, len(words)) | {mark: saved[mark] for mark in PICTURE_MARKS}
    except (OSError, ValueError, KeyError) as error:
        raise SetupError(f"{' or '.join(VOCABULARY_FILES)} of {checkpoint.name} is damaged: {error!r}") from None
    tags = _numbered(TAGS, len(words) + len(MARKS))
    if family.config.on_qwen3:
        tags |= {tag: len(words) + at for tag, at in QWEN3_TAGS.items()}
    known = words | marks | tags
    unused = {f"<|extra_{token}|>": token for token in set(range(max(known.values()))) - set(known.values())}
    tokenizer = Qwen2Tokenizer(vocab=known | unused, merges=generate_merges(words))
    tokenizer.add_tokens([*marks, *unused], special_tokens=True)
    tokenizer.add_tokens([*tags])
    return tokenizer


def _numbered(tokens: list[str], first: int) -> dict[str, int]:
    return {token: at for at, token in enumerate(tokens, first)}


def _read_ranks(text: str) -> dict[str, int]:
    letters = bytes_to_unicode()
    pairs = (line.split() for line in text.splitlines() if line)
    return {"".join(letters[byte] for byte in base64.b64decode(token)): int(rank) for token, rank in pairs}


def _read_template(checkpoint: Checkpoint) -> str:
    """From wherever a processor may have saved it."""
    if checkpoint.has("chat_template.jinja"):
        return (checkpoint.folder / "chat_template.jinja").read_text("utf-8")
    for file in "chat_template.json", "tokenizer_config.json":
        if template := checkpoint.json(file, required=False).get("chat_template"):
            return template
    if checkpoint.dummy:
        return STAND_IN
    raise SetupError(f"{checkpoint.name} lacks chat_template.jinja")
