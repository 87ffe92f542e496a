"""The small process that forks wrappers for the daemon.

A wrapper becomes a subreaper between its fork and its exec, and that takes a full fork. In the daemon one would
stall the loop for longer with each monitor, and could deadlock on a lock that another thread holds.
"""

import marshal
import os
import struct
from collections.abc import Mapping, Sequence

from monitord.process.helper import Helper, source
from monitord.process.platform import LINUX

_PROGRAM = source("spawner_main.py")


class Spawner:
    def __init__(self, home: str) -> None:
        self.home = home
        self._helper: Helper | None = None

    def wake(self) -> None:
        if self._helper and not self._helper.wake():
            self.close()

    def start(
        self, argv: Sequence[str], env: Mapping[str, str], cwd: str, stdio: Sequence[int], report: str
    ) -> None:
        """Have a program started in a new session, without waiting for that. An OSError means that it will not be.

        `argv[0]` is its path. `stdio` stays open from now until the program closes it, or has failed to start. The
        reason for such a failure is added to the file `report`, and so are the limits that it could not be given.
        """
        raw = os.fsencode
        variables = {raw(name): raw(value) for name, value in env.items()}
        request = marshal.dumps(([*map(raw, argv)], variables, raw(cwd), raw(report)))
        self.wake()
        self._helper = self._helper or Helper(
            "monitord-spawner", _PROGRAM, self.home, *["subreapers"] * LINUX
        )
        try:
            self._helper.send(struct.pack("Q", len(request)) + request, stdio)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """What it has started goes on. The next `start` makes another spawner."""
        if helper := self._helper:
            self._helper = None
            helper.kill()
