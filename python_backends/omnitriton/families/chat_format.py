"""A checkpoint's tokenizer and chat template."""

import json
import re
from typing import Any

import jinja2
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from omnitriton.errors import RequestError
from omnitriton.families.checkpoint import Checkpoint
from omnitriton.families.stand_in import stand_in_tokenizer
from omnitriton.messages import Attachment, Chat, Turn

TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
WORD_JOINER = "\u2060"


def read_tokenizer(checkpoint: Checkpoint, vocabulary: int, specials: dict[str, int]) -> Any:
    """The arguments describe the stand-in for a dummy checkpoint that has no tokenizer."""
    if checkpoint.dummy and not checkpoint.has(*TOKENIZER_FILES):
        return stand_in_tokenizer(vocabulary, specials)
    return AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)


class ChatFormat:
    """Safe to use from several threads."""

    def __init__(self, tokenizer: Any, template: str | None = None) -> None:
        self._tokenizer, self._template = tokenizer, template or tokenizer.chat_template
        self._encoder = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())  # a copy that nobody reconfigures
        self._encoder.no_padding()
        self._encoder.no_truncation()
        specials = [token.content for token in self._encoder.get_added_tokens_decoder().values() if token.special]
        self._special = re.compile("|".join(map(re.escape, specials)) or r"(?!)")

    def markup(self, text: str) -> list[int]:
        """Tokens of our own text, in which special tokens count."""
        return self._encoder.encode(text, add_special_tokens=False).ids

    def plain(self, text: str) -> list[int]:
        """Tokens of a user's text."""
        return self.markup(self.defuse(text))

    def prompt(self, chat: Chat) -> list[int]:
        """Each attachment is one placeholder token, as the template writes it."""
        if chat.tools and "tools" not in str(self._template):
            raise RequestError("tools", "this model's chat template has no place for tools")
        try:
            text = self._tokenizer.apply_chat_template(
                self.defuse([_message(turn) for turn in chat.turns]),
                tools=self.defuse(json.loads(chat.tools)) if chat.tools else None,
                chat_template=self._template,
                add_generation_prompt=True,
                tokenize=False,
            )
        except jinja2.TemplateError as error:
            raise RequestError(chat.field, f"the model's chat template refused it: {error}") from None
        return self.markup(text)

    def defuse(self, value: Any) -> Any:
        """Users' text stays text: an invisible character keeps `<|im_end|>` in it from ending the turn."""
        if isinstance(value, str):
            return self._special.sub(lambda match: match[0][0] + WORD_JOINER + match[0][1:], value)
        if isinstance(value, dict):
            return {self.defuse(key): self.defuse(item) for key, item in value.items()}
        return [self.defuse(item) for item in value] if isinstance(value, list) else value


def _message(turn: Turn) -> dict[str, Any]:
    parts: list[dict[str, str]] = []
    for part in turn.parts:
        if isinstance(part, Attachment):
            parts.append({"type": part.kind})
        elif parts and parts[-1]["type"] == "text":
            parts[-1]["text"] += f"\n{part}"
        else:
            parts.append({"type": "text", "text": part})
    only_text = all(part["type"] == "text" for part in parts)
    content = "".join(part["text"] for part in parts) if only_text else parts
    calls = json.loads(turn.tool_calls)
    return {"role": turn.role, "content": content} | ({"tool_calls": calls} if calls else {})
