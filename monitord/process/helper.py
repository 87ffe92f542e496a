"""A small Python process that works for the daemon: the spawner, or the keeper."""

import os
import pkgutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence

# Fixed now, as the daemon may outlive its installation: an upgrade replaces these files.
_PYTHON = os.path.realpath(sys.executable)
_TIMEOUT = 10.0


def source(name: str) -> bytes:
    """The program in this package's file of that name. Read it at import, for the same reason."""
    return pkgutil.get_data(__package__, name) or b""


class Helper:
    """Its program arrives on stdin, which then stays its link to the daemon."""

    def __init__(
        self, name: str, program: bytes, home: str, *arguments: str, stdout: int = subprocess.DEVNULL
    ) -> None:
        # Its command line names no interpreter and no path, so ending processes by a word such as `python` spares it.
        argv = [name, "-SPs", "-c", f"import posix; exec(posix.read(0, {len(program)}))", *arguments]
        env = {"PYTHONHOME": f"{sys.base_prefix}:{sys.base_exec_prefix}", "MONITORD_HOME": home}
        env |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        self._link, theirs = socket.socketpair()
        with theirs:
            try:
                self._link.sendall(program)
                # In a group of its own within the daemon's session, it is continued by the kernel if it is stopped
                # when the daemon dies.
                self._process = subprocess.Popen(
                    argv,
                    executable=_PYTHON,
                    env=env,
                    stdin=theirs.fileno(),
                    stdout=stdout,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    process_group=0,
                )
            except BaseException:
                self._link.close()
                raise
        self._link.settimeout(_TIMEOUT)

    def wake(self) -> bool:
        """Continue it, in case someone has stopped it. False if it has died."""
        self._process.send_signal(signal.SIGCONT)
        return self._process.returncode is None

    def send(self, data: bytes, fds: Sequence[int] = ()) -> None:
        self._link.sendall(data[socket.send_fds(self._link, [data], fds) :] if fds else data)

    def kill(self) -> None:
        self._link.close()
        self._process.kill()
        self._process.wait()

    def leave(self) -> None:
        """Close the link, and let it run on."""
        self._link.close()
        # A program that embeds the daemon lives on, and must not be left with a zombie.
        threading.Thread(target=self._process.wait, daemon=True).start()
