"""The lock that a daemon holds for as long as it uses a state folder."""

import fcntl
import os
import time
from contextlib import ExitStack, suppress

from monitord.errors import Refused
from monitord.paths import Paths, private


class FolderLock:
    """It locks the folder itself as well as `daemon.lock`, so deleting that file lets no second daemon in."""

    def __init__(self, paths: Paths, *, wait: bool = False) -> None:
        self._paths = paths
        paths.create()
        with ExitStack() as undo:
            self._folder = os.open(paths.home, os.O_RDONLY)
            undo.callback(os.close, self._folder)
            with suppress(OSError):  # NFS locks only what is open for writing, which no folder can be.
                self._take(self._folder, wait)
            self._file = self._open()
            undo.callback(os.close, self._file)
            self._take(self._file, wait)
            undo.pop_all()

    def __enter__(self) -> FolderLock:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._file)
        os.close(self._folder)

    def _open(self) -> int:
        return private(self._paths.daemon_lock, os.O_WRONLY | os.O_CREAT)

    def _take(self, fd: int, wait: bool) -> None:
        for _ in range(10):  # A client that looks for a daemon holds the lock for an instant.
            with suppress(BlockingIOError):
                fcntl.flock(fd, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            time.sleep(0.01)
        raise Refused(f"A daemon already runs in {self._paths.home}.", "See `monitord daemon status`.")

    def has_state(self) -> bool:
        """False once the folder has been deleted, moved or emptied. A ledger that goes alone is put back."""
        paths = self._paths
        with suppress(FileNotFoundError, NotADirectoryError):
            in_place = os.path.samestat(os.fstat(self._folder), os.stat(paths.home))
            return in_place and any(map(os.path.exists, (paths.ledger, paths.daemon_lock)))
        return False

    def mend(self) -> None:
        """Make `daemon.lock` again if someone has deleted it."""
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(self._file), os.stat(self._paths.daemon_lock)):
                return
        earlier, self._file = self._file, self._open()
        os.close(earlier)
        with suppress(Refused):
            self._take(self._file, wait=False)
