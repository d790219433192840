"""The names of the models in the repository, and the order in which streams visit them."""

from typing import NamedTuple

FRONT = "front"  # the address of whichever front owns a stream
STAGES = ("encoder", "thinker", "talker", "code2wav")
SAMPLE_RATE = 24_000
FRAME_SECONDS = 0.08  # the unit of the talker's `max_tokens`


class Chain(NamedTuple):
    """An ensemble, and the stages that it passes an envelope through."""

    name: str
    stages: tuple[str, ...]


VOICE_CHAIN = Chain("voice_chain", STAGES)
TEXT_CHAIN = Chain("text_chain", STAGES[:2])
SPEECH_CHAIN = Chain("speech_chain", STAGES[2:])


def neighbours(stage: str) -> tuple[str, str]:
    """The addresses before and after a stage."""
    line = (FRONT, *STAGES, FRONT)
    place = line.index(stage)
    return line[place - 1], line[place + 1]
