"""Awake time: seconds that pass only while the machine runs, whatever is done to its clock.

Timeouts, silence and pacing count it, and wakes and schedules keep the wall clock. It starts out equal to the wall
clock, and falls behind or gets ahead by each sleep and each setting of the clock.
"""

from monitord.clock import Clock

_SLACK = 1.0  # Reading two clocks takes a moment, so a smaller change between them is no jump.


class AwakeClock:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.offset = clock.now() - clock.monotonic()  # Awake time less monotonic time.
        self.known_skew = 0.0  # The wall clock less awake time, since the last jump that was dealt with.

    def now(self) -> float:
        return self._clock.monotonic() + self.offset

    @property
    def skew(self) -> float:
        """The wall clock less awake time. It is steady between jumps, so that a deadline is always shown alike."""
        measured = self._clock.now() - self.now()
        return measured if abs(measured - self.known_skew) > _SLACK else self.known_skew

    def to_wall(self, when: float) -> float:
        """What the wall clock will show at that awake time, unless it jumps before."""
        return when + self.skew
