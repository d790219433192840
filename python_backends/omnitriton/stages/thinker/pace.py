"""How a thinker keeps pace with a talker that takes one of its tokens for every frame, on a GPU that they share."""

import math
import time

from omnitriton.engine.scheduler import Slack
from omnitriton.protocol.topology import FRAME_SECONDS
from omnitriton.stages.playback import PACED_FIRST_CHUNK, first_chunk

TIGHT = 0.15  # seconds of lead that a usual step with prompts needs
AMPLE = 0.22  # that a step of twice that size needs
LONGEST_REST = 0.04


class TextPace:
    """One spoken reply, from its first token."""

    def __init__(self, prefill_seconds: float, streams: int, prompts: bool) -> None:
        """`streams` are in the thinker, and with `prompts` some other has yet to be read."""
        self.first_chunk = PACED_FIRST_CHUNK if prompts else first_chunk(streams, paced=True)
        # A thinker with one stream rests while the talker reads the prompt, which then takes half as long.
        self._rests_until = time.monotonic() + min(prefill_seconds / 2, LONGEST_REST) * (streams == 1)
        self._tokens = 0
        self._playing_since = math.inf

    @property
    def rest(self) -> float:
        return max(0.0, self._rests_until - time.monotonic())

    @property
    def runs_dry(self) -> float:
        return self._playing_since + self._tokens * FRAME_SECONDS

    def add_token(self) -> None:
        self._tokens += 1
        if self._tokens == self.first_chunk:
            self._playing_since = time.monotonic()


def slack(paces: list[TextPace]) -> Slack:
    lead = min((pace.runs_dry for pace in paces), default=math.inf) - time.monotonic()
    if lead < TIGHT:
        return Slack.NONE
    return Slack.AMPLE if AMPLE < lead < math.inf else Slack.USUAL
