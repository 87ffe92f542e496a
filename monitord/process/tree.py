"""Finds and ends everything that a command started."""

import os
import signal
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress

import anyio

from monitord.process.platform import LINUX, LISTS_CHILDREN
from monitord.text import one_line, printable

WRAPPER_NAME = "monitord-job"  # In a wrapper's argv, before its job's id.
KEEPER_NAME = "monitord-keeper"  # The first word of its argv.
MARKER = "MONITORD_JOB"  # In the environment of a job's processes.

_MOST_NAMED = 10
_KILL_PATIENCE = 5.0  # A process in uninterruptible sleep may never go.
# Any other error, such as having no descriptor to spare, says nothing about a process. It is left to rise,
# so that the work is done again, rather than a live process being taken for one that has ended.
_GONE = (FileNotFoundError, ProcessLookupError, PermissionError)


def argv_of(pid: int) -> list[str]:
    """Empty for a process that has ended, reaped or not."""
    if LINUX:
        with suppress(*_GONE), open(f"/proc/{pid}/cmdline", "rb", buffering=0) as file:
            return os.fsdecode(file.read(8192)).split("\0")[:-1]
        return []
    import psutil

    with suppress(psutil.Error):
        return psutil.Process(pid).cmdline()
    return []


def is_wrapper(pid: int, job: str) -> bool:
    """A stored pid is signalled only after this check, because it may since have been reused."""
    return argv_of(pid)[-2:] == [WRAPPER_NAME, job]


def _is_spared(pid: int, job: str) -> bool:
    """A command may have started a daemon. That daemon, its keeper and its jobs are not the command's."""
    argv = argv_of(pid)
    # Until its exec, the command itself has the argv of this job's wrapper.
    of_another_job = argv[-2:-1] == [WRAPPER_NAME] and argv[-1] != job
    is_daemon = any(
        os.path.basename(word) == "monitord" and argv[at + 1 : at + 3] == ["daemon", "run"]
        for at, word in enumerate(argv[:5])
    )
    return of_another_job or is_daemon or argv[:1] == [KEEPER_NAME]


def _walk(job: str, roots: Iterable[int], children_of: Callable[[int], Iterable[int]]) -> list[int]:
    found: dict[int, None] = {}
    pending = list(roots)
    while pending:
        pid = pending.pop()
        if pid not in found and not _is_spared(pid, job):
            found[pid] = None
            pending.extend(children_of(pid))
    return list(found)


def _listed_children(pid: int) -> list[int]:
    children: list[int] = []
    with suppress(*_GONE):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(*_GONE), open(f"/proc/{pid}/task/{thread}/children", "rb") as file:
                children.extend(map(int, file.read().split()))
    return children


def _is_running(pid: int) -> bool:
    with suppress(*_GONE), open(f"/proc/{pid}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
        return fields[0] != b"Z" or fields[17] != b"1"  # A zombie's other threads may still run.
    return False


def _scan(wrapper: int | None, job: str) -> list[int]:
    """Look at every process for the wrapper's session or the job's marker."""
    import psutil

    children: defaultdict[int, list[int]] = defaultdict(list)
    roots = []
    for pid in psutil.pids():
        with suppress(psutil.Error, *_GONE):
            process = psutil.Process(pid)
            if process.status() != psutil.STATUS_ZOMBIE:
                children[process.ppid()].append(pid)
                if os.getsid(pid) == wrapper or process.environ().get(MARKER) == job:
                    roots.append(pid)
    if wrapper:
        roots += children[wrapper]
    return _walk(job, sorted(set(roots) - {wrapper}, reverse=True), children.__getitem__)


def descendants(wrapper: int, job: str) -> list[int]:
    """Only where the kernel lists children. The wrapper is a subreaper, so even orphans are below it."""
    return [pid for pid in _walk(job, _listed_children(wrapper), _listed_children) if _is_running(pid)]


async def members(wrapper: int | None, job: str) -> list[int]:
    """The job's live processes, without its wrapper."""
    if wrapper and not is_wrapper(wrapper, job):
        wrapper = None
    if wrapper and LISTS_CHILDREN:
        return descendants(wrapper, job)
    return await anyio.to_thread.run_sync(_scan, wrapper, job)


def wrappers_of(job: str) -> list[int]:
    """The wrapper and its fork, found without their pids. This looks at every process."""
    import psutil

    return [pid for pid in psutil.pids() if is_wrapper(pid, job)]


def find_wrapper(job: str) -> int | None:
    for pid in wrappers_of(job):
        with suppress(*_GONE):
            if os.getsid(pid) == pid:
                return pid
    return None


def are_draining(pids: Iterable[int]) -> bool:
    """Whether one of them reads a pipe that none of them writes to, and so has only a backlog left to pass on."""
    inputs, written = set(), set()
    for pid in pids if LINUX else ():
        with suppress(*_GONE):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with suppress(*_GONE):
                    if (target := os.readlink(link := f"/proc/{pid}/fd/{fd}")).startswith("pipe:"):
                        if os.lstat(link).st_mode & stat.S_IWUSR:
                            written.add(target)
                        elif fd == "0":
                            inputs.add(target)
    return bool(inputs - written)


def describe(pids: Iterable[int]) -> tuple[str, ...]:
    """The first few for a person to read, as in `tail -F x (pid 71)`."""
    named = [(pid, argv) for pid in sorted(pids) if (argv := argv_of(pid))]
    shown = [f"{one_line(printable(' '.join(argv)), 120)} (pid {pid})" for pid, argv in named[:_MOST_NAMED]]
    return (*shown, f"{len(named) - len(shown):,} more") if len(named) > len(shown) else tuple(shown)


def _may_signal(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, PermissionError)
    return True


def send(pids: Iterable[int], *signals: signal.Signals) -> None:
    for pid in pids:
        for number in signals:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)


def kill_wrapper(pid: int | None, job: str) -> None:
    if pid and is_wrapper(pid, job):
        send([pid], signal.SIGKILL)


async def end(wrapper: int | None, job: str, grace: float) -> list[int]:
    """TERM, wait up to `grace` seconds, KILL. Returns those that live on, such as another user's."""
    pids = await members(wrapper, job)
    send(pids, signal.SIGTERM, signal.SIGCONT)
    kill_at = anyio.current_time() + grace
    pause = 0.001
    while anyio.current_time() < kill_at + _KILL_PATIENCE:
        # A walk can miss a process that is being handed to the wrapper just then, so look twice.
        if not pids and not await members(wrapper, job):
            break
        left = kill_at - anyio.current_time()
        if left <= 0:
            if pids and not any(map(_may_signal, pids)):
                break
            send(pids, signal.SIGKILL)
        await anyio.sleep(min(pause, left) if left > 0 else 0.01)
        pause = min(pause * 2, 0.1)
        pids = await members(wrapper, job)
    return pids
