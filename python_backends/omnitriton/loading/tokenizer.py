"""A tokenizer for a checkpoint that is only a config. It takes any text, and every id decodes to its own text."""

import itertools
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.errors import SetupError

TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
TEMPLATE = """\
{%- if tools %}{{ '<|im_start|>system\\nTools: ' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- if message.content is string %}{{ message.content }}
    {%- else %}{% for part in message.content %}
        {%- if part.type == 'text' %}{{ part.text }}
        {%- elif part.type == 'audio' %}<|audio_start|><|audio_pad|><|audio_end|>
        {%- else %}{{ '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}{% endif %}
    {%- endfor %}{% endif %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


def _words() -> Iterator[str]:
    """Bytes, then a space with each lower-case word of three letters, then of four, and so on."""
    yield from sorted(pre_tokenizers.ByteLevel.alphabet())
    for length in itertools.count(3):
        yield from ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=length))


def stand_in_tokenizer(size: int, fixed: dict[str, int]) -> Any:
    """`fixed` gives the ids that the config relies on. Those written `<|...|>` are special tokens."""
    taken = set(fixed.values())
    vocabulary = fixed | dict(zip(_words(), (token for token in range(size) if token not in taken), strict=False))
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([token for token in fixed if token.startswith("<|")])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE)


def read_tokenizer(checkpoint: Checkpoint, vocabulary: int, specials: dict[str, int], subfolder: str = "") -> Any:
    """The arguments describe the stand-in for a dummy checkpoint that has no tokenizer."""
    if checkpoint.dummy and not checkpoint.has(*(str(Path(subfolder, file)) for file in TOKENIZER_FILES)):
        return stand_in_tokenizer(vocabulary, specials)
    return AutoTokenizer.from_pretrained(checkpoint.folder / subfolder, trust_remote_code=False)


def read_tokenizer_file(
    checkpoint: Checkpoint, vocabulary: int, specials: dict[str, int], kind: Any = PreTrainedTokenizerFast
) -> Any:
    """As `read_tokenizer`, from tokenizer.json, for a checkpoint that may name a tokenizer class in its own code."""
    if checkpoint.has("tokenizer.json"):
        return kind.from_pretrained(checkpoint.folder)
    if checkpoint.dummy:
        return stand_in_tokenizer(vocabulary, specials)
    raise SetupError(f"{checkpoint.name} lacks tokenizer.json")
