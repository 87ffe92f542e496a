"""How long a host may go on with its jobs without word from the database.

The rules:

- A lease starts before the heartbeat that earns it is sent, and is shorter than the host's timeout. The database
  gives a job away no sooner than a whole timeout after that heartbeat. So the lease always lapses first.
- A lease counts the time that the machine sleeps, since the other hosts do.
- No lease outlasts a reboot.
"""

import time

import msgspec

from monitord.fleet.model import Record
from monitord.process.platform import boot_id

LEASES_FILE = "fleet.leases"  # Written by the daemon, and read by the guard.
GUARD_LOCK = "fleet.guard.lock"

_LONGEST_MARGIN = 10.0
# macOS has no CLOCK_BOOTTIME, but its CLOCK_MONOTONIC runs on during sleep.
_UPTIME = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


class Lease(Record, frozen=True):
    """When it lapses, by two clocks: a paused virtual machine may show the pause only on the wall clock."""

    boot: str = ""
    uptime: float = 0
    wall: float = 0

    @classmethod
    def starting_now(cls, timeout: float) -> Lease:
        seconds = timeout - min(timeout / 3, _LONGEST_MARGIN)
        return cls(boot=boot_id(), uptime=time.clock_gettime(_UPTIME) + seconds, wall=time.time() + seconds)

    @property
    def left(self) -> float:
        """In seconds. Zero once it has lapsed."""
        if self.boot != boot_id():
            return 0
        return max(min(self.uptime - time.clock_gettime(_UPTIME), self.wall - time.time()), 0)

    @property
    def lapsed_for(self) -> float:
        """In seconds, as far as that is known."""
        return max(time.clock_gettime(_UPTIME) - self.uptime, 0) if self.boot == boot_id() else 0


class LeasedJob(Record, frozen=True):
    lease: Lease = Lease()
    sessions: frozenset[str] = frozenset()  # The job's own, and all that descend from it.


class LeasesFile(Record, frozen=True):
    daemon: int = 0  # The pid of its writer.
    jobs: dict[str, LeasedJob] = msgspec.field(default_factory=dict)


def read_leases(path: str) -> LeasesFile | None:
    try:
        with open(path, "rb") as file:
            return msgspec.json.decode(file.read(), type=LeasesFile)
    except OSError, msgspec.DecodeError:
        return None
