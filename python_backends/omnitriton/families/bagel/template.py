"""BAGEL's prompts. They have no roles: each text stands between two marks, and a reply begins with the first."""

from typing import Any

from omnitriton.families.bagel import Bagel
from omnitriton.loading.tokenizer import read_tokenizer
from omnitriton.protocol.errors import SetupError
from omnitriton.text.chat_template import ChatTemplate

START = "<|im_start|>"
END = "<|im_end|>"
PICTURE_START = "<|vision_start|>"  # in a chat's prompt, it is also the placeholder of a whole picture
PICTURE_END = "<|vision_end|>"
MARKS = (START, END, PICTURE_START, PICTURE_END)
CHAT = """\
{%- for message in messages %}
    {%- for part in ([{'text': message.content}] if message.content is string else message.content) %}
        {%- if part.type == 'image' %}<|vision_start|>
        {%- elif part.text %}{{ '<|im_start|>' + part.text + '<|im_end|>' }}{% endif %}
    {%- endfor %}
{%- endfor %}<|im_start|>"""
# The system prompt that it was trained to plan a picture with.
PLANNING = (
    "You should first think about the planning process in the mind and then generate the image. \n"
    "The planning process is enclosed within <think> </think> tags, i.e. <think> planning process here </think> "
    "image here"
)


class Template(ChatTemplate):
    def __init__(self, family: Bagel) -> None:
        size = family.config.llm.vocab_size
        stand_ins = {mark: size - len(MARKS) + at for at, mark in enumerate(MARKS)}
        self.tokenizer: Any = read_tokenizer(family.checkpoint, size, stand_ins)
        super().__init__(self.tokenizer, CHAT)
        if missing := [mark for mark in MARKS if self.escape_specials(mark) == mark]:
            raise SetupError(f"the tokenizer of {family.checkpoint.name} lacks the special token {missing[0]}")
        self.start, self.end, *self.picture_marks = self.markup("".join(MARKS))

    def text(self, text: str) -> list[int]:
        return [self.start, *self.plain(text), self.end]
