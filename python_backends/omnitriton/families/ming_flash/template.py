"""Ming-flash-omni's prompts, as its makers' processor writes them. The tokenizer's own template has no media."""

import json
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from omnitriton.families.ming_flash import MingFlash
from omnitriton.loading.tokenizer import read_tokenizer_file

TURN_END = "<|role_end|>"
PLACEHOLDERS = {"image": "<imagePatch>", "video": "<framePatch>", "audio": "<audioPatch>"}
MARKS = ("<role>", "</role>", "<image>", "</image>", "<video>", "</video>", "<audio>", "</audio>")
TOOL_TAGS = ("<tool_call>", "</tool_call>")
# A file's marks are part of its run, which takes its placeholder's place.
CHAT = """\
{%- set system = messages[0].role == 'system' %}
{{- '<role>SYSTEM</role>' + (messages[0].content if system else '你是一个友好的AI助手。') }}
{{- '\\n\\ndetailed thinking off<|role_end|>' }}
{%- for message in messages[1 if system else 0:] %}
    {{- '<role>' + ('ASSISTANT' if message.role == 'assistant' else 'HUMAN') + '</role>' }}
    {%- for part in ([{'text': message.content}] if message.content is string else message.content) %}
        {%- if part.type == 'image' %}{{ '<imagePatch>\\n' }}
        {%- elif part.type == 'video' %}<framePatch>
        {%- elif part.type == 'audio' %}<audioPatch>
        {%- else %}{{ part.text }}{% endif %}
    {%- endfor %}<|role_end|>
{%- endfor %}<role>ASSISTANT</role>"""


def thinker_tokenizer(family: MingFlash) -> Any:
    """The tags of a tool's call are saved as special tokens, which a reply's text would lack."""
    config = family.config.llm_config
    marks = [*MARKS, *PLACEHOLDERS.values()]
    stand_ins = {mark: config.vocab_size - 1 - at for at, mark in enumerate(marks)} | {TURN_END: config.eos_token_id}
    tokenizer = read_tokenizer_file(family.checkpoint, config.vocab_size, stand_ins)
    tokenizer.add_tokens([*stand_ins], special_tokens=True)
    saved = json.loads(tokenizer.backend_tokenizer.to_str())
    for token in saved["added_tokens"]:
        token["special"] &= token["content"] not in TOOL_TAGS
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(saved)), eos_token=TURN_END)


def placeholder_ids(tokenizer: Any) -> dict[str, int]:
    return {kind: tokenizer.convert_tokens_to_ids(token) for kind, token in PLACEHOLDERS.items()}
