"""The tokens that come before a picture, and the sizes that the model knows."""

import re
from dataclasses import dataclass, field

from tokenizers import Tokenizer

from omnitriton.families.hunyuan_image.config import Config
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.tokenizer import stand_in_tokenizer
from omnitriton.protocol.errors import SetupError

Size = tuple[int, int]  # width, height

START = "<|startoftext|>"
END = "<|endoftext|>"
MARKS = (
    *(START, END, "<boi>", "<eoi>", "<img>", "<cfg>", "<joint_img_sep>"),
    *("<think>", "</think>", "<recaption>", "</recaption>", "<answer>", "</answer>"),
)
LATER_SIZES = [(768, 1024), (720, 1280), (1024, 768), (1280, 720)]  # only the Instruct checkpoint has their tokens
SECTION = re.compile(r"<(think|recaption)>(.*?)</\1>", re.DOTALL)


@dataclass(frozen=True)
class Prompt:
    """`negative` is as long as `tokens`, with `<cfg>` for every word of the user's and the model's."""

    tokens: list[int] = field(default_factory=list)
    negative: list[int] = field(default_factory=list)

    def __add__(self, other: "Prompt") -> "Prompt":
        return Prompt(self.tokens + other.tokens, self.negative + other.negative)


def trained_sizes(base: int) -> list[Size]:
    """From the widest to the tallest."""
    tall = [(max(base - more, base // 2), base + more) for more in range(0, base + 1, base // 16)]
    return [(height, width) for width, height in tall[:0:-1]] + tall


def marks(config: Config) -> list[str]:
    ratios = [f"<img_ratio_{index}>" for index in range(len(trained_sizes(config.image_base_size)))]
    return [*MARKS, f"<img_size_{config.image_base_size}>", *ratios]


def stand_in(size: int, special: list[str]) -> Tokenizer:
    fixed = {mark: place for place, mark in enumerate(special, size - len(special))}
    tokenizer = stand_in_tokenizer(size, fixed).backend_tokenizer
    tokenizer.add_special_tokens(list(fixed))
    return tokenizer


def read_tokenizer(checkpoint: Checkpoint, config: Config) -> Tokenizer:
    """Without transformers, to which the folder names a class of its own."""
    if checkpoint.dummy and not checkpoint.has("tokenizer.json"):
        return stand_in(config.vocab_size, marks(config))
    try:
        tokenizer = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    except Exception as error:  # it raises nothing narrower
        raise SetupError(f"{checkpoint.name} has no readable tokenizer.json: {error}") from None
    if missing := [mark for mark in marks(config) if tokenizer.token_to_id(mark) is None]:
        raise SetupError(f"{checkpoint.name}: tokenizer.json has no token {missing[0]}")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


class Template:
    """Owns the tokenizers and the table of sizes. It never changes, so the engine and side threads share it."""

    def __init__(self, tokenizer: Tokenizer, config: Config, instruct: bool) -> None:
        self.tokenizer = tokenizer
        self._instruct = instruct
        self._size_mark = f"<img_size_{config.image_base_size}>"
        self.ids = {mark: self._fixed(mark).tokens[0] for mark in MARKS}
        known = enumerate(trained_sizes(config.image_base_size) + LATER_SIZES)
        named = {tokenizer.token_to_id(f"<img_ratio_{index}>"): size for index, size in known}
        self.sizes: dict[int, Size] = {token: size for token, size in named.items() if token is not None}
        self._plain = Tokenizer.from_str(tokenizer.to_str())  # for a user's text, in which a mark stays text
        self._plain.add_special_tokens([token.content for token in tokenizer.get_added_tokens_decoder().values()])
        self._plain.encode_special_tokens = True

    def ratio(self, size: Size) -> int:
        """The token of the trained size whose proportions are nearest."""
        return min(self.sizes, key=lambda token: abs(self.sizes[token][1] / self.sizes[token][0] - size[1] / size[0]))

    def before_pictures(self, system: str) -> Prompt:
        return self._fixed(START + system) + self._turn("\n\n" * bool(system)) + self._turn("User: ")

    def picture(self, size: Size, rows: int) -> tuple[Prompt, int]:
        """An input picture's tokens, and where its `rows` vectors start."""
        head = self._fixed(f"<boi>{self._size_mark}").tokens
        tokens = [*head, self.ratio(size), *[self.ids["<img>"]] * rows, self.ids["<eoi>"]]
        return Prompt(tokens, tokens), len(head) + 1

    def after_pictures(self, text: str) -> Prompt:
        return self._words(text, self._plain) + self._turn("\n\n") + self._turn("Assistant: ")

    def answer(self, written: list[int]) -> Prompt:
        """What the model wrote, split afresh as it was in training, and all up to the token for the proportions."""
        text = self.tokenizer.decode(written, skip_special_tokens=False)
        prompt = Prompt()
        at = 0
        for match in SECTION.finditer(text):
            prompt += self._words(text[at : match.start()], self.tokenizer) + self._fixed(f"<{match[1]}>")
            prompt += self._words(match[2], self.tokenizer) + self._fixed(f"</{match[1]}>")
            at = match.end()
        prompt += self._words(text[at:], self.tokenizer) + self._turn("<answer>")
        return prompt + self._fixed(f"<boi>{self._size_mark}")

    def _fixed(self, text: str) -> Prompt:
        tokens = self.tokenizer.encode(text, add_special_tokens=False).ids
        return Prompt(tokens, tokens)

    def _turn(self, text: str) -> Prompt:
        """The base model was trained with no roles."""
        return self._fixed(text * self._instruct)

    def _words(self, text: str, tokenizer: Tokenizer) -> Prompt:
        tokens = tokenizer.encode(text, add_special_tokens=False).ids
        return Prompt(tokens, [self.ids["<cfg>"]] * len(tokens))
