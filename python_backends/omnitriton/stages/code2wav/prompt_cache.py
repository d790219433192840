"""Which pages hold the solved blocks of a flow's prompts, so that a chunk does not compute its voice's clip again."""

from collections import OrderedDict
from dataclasses import dataclass


@dataclass
class CachedPrompt:
    pages: list[int]
    ready: bool = False  # whether a call has written them
    users: int = 0


class PromptCache:
    """Owns the pages' numbers, on the engine thread. Of the prompts that no stream uses, the oldest goes first."""

    def __init__(self, pages: int) -> None:
        """Page 0 is nobody's."""
        self._free = list(range(1, pages))
        self._prompts: OrderedDict[bytes, CachedPrompt] = OrderedDict()

    def acquire(self, key: bytes, blocks: int) -> CachedPrompt | None:
        """None if those in use leave too few pages. Its user lowers `users` when it has finished."""
        if key not in self._prompts:
            if not self._make_room(blocks):
                return None
            self._prompts[key] = CachedPrompt([self._free.pop() for _ in range(blocks)])
        self._prompts.move_to_end(key)
        self._prompts[key].users += 1
        return self._prompts[key]

    def _make_room(self, blocks: int) -> bool:
        unused = [key for key, prompt in self._prompts.items() if not prompt.users]
        if len(self._free) + sum(len(self._prompts[key].pages) for key in unused) < blocks:
            return False
        while len(self._free) < blocks:
            self._free += self._prompts.pop(unused.pop(0)).pages
        return True
