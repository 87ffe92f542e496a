"""Many monitors: starting them, and what they cost while idle."""

import shlex
import time

import anyio
import psutil

from bench.model import Case, Figures, Plan, Row, expect
from bench.peers import Supervisord
from bench.rig import MIB, Rig, rss, until

_COUNT, _TASKS = 500, 8
_POOL = 4  # A few workers are not a thread for each child.


def greet_and_wait(rig: Rig) -> list[str]:
    """One program, with no need of a shell, that prints a line and then blocks."""
    (greeting := rig.root / "greeting").write_text("up\n")
    return ["cat", str(greeting), str(rig.fifo("never"))]


def await_greetings(rig: Rig, session: str, count: int) -> None:
    log = rig.log_folder(session) / "events.jsonl"
    until(lambda: log.read_bytes().count(b'"line":"up"') == count, "each monitor's line", 0.005)


def _check_running(rig: Rig, count: int) -> None:
    states = [it["state"] for it in rig.client.list_monitors("s")]
    expect("the running monitors", states.count("running"), count)


def one_by_one(rig: Rig) -> Figures:
    """Each command is a `cat` that prints a line and blocks. The clock runs from the first `Client` call, each
    made after the last has returned, until every line is in the log. supervisord, which is already up and has
    read its configuration, starts the same commands with no shell, all in one call.

    Memory is the daemon's RSS, with every module enabled. The wrappers and the one Python process that
    spawns them, which supervisord does not need, are counted apart, by PSS. So is the keeper, which runs with or
    without monitors. Idle CPU is that of the daemon and all its descendants over 3 s, scaled to 10.
    """
    client, count, command = rig.client, rig.size(_COUNT), shlex.join(greet_and_wait(rig))
    client.new_session("s")
    empty, threads = rss(rig.daemon), rig.daemon.num_threads()
    (keeper,) = rig.daemon.children()
    start = time.perf_counter()
    for _ in range(count):
        client.start_monitor("s", command)
    await_greetings(rig, "s", count)
    seconds = time.perf_counter() - start
    _check_running(rig, count)
    idle = rig.idle_cpu(rig.daemon)
    helpers = [it for it in rig.daemon.children(recursive=True) if it.name() != "cat" and it != keeper]
    return {
        "start": seconds,
        "empty": empty,
        "full": rss(rig.daemon),
        "idle": idle,
        "threads": rig.daemon.num_threads() - threads,
        "pythons": sum("python" in it.exe() for it in helpers),
        "wrappers": sum(map(_pss, helpers)),
        "keeper": _pss(keeper),
    }


def _pss(process: psutil.Process) -> float:
    return process.memory_full_info().pss / MIB


def together(rig: Rig) -> Figures:
    """As `monitors`, from 8 tasks that share an `AsyncClient`."""
    count, command = rig.size(_COUNT), shlex.join(greet_and_wait(rig))
    rig.client.new_session("s")

    async def start_all() -> float:
        left = iter(range(count))

        async def start_some() -> None:
            for _ in left:
                await client.start_monitor("s", command)

        start = time.perf_counter()
        async with rig.async_client() as client, anyio.create_task_group() as tasks:
            for _ in range(_TASKS):
                tasks.start_soon(start_some)
        await_greetings(rig, "s", count)
        return time.perf_counter() - start

    seconds = anyio.run(start_all, backend=rig.backend)
    _check_running(rig, count)
    return {"start": seconds}


def _supervised(rig: Rig) -> tuple[float, psutil.Process]:
    count = rig.size(_COUNT)
    supervisor = Supervisord(rig, greet_and_wait(rig), count)
    start = time.perf_counter()
    supervisor.start_all()
    for number in range(count):
        until((supervisor.logs / f"{number}.log").read_bytes, "a program's line")
    seconds = time.perf_counter() - start
    expect("the running programs", len(supervisor.process.children()), count)
    return seconds, supervisor.process


def _supervisord_starting(rig: Rig) -> Figures:
    return {"start": _supervised(rig)[0]}


def _supervisord(rig: Rig) -> Figures:
    empty = Supervisord(rig, [], 0).process
    figures = {"empty": rss(empty)}
    empty.kill()
    seconds, process = _supervised(rig)
    return {**figures, "start": seconds, "idle": rig.idle_cpu(process), "full": rss(process)}


def cases(plan: Plan) -> list[Case]:
    many, peer = f"{plan.size(_COUNT)} monitors", "supervisord"
    return [
        Case(
            "monitors",
            one_by_one,
            [
                Row(f"Start {many} by `Client`, one by one", "start", "s", peer, times=1),
                Row("Daemon memory with no monitor", "empty", "MiB", peer, at_most=40, only_on="asyncio"),
                Row(f"Daemon memory with {many}", "full", "MiB", peer, at_most=55, only_on="asyncio"),
                Row(f"Memory of the spawner and the wrappers of {many}", "wrappers", "MiB"),
                Row("Memory of the keeper", "keeper", "MiB"),
                Row(f"Threads added by {many}", "threads", "", at_most=_POOL),
                Row(f"Python processes added by {many}", "pythons", "", at_most=1),
                Row(f"Idle CPU in 10 s with {many}", "idle", "ms", peer, times=3),
            ],
            {peer: _supervisord},
        ),
        Case(
            "monitors-async",
            together,
            [Row(f"Start {many} by `AsyncClient`, {_TASKS} at a time", "start", "s", peer, times=1)],
            {peer: _supervisord_starting},
        ),
    ]
