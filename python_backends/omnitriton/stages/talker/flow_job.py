"""The talker's side of a flow-matching decoder."""

from omnitriton.engine.generation import Generation
from omnitriton.stages.talker.worker import TalkerJob

CODES_A_MESSAGE = 4


class FlowTalkerJob(TalkerJob):
    """The decoder cuts its own chunks, so codes go on to it a few at a time, and are never held for the listener."""

    def _is_chunk(self, generation: Generation) -> bool:
        return len(self._unsent) >= CODES_A_MESSAGE

    def _is_awaited(self) -> bool:
        return False
