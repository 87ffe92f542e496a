"""Tells whether a caller's process still runs, in this daemon or a later one."""

import os
import zlib
from typing import NamedTuple

from monitord.process.platform import boot_id
from monitord.process.tree import argv_of
from monitord.sessions.caller import Caller

LOOK_EVERY = 0.25  # The seconds between two looks at a caller that something waits for.


def _checksum(pid: int) -> int | None:
    """It tells a process from a later one with its pid. The command line itself may hold a secret."""
    argv = argv_of(pid)
    return zlib.crc32(os.fsencode("\0".join([boot_id(), *argv]))) if argv else None


class Presence(NamedTuple):
    pid: int
    checksum: int

    @classmethod
    def of(cls, caller: Caller) -> Presence | None:
        """None if the daemon cannot see the caller's process, as when that is in another container."""
        checksum = _checksum(caller.pid) if caller.pid and caller.pid_is_local else None
        return cls(caller.pid, checksum) if caller.pid and checksum is not None else None

    def lasts(self) -> bool:
        return _checksum(self.pid) == self.checksum
