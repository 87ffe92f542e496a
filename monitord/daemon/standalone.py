"""`monitord daemon run`: the daemon as a process of its own."""

import ctypes
import gc
import os
import resource
import runpy
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import anyio

from monitord import limits, version
from monitord.client.connection import Connection
from monitord.client.starter import STARTED_BY, StopMark, is_locked, mark_stop, stopped_at
from monitord.client.wire import decode_env
from monitord.clock import Clock
from monitord.daemon import restarts
from monitord.daemon.host import Host, running
from monitord.daemon.lock import FolderLock
from monitord.errors import Invalid, Refused, Restarting, Unreachable
from monitord.interpreter import daemon_variables
from monitord.paths import Paths
from monitord.process.platform import LINUX
from monitord.sessions.core import Core
from monitord.sessions.model import Json

_WANTED_DESCRIPTORS = 65536
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (_WANTED_DESCRIPTORS, 10240):  # macOS reports no hard limit, but refuses more than its own.
        with suppress(ValueError, OSError):
            wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            return


def _give_back_large_buffers() -> None:
    """Left alone, glibc keeps twice the largest buffer that was ever freed, such as one oversized request."""
    if LINUX and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        # Above what orjson reserves for a flood's block, eight times its size. That must stay cheap to allocate.
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        mallopt(_M_TRIM_THRESHOLD, 12 << 20)


def _take_over(paths: Paths) -> Json:
    """Ask the daemon that runs to leave, and for what it holds in memory."""
    restarts.read_config(paths, unattended=False)  # With a mistake there, this one could not start.
    with suppress(Unreachable), Connection(paths, start=False) as connection:
        inherited: Json = connection.call("daemon.handover", {})
        return inherited
    return {}


async def _leave_on_signal(host: Host) -> None:
    numbers = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # As under nohup.
        numbers.append(signal.SIGHUP)
    with anyio.open_signal_receiver(*numbers) as signals:
        async for _ in signals:
            host.control.leaving.set()


async def _leave_without_home(host: Host) -> None:
    """Nothing can reach or stop a daemon whose state folder has been deleted."""
    await host.control.homeless.wait()
    for job in list(host.core.jobs.known.values()):
        if child := job.child:
            await child.end_tree(0)
            child.kill_wrapper()
    os._exit(1)  # Closing in good order would touch the files of whichever daemon has the folder now.


def _upgraded() -> bool:
    """Whether this process, which may have stood by for weeks, runs other code than is installed now."""
    return bool(runpy.run_path(version.__file__)["VERSION"] != version.VERSION)


class Role(NamedTuple):
    """How this daemon came to run."""

    backend: str
    started_by: str | None  # `client` or `keeper`, or None in the foreground.
    standby: bool
    startup_notices: Callable[[Paths], Iterable[str]]


def _open_core(paths: Paths, role: Role, inherited: Json) -> Core:
    config, mistake = restarts.read_config(paths, unattended=role.standby or role.started_by == "keeper")
    core = Core(paths, Clock(), config)
    if mistake:
        config.on_mistake(mistake)
    else:
        restarts.keep_config(paths)
    for group in inherited.pop("environments", ()):  # From a daemon of version 0.1, which has no keeper.
        core.environments.adopt(group["owners"], decode_env(group["env"], group["rawEnv"]))
    if not role.standby:
        restarts.ask_for_restart(core.keeper, paths, role.backend)
    for text in role.startup_notices(paths):
        core.timer.set(text, 0, partial(core.notices.add, None, "upgrade", text))
    return core


async def _serve(paths: Paths, lock: FolderLock, role: Role, inherited: Json) -> bool:
    """Returns whether a command stopped or replaced the daemon, rather than a signal."""
    if role.started_by != "keeper":
        mark_stop(paths, StopMark.NONE)
    core = _open_core(paths, role, inherited)
    async with running(core, lock, None) as host:
        core.spawn(_leave_on_signal, host)
        core.spawn(_leave_without_home, host)
        gc.collect()
        gc.freeze()  # A full collection that walked every module would hold up the loop for 10 ms.
        await (control := host.control).leaving.wait()
        replaced = isinstance(control.reason, Restarting)
        if control.was_stopped:
            mark_stop(paths, StopMark.STOPPED)
        damaged = isinstance(control.reason, Refused)
        if control.was_stopped or damaged or not (role.started_by or replaced):
            core.keeper.restart_with((), {})
    return control.was_stopped or replaced


def _prepare_process() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # The thread that started it may have blocked SIGTERM.
    with suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write("monitord")
    os.environ.setdefault(limits.LIMITS, limits.own())  # For commands that have no caller.
    _raise_file_limit()
    _give_back_large_buffers()
    if path := daemon_variables(os.environ).get("PATH"):
        os.environ["PATH"] = path
    os.chdir("/")


def run(
    backend: str | None, *, replace: bool, standby: bool, startup_notices: Callable[[Paths], Iterable[str]]
) -> int:
    paths, started_by = Paths(), os.environ.pop(STARTED_BY, None)
    backend = backend or os.environ.get("MONITORD_BACKEND")
    if backend not in (None, "", "asyncio", "trio"):
        raise Invalid(f"MONITORD_BACKEND is {backend!r}.", "Set it to asyncio or trio.")
    if started_by == "keeper" and (status := restarts.why_not_restart(paths)) is not None:
        return status
    _prepare_process()
    inherited = _take_over(paths) if replace else {}
    if own := inherited.get("own"):  # Such as a token that the service's unit gave the last daemon.
        os.environ.update(decode_env(own["env"], own["rawEnv"]) | dict(os.environ))
    role = Role(backend or inherited.get("backend") or "asyncio", started_by, standby, startup_notices)
    earlier_stop = restarts.lapsed_stop(paths)
    while True:
        with FolderLock(paths, wait=standby or replace) as lock:
            if started_by == "keeper" and stopped_at(
                paths
            ):  # `daemon stop` came while this one was starting.
                return 0
            # A replacement that is on its way goes first.
            # After `daemon stop`, one on standby neither takes over nor leaves: it is there for the next crash.
            yields = is_locked(paths.start_lock) or stopped_at(paths) not in (None, earlier_stop)
            if not (standby and yields):
                if standby and _upgraded():
                    return os.EX_TEMPFAIL  # The service manager starts the new code.
                if not anyio.run(_serve, paths, lock, role, inherited, backend=role.backend) or not standby:
                    return 0
        time.sleep(1)
