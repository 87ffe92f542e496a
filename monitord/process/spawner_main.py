"""The spawner's own program. It arrives on stdin, and imports little so that it starts and forks quickly.

Each request after it is its length with three descriptors, and then a marshalled tuple for `_start`.
"""

import _signal as signal  # type: ignore[import-not-found]
import _socket as socket
import ctypes
import marshal
import os
import resource
import struct
import sys

_LENGTH = struct.Struct("Q")
_DESCRIPTORS = struct.Struct("3i")
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl if sys.argv[1:] == ["subreapers"] else None


def _tell(report: bytes, line: str) -> None:
    try:
        with open(report, "ab", buffering=0) as file:
            file.write(line.encode() + b"\n")
    except OSError:
        return


def _set_limit(name: str, value: str) -> bool:
    """Returns whether the caller's limit now holds. If not, it is as near to that as this process may go."""
    if name == "nice":
        os.setpriority(os.PRIO_PROCESS, 0, int(value))
    elif name == "cpus":
        mask = int(value, 16)
        getattr(os, "sched_setaffinity")(0, [cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1])  # noqa: B009
    else:
        kind, (soft, hard) = getattr(resource, f"RLIMIT_{name}"), map(int, value.split(":"))
        try:
            resource.setrlimit(kind, (soft, hard))
        except ValueError:  # Only root may raise a hard limit.
            most = resource.getrlimit(kind)[1]
            fits = soft != resource.RLIM_INFINITY and soft <= most
            resource.setrlimit(kind, (soft if fits else most, most))
            return fits
    return True


def _set_limits(limits: str, report: bytes) -> None:
    """`limits` is in the form that `monitord.limits` gives."""
    unmet = []
    for word in limits.split():
        try:
            met = _set_limit(*word.split("="))
        except OSError, ValueError, TypeError, AttributeError, OverflowError:
            met = False
        unmet += [word.partition(":")[0]] * (not met)
    if unmet:
        _tell(report, f"unmet {' '.join(unmet)}")


def _become(
    fds: tuple[int, ...], argv: list[bytes], env: dict[bytes, bytes], cwd: bytes, report: bytes
) -> None:
    os.setsid()
    if _prctl:
        _prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for standard, fd in enumerate(fds):
        os.dup2(fd, standard)
    os.closerange(3, max(fds) + 1)
    if umask := env.pop(b"MONITORD_UMASK", None):
        os.umask(int(umask, 8))
    os.chdir(cwd)
    _set_limits(env.pop(b"MONITORD_LIMITS", b"").decode(), report)
    os.execve(argv[0], argv, env)


def _start(
    fds: tuple[int, ...], argv: list[bytes], env: dict[bytes, bytes], cwd: bytes, report: bytes
) -> None:
    spawner = os.getpid()
    try:
        if not os.fork():
            _become(fds, argv, env, cwd, report)
    except (OSError, ValueError) as error:
        _tell(report, f"failed {getattr(error, 'errno', 0)} {getattr(error, 'strerror', error)}")
    finally:
        if os.getpid() != spawner:
            os._exit(127)


def _reset_signals() -> None:
    """Commands would inherit ignored and blocked signals, such as the SIGQUIT of a shell's background job."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals():
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the wrappers.


def _serve(daemon: socket.socket) -> None:
    """Returns once the daemon has gone. A request that it left unfinished starts nothing."""
    while True:
        head, extras, _, _ = daemon.recvmsg(_LENGTH.size, socket.CMSG_SPACE(_DESCRIPTORS.size))
        if not head:
            return
        (length,), fds = _LENGTH.unpack(head), _DESCRIPTORS.unpack(extras[0][2])
        request = b""
        while len(request) < length:
            if not (more := daemon.recv(length - len(request))):
                return
            request += more
        _start(fds, *marshal.loads(request))
        for fd in fds:
            os.close(fd)


if __name__ == "__main__":
    _reset_signals()
    _serve(socket.socket(fileno=0))
