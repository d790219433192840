"""Where an utterance's frames are cut for the audio decoder, which normalises over time and looks ahead.

The cuts are fixed, so the audio does not depend on how fast the frames come. No torch.
"""

from typing import NamedTuple

FIRST_ENDS = (20, 40, 60, 100, 160)  # frames. A listener never waits, if a talker's step takes 34 ms or less
CHUNK = 100  # between later ends
BEFORE = 250  # these two are the makers': the earlier frames that a window has,
LOOKAHEAD = 40  # and the last that it leaves to the next. The first windows leave fewer
LONGEST_WINDOW = BEFORE + CHUNK


class Window(NamedTuple):
    start: int
    end: int
    played: slice  # the frames that it is for, counted from its start


def next_end(frames: int) -> int:
    """The first that is more than this."""
    later = frames + CHUNK - (frames - FIRST_ENDS[-1]) % CHUNK
    return next((end for end in FIRST_ENDS if end > frames), later)


def lookahead(end: int) -> int:
    return min(LOOKAHEAD, end * 2 // 5)


def next_window(decoded: int, frames: int, ended: bool) -> Window | None:
    """After the one that ended at `decoded`, now that there are this many `frames`."""
    start = max(0, decoded - BEFORE)
    first = decoded - lookahead(decoded) - start
    if frames >= (end := next_end(decoded)):
        return Window(start, end, slice(first, end - lookahead(end) - start))
    return Window(start, frames, slice(first, None)) if ended else None


def fills_a_window(frames: int, unsent: int) -> bool:
    """Whether the last `unsent` of an utterance's `frames` let the decoder go on."""
    return frames >= next_end(frames - unsent)
