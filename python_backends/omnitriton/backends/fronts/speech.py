"""The chat, speech and transcription fronts: each turns a request into an opening, and picks its chain."""

from contextlib import suppress

from omnitriton.backends.fronts import parsing
from omnitriton.backends.fronts.base import Front, Route
from omnitriton.backends.fronts.sent_files import RequestFiles, SentFiles
from omnitriton.backends.transport import triton_utils
from omnitriton.protocol.errors import NO_IMAGE_MODEL, RequestError
from omnitriton.protocol.messages import Chat, Envelope
from omnitriton.protocol.topology import IMAGE_CHAIN, SPEECH_CHAIN, TEXT_CHAIN, VOICE_CHAIN, Chain

NO_OUTPUT = "this model repository has no output for them: build it again"


class ChatFront(Front):
    name = "chat"
    chains = (VOICE_CHAIN, TEXT_CHAIN, IMAGE_CHAIN)

    def initialize(self, args: dict[str, str]) -> None:
        self._sent = SentFiles()
        super().initialize(args)

    def route(self, inputs: parsing.Inputs) -> Route:
        files = RequestFiles(self._sent)
        chat = parsing.chat(inputs, files)
        if chat.parameters.wants_image:
            return self._route_to_picture(chat)
        if "logprobs" not in self._outputs:
            chat.parameters.refuse(("logprobs",), NO_OUTPUT)
        chain = VOICE_CHAIN if "audio" in (chat.parameters.modalities or ["audio"]) else TEXT_CHAIN
        return Route(chain, chat, files, unwanted=("progress",))

    def _route_to_picture(self, chat: Chat) -> Route:
        if "image_output" not in self._outputs:
            raise RequestError("sampling_parameters.modalities", f"it asks for pictures, and {NO_OUTPUT}")
        if self._settings.chains and IMAGE_CHAIN.name not in self._settings.chains.split(","):
            raise RequestError("sampling_parameters.modalities", NO_IMAGE_MODEL)
        unwanted = () if "text" in (chat.parameters.modalities or ()) else ("text_output",)
        return Route(IMAGE_CHAIN, parsing.picture_reply(chat, self._settings), unwanted=unwanted)


class SpeakingFront(Front):
    """Its first request finds out whether this family's speech has to pass the thinker."""

    chains = (SPEECH_CHAIN, VOICE_CHAIN)
    _chain: Chain | None = None

    def find_chain(self) -> Chain:
        if not self._chain:
            with suppress(triton_utils.BrokenChain):  # the request itself will say what is broken
                envelope = triton_utils.send_envelope(self._prefix + SPEECH_CHAIN.name, Envelope(self.name, reports=[]))
                talker, *_ = envelope.reports or []
                self._chain = VOICE_CHAIN if talker.capabilities.thinker_reads else SPEECH_CHAIN
        return self._chain or SPEECH_CHAIN


class SpeechFront(SpeakingFront):
    name = "speech"

    def route(self, inputs: parsing.Inputs) -> Route:
        return Route(self.find_chain(), parsing.speech(inputs))


class TranscribeFront(Front):
    name = "transcribe"
    chains = (TEXT_CHAIN,)

    def route(self, inputs: parsing.Inputs) -> Route:
        files = RequestFiles()
        request = parsing.transcription(inputs, files.attach)
        if request.parameters.timestamps and "segments" not in self._outputs:
            raise RequestError("sampling_parameters.timestamps", NO_OUTPUT)
        return Route(TEXT_CHAIN, request, files)
