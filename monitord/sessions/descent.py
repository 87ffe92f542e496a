"""Finds the job that a calling process descends from.

A script can drop or change its variables, but not its ancestors. In order, the signs are:

1. The nearest ancestor that is a wrapper of this state folder. On Linux a wrapper adopts its job's orphans, so
   this holds for as long as the wrapper lives.
2. A wrapper that leads the process session of the caller or of an ancestor, for an orphan elsewhere.
3. The variables that the caller or an ancestor was started with.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from monitord.process.platform import LINUX
from monitord.process.tree import MARKER, WRAPPER_NAME, argv_of


class Descent(NamedTuple):
    job: str  # The name of the job's folder.
    session_id: str | None
    session_hidden: bool = False  # macOS does not show the environment of every process.


def _parent(pid: int) -> int | None:
    """None if there is no such process."""
    if LINUX:
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return int(file.read(1024).rpartition(b")")[2].split(maxsplit=2)[1])
        return None
    import psutil

    with suppress(psutil.Error, OSError):
        return psutil.Process(pid).ppid()
    return None


def _job_variables(pid: int) -> Mapping[str, str]:
    """The environment that a process was started with. It may be left empty if it names no job."""
    if LINUX:
        with suppress(OSError), open(f"/proc/{pid}/environ", "rb", buffering=0) as file:
            if MARKER.encode() in (block := file.read()):
                return dict(entry.partition("=")[::2] for entry in os.fsdecode(block).split("\0"))
        return {}
    import psutil

    with suppress(psutil.Error, OSError):
        return psutil.Process(pid).environ()
    return {}


def _wrapped_job(pid: int) -> str | None:
    with suppress(OSError):
        if (argv := argv_of(pid))[-2:-1] == [WRAPPER_NAME]:
            return argv[-1]
    return None


def _leader(pid: int) -> int:
    with suppress(OSError):
        return os.getsid(pid) or pid
    return pid


def lineage(pid: int) -> list[int]:
    """The process and its ancestors, nearest first. Empty if it has gone."""
    found: list[int] = []
    at = pid
    while at and at not in found:
        if (parent := _parent(at)) is None:
            # An ancestor that has just ended has left its children to another, so the walk starts over.
            return lineage(pid) if len(found) and _parent(found[-1]) != at else found
        found.append(at)
        at = parent
    return found


def from_variables(env: Mapping[str, str], home: str) -> Descent | None:
    if (job := env.get(MARKER)) and env.get("MONITORD_HOME") == home:
        return Descent(job, env.get("MONITORD_SESSION_ID") or None)
    return None


def from_processes(pids: list[int], home: str) -> Descent | None:
    """The job of the state folder `home` that a `lineage` leads to."""
    foreign = set()  # A job of another state folder passes its name on to a command that sets MONITORD_HOME.
    for pid in dict.fromkeys((*pids, *map(_leader, pids))):
        if job := _wrapped_job(pid):
            env = _job_variables(pid)
            if env.get("MONITORD_HOME") == home or os.path.isdir(os.path.join(home, "jobs", job)):
                return Descent(job, env.get("MONITORD_SESSION_ID") or None, session_hidden=not env)
            foreign.add(job)
    named = [
        it for pid in pids if (it := from_variables(_job_variables(pid), home)) and it.job not in foreign
    ]
    # The oldest process of the nearest job has had the least chance to change its session's variable.
    return next((it for it in reversed(named) if it.job == named[0].job), None)
