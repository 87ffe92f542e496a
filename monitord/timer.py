"""The one timer. Everything that waits for a time of day, or for some awake time to pass, waits here."""

import heapq
import itertools
import math
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import anyio

from monitord.awake import AwakeClock
from monitord.clock import Clock

_LONGEST_WAIT = 3.0  # So that a jump of the wall clock, or a laptop's sleep, is noticed.
_POLL_ERROR = 0.0015  # A poll's timeout counts in whole milliseconds, rounded up.
_NAP = 0.0003
_RETRY = 1.0
_BATCH = 32
TRIES = 3  # How often work is tried when its error is not one that passes.

type _Heap = list[tuple[float, int, Hashable]]


class _Armed(NamedTuple):
    ticket: int
    callback: Callable[[], object]
    tries_left: int


class Timer:
    def __init__(self, clock: Clock, on_error: Callable[[Exception], object]) -> None:
        """`on_error` is given what a callback raised, and returns whether that error passes by itself."""
        self._clock = clock
        self._on_error = on_error
        self.awake = AwakeClock(clock)
        self._by_wall: _Heap = []
        self._by_awake: _Heap = []
        self._armed: dict[Hashable, _Armed] = {}
        self._tickets = itertools.count()
        self._earlier = anyio.Event()

    def set(self, key: Hashable, when: float, callback: Callable[[], object], *, awake: bool = False) -> None:
        """Call `callback` once at `when`, in place of whatever `key` was set to.

        A callback that raises is called again a second later: for as long as it takes if the error passes, as a
        full disk does, and otherwise twice more.
        """
        self._arm(key, when, callback, self._by_awake if awake else self._by_wall, TRIES)

    def after(self, key: Hashable, seconds: float, callback: Callable[[], object]) -> None:
        self.set(key, self.awake.now() + seconds, callback, awake=True)

    def _arm(
        self, key: Hashable, when: float, callback: Callable[[], object], heap: _Heap, tries: int
    ) -> None:
        ticket = next(self._tickets)
        self._armed[key] = _Armed(ticket, callback, tries)
        if not heap or when < heap[0][0]:
            self._earlier.set()
        heapq.heappush(heap, (when, ticket, key))
        if len(heap) > 2 * len(self._armed) + 64:
            heap[:] = filter(self._is_armed, heap)
            heapq.heapify(heap)

    def cancel(self, key: Hashable) -> None:
        self._armed.pop(key, None)

    def _is_armed(self, entry: tuple[float, int, Hashable]) -> bool:
        return entry[2] in self._armed and self._armed[entry[2]].ticket == entry[1]

    def _first(self, heap: _Heap) -> float:
        while heap and not self._is_armed(heap[0]):
            heapq.heappop(heap)
        return heap[0][0] if heap else math.inf

    def _next(self) -> tuple[float, _Heap]:
        """The seconds until the next callback is due, and the heap that it is first in."""
        wall = self._first(self._by_wall) - self._clock.now()
        awake = self._first(self._by_awake) - self.awake.now()
        return (wall, self._by_wall) if wall <= awake else (awake, self._by_awake)

    def next_due(self) -> float:
        """By the wall clock."""
        return min(self._first(self._by_wall), self.awake.to_wall(self._first(self._by_awake)))

    def fire_due(self, most: float = math.inf) -> None:
        """Run the callbacks that are due. Whoever moves a simulated clock calls this."""
        while most > 0 and (upcoming := self._next())[0] <= 0:
            most -= 1
            key = heapq.heappop(upcoming[1])[2]
            _, callback, tries = self._armed.pop(key)
            try:
                callback()
            except Exception as error:
                if tries := tries - (not self._on_error(error)):
                    self._arm(key, self.awake.now() + _RETRY, callback, self._by_awake, tries)

    @contextmanager
    def move_on_at(self, when: float | None, *, awake: bool = False) -> Iterator[anyio.CancelScope]:
        """Like `anyio.move_on_after`, by the host's clock. None never comes."""
        with anyio.CancelScope() as scope:
            if when is not None:
                self.set(scope, when, scope.cancel, awake=awake)
            try:
                yield scope
            finally:
                self.cancel(scope)

    def move_on_after(self, seconds: float | None) -> AbstractContextManager[anyio.CancelScope]:
        return self.move_on_at(None if seconds is None else self.awake.now() + seconds, awake=True)

    async def sleep_until(self, when: float) -> None:
        with self.move_on_at(when):
            await anyio.sleep_forever()

    async def run(self, each_round: Callable[[], object] = lambda: None) -> None:
        """`each_round` is called at least every few seconds, and before any callback that is due."""
        while True:
            each_round()
            self.fire_due(_BATCH)
            wait = min(self._next()[0], _LONGEST_WAIT)
            if wait <= _POLL_ERROR:
                if wait > 0:
                    time.sleep(min(wait, _NAP))
                await anyio.sleep(0)
                continue
            self._earlier = anyio.Event()
            # Linux lets a poll run over by a thousandth of its timeout, too.
            with anyio.move_on_after(wait * 0.998 - _POLL_ERROR + _NAP):
                await self._earlier.wait()
