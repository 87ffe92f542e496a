"""Prepares a job's folder, and starts its command under a wrapper."""

import errno
import os
import shlex
import subprocess
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import NamedTuple

from monitord import programs
from monitord.errors import Refused
from monitord.limits import LIMITS
from monitord.paths import private
from monitord.process import unattended
from monitord.process.spawner import Spawner
from monitord.process.tree import MARKER
from monitord.process.wrapper import wrap

FIFOS = ("stdout", "stderr", "bell", "release")

# Calls a function with the arguments after it. It may find room for that on a full disk.
type Insist = Callable[..., object]


class Command(NamedTuple):
    script: str  # Shell text. `Command.of` makes it from an argv.
    cwd: str
    env: Mapping[str, str]
    stdin: bytes = b""
    line_buffered: bool = False

    @classmethod
    def of(cls, argv: list[str], cwd: str, env: Mapping[str, str], stdin: bytes = b"") -> Command:
        return cls("exec " + shlex.join(argv), cwd, env, stdin)


def check_fifos(home: str) -> None:
    """Refuse a state folder in which no command could ever start."""
    trial = os.path.join(home, ".fifo")
    try:
        os.mkfifo(trial, 0o600)
    except OSError as error:
        if error.errno in (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL):
            raise Refused(
                f"{home} is on a file system that has no FIFOs ({error.strerror}), and commands need them.",
                "Set MONITORD_HOME to a folder on a local disk.",
            ) from None
    with suppress(OSError):
        os.unlink(trial)


def _write(path: str, content: bytes) -> None:
    with open(path, "wb", opener=private) as file:
        file.write(content)


def as_launched(command: Command, job: str, home: str) -> Command:
    """The command with all that monitord adds to it."""
    env = unattended.without_editor(command.env)
    if command.line_buffered:
        env = unattended.line_buffered(env, home)
    if (
        LIMITS not in env and LIMITS in os.environ
    ):  # The daemon has raised its own, which would break a `select()`.
        env[LIMITS] = os.environ[LIMITS]
    script, env = unattended.past_protected_shells(command.script, env)
    return command._replace(
        script=script, env={**env, MARKER: job, "MONITORD_HOME": home, "PWD": command.cwd}
    )


def prepare(folder: str, command: Command, insist: Insist) -> None:
    insist(os.makedirs, os.path.dirname(folder), 0o700, True)
    insist(os.mkdir, folder, 0o700)
    for name in FIFOS:
        insist(os.mkfifo, f"{folder}/{name}", 0o600)
    insist(_write, f"{folder}/command", os.fsencode(command.script) + b"\n")
    if command.stdin:
        insist(_write, f"{folder}/stdin", command.stdin)
    else:
        insist(os.symlink, os.devnull, f"{folder}/stdin")
    # This takes a block now, so that the wrapper's lines fit even if the disk then fills.
    insist(_write, f"{folder}/status", b"\n")


def launch(folder: str, command: Command, spawner: Spawner) -> None:
    """Start the wrapper in a prepared folder whose FIFOs have a reader."""
    try:
        os.stat(f"{command.cwd}/.")  # Fails just as entering it would.
    except OSError as error:
        raise OSError(error.errno, error.strerror, command.cwd) from None
    argv, env = wrap(folder, os.path.basename(folder), command.env)
    with ExitStack() as stack:
        # The bell stays open on its way to the wrapper, so one with no writer means that none runs or will.
        fifos = []
        for name in ("bell", "stdout", "stderr"):
            fifos.append(
                os.open(f"{folder}/{name}", os.O_WRONLY)
            )  # A plain file must not stand in for a deleted one.
            stack.callback(os.close, fifos[-1])
        spawner.start(argv, env, command.cwd, fifos, f"{folder}/status")


def discard_output(fd: int) -> None:
    """Hand a FIFO to a reader that lasts as long as its writers, so that they never get SIGPIPE."""
    os.set_blocking(fd, True)
    subprocess.run(
        ["/bin/sh", "-c", "exec 3<&0; cat <&3 &"],
        stdin=fd,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={"PATH": programs.system_path()},
        start_new_session=True,
    )
