"""Starts a command under the wrapper that lets it outlive the daemon.

The wrapper is a shell, the leader of a new session and, on Linux, a child subreaper. It

- holds the read ends of the output FIFOs, so the command blocks rather than dies while no daemon reads;
- writes `<its pid>`, `<the command's pid>` and `<the exit status>` to the file `status`, a line each;
- rings the FIFO `bell` after each of the last two, and closes it after the last;
- then stops itself, to keep unread output alive until a daemon has drained it and kills the wrapper.
"""

import functools
import os
import resource
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import ExitStack
from typing import NamedTuple

from monitord.paths import private
from monitord.process.spawner import Spawner
from monitord.process.tree import MARKER, WRAPPER_NAME

# Job control puts the command in its own process group, out of the way of its own `kill 0`. It goes off
# again so that `wait` ignores a stopped command. A shell that lacks it without a terminal traps instead.
_WRAPPER = """\
exec 3<&0 4>&1 5>&2 6<"$1/stdout" 7<"$1/stderr" </dev/null >>"$1/status" 2>/dev/null
trap : PIPE; ulimit -Sn "$3"; echo $$ || exit
set -m; case $- in *m*) ;; *) trap : HUP INT QUIT TERM;; esac
"$2" "$1/script" <"$1/stdin" >&4 2>&5 3>&- 4>&- 5>&- 6>&- 7>&- &
set +m; echo $!; echo >&3
while wait $!; set -- $?; kill -0 $!; do :; done
exec 4>&- 5>&-; until echo "$1"; do sleep 1; done; echo >&3; exec 3>&-
while :; do kill -STOP $$; done
"""

# The soft limit that children get. The daemon raises its own, which would break their `select()`.
CHILD_FILE_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class Command(NamedTuple):
    script: str  # Shell text. `Command.of` makes it from an argv.
    cwd: str
    env: Mapping[str, str]
    stdin: bytes = b""
    line_buffered: bool = False

    @classmethod
    def of(cls, argv: list[str], cwd: str, env: Mapping[str, str], stdin: bytes = b"") -> Command:
        return cls("exec " + shlex.join(argv), cwd, env, stdin)


@functools.cache
def _shell() -> str:
    return shutil.which("bash") or shutil.which("bash", path=os.defpath) or "/bin/sh"


@functools.cache
def _stdbuf_variables() -> dict[str, str]:
    """What `stdbuf -oL` sets. Setting that directly saves every monitor one exec."""
    program = shutil.which("stdbuf") or shutil.which("gstdbuf") or shutil.which("stdbuf", path=os.defpath)
    if not program:
        return {}
    shown = subprocess.run([program, "-oL", "/usr/bin/env"], env={}, capture_output=True, text=True).stdout
    return dict(line.split("=", 1) for line in shown.splitlines() if "=" in line)


def _line_buffered(env: Mapping[str, str]) -> dict[str, str]:
    result = {**env, "PYTHONUNBUFFERED": "1"}
    # AddressSanitizer refuses to start behind a preloaded library unless it is told not to mind.
    for name, value in {**_stdbuf_variables(), "ASAN_OPTIONS": "verify_asan_link_order=0"}.items():
        known = [part for part in env.get(name, "").split(":") if part and part != value]
        result[name] = value if name.startswith("_STDBUF") else ":".join([*known, value])
    return result


def prepare(folder: str, command: Command) -> None:
    os.mkdir(folder, 0o700)
    for name in ("stdout", "stderr", "bell"):
        os.mkfifo(f"{folder}/{name}", 0o600)
    with open(f"{folder}/script", "wb", opener=private) as file:
        file.write(os.fsencode(command.script) + b"\n")
    if command.stdin:
        with open(f"{folder}/stdin", "wb", opener=private) as file:
            file.write(command.stdin)
    else:
        os.symlink(os.devnull, f"{folder}/stdin")
    with open(f"{folder}/status", "wb", opener=private) as file:
        file.write(b"\n")  # Takes a block now, so that the wrapper's lines fit even if the disk then fills.


def launch(folder: str, command: Command, spawner: Spawner) -> None:
    """Start the wrapper in a prepared folder whose FIFOs have a reader."""
    try:
        os.stat(f"{command.cwd}/.")  # Fails just as entering it would.
    except OSError as error:
        raise OSError(error.errno, error.strerror, command.cwd) from None
    job = os.path.basename(folder)
    env = _line_buffered(command.env) if command.line_buffered else dict(command.env)
    env.update({MARKER: job, "PWD": command.cwd})
    limit = "unlimited" if CHILD_FILE_LIMIT == resource.RLIM_INFINITY else str(CHILD_FILE_LIMIT)
    # With -p, bash ignores BASH_ENV and exported functions, which are meant for the command.
    shell = [_shell(), "-p"] if _shell().endswith("bash") else [_shell()]
    argv = [*shell, "-c", _WRAPPER, "sh", folder, _shell(), limit, WRAPPER_NAME, job]
    with ExitStack() as stack:
        # The bell stays open on its way to the wrapper, so one with no writer means that none runs or will.
        fifos = [
            stack.enter_context(open(f"{folder}/{name}", "wb", 0)) for name in ("bell", "stdout", "stderr")
        ]
        spawner.start(argv, env, command.cwd, [fifo.fileno() for fifo in fifos], f"{folder}/status")


def discard_output(fd: int) -> None:
    """Hand a FIFO to a reader that lasts as long as its writers, so that they never get SIGPIPE."""
    os.set_blocking(fd, True)
    subprocess.run(
        ["/bin/sh", "-c", "exec 3<&0; cat <&3 &"],
        stdin=fd,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={"PATH": os.defpath},
        start_new_session=True,
    )
