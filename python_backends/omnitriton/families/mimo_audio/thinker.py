"""The thinker stage writes replies that are only text. The talker writes a spoken one itself, between its patches."""

from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Body, Consumed, Open, Prompt, TalkerRequest
from omnitriton.stages.thinker.worker import ThinkerWorker
from omnitriton.stages.worker import Job, Port

ONLY_WRITTEN = "this model speaks as it writes, so that needs a reply whose modalities are only text"


class MimoThinker(ThinkerWorker):
    def open(self, port: Port, opening: Open) -> Job:
        if not (isinstance(opening, Prompt) and opening.voice):
            return super().open(port, opening)
        opening.parameters.refuse_chat_keys(ONLY_WRITTEN)
        if opening.parameters.offered_tools:
            raise RequestError("tools", ONLY_WRITTEN)
        return _HandOver(port, opening)


class _HandOver(Job):
    """It lasts until the talker has read the encoder's vectors."""

    def __init__(self, port: Port, prompt: Prompt) -> None:
        self._port = port
        port.forward(TalkerRequest(prompt))
        if not prompt.media:
            port.finish()

    def feed(self, body: Body) -> None:
        if isinstance(body, Consumed):
            self._port.acknowledge()
            self._port.finish()
