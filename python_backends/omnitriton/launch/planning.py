"""`omnitriton plan`: what each stage needs of a card, how many streams fit, and what would make room.

It reads configs alone, and asks nothing of this machine.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import asdict, replace

from omnitriton.families import registry
from omnitriton.launch.configuration import with_stages
from omnitriton.loading import memory
from omnitriton.loading.memory import GIB, MIB, MemoryNeed
from omnitriton.loading.memory_plan import Card
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.settings import QUANTISED_STAGES, Settings

STREAM_POSITIONS = 1024  # that a stream is reckoned to hold in each cache
ENOUGH_STREAMS = 8  # with fewer, options are listed
LEAST_SAVING = 200 * MIB  # of an option that is listed
COLUMNS = ("Weights", "Working", "Driver", "Cache", "Total")


class Report(NamedTuple):
    lines: list[str]
    fits: bool


class _Outcome(NamedTuple):
    """What a server would do with some settings."""

    settings: Settings  # with its economies
    cards: list[Card]

    @classmethod
    def of(cls, given: Settings) -> "_Outcome":
        return cls.exactly(registry.fitted(given, assumed=True))

    @classmethod
    def exactly(cls, settings: Settings) -> "_Outcome":
        return cls(settings, registry.memory_plan(settings, assumed=True).cards())

    @property
    def fits(self) -> bool:
        return all(memory.fits(card.needs, card.size) for card in self.cards)

    @property
    def size(self) -> int:
        return sum(need.total + need.streamed for card in self.cards for need in card.needs)

    @property
    def streams(self) -> int | None:
        """None if no stage has a cache."""
        cached = [(card, each.stage) for card in self.cards for each in card.processes if each.need.per_position]
        limits = [(_positions(card) // STREAM_POSITIONS, _sequences(self.settings, stage)) for card, stage in cached]
        return min(map(min, limits), default=None)

    @property
    def on_the_host(self) -> int:
        """The bytes of a DiT's blocks that are copied to the card in every step."""
        return max(
            max(0, need.streamed - memory.resident_bytes(card.needs, card.size))
            for card in self.cards
            for need in card.needs
        )

    @property
    def is_cramped(self) -> bool:
        enough = min(ENOUGH_STREAMS, self.settings.sequences)
        return not self.fits or bool(self.on_the_host) or (self.streams is not None and self.streams < enough)

    @property
    def verdict(self) -> str:
        if not self.fits:
            return f"needs {max(map(_least, self.cards)) / GIB:.1f} GiB"
        parts = ["fits"]
        if (streams := self.streams) is not None:
            parts.append(f"with room for {streams} stream{'s' * (streams != 1)} of {STREAM_POSITIONS:,} tokens at once")
        if self.on_the_host:
            parts.append(f"with {self.on_the_host / GIB:.1f} GiB of the DiT on the host")
        return ", ".join(parts)


def report(given: Settings) -> Report:
    outcome = _Outcome.of(given)
    if not outcome.cards:
        return Report(["No stage runs on a GPU."], True)
    lines = [line for card in outcome.cards for line in _table(card, numbered=len(outcome.cards) > 1)]
    lines += ["", f"It {'' if outcome.fits else 'does not fit: it '}{outcome.verdict}."]
    economies = {key: value for key, value in asdict(outcome.settings).items() if value != getattr(given, key)}
    if economies:
        listed = ", ".join(f"{key}: {str(value).lower()}" for key, value in economies.items())
        lines.append(f"To save memory, the server sets {listed}.")
    if outcome.is_cramped and (options := [*_options(given, outcome)]):
        lines += ["", "Options:", *(f"  {advice} ({result.verdict})" for advice, result in options)]
    if not outcome.fits:
        lines.append("With more cards, `serve` divides the stages among them.")
    return Report(lines, outcome.fits)


def _sequences(settings: Settings, stage: str) -> int:
    """A family may have a default of its own."""
    return registry.family_of(stage, settings).settings.sequences


def _positions(card: Card) -> int:
    """In each of its caches."""
    per_position = sum(need.per_position for need in card.needs)
    return max(0, int(memory.spare(card.needs, card.size) * memory.CACHED)) // max(per_position, 1)


def _least(card: Card) -> int:
    caches = memory.FEWEST_POSITIONS * sum(need.per_position for need in card.needs)
    return card.size - memory.spare(card.needs, card.size) + caches


def _table(card: Card, numbered: bool) -> Iterator[str]:
    positions = _positions(card)
    resident = memory.resident_bytes(card.needs, card.size)
    rows = {"tritonserver": [0, 0, memory.SERVER, 0]}
    for _, name, need in card.processes:
        weights = need.fixed + min(need.streamed, resident)
        rows[name] = [weights, need.working, memory.CONTEXT, positions * need.per_position]
    if shared := memory.shared_bytes(card.needs):
        rows["Shared"] = [shared, 0, 0, 0]
    rows["All"] = [sum(column) for column in zip(*rows.values(), strict=True)]
    title = f"GPU {card.number}: " * numbered + f"GiB of {card.size / GIB:.1f}"
    width = max(map(len, [title, *rows]))
    yield title.ljust(width) + "".join(f"{column:>9}" for column in COLUMNS)
    for name, sizes in rows.items():
        yield name.ljust(width) + "".join(f"{size / GIB:9.1f}" for size in [*sizes, sum(sizes)])


def _options(settings: Settings, before: _Outcome) -> Iterator[tuple[str, _Outcome]]:
    """Each comes on top of those before it, until there is room.

    One that saves little, or that the family refuses, is left out.
    """
    joint = ""
    four_bits = None
    for advice, stage, changes in _changes(settings):
        if not before.is_cramped:
            break
        with suppress(SetupError):
            alike = _Outcome.exactly(_changed(before.settings, stage, changes))  # with the same economies
            if before.size - alike.size < LEAST_SAVING:
                continue
            if stage == "thinker":
                four_bits = _in_four_bits(before, alike)
            settings = _changed(settings, stage, changes)
            before = _Outcome.of(settings)
            yield joint + advice, before
            joint = "and "
    if four_bits:
        yield "or, alone, a checkpoint with a 4-bit thinker", four_bits


def _changes(settings: Settings) -> Iterator[tuple[str, str | None, dict[str, Any]]]:
    if settings.image_model:
        yield "dit_quantization: fp8", None, {"dit_quantization": "fp8"}
    for stage in QUANTISED_STAGES:
        if settings.of(stage).quantization == "none":
            yield f"quantization: int8 or fp8 for the {stage}", stage, {"quantization": "int8"}
    yield f"max_num_seqs: {ENOUGH_STREAMS}", None, {"max_num_seqs": ENOUGH_STREAMS}
    yield f"flow_cache_bytes: {GIB // 2}", None, {"flow_cache_bytes": GIB // 2}


def _changed(settings: Settings, stage: str | None, changes: dict[str, Any]) -> Settings:
    if not stage:
        return replace(settings, **changes)
    each = settings.by_stage
    return with_stages(settings, each | {stage: each.get(stage, {}) | changes})


def _in_four_bits(plain: _Outcome, in_eight_bits: _Outcome) -> _Outcome:
    """From 16 bits to 8 saves twice as much as from 8 to 4."""

    def smaller(before: MemoryNeed, after: MemoryNeed) -> MemoryNeed:
        return after._replace(fixed=after.fixed - (before.fixed - after.fixed) // 2)

    cards = []
    for before, after in zip(plain.cards, in_eight_bits.cards, strict=True):
        pairs = zip(before.needs, after.processes, strict=True)
        cards.append(after._replace(processes=[each._replace(need=smaller(need, each.need)) for need, each in pairs]))
    return plain._replace(cards=cards)
