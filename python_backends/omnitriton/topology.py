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
IMAGE_CHAIN = Chain("image_chain", ("ar", "dit", "vae"))

# A line is the stages that serve one checkpoint. Here is each one's longest chain, by the checkpoint's setting.
LINES = {"model": VOICE_CHAIN, "image_model": IMAGE_CHAIN}
LINE_OF = {stage: setting for setting, chain in LINES.items() for stage in chain.stages}


def replica_name(model: str, index: int) -> str:
    """Of a stage or an ensemble: talker, talker_2, talker_3."""
    return f"{model}_{index + 1}" if index else model


def neighbours(stage: str) -> tuple[str, str]:
    """The addresses before and after a stage."""
    line = (FRONT, *LINES[LINE_OF[stage]].stages, FRONT)
    place = line.index(stage)
    return line[place - 1], line[place + 1]
