"""The fronts of the speech line: each turns a request into an opening, and picks its chain."""

from contextlib import suppress

from omnitriton.backends import edge, parsing
from omnitriton.backends.front import Front
from omnitriton.messages import Envelope, Open
from omnitriton.topology import SPEECH_CHAIN, TEXT_CHAIN, VOICE_CHAIN, Chain


class ChatFront(Front):
    name, chains = "chat", (VOICE_CHAIN, TEXT_CHAIN)

    def route(self, inputs: parsing.Inputs) -> tuple[Chain, Open]:
        chat = parsing.chat(inputs)
        return VOICE_CHAIN if "audio" in (chat.parameters.modalities or ["audio"]) else TEXT_CHAIN, chat


class SpeakingFront(Front):
    """Its first request finds out whether this family's speech has to pass the thinker."""

    chains = (SPEECH_CHAIN, VOICE_CHAIN)
    _chain: Chain | None = None

    def find_chain(self) -> Chain:
        if not self._chain:
            with suppress(edge.BrokenChain):  # the request itself will say what is broken
                talker, *_ = edge.trip(self._prefix + SPEECH_CHAIN.name, Envelope(self.name, reports=[])).reports or []
                self._chain = VOICE_CHAIN if talker.capabilities.thinker_reads else SPEECH_CHAIN
        return self._chain or SPEECH_CHAIN


class SpeechFront(SpeakingFront):
    name = "speech"

    def route(self, inputs: parsing.Inputs) -> tuple[Chain, Open]:
        return self.find_chain(), parsing.speech(inputs)


class TranscribeFront(Front):
    name, chains = "transcribe", (TEXT_CHAIN,)

    def route(self, inputs: parsing.Inputs) -> tuple[Chain, Open]:
        return TEXT_CHAIN, parsing.transcription(inputs)
