"""What the faults of a round may cost. Every fault that is not named here may cost nothing but time.

- A job is *harmed* if its wrapper was killed or a file of its folder deleted. It may end without its result, once,
  and whoever waited must be told. What it had printed until then stays, in order.
- A request may be refused while the disk is full of another program's file, the daemon has no descriptors or the
  request's directory is gone, and if the spawner or its job is harmed. It must then have no effect.
- A timeout or a silence may be reported only in a round in which awake time was made to pass.
"""

import math
import time
from contextlib import contextmanager

_AFTERMATH = 2.0  # Seconds for which a daemon may still act on a fault that is over.


class Costs:
    def __init__(self):
        self.harmed = set()
        self.time_passed = False
        self._refusing = []

    @contextmanager
    def refusals(self):
        self._refusing.append(span := [time.monotonic(), math.inf])
        try:
            yield
        finally:
            span[1] = time.monotonic() + _AFTERMATH

    def may_refuse(self, asked_at, answered_at):
        return any(start <= answered_at and asked_at <= end for start, end in self._refusing)


class Excuses:
    """Each harmed job excuses one failure."""

    def __init__(self, harmed, begun):
        """`begun` has the jobs whose commands wrote down that they had begun."""
        self._begun, self._others = harmed & begun, len(harmed - begun)

    def use(self, job):
        """For a failure of this job, or with None of a command that never began, whose job is not known."""
        if job is None:
            self._others -= 1
            return self._others >= 0
        found = job in self._begun
        self._begun.discard(job)
        return found

    def use_any(self, jobs):
        return any(map(self.use, jobs)) or self.use(None)
