"""Where in a log the clock was set back. Between two such places the records are in order of time.

The file `clock-steps` in the log's folder has a line for each: the position, the time that the clock had reached,
and the `ts` of the record at that position.
"""

import os
from collections.abc import Iterator
from contextlib import suppress

from monitord.clock import DAY, stamp
from monitord.paths import private
from monitord.storage.segments import Snapshot

_NAME = "clock-steps"


def add_step(folder: str, position: int, before: bytes, after: bytes) -> None:
    with open(os.path.join(folder, _NAME), "ab", opener=private) as file:
        file.write(b"\n%d %b %b" % (position, before, after))  # It starts anew after a line that was torn.


def _steps(folder: str) -> Iterator[tuple[int, str, str]]:
    with suppress(FileNotFoundError), open(os.path.join(folder, _NAME), errors="replace") as file:
        for words in map(str.split, file):
            if len(words) == 3 and words[0].isdecimal():
                yield int(words[0]), words[1], words[2]


def first_since(snapshot: Snapshot, folder: str, since: float, now: float) -> int:
    """The position at which the clock first showed `since`, or a later time.

    The times that a step went back over have come twice, and the first is meant, so that no event is missed. But a
    clock that was once years ahead must not spoil every later search. So a past time that is over a day after the
    step means the second.
    """
    wanted, day_before, low = stamp(since), stamp(since - DAY), snapshot.start
    for position, before, after in _steps(folder):
        position = min(max(position, snapshot.start), snapshot.end)
        # A time to come is from before a step, even if no daemon saw how far the clock had got.
        if (day_before <= before) if since > now else (wanted <= before and day_before <= after):
            return snapshot.first_since(wanted, min(low, position), position)
        low = position
    return snapshot.first_since(wanted, low, snapshot.end)
