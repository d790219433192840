"""The names of the models in the repository, and the order in which streams visit them."""

from collections.abc import Iterable
from typing import Final, NamedTuple

FRONT = "front"  # the address of whichever front owns a stream
STAGES = ("encoder", "thinker", "talker", "code2wav")
SAMPLE_RATE: Final = 24_000  # for a caller who names none
FRAME_SECONDS = 0.08  # the unit of the talker's `max_tokens`


class Chain(NamedTuple):
    """An ensemble, and the stages that it passes an envelope through."""

    name: str
    stages: tuple[str, ...]


VOICE_CHAIN = Chain("voice_chain", STAGES)
TEXT_CHAIN = Chain("text_chain", STAGES[:2])
SPEECH_CHAIN = Chain("speech_chain", STAGES[2:])
IMAGE_CHAIN = Chain("image_chain", ("ar", "dit", "vae"))

# The longest chain of the stages that serve each checkpoint, by the checkpoint's setting.
CHAIN_OF = {"model": VOICE_CHAIN, "image_model": IMAGE_CHAIN}
SETTING_OF = {stage: setting for setting, chain in CHAIN_OF.items() for stage in chain.stages}

CHAINS = (VOICE_CHAIN, TEXT_CHAIN, SPEECH_CHAIN, IMAGE_CHAIN)  # a setting's longest comes before its others


class Service(NamedTuple):
    """The public models that go with a front, and the chains that they call."""

    models: tuple[str, ...]
    chains: tuple[Chain, ...]


SPEECH = Service(("speech", "speech_unary", "speech_live", "voices"), (SPEECH_CHAIN,))
SERVICES = {
    "chat": Service(("chat", "chat_unary"), (VOICE_CHAIN, TEXT_CHAIN)),
    "transcribe": Service(("transcribe", "transcribe_unary"), (TEXT_CHAIN,)),
    "speech": SPEECH,
    "speech_live": SPEECH,
    "image": Service(("image", "image_unary"), (IMAGE_CHAIN,)),
    "video": Service(("video", "video_unary"), (IMAGE_CHAIN,)),
}


def services_for(fronts: Iterable[str]) -> list[Service]:
    return [SERVICES[front] for front in fronts if front in SERVICES]


def chains_for(fronts: Iterable[str], thinker_reads: bool = False) -> set[Chain]:
    """Wherever both halves of the voice chain are, it is too, so that one envelope can visit every stage."""
    chains = {chain for service in services_for(fronts) for chain in service.chains}
    return chains | {VOICE_CHAIN} if thinker_reads or {TEXT_CHAIN, SPEECH_CHAIN} <= chains else chains


def replica_name(model: str, index: int) -> str:
    """Of a stage or an ensemble: talker, talker_2, talker_3."""
    return f"{model}_{index + 1}" if index else model


def neighbours(stage: str) -> tuple[str, str]:
    """The addresses before and after a stage."""
    addresses = (FRONT, *CHAIN_OF[SETTING_OF[stage]].stages, FRONT)
    place = addresses.index(stage)
    return addresses[place - 1], addresses[place + 1]
