"""The program that starts a confined command, and stays outside its sandbox to look after it.

It arrives as text, followed by a call of `main`, and runs on the standard library alone.

bubblewrap can only protect a path that exists. So a missing one gets a *placeholder*: an empty folder, which git
ignores. The last sandbox to use a placeholder removes it.
"""

import _thread
import fcntl
import os
import select
import signal
import stat
import sys
import time

_CANNOT_RUN = 126
_PLACEHOLDER = 0o1700  # Its mode tells it from a person's folder.
_LISTS = ("LD_PRELOAD", "DYLD_INSERT_LIBRARIES", "ASAN_OPTIONS")  # Line buffering adds to these.
_ENDINGS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_LOOK_EVERY = 0.25
_LEFTOVERS_GET = 1.0

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def main(plan: dict[str, Any]) -> None:
    env = _environment(plan["carried"])
    for number in (
        signal.SIGPIPE,
        signal.SIGXFSZ,
    ):  # Python ignores these, and the command would inherit that.
        signal.signal(number, signal.SIG_DFL)
    held: dict[str, int] = {}
    try:
        if "sandbox_exec" in plan:
            _become_sandbox_exec(plan, env)
        status = _supervise(plan, env, held)
    except Exception as error:  # Status 1 would pass for the command's answer.
        status = _fail(f"The sandbox could not be set up: {error}.")
    finally:
        _remove_placeholders(held)
    sys.exit(status)


def _fail(why: str) -> int:
    print(f"monitord: {why}", file=sys.stderr)
    return _CANNOT_RUN


def _environment(prefix: str) -> dict[str, str]:
    """The command's own variables, and those that were added as its job started."""
    added = {name: value for name, value in os.environ.items() if not name.startswith(prefix)}
    own = {name.removeprefix(prefix): value for name, value in os.environ.items() if name not in added}
    env = {
        name: value for name, value in added.items() if name not in ("PATH", "LC_ALL", "EDITOR", "_")
    } | own
    env |= {name: added[name] for name in ("PWD", "MONITORD_JOB") if name in added}
    return env | {name: f"{own[name]}:{added[name]}" for name in _LISTS if name in own and name in added}


def _become_sandbox_exec(plan: dict[str, Any], env: dict[str, str]) -> None:
    """System Integrity Protection keeps the variables from acting on sandbox-exec itself."""
    import tempfile

    with tempfile.TemporaryFile() as script:
        script.write(plan["script"])
        script.seek(0)
        os.set_inheritable(script.fileno(), True)
        argv = [*plan["sandbox_exec"], plan["shell"], f"/dev/fd/{script.fileno()}"]
        os.execve(argv[0], argv, env)


def _piped(content: bytes) -> str:
    """A descriptor from which bubblewrap reads `content`, which so touches no disk."""
    read, write = os.pipe()

    def feed() -> None:
        with open(write, "wb") as file:
            file.write(content)

    _thread.start_new_thread(feed, ())
    os.set_inheritable(read, True)
    return str(read)


def _open_exactly(path: str) -> str:
    """A descriptor to mount, so that nobody can put a link in the path's place meanwhile."""
    fd = os.open(path, os.O_PATH)
    if os.readlink(f"/proc/self/fd/{fd}") != path:
        raise OSError(f"{path} has just been moved")
    os.set_inheritable(fd, True)
    return str(fd)


def _mount_options(mounts: list[tuple[str, str]], held: dict[str, int]) -> list[str]:
    options, last = [], []
    for path, allowed in mounts:
        if allowed == "write":
            options += ["--bind-fd", _open_exactly(path), path]
        elif allowed == "read":
            if _hold_place(path, held):
                options += ["--ro-bind-fd", _open_exactly(path), path]
        elif os.path.isdir(path):
            options += ["--perms", "0111", "--tmpfs", path]
            last += ["--remount-ro", path]
        else:
            options += ["--ro-bind", os.devnull, path]
    return options + last


def _hold_place(path: str, held: dict[str, int]) -> bool:
    """Make sure that the path exists until this sandbox ends. False if nobody with these rights can create it."""
    while True:
        try:
            os.mkdir(path, _PLACEHOLDER)
        except FileExistsError:
            pass
        except OSError:
            parent = os.path.dirname(path)
            if os.statvfs(parent).f_flag & os.ST_RDONLY or not (
                os.access(parent, os.W_OK) or os.stat(parent).st_uid == os.getuid()
            ):
                return False
            raise
        try:
            found = os.lstat(path)
            if found.st_mode & ~stat.S_ISGID != stat.S_IFDIR | _PLACEHOLDER:
                return True
            held[path] = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            continue
        fcntl.flock(held[path], fcntl.LOCK_SH)
        if os.fstat(held[path]).st_nlink:  # Otherwise its last user removed it just now.
            return True


def _remove_placeholders(held: dict[str, int]) -> None:
    """Removing a folder also lifts every mount on it, so one that an agent's own sandbox uses stays."""
    mounted = _mount_points() if held else set()
    for path, fd in held.items():
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.listdir(fd):
                os.chmod(fd, stat.S_IRWXU)  # Somebody has put files in it, so it is theirs now.
            elif os.fsencode(path) not in mounted:
                os.rmdir(path)
        except OSError:
            pass  # Another sandbox still uses it.
        os.close(fd)


def _mount_points() -> set[bytes]:
    """Those of this user's other mount namespaces."""
    seen, points = {os.readlink("/proc/self/ns/mnt")}, set[bytes]()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            if (namespace := os.readlink(f"/proc/{pid}/ns/mnt")) not in seen:
                with open(f"/proc/{pid}/mountinfo", "rb") as file:
                    points.update(line.split(b" ")[4] for line in file)
                seen.add(namespace)
        except OSError:
            continue
    return {point.decode("unicode_escape").encode("latin-1") for point in points}


def _identity(path: str) -> tuple[int, int] | None:
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino


def _supervise(plan: dict[str, Any], env: dict[str, str], held: dict[str, int]) -> int:
    signals: list[int] = []
    for ending in _ENDINGS:
        signal.signal(ending, lambda number, _: signals.append(number))
    options = [*plan["options"], *_mount_options(plan["mounts"], held), "--chdir", os.getcwd()]
    protected = {path: _identity(path) for path, allowed in plan["mounts"] if allowed != "write"}
    reports, report = os.pipe()
    os.set_inheritable(report, True)
    options += ["--json-status-fd", str(report)]
    if plan["seccomp"]:
        options += ["--seccomp", _piped(plan["seccomp"]), "--file", _piped(plan["script"]), "/dev/command"]
    command = (
        "/dev/command" if plan["seccomp"] else f"/dev/fd/{_piped(plan['script'])}"
    )  # /dev is then the real one.
    options += [word for name, value in env.items() for word in ("--setenv", name, value)]
    arguments = _piped(b"".join(os.fsencode(word) + b"\0" for word in options))
    argv = [plan["bwrap"], "--args", arguments, plan["shell"], command]
    bwrap = os.posix_spawn(argv[0], argv, {}, setpgroup=0)
    os.close(report)

    with open(reports, "rb", buffering=0) as file:
        init, said, changed = _Init(file.readline()), b"", None
        while not (changed := _changed(protected)):
            if select.select([file], [], [], _LOOK_EVERY)[0]:
                if not (more := file.read(4096)):
                    break
                said += more
            elif signals and not select.select([file], [], [], 0.05)[0]:
                # A stop signals every process. bubblewrap has outlived this signal, so it came here alone.
                os.killpg(bwrap, signals.pop())
    if changed:
        os.kill(bwrap, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(bwrap, 0)[1])
    # A signal ends bubblewrap at once, but the command keeps the time that whoever sent it allows.
    while status < 0 and not changed and not init.ends_within(_LOOK_EVERY):
        changed = _changed(protected)
    if not init.ends_within(0 if changed else _LEFTOVERS_GET):
        init.kill()
    if changed:
        return _fail(
            f"The command was ended, as {changed} was replaced and its sandbox no longer protected it."
        )
    if status < 0:
        return 128 - status
    if b"exit-code" not in said:
        return _fail("bubblewrap could not set up the sandbox. It needs unprivileged user namespaces.")
    return status


def _changed(protected: dict[str, tuple[int, int] | None]) -> str | None:
    """A protected path that was replaced from outside, which lifts the mount on it."""
    return next((path for path, identity in protected.items() if _identity(path) != identity), None)


class _Init:
    """The sandbox's process 1, from bubblewrap's first line of JSON. All else in there ends with it."""

    def __init__(self, report: bytes) -> None:
        self._stat: int | None = None  # An open file stays with this process, even if its pid is used again.
        try:
            self._pid = int(report.partition(b'"child-pid":')[2].replace(b",", b" ").split()[0])
            self._stat = os.open(f"/proc/{self._pid}/stat", os.O_RDONLY)
        except IndexError, OSError:
            pass

    def _runs(self) -> bool:
        try:
            return self._stat is not None and os.pread(self._stat, 512, 0).rpartition(b") ")[2][:1] != b"Z"
        except ProcessLookupError:
            return False

    def ends_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while (runs := self._runs()) and time.monotonic() < deadline:
            time.sleep(0.005)
        return not runs

    def kill(self) -> None:
        try:
            os.kill(self._pid, signal.SIGKILL)
        except ProcessLookupError:
            return
        self.ends_within(5)
