"""`monitord daemon …`"""

import os
import time
from contextlib import suppress
from typing import Any

from monitord.cli.command import Command, Context, arg, flag
from monitord.cli.render import fields, when
from monitord.client.connection import Connection, NotRunning
from monitord.text import plural

_BACKEND = arg(
    "--backend", "the event loop (default: $MONITORD_BACKEND, else asyncio)", choices=["asyncio", "trio"]
)


def _show(status: dict[str, Any]) -> str:
    shown = {key: status[key] for key in ("pid", "version", "backend", "socket", "home", "monitors", "turns")}
    return fields({**shown, "started": when(status["startedAt"])})


def _env(context: Context) -> dict[str, str]:
    return {**os.environ, **({"MONITORD_BACKEND": context.args.backend} if context.args.backend else {})}


def _ask(context: Context, method: str, *, start: bool = False) -> Any:
    """Call the daemon that runs, or the one that is on its way, as in the middle of a restart."""
    with Connection(context.paths, start=start) as connection:
        with suppress(NotRunning):
            return connection.call(method, context.params)
        from monitord.client.starter import await_start

        await_start(context.paths)
        return connection.call(method, context.params)


def _status(context: Context) -> None:
    context.show(_ask(context, "daemon.status"))


def _start(context: Context) -> None:
    context.connection = Connection(context.paths, env=_env(context))
    context.call("notices.unread")  # Unlike the daemon's own methods, this replaces an older daemon.
    context.show(context.call("daemon.status"))


def _restart(context: Context) -> None:
    from monitord.client.starter import replace_daemon

    context.show(replace_daemon(context.paths, _env(context)) or context.call("daemon.status"))


def _stop(context: Context) -> None:
    from monitord.client.starter import StopMark, daemon_runs, mark_stop

    # Commands and the keeper may be running with no daemon, and only a daemon can end them and record that.
    paths, jobs = context.paths, context.paths.join("jobs")
    left = os.path.exists(paths.socket("keeper")) or (os.path.isdir(jobs) and os.listdir(jobs))
    try:
        result = _ask(context, "daemon.stop", start=bool(context.args.kill and left))
    except NotRunning:
        mark_stop(paths, StopMark.FOUND_NONE)  # Or one that has just been killed would be brought back.
        if not daemon_runs(paths):
            context.show({"stopped": False})
            return
        result = _ask(context, "daemon.stop", start=True)
    until = time.monotonic() + 15
    while daemon_runs(paths) and _exists(result["pid"]) and time.monotonic() < until:
        time.sleep(0.005)
    context.show({**result, "stopped": True})


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _stopped(result: dict[str, Any]) -> str:
    if not result["stopped"]:
        return "No daemon was running."
    left = " and ".join(
        plural(result[f"{noun}s"], noun) for noun in ("monitor", "turn") if result[f"{noun}s"]
    )
    more = f" {left} left running for the next daemon to pick up; `monitord daemon stop --kill` ends them."
    return f"Stopped the daemon (pid {result['pid']})." + more * bool(left)


def _run(context: Context) -> int:
    from monitord.daemon import standalone
    from monitord.install.outdated import withdraw_and_report

    return standalone.run(
        context.args.backend,
        replace=bool(context.args.replace),
        standby=bool(context.args.standby),
        startup_notices=withdraw_and_report,
    )


COMMANDS = [
    Command(
        "daemon start",
        "start the daemon in the background, unless one runs",
        "monitord daemon start",
        [_BACKEND],
        show=_show,
        run=_start,
    ),
    Command(
        "daemon stop",
        "stop the daemon, and leave watched commands running for the next one",
        "monitord daemon stop --kill",
        [flag("--kill", "end the watched commands and running turns too")],
        show=_stopped,
        run=_stop,
    ),
    Command(
        "daemon restart",
        "replace the daemon, with no command interrupted",
        "monitord daemon restart",
        [_BACKEND],
        show=_show,
        run=_restart,
    ),
    Command(
        "daemon status",
        "show the daemon, or exit 3 if none runs",
        "monitord daemon status --json",
        show=_show,
        run=_status,
    ),
    Command(
        "daemon run",
        "run the daemon in the foreground",
        "monitord daemon run --backend trio",
        [
            _BACKEND,
            flag("--replace", "take over from the daemon that runs"),
            flag("--standby", "if a daemon runs, wait to take over should it die; for service managers"),
        ],
        run=_run,
    ),
]
