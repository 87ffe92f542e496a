"""The process that suspends a job's processes when its lease lapses, and continues them when it is renewed.

It is a process of its own because the job's processes outlive both the worker and the daemon, and it is when one
of those is dead or stopped that the lease lapses. It only reads, so a full disk does not hinder it.
"""

import os
import signal
from collections.abc import Collection
from contextlib import suppress

import anyio
import psutil

from monitord.fleet.lease import LEASES_FILE, LeasesFile, read_leases
from monitord.process import tree

_READ_EVERY = 0.1  # Also the longest that a job runs on after the machine has slept through its lease.
_SCAN_EVERY = 1.0


def _jobs_of(home: str, sessions: Collection[str]) -> dict[str, int | None]:
    """The names of these sessions' commands that still have a process, each with its wrapper."""
    found: dict[str, int | None] = {}
    for pid in psutil.pids():
        with suppress(psutil.Error):
            env = psutil.Process(pid).environ()
            if (
                env.get("MONITORD_SESSION_ID") in sessions
                and env.get("MONITORD_HOME") == home
                and (job := env.get(tree.MARKER))
            ):
                found.setdefault(job, None)
                # Until its exec, a wrapper's child looks like the wrapper, but leads no session.
                with suppress(ProcessLookupError):
                    if tree.is_wrapper(pid, job) and (not found[job] or os.getsid(pid) == pid):
                        found[job] = pid
    return found


async def processes_of(home: str, sessions: Collection[str]) -> list[int]:
    """All that these sessions' commands have started, parents before their children."""
    if not sessions:
        return []
    jobs = await anyio.to_thread.run_sync(_jobs_of, home, sessions)
    return [pid for job, wrapper in jobs.items() for pid in await tree.members(wrapper, job)]


async def suspend(home: str, sessions: Collection[str]) -> list[int]:
    """Returns the processes, once it is sure that none has started another meanwhile."""
    stopped: list[int] = []
    while new := [pid for pid in await processes_of(home, sessions) if pid not in stopped]:
        tree.send(new, signal.SIGSTOP)
        stopped += new
    return stopped


async def _continue(home: str, sessions: Collection[str]) -> None:
    # Children go first, so that no shell sees one of its commands stopped.
    tree.send(reversed(await processes_of(home, sessions)), signal.SIGCONT)


def _runs(pid: int) -> bool:
    with suppress(psutil.Error):
        return bool(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _sessions(leases: LeasesFile, *, lapsed: bool = False) -> set[str]:
    jobs = (job for job in leases.jobs.values() if not (lapsed and job.lease.left))
    return {session for job in jobs for session in job.sessions}


async def guard(home: str) -> None:
    """Returns when there is no job, or no process of one and no daemon that could start any."""
    path = os.path.join(home, LEASES_FILE)
    leases = read_leases(path) or LeasesFile()
    suspended = _sessions(leases)  # An earlier guard may have been killed while they were.
    scan_at = 0.0
    while True:
        leases = read_leases(path) or leases  # If the file is deleted, its leases still lapse.
        lapsed, is_due = _sessions(leases, lapsed=True), anyio.current_time() >= scan_at
        if is_due or lapsed != suspended:
            await suspend(home, lapsed)
            await _continue(home, suspended - lapsed)
            suspended, scan_at = lapsed, anyio.current_time() + _SCAN_EVERY
        if not leases.jobs:
            return
        is_alone = is_due and not (_runs(leases.daemon) and os.path.isdir(home))
        if is_alone and not await processes_of(home, _sessions(leases)):
            return
        await anyio.sleep(_READ_EVERY)


if __name__ == "__main__":
    anyio.run(guard, os.environ["MONITORD_HOME"])
