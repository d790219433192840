"""Whisper's tokens: the special ones, and the prompts that are made of them."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from transformers.models.whisper.tokenization_whisper import LANGUAGES

from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.tokenizer import read_tokenizer
from omnitriton.protocol.errors import SetupError
from omnitriton.stages.encoder.languages import language_codes

MULTILINGUAL_VOCABULARY = 51_865  # the English-only checkpoints have one token fewer
TASKS = ("transcribe", "translate")
LONGEST_PROMPT = 4000  # characters, which is more than the tokens that are kept of it
# A space, or a letter of a script that has none: Thai, Lao, Burmese, Khmer, Japanese and Chinese.
WORD_START = re.compile(r"\s|(?=\w)[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]")


class Vocabulary:
    """Owns the tokenizer and the generation config. It never changes, so any thread may use it."""

    def __init__(self, checkpoint: Checkpoint, config: Any) -> None:
        self._tokenizer = read_tokenizer(checkpoint, config.vocab_size, {}).backend_tokenizer
        self._tokenizer.encode_special_tokens = True  # in a caller's prompt, they are text
        self.generation = self._generation_config(checkpoint, config)
        self.end_of_text: int = config.eos_token_id  # special tokens follow it
        self.start: int = self.generation["decoder_start_token_id"]
        self._no_timestamps: int = self.generation["no_timestamps_token_id"]
        self.no_speech = self._no_timestamps - 1  # its name differs between checkpoints, and its place does not
        self._previous_text = self._no_timestamps - 2
        self.context_tokens: int = config.max_target_positions // 2 - 1
        self.languages: dict[str, int] = {
            name.strip("<|>"): token for name, token in self.generation["lang_to_id"].items()
        }
        tuned_for = language_codes(str(self.generation.get("language") or "").strip("<|>"))
        self.default_languages = [code for code in tuned_for if code in self.languages] or [*self.languages] or ["en"]

    def context(self, prompt: str | None) -> tuple[int, ...]:
        """A caller's prompt, as the text that came before a window. Only its end is kept."""
        if not prompt:
            return ()
        text = " " + prompt.strip()[-LONGEST_PROMPT:]
        tokens = self._text_tokens(self._tokenizer.encode(text, add_special_tokens=False).ids)
        return (self._previous_text, *tokens[-self.context_tokens :])

    def continued(self, context: tuple[int, ...], tokens: list[int]) -> tuple[int, ...]:
        """A context, followed by as much of the end of `tokens` as there is room for."""
        kept = context[1:]
        more = self._text_tokens(tokens)
        more = more[max(0, len(kept) + len(more) - self.context_tokens) :]
        return (self._previous_text, *kept, *more) if more else context

    def prompt(self, language: str, task: str) -> list[int]:
        if not self.languages:
            return [self.start, self._no_timestamps]
        return [self.start, self.languages[language], self.generation["task_to_id"][task], self._no_timestamps]

    def text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(self._text_tokens(tokens))

    def words(self, tokens: list[int]) -> Iterator[tuple[str, slice]]:
        """Each with its tokens. A character may take several, and spaces at the end are left out."""
        word = ""
        first = 0
        unread = 0
        for end in range(1, len(tokens) + 1):
            piece = self.text(tokens[unread:end])
            if piece.endswith("\ufffd") and end < len(tokens):
                continue
            if word.strip() and WORD_START.match(piece):
                yield word, slice(first, unread)
                word = ""
                first = unread
            word += piece
            unread = end
        if word.strip():
            yield word.rstrip(), slice(first, unread)

    def _text_tokens(self, tokens: Sequence[int]) -> list[int]:
        return [token for token in tokens if token < self.end_of_text]

    def _generation_config(self, checkpoint: Checkpoint, config: Any) -> dict[str, Any]:
        """Older checkpoints do not list their special tokens there, so the tokenizer's stand in."""
        token_of = self._tokenizer.token_to_id
        names = [f"<|{code}|>" for code in LANGUAGES]
        found = config.to_dict() | {
            "lang_to_id": {name: token_of(name) for name in names if token_of(name) is not None},
            "task_to_id": {task: token_of(f"<|{task}|>") for task in TASKS},
            "no_timestamps_token_id": token_of("<|notimestamps|>"),
            "is_multilingual": config.vocab_size >= MULTILINGUAL_VOCABULARY,
        }
        given = checkpoint.json("generation_config.json", required=False)
        found |= {key: value for key, value in given.items() if value is not None}
        if found["no_timestamps_token_id"] is None:
            raise SetupError(f"transcriber: {checkpoint.name} has no token <|notimestamps|>")
        return found if found["is_multilingual"] else found | {"lang_to_id": {}}
