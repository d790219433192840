"""MiMo-Audio's tokens and its chat template. It was trained with no system turn but the one that sets a voice."""

from typing import Any, NamedTuple

from omnitriton.families.mimo_audio import MimoAudio
from omnitriton.loading.tokenizer import read_tokenizer
from omnitriton.protocol.errors import SetupError
from omnitriton.text.chat_template import ChatTemplate

TURN_MARKS = ["<|im_start|>", "<|im_end|>", "<|endoftext|>"]
# In the order in which the makers add those that a tokenizer lacks.
MARKS = ["<|sosp|>", "<|eosp|>", "<|empty|>", "<|Human|>", "<|SpeechLM|>", "<|sostm|>", "<|eostm|>", "<|eot|>"]
SPOKEN_REPLY = "<|sostm|>"
WRITTEN_REPLY = "<think>\n\n</think>\n"
# It leaves system messages out, so they open the user's turn.
CHAT = """\
{%- for message in messages if message.role != 'system' %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- for part in ([{'text': message.content}] if message.content is string else message.content) %}
        {%- if part.type == 'audio' %}<|sosp|><|empty|><|eosp|>{% else %}{{ part.text }}{% endif %}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}{{ '<|im_start|>assistant\\n' }}"""


class Marks(NamedTuple):
    patch: int  # the token of a position that holds audio
    end_of_text: int  # in a spoken reply, whose audio goes on
    end_of_speech: int
    ends_of_turn: list[int]


class Template(ChatTemplate):
    def __init__(self, family: MimoAudio) -> None:
        size = family.config.vocab_size
        stand_ins = {mark: size - at for at, mark in enumerate(TURN_MARKS + MARKS, 1)}
        self.tokenizer: Any = read_tokenizer(family.checkpoint, size, stand_ins)
        self.tokenizer.add_tokens(MARKS, special_tokens=True)
        super().__init__(self.tokenizer, CHAT)
        tokens = self.markup("".join(stand_ins))
        if len(tokens) != len(stand_ins) or max(tokens) >= size:
            raise SetupError(f"the tokenizer of {family.checkpoint.name} lacks MiMo-Audio's special tokens")
        patch, end_of_text, end_of_speech, end_of_turn = self.markup("<|empty|><|eot|><|eostm|><|im_end|>")
        self.marks = Marks(patch, end_of_text, end_of_speech, [end_of_turn, self.tokenizer.eos_token_id or end_of_turn])
