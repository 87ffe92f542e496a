"""Finds the lines of a block that match, with no Python step for the lines that do not.

A search of the whole block only ever rules lines out. What a pattern means is what it means on one line.
"""

import functools
import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import anyio

from monitord import patterns
from monitord.literals import line_ending_at, literals
from monitord.text import ESCAPE

_ESCAPE = re.compile(ESCAPE.encode())

_ON_THE_LOOP = 0.015  # A block that takes longer is searched again, in a thread.
LINE_TIMEOUT = 1.0
_BLOCK_TIMEOUT = 5.0


class Found(NamedTuple):
    lines: list[bytes]  # They may still have their escapes.
    timed_out: list[str]  # Patterns.


def _stripped(data: bytes) -> bytes:
    return _ESCAPE.sub(b"", data) if b"\x1b" in data else data


class _Text:
    """A block, in each form that some search has needed. It has no escapes, unless they hide no word."""

    def __init__(self, data: bytes, wanted: Sequence[Pattern]) -> None:
        # Looking for escapes in a pattern's words costs half as much as removing them all, or less.
        self.has_escapes = b"\x1b" in data and len(wanted) <= 2 and all(it.sees_past(data) for it in wanted)
        self.data = data if self.has_escapes else _stripped(data)

    @functools.cached_property
    def lower(self) -> bytes:
        return self.data.lower()

    @functools.cached_property
    def decoded(self) -> str:
        return (_stripped(self.data) if self.has_escapes else self.data).decode(errors="replace")

    def line(self, end: int) -> str:
        line = line_ending_at(end, self.data)
        return (_stripped(line) if self.has_escapes else line).decode(errors="replace")

    @functools.cached_property
    def ends(self) -> list[int]:
        """The offset of each line's LF."""
        return list(accumulate(map((1).__add__, map(len, self.data.split(b"\n"))), initial=-1))[1:-1]


class Pattern:
    def __init__(self, source: str) -> None:
        self.source = source
        self._line = patterns.compile_pattern(source, "--on-line")
        self._block = patterns.for_blocks(source)
        self._literals = literals(source)
        self._interruptions = self._literals.interruptions(b"\x1b") if self._literals else None

    def sees_past(self, data: bytes) -> bool:
        """Whether its words can be found in `data` with the escapes left in."""
        return self._interruptions is not None and not self._interruptions.search(data)

    def search(self, text: _Text, until: float) -> Collection[int]:
        """Where the matching lines end. Raises TimeoutError once the monotonic clock passes `until`."""

        def left() -> float:
            if (seconds := until - time.monotonic()) <= 0:
                raise TimeoutError
            return seconds

        known, search = self._literals, self._line.search
        if known and not known.may_be_folded_in(text.data):
            ends = known.lines_in(text.lower if known.blind else text.data)
            if known.exact and not text.has_escapes:
                return ends
            return [end for end in ends if search(text.line(end), timeout=left())]
        candidates = self._candidates(text.decoded, left)
        return [text.ends[number] for number, line in candidates if search(line, timeout=left())]

    def _candidates(self, text: str, left: Callable[[], float]) -> Iterator[tuple[int, str]]:
        number = start = seen = 0
        # Where most lines are candidates, or a search runs on across lines, the block search only costs.
        while self._block and (seen < 32 or seen * 4 < number):
            seconds = left()
            try:
                found = self._block.search(text, start, timeout=seconds)
            except TimeoutError:
                if seconds > _ON_THE_LOOP / 2:
                    self._block = None
                raise
            if not found or (end := text.find("\n", found.start())) < 0:
                return
            number += text.count("\n", start, end)
            yield number, text[text.rfind("\n", 0, end) + 1 : end]
            start, number, seen = end + 1, number + 1, seen + 1
        yield from enumerate(text[start:].split("\n")[:-1], number)

    def search_slowly(self, lines: list[str]) -> tuple[set[int], bool]:
        """For a thread. Returns the matching lines' numbers, and whether the search had to be given up."""
        numbers: set[int] = set()
        until = time.thread_time() + _BLOCK_TIMEOUT
        for number, line in enumerate(lines):
            try:
                if self._line.search(line, timeout=LINE_TIMEOUT, concurrent=True):
                    numbers.add(number)
            except TimeoutError, MemoryError:
                return numbers, True
            if time.thread_time() > until:
                return numbers, True
        return numbers, False


@functools.lru_cache(maxsize=64)
def pattern(source: str) -> Pattern:
    """Monitors often have the same patterns, and then share them."""
    return Pattern(source)


async def find(wanted: Sequence[Pattern], data: bytes) -> Found:
    """The lines of `data`, each ending in LF, that any of the patterns matches."""
    text, ends, timed_out = _Text(data, wanted), set[int](), []
    until = time.monotonic() + _ON_THE_LOOP
    for each in wanted:
        try:
            ends.update(each.search(text, until))
        except TimeoutError:
            lines = text.decoded.split("\n")[:-1]
            slow, gave_up = await anyio.to_thread.run_sync(each.search_slowly, lines, abandon_on_cancel=True)
            ends.update(text.ends[number] for number in slow)
            timed_out += [each.source] * gave_up
            until = time.monotonic() + _ON_THE_LOOP
    return Found([line_ending_at(end, text.data) for end in sorted(ends)], timed_out)
