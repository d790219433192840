"""The talker's side of a flow-matching decoder."""

from omnitriton.engine.generation import Generation
from omnitriton.protocol.messages import Body, Consumed
from omnitriton.stages.talker.worker import TalkerJob

CODES_A_MESSAGE = 4


class FlowTalkerJob(TalkerJob):
    """The decoder cuts its own chunks, and says how many codes the next one takes. They go on as soon as there are
    that many, and any more a few at a time. None is held for the listener.
    """

    _wanted = 0

    @property
    def is_ahead(self) -> bool:
        return 0 < self._wanted <= self._forwarded

    def feed(self, body: Body) -> None:
        if not isinstance(body, Consumed):
            return super().feed(body)
        self._wanted = body.wanted
        if self._forwarded < self._wanted <= self._forwarded + len(self._unsent) and not self._keeps_passage():
            self._flush()

    def _is_chunk(self, generation: Generation) -> bool:
        missing = self._wanted - self._forwarded
        return len(self._unsent) >= (missing if missing > 0 else CODES_A_MESSAGE)

    def _is_awaited(self) -> bool:
        return False
