"""Looks at the agents' processes. psutil is loaded only once an agent is involved."""

import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

_START_SLACK = 5.0
_TICK = 0.02  # The kernel rounds a start time down to a hundredth of a second.


class Process(NamedTuple):
    pid: int
    argv: list[str]
    program: str
    has_terminal: bool
    started_at: float

    def is_named(self, name: str) -> bool:
        """Installers vary: `claude.exe`, `.opencode`, `codex-x86_64-…`, or a version number behind a link."""
        names = (os.path.basename(path).lstrip(".") for path in (self.program, *self.argv[:1]))
        return any(found == name or found.startswith((f"{name}.", f"{name}-")) for found in names)

    def runs_script(self, name: str) -> bool:
        return any(os.path.basename(word) == name and "/" in word for word in self.argv[1:2])


def find(pid: int) -> Process | None:
    import psutil

    with suppress(psutil.Error):
        facts = psutil.Process(pid).as_dict(["cmdline", "exe", "status", "create_time"])
        if facts["status"] != psutil.STATUS_ZOMBIE:
            # Not psutil's `terminal`, which knows only the terminals that existed at its first call.
            return Process(
                pid, facts["cmdline"] or [], facts["exe"] or "", _reads_a_terminal(pid), facts["create_time"]
            )
    return None


def still(name: str, pid: int, alive_at: float) -> Process | None:
    """The agent that had this pid at that time, if it lives.

    Either sign will do: a start time moves when the clock is set, and an agent may run under another name.
    """
    process = find(pid)
    return (
        process
        if process and (process.is_named(name) or process.started_at <= alive_at + _START_SLACK)
        else None
    )


def exact_start(process: Process) -> float:
    """On Linux `started_at` counts from a boot time in whole seconds: too rough to compare with a file's time."""
    if sys.platform != "linux":
        return process.started_at
    import psutil

    booted_at = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return round(booted_at + process.started_at - psutil.boot_time() + _TICK, 2)


def _reads_a_terminal(pid: int) -> bool:
    try:
        return os.readlink(f"/proc/{pid}/fd/0").startswith(("/dev/pts/", "/dev/tty"))
    except OSError:
        return True  # Where that cannot be told, it is safer to take a session for open.


def ancestors(pid: int | None) -> Iterator[Process]:
    """Nearest first."""
    import psutil

    with suppress(psutil.Error):
        while pid and (pid := psutil.Process(pid).ppid()):
            if process := find(pid):
                yield process


def named(name: str) -> list[Process]:
    """This looks at every process, so call it in a thread."""
    import psutil

    pids = [each.pid for each in psutil.process_iter(["name"]) if name in (each.info["name"] or "")]
    return [process for process in map(find, pids) if process and process.is_named(name)]


def has_open(pid: int, path: str) -> bool:
    import psutil

    with suppress(psutil.Error):
        return os.path.realpath(path) in (file.path for file in psutil.Process(pid).open_files())
    return False


def environment(pid: int) -> dict[str, str] | None:
    import psutil

    with suppress(psutil.Error):
        return psutil.Process(pid).environ() or None
    return None


def options(argv: Sequence[str], arity: Mapping[str, str]) -> list[list[str]]:
    """The options in `argv` that `arity` names, each with its values. An arity is `0`, `1`, or `+` for many."""
    return _split(argv[1:], arity)[0]


def without_options(arguments: Sequence[str], arity: Mapping[str, str]) -> list[str]:
    return _split(arguments, arity)[1]


def _split(arguments: Sequence[str], arity: Mapping[str, str]) -> tuple[list[list[str]], list[str]]:
    found: list[list[str]] = []
    others: list[str] = []
    wanted = "0"
    for index, word in enumerate(arguments):
        name, equals, value = word.partition("=")
        if word == "--":
            return found, [*others, *arguments[index:]]
        if name in arity:
            found.append([name, value] if equals else [name])
            wanted = "0" if equals else arity[name]
        elif arity.get(word[:2]) == "1":  # As in -mgpt.
            found.append([word[:2], word[2:]])
            wanted = "0"
        elif word.startswith("-") or wanted == "0":
            others.append(word)
            wanted = "0"
        else:
            found[-1].append(word)
            wanted = "+" if wanted == "+" else "0"
    return found, others
