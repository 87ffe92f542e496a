"""The shell that lets a command outlive the daemon.

The wrapper is the leader of a new session and, on Linux, a child subreaper. It

- holds the read ends of the output FIFOs, so the command blocks rather than dies while no daemon reads;
- writes `<its pid>`, `<the command's pid>` and `<the exit status>` to the file `status`, a line each;
- rings the FIFO `bell` after each of the last two, and closes it after the last;
- then waits, to keep unread output alive, until a daemon that has drained it kills the wrapper;
- or, if the daemon writes to the FIFO `release` instead, stays for as long as anything that the command started.
  Whatever calls monitord from there is still known by its descent.

Only SIGKILL ends it early. Its script comes in a variable, so ending processes by a word in their command line,
such as `sleep` or `wait`, never matches it. It is the system's small shell where that can do the job, because
hundreds may sit idle: only the command needs bash.
"""

import functools
import os
import shlex
from collections.abc import Mapping

from monitord import programs
from monitord.process.platform import LINUX
from monitord.process.tree import WRAPPER_NAME

_VARIABLE = "MONITORD_WRAPPER"

# Its own variables start with MONITORD_, so that none overwrites one that is meant for the command.
_SCRIPT = """\
unset MONITORD_WRAPPER
trap : HUP INT QUIT PIPE ALRM TERM USR1 USR2
exec 3<&0 4>&1 5>&2 6<{folder}/stdout 7<{folder}/stderr 8<>{folder}/release </dev/null >>{folder}/status 2>/dev/null
[ -p {folder}/release ] && echo $$ || exit
{start}
exec 4>&- 5>&-; until echo "$1"; do {sleep} 1; done; echo >&3; exec 3>&-
until read -r MONITORD_LINE <&8; do :; done
exec 6<&- 7<&- 8<&- >/dev/null; cd /
while read -r MONITORD_LINE </proc/$$/task/$$/children; [ "$MONITORD_LINE" ]; do MONITORD_LINE=; {sleep} 2; done
"""
_COMMAND = "{shell} {folder}/command <{folder}/stdin >&4 2>&5 3>&- 4>&- 5>&- 6>&- 7>&- 8>&-"

# Either way the command leads a process group, so that its own `kill 0` misses the wrapper. This one runs it in the
# foreground, since a shell without job control has its background commands ignore SIGINT. The bell has no reader
# while no daemon runs, hence the trap.
_WITH_SETSID = """\
(trap : PIPE; read -r MONITORD_PID MONITORD_LINE </proc/self/stat; echo $MONITORD_PID; echo >&3
exec {setsid} {command})
set -- $?"""
# Job control goes off again so that `wait` ignores a stopped command.
_WITH_JOB_CONTROL = """\
set -m; {command} &
set +m; echo $!; echo >&3
while wait $!; set -- $?; kill -0 $!; do :; done"""


@functools.cache
def _tool(name: str) -> str | None:
    return programs.system(name)


def shell() -> str:
    """The one that runs users' commands."""
    return _tool("bash") or "/bin/sh"


def wrap(folder: str, job: str, env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """The argv and the environment of the wrapper for a prepared folder."""
    quoted, setsid = shlex.quote(folder), LINUX and _tool("setsid")
    command = _COMMAND.format(shell=shlex.quote(shell()), folder=quoted)
    start = (_WITH_SETSID if setsid else _WITH_JOB_CONTROL).format(
        setsid=shlex.quote(setsid or ""), command=command
    )
    script = _SCRIPT.format(folder=quoted, start=start, sleep=shlex.quote(_tool("sleep") or "/bin/sleep"))
    # dash has no job control without a terminal, and drops a variable whose name it cannot read, such as a function
    # that bash has exported.
    small = setsid and all(name.isascii() and name.isidentifier() for name in env)
    program = "/bin/sh" if small else shell()
    # With -p, bash ignores BASH_ENV and exported functions, which are meant for the command.
    flags = ["-p"] if _is_bash(program) else []
    argv = [program, *flags, "-c", f'eval "${_VARIABLE}"', WRAPPER_NAME, job]
    return argv, {**env, _VARIABLE: script}


@functools.cache
def _is_bash(program: str) -> bool:
    return "bash" in os.path.basename(os.path.realpath(program))
