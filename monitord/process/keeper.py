"""The small process that outlives the daemon. It holds what must stay off the disk, and restarts a killed daemon.

To the keeper that is all just bytes under keys. Each daemon takes them from the last keeper and starts one of its
own, so a keeper always has the code of the daemon that it serves. A keeper that dies is replaced by its daemon.
"""

import os
import signal
import socket
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress

from monitord.environment import pack
from monitord.paths import Paths
from monitord.process.helper import Helper, source
from monitord.process.peer import peer_of
from monitord.process.tree import KEEPER_NAME

_PROGRAM = source("keeper_main.py")
_HEAD = struct.Struct(
    "<II"
)  # The sizes of a key and its value. An empty value deletes, and an empty key ends a list.
_TIMEOUT = 10.0


def _entry(key: str, value: bytes) -> bytes:
    name = os.fsencode(key)
    return _HEAD.pack(len(name), len(value)) + name + value


class Keeper:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._values: dict[str, bytes] = {}
        self._helper: Helper | None = None
        self._listening: os.stat_result | None = None
        self._predecessor: socket.socket | None = None
        self._active = False

    def inherit(self) -> dict[str, bytes]:
        """What the last daemon's keeper holds. That one stays until `start`."""
        found: dict[str, bytes] = {}
        link = self._predecessor = socket.socket(socket.AF_UNIX)
        link.settimeout(_TIMEOUT)
        with suppress(OSError, struct.error):  # There is none, or it has just died.
            link.connect(self._paths.socket("keeper"))
            if pid := peer_of(link).pid:
                os.kill(pid, signal.SIGCONT)
            with link.makefile("rb") as stream:
                while (sizes := _HEAD.unpack(stream.read(_HEAD.size)))[0]:
                    key, value = map(stream.read, sizes)
                    if len(value) == sizes[1]:
                        found[os.fsdecode(key)] = value
        return found

    def start(self) -> None:
        self._active = True
        self.mend()

    def put(self, key: str, value: bytes | None) -> None:
        """None deletes. If the keeper cannot be reached, `mend` brings a new one up to date."""
        if self._values.get(key) == value:
            return
        if value:
            self._values[key] = value
        else:
            self._values.pop(key, None)
        with suppress(OSError):
            if self._helper and self._helper.wake():
                self._helper.send(_entry(key, value or b""))
                return
        self._listening = None
        with suppress(OSError):
            self.mend()

    def restart_with(self, argv: Sequence[str], env: Mapping[str, str]) -> None:
        """Have the keeper run this if the daemon goes. With no `argv`, it does not."""
        self.put("restart environment", pack(env) if argv else None)
        self.put("restart", b"\0".join(map(os.fsencode, argv)) or None)

    def _is_sound(self) -> bool:
        with suppress(FileNotFoundError):
            if self._helper and self._helper.wake() and self._listening:
                return os.path.samestat(self._listening, os.stat(self._paths.socket("keeper")))
        return False

    def mend(self) -> None:
        """Make sure that a keeper runs and can be found, if there is anything to keep."""
        if not self._active:
            return
        if self._values and not self._is_sound():
            earlier, self._helper = self._helper, self._new_helper()
            if earlier:
                earlier.kill()
        if predecessor := self._predecessor:
            self._predecessor = None
            with suppress(OSError), predecessor:
                predecessor.send(b"\n")

    def _new_helper(self) -> Helper:
        path = self._paths.socket("keeper")
        draft = path.removesuffix("sock") + "new"
        with suppress(FileNotFoundError):
            os.unlink(draft)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(draft)
            os.chmod(draft, 0o600)
            listener.listen()
            helper = Helper(KEEPER_NAME, _PROGRAM, self._paths.home, stdout=listener.fileno())
        try:
            found = os.stat(draft)
            own = {"socket": os.fsencode(path), "inode": b"%d" % found.st_ino}
            helper.send(b"".join(_entry(key, value) for key, value in (own | self._values).items()))
            os.rename(draft, path)  # Last, so that whoever connects finds a keeper that has everything.
        except BaseException:
            helper.kill()
            raise
        self._listening = found
        return helper

    def close(self, *, kill: bool = False) -> None:
        """The keeper stays if it has anything to keep, unless `kill` is given."""
        helper, self._helper, self._active = self._helper, None, False
        if self._predecessor:
            self._predecessor.close()
        if helper and self._values and not kill:
            helper.wake()
            helper.leave()
        elif helper:
            helper.kill()
            with suppress(OSError):
                if self._listening and os.path.samestat(
                    self._listening, os.stat(self._paths.socket("keeper"))
                ):
                    os.unlink(self._paths.socket("keeper"))
