"""What one call costs, through each interface."""

import statistics
import sys
import time
from collections.abc import Callable
from typing import TypeVar

import anyio

from bench.model import Case, Figures, Plan, Row, expect
from bench.peers import Supervisord
from bench.rig import MONITORD, Rig, program, timed, until

T = TypeVar("T")

_COMMANDS, CALLS, _LISTED = 10, 400, 3


def typical[T](count: int, call: Callable[[], T]) -> tuple[float, T]:
    """The median time in ms, after one call to warm up, and the last result."""
    call()
    times, results = zip(*(timed(call) for _ in range(count)), strict=True)
    return statistics.median(times) * 1000, results[-1]


def watching(rig: Rig) -> list[str]:
    rig.client.new_session("s", exec="cat")
    return [rig.client.start_monitor("s", "sleep 300")["id"] for _ in range(_LISTED)]


def _supervising(rig: Rig) -> Supervisord:
    supervisor = Supervisord(rig, ["sleep", "300"], _LISTED)
    supervisor.start_all()
    until(
        lambda: all(it["statename"] == "RUNNING" for it in supervisor.rpc.getAllProcessInfo()), "supervisord"
    )
    return supervisor


def cli(rig: Rig) -> Figures:
    """The whole process, from start to exit, with text output and a daemon that has three monitors: the median
    of 10 calls after one to warm up. `supervisorctl status` lists three running programs.
    """
    ids, count = watching(rig), rig.size(_COMMANDS)
    listing, shown = typical(count, lambda: rig.run(MONITORD, "sessions", "monitor", "list", "s"))
    expect("the monitors listed", [it for it in ids if it in shown.decode()], ids)
    wake, _ = typical(
        count, lambda: rig.run(MONITORD, "sessions", "wake", "s", "Look again.", "--delay", "1h")
    )
    expect("the wakes stored", len(rig.client.list_queue("s")), count + 1)
    return {"list": listing, "wake": wake}


def _supervisorctl(rig: Rig) -> Figures:
    argv = program("supervisorctl"), "-c", _supervising(rig).config, "status"
    took, shown = typical(rig.size(_COMMANDS), lambda: rig.run(*argv))
    expect("the programs listed", shown.count(b"RUNNING"), _LISTED)
    return {"list": took}


def _bare_python(rig: Rig) -> Figures:
    return {"list": typical(rig.size(_COMMANDS), lambda: rig.run(sys.executable, "-c", "pass"))[0]}


def clients(rig: Rig) -> Figures:
    """Listing three monitors on an open connection: the median of 400 calls. `AsyncClient` runs on the daemon's
    back end. The peer is `getAllProcessInfo` over supervisord's socket, by Python's XML-RPC client.
    """
    ids, count = sorted(watching(rig)), rig.size(CALLS)
    blocking, listed = typical(count, lambda: rig.client.list_monitors("s"))
    expect("the monitors listed", sorted(it["id"] for it in listed), ids)

    async def awaiting() -> float:
        times = []
        async with rig.async_client() as client:
            for _ in range(count + 1):
                start = time.perf_counter()
                found = await client.list_monitors("s")
                times.append(time.perf_counter() - start)
        expect("the monitors listed", sorted(it["id"] for it in found), ids)
        return statistics.median(times[1:]) * 1000

    return {"Client": blocking, "AsyncClient": anyio.run(awaiting, backend=rig.backend)}


def xml_rpc(rig: Rig) -> Figures:
    took, listed = typical(rig.size(CALLS), _supervising(rig).rpc.getAllProcessInfo)
    expect("the programs listed", len(listed), _LISTED)
    return {"call": took}


def cases(plan: Plan) -> list[Case]:
    return [
        Case(
            "cli",
            cli,
            [
                Row("CLI call: `monitor list`", "list", "ms", "supervisorctl", times=3),
                Row("CLI call: `wake`", "wake", "ms", "supervisorctl", "list", times=3),
                Row("CLI call: `monitor list`", "list", "ms", "bare Python"),
            ],
            {"supervisorctl": _supervisorctl, "bare Python": _bare_python},
        ),
        Case(
            "clients",
            clients,
            [
                Row(f"List monitors by `{name}`", name, "ms", "supervisord", "call")
                for name in ("Client", "AsyncClient")
            ],
            {"supervisord": xml_rpc},
        ),
    ]
