"""The keeper's own program. It arrives on stdin, and imports little so that it stays small.

While its daemon lives, it takes keys and values from stdin. Then it waits on its socket, which is its stdout, for
the next daemon to fetch them. Meanwhile it runs the command under the key `restart`, if there is one.
"""

import _signal as signal  # type: ignore[import-not-found]
import _socket as socket
import _struct as struct
import os
import select
import time

_HEAD = struct.Struct("<II")
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
_HOME = os.environ.get("MONITORD_HOME", "")

type Values = dict[bytes, bytes]


def _receive() -> Values:
    values: Values = {}
    with open(0, "rb", closefd=False) as daemon:
        while len(head := daemon.read(_HEAD.size)) == _HEAD.size:
            sizes = _HEAD.unpack(head)
            key, value = map(daemon.read, sizes)
            if (len(key), len(value)) != sizes:
                break
            values[key] = value
            if not value:
                del values[key]
    return values


def _hand_over(listener: socket.socket, values: Values) -> bool:
    """Returns whether the daemon that asked now has a keeper of its own."""
    daemon = socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]
    try:
        daemon.sendall(
            b"".join(_HEAD.pack(len(key), len(value)) + key + value for key, value in values.items())
        )
        daemon.sendall(_HEAD.pack(0, 0))
        return bool(daemon.recv(1))
    except OSError:
        return False
    finally:
        daemon.close()


def _findable(listener: socket.socket, values: Values) -> socket.socket | None:
    """A listener at the keeper's path. None if another keeper has that, or the state folder has been deleted."""
    path = values[b"socket"]
    if not os.path.exists(f"{_HOME}/ledger.sqlite3"):
        return None
    try:
        return listener if os.stat(path).st_ino == int(values[b"inode"]) else None
    except FileNotFoundError:
        pass
    mended = socket.socket(socket.AF_UNIX)
    try:
        mended.bind(path)
        mended.listen()
        values[b"inode"] = b"%d" % os.stat(path).st_ino
    except OSError:
        return listener
    listener.close()
    return mended


def _restart(values: Values) -> int:
    """Returns the new daemon's pid, or 0 if there is no room for another process."""
    argv = values[b"restart"].split(b"\0")
    env = dict(entry.split(b"=", 1) for entry in values[b"restart environment"].split(b"\0"))
    try:
        if pid := os.fork():
            return pid
    except OSError:
        return 0
    try:
        os.setsid()
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        quiet = os.open(os.devnull, os.O_RDWR)
        os.dup2(quiet, 0)
        os.dup2(quiet, 1)
        if os.access(log := f"{_HOME}/daemon.stderr", os.W_OK):
            os.dup2(os.open(log, os.O_WRONLY | os.O_TRUNC), 2)
        os.execve(argv[0], argv, env)
    finally:
        os._exit(127)


def _keep(listener: socket.socket, values: Values) -> None:
    daemon, pause = 0, _FIRST_PAUSE
    restart_at = time.monotonic() + pause
    while found := _findable(listener, values):
        listener = found
        if select.select([listener], [], [], 0.25 if b"restart" in values else 3)[0]:
            if _hand_over(listener, values):
                return
        elif daemon and (ended := os.waitpid(daemon, os.WNOHANG))[0]:
            daemon, pause = 0, min(pause * 2, _LONGEST_PAUSE)
            restart_at = time.monotonic() + pause
            if not ended[1]:  # It found that a person has stopped the daemon.
                del values[b"restart"]
        elif not daemon and b"restart" in values and time.monotonic() >= restart_at:
            daemon, restart_at = _restart(values), time.monotonic() + _LONGEST_PAUSE


def _main() -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.umask(0o077)
    if os.access("/proc/self/comm", os.W_OK):
        with open("/proc/self/comm", "wb") as name:
            name.write(b"monitord-keeper")
    listener = socket.socket(fileno=1)
    listener.listen()  # Again, so that whoever connects is told this process's id, and can continue it.
    values = _receive()
    if b"socket" in values and b"inode" in values:
        _keep(listener, values)


if __name__ == "__main__":
    _main()
