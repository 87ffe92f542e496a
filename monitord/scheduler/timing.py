"""When a schedule's slots are, and which of them are due or missed. Nothing here does I/O."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Protocol

from monitord.clock import DAY, HOUR, MINUTE


class Timing(Protocol):
    def next_after(self, after: float) -> float | None:
        """The first slot strictly after `after`, if there is one."""

    def count(self, after: float, until: float) -> int:
        """How many slots lie in (after, until]."""


@dataclass(frozen=True, slots=True)
class Every:
    """Slots at a fixed distance from `anchor`, so that lateness never adds up."""

    anchor: float
    interval: float

    def _slot(self, number: int) -> float:
        return self.anchor + number * self.interval

    def _passed(self, instant: float) -> int:
        # Rounding can put the quotient one off at a slot itself, which would fire that slot again.
        number = int((instant - self.anchor) // self.interval) + 1
        while number > 0 and self._slot(number) > instant:
            number -= 1
        return max(number, 0)

    def next_after(self, after: float) -> float:
        return self._slot(self._passed(after) + 1)

    def count(self, after: float, until: float) -> int:
        return self._passed(until) - self._passed(after)


@dataclass(frozen=True, slots=True)
class Once:
    at: float

    def next_after(self, after: float) -> float | None:
        return self.at if after < self.at else None

    def count(self, after: float, until: float) -> int:
        return int(after < self.at <= until)


@dataclass(frozen=True, slots=True)
class Slots:
    """Slots in a row that share one fate."""

    first: float
    last: float
    count: int

    def joined(self, later: Slots) -> Slots:
        return Slots(self.first, later.last, self.count + later.count)


def in_full(interval: float) -> str:
    """An interval as it can be typed, to the millisecond. `span` would round it to two units."""
    rest, text = round(interval * 1000), ""
    if rest < 1000:
        return f"{rest}ms"
    for size, unit in ((DAY, "d"), (HOUR, "h"), (MINUTE, "m")):
        count, rest = divmod(rest, size * 1000)
        text += f"{count}{unit}" if count else ""
    return text + (f"{rest / 1000:g}s" if rest else "")


def take_due(timing: Timing, first: float | None, until: float) -> tuple[Slots | None, float | None]:
    """The slots from `first` up to and including `until`, and the slot after them."""
    if first is None or first > until:
        return None, first
    following = timing.next_after(first)
    if following is None or following > until:
        return Slots(first, first, 1), following

    def none_left_after(instant: float) -> bool:
        slot = timing.next_after(instant)
        return slot is None or slot > until

    # Find the last slot to within a second without visiting those before it, then walk the rest.
    seconds = bisect_left(range(int(until - first) + 1), True, key=lambda n: none_left_after(first + n))
    last, following = first, timing.next_after(first + seconds - 1)
    while following is not None and following <= until:
        last, following = following, timing.next_after(following)
    return Slots(first, last, 1 + timing.count(first, until)), following


def upcoming(timing: Timing, first: float | None, count: int) -> list[float]:
    """Up to `count` slots, starting with `first`."""
    slots: list[float] = []
    while first is not None and len(slots) < count:
        slots.append(first)
        first = timing.next_after(first)
    return slots
