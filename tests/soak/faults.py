"""The faults. Each is a context manager that takes the rig, the round's work and a source of chance.

One that finds nothing to hit raises `NoTarget`, and does not count. `costs.py` says what each may cost.
"""

import os
import resource
import shutil
import signal
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil

from monitord.clock import DAY, HOUR, MINUTE
from tests.soak.bad_clients import connect, garbage, stalled_client
from tests.soak.rig import processes

_LOOK_FOR = 0.3  # Seconds to wait for a target.


class NoTarget(Exception):
    pass


def _pick(chance, candidates):
    """Half of the time this waits for a new one, to hit what is short-lived or just starting."""
    first, until = candidates(), time.monotonic() + _LOOK_FOR
    known = first if chance.random() < 0.5 else []
    while not (found := [it for it in candidates() if it not in known]) and time.monotonic() < until:
        time.sleep(0.005)
    if not (found := found or candidates()):
        raise NoTarget
    return chance.choice(found)


def _signal(rig, pid, number):
    rig.note(number.name, pid)
    try:
        os.kill(pid, number)
    except ProcessLookupError:
        raise NoTarget from None


def _helper(rig, chance, name):
    if not (found := [it for it in rig.helpers(name) if it.state != "Z"]):
        raise NoTarget
    return chance.choice(found).pid


def _wrapper(chance):
    return _pick(chance, lambda: [(it.pid, it.job) for it in processes() if it.job])


@contextmanager
def kill_daemon(rig, work, chance):
    rig.kill_daemon(rig.pid)
    if chance.random() < 0.15:
        _kill_while_it_recovers(rig, chance)
    yield


def _kill_while_it_recovers(rig, chance):
    def recovering():
        for process in processes():
            with suppress(psutil.Error):
                files = psutil.Process(process.pid).open_files() if process.is_daemon else ()
                if any("ledger" in it.path for it in files):
                    return process.pid

    until = time.monotonic() + 5  # On a full disk it may not get that far.
    while not (pid := recovering()) and time.monotonic() < until:
        time.sleep(0.01)
    if pid:
        time.sleep(chance.uniform(0, 0.05))
        rig.kill_daemon(pid)


@contextmanager
def kill_keeper(rig, work, chance):
    _signal(rig, _helper(rig, chance, "keeper"), signal.SIGKILL)
    yield


@contextmanager
def stop_keeper(rig, work, chance):
    _signal(rig, _helper(rig, chance, "keeper"), signal.SIGSTOP)
    yield


@contextmanager
def kill_spawner(rig, work, chance):
    with work.costs.refusals():
        _signal(rig, _helper(rig, chance, "spawner"), signal.SIGKILL)
        yield


@contextmanager
def stop_spawner(rig, work, chance):
    _signal(rig, _helper(rig, chance, "spawner"), signal.SIGSTOP)
    yield


@contextmanager
def kill_wrapper(rig, work, chance):
    pid, job = _wrapper(chance)
    with work.costs.refusals():
        work.harm(job)
        _signal(rig, pid, signal.SIGKILL)
        yield


@contextmanager
def stop_wrapper(rig, work, chance):
    pid, job = _wrapper(chance)
    rig.note("of", job)
    _signal(rig, pid, signal.SIGSTOP)
    yield


def _delete(rig, path):
    rig.note("delete", path.relative_to(rig.box.state))
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink(missing_ok=True)
    else:
        raise NoTarget


@contextmanager
def delete_socket_or_lock(rig, work, chance):
    _delete(rig, rig.box.state / chance.choice(["daemon.sock", "daemon.lock", "start.lock", "keeper.sock"]))
    yield


@contextmanager
def delete_views_or_reserve(rig, work, chance):
    path = rig.box.state / chance.choice(["queues", "goals", "reserve"])
    _delete(rig, chance.choice([path, chance.choice(sorted(path.glob("*")) or [path])]))
    yield


@contextmanager
def delete_job_files(rig, work, chance):
    """One file, or one job's folder."""
    folder = rig.box.state / "jobs" / _pick(chance, rig.jobs)
    with work.costs.refusals():
        work.harm(folder.name)
        _delete(rig, chance.choice([folder, *sorted(folder.glob("*"))]))
        yield


@contextmanager
def delete_all_jobs(rig, work, chance):
    if not (jobs := rig.jobs()):
        raise NoTarget
    with work.costs.refusals():
        for job in jobs:  # As `rm -r` does, but noting each.
            work.harm(job)
            with suppress(NoTarget):
                _delete(rig, rig.box.state / "jobs" / job)
        with suppress(OSError):
            (rig.box.state / "jobs").rmdir()
        yield


@contextmanager
def delete_directory(rig, work, chance):
    with work.costs.refusals():
        shutil.rmtree(work.doomed, ignore_errors=True)
        yield
        work.doomed.mkdir(exist_ok=True)


@contextmanager
def full_disk(rig, work, chance):
    """Another program fills it."""
    over, filler = threading.Event(), rig.disk / "filler"
    spare, greedy = chance.choice([0, 0, 1, 3, 12]) * 4096, chance.random() < 0.5

    def fill():
        for step in (1 << 20, 4096):
            with suppress(OSError):
                while True:
                    os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, step)

    def take_what_is_freed():
        while greedy and not over.wait(0.01):
            fill()

    with work.costs.refusals(), open(filler, "ab", buffering=0) as file:
        fill()
        file.truncate(max(0, filler.stat().st_size - spare))
        (thread := threading.Thread(target=take_what_is_freed)).start()
        try:
            yield
        finally:
            over.set()
            thread.join()
            filler.unlink()


@contextmanager
def flood(rig, work, chance):
    """A monitor prints more than the disk holds. It goes on through the faults that follow."""
    if not work.flood(chance):
        raise NoTarget
    yield


@contextmanager
def no_descriptors(rig, work, chance):
    if not (pid := rig.pid):
        raise NoTarget
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    with work.costs.refusals(), ExitStack() as stack:
        # With a few to spare, an operation fails half-way rather than at its first step.
        resource.prlimit(
            pid, resource.RLIMIT_NOFILE, (len(rig.descriptors()) + chance.randint(-3, 9), limits[1])
        )
        for _ in range(chance.choice([0, 0, 30])):
            stack.enter_context(connect(rig))
        yield
        if rig.pid == pid:
            resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)


@contextmanager
def sleep(rig, work, chance):
    rig.jump(chance.choice([MINUTE, 10 * MINUTE, 2 * HOUR, 8 * HOUR, 2 * DAY]))
    yield


@contextmanager
def clock_set_back(rig, work, chance):
    rig.jump(-chance.choice([5, MINUTE, HOUR, 2 * HOUR, 2 * DAY]))
    yield


@contextmanager
def time_passes(rig, work, chance):
    """As if the machine were so busy that nothing ran, so that timeouts come at any moment."""
    work.costs.time_passed = True
    rig.pass_time(chance.choice([MINUTE, 10 * MINUTE, 2 * HOUR, 2 * DAY]))
    yield


# A round is one shuffle of these, so a fault that is here twice comes twice as often.
DECK = [
    *[kill_daemon, kill_wrapper, stop_wrapper, delete_job_files, delete_socket_or_lock, full_disk] * 2,
    *[kill_keeper, stop_keeper, kill_spawner, stop_spawner, flood, no_descriptors],
    *[delete_views_or_reserve, delete_all_jobs, delete_directory],
    *[sleep, clock_set_back, time_passes, stalled_client, garbage],
]


def may_overlap(group):
    """The daemon and the keeper each bring the other back, so one of the two must be left alone."""
    hits_both = kill_daemon in group and (kill_keeper in group or stop_keeper in group)
    return len(set(group)) == len(group) and not hits_both


def inject(rig, work, chance, group):
    """Let the faults overlap for a moment, lift them, and see that the daemon answers. Returns those that hit."""
    hit = []
    if kill_daemon in group:
        rig.await_keeper()
    with ExitStack() as stack:
        for fault in group:
            rig.note(fault.__name__)
            with suppress(NoTarget):
                stack.enter_context(fault(rig, work, chance))
                hit.append(fault.__name__)
                time.sleep(chance.choice([0, 0.03, 0.1, 0.3]))
    rig.note("lifted")
    rig.await_daemon()
    time.sleep(chance.choice([0, 0.05, 0.2]))
    return hit
