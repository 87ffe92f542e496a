"""`monitord sessions monitor …`"""

from monitord.cli.command import SESSION, Command, arg, flag
from monitord.cli.render import fields, table, when

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MONITOR_ARGUMENTS = [
    arg("--description", "what it is, for lists and follow-ups", "TEXT"),
    arg(
        "--on-line",
        "wake the session when a stdout line matches; repeat for several",
        "REGEX",
        action="append",
    ),
    flag("--match-stderr", "search stderr too"),
    flag("--once", "stop the command at the first match"),
    flag("--on-exit", "wake the session when the command ends (implied by --on-line)"),
    flag("--no-on-exit", "do not, even with --on-line"),
    arg("--on-silence", "wake the session when the command prints nothing for this long", "D"),
    arg("--message", "what each follow-up starts with", "TEXT"),
    arg("--cooldown", "the time between follow-ups (default: 15s, doubling to 15m)", "D"),
    arg("--timeout", "kill the command after this long (at most 1h)", "D"),
    arg("--timeout-ms", "the same, in milliseconds", "N", type=int),
    flag("--persistent", "no timeout: it lasts as long as the session"),
    flag("--restart", "run a persistent command again when it ends, or after a reboot"),
    flag("--no-sandbox", "run a restarted command outside the agent's sandbox"),
    arg("--kill-after", "the time from TERM to KILL (default: 2s)", "D"),
    flag("--no-line-buffer", "leave the command's buffering alone, which is faster for bulk output"),
    arg("--deliver-to", "wake this session instead; HOST/S in a fleet", "S"),
]
_ID = arg("id", "the monitor's id", "ID")


def _result(monitor: dict[str, Any]) -> str | None:
    if monitor["exitCode"] is None:
        return None
    return f"{monitor['exitCode']} ({monitor['signal']})" if monitor["signal"] else str(monitor["exitCode"])


def _killed(monitor: dict[str, Any]) -> str:
    return when(monitor["deadline"]) if monitor["deadline"] else "when its session closes"


def _wakes(monitor: dict[str, Any]) -> str:
    if not monitor["wakesWhen"]:
        return "nobody: output is only logged (see --on-line and --on-exit)"
    return f"{monitor['deliverTo']} when {', or '.join(monitor['wakesWhen'])}"


def _started(monitor: dict[str, Any]) -> str:
    about = fields({"will be killed": _killed(monitor), "wakes": _wakes(monitor)})
    return f"{monitor['id']} started, pid {monitor['pid']}.\n{about}"


def _show(monitor: dict[str, Any]) -> str:
    running = monitor["state"] == "running"
    return fields(
        {
            "monitor": monitor["id"],
            "session": monitor["sessionId"],
            "description": monitor["description"] if monitor["description"] != monitor["command"] else None,
            "command": monitor["command"],
            "state": monitor["state"],
            "pid": monitor["pid"] if running else None,
            "exit code": _result(monitor),
            "lines": monitor["lines"],
            "matches": monitor["matches"],
            "switched off": monitor["switchedOff"] or None,
            "started": when(monitor["startedAt"]),
            "could not be ended": monitor["survivors"] or None,
            "restarts": monitor["restarts"] or None,
            "runs again": monitor["restartAt"] and when(monitor["restartAt"]),
            "will be killed" if running else "ended": _killed(monitor)
            if running
            else when(monitor["endedAt"]),
            "wakes": _wakes(monitor) if running else None,
        }
    )


def _stopped(monitor: dict[str, Any]) -> str:
    still = "".join(f"\n  {process}" for process in monitor["survivors"])
    return f"{monitor['id']} is {monitor['state']}" + (
        f", but these could not be ended:{still}" if still else "."
    )


def _list(monitors: list[dict[str, Any]]) -> str:
    rows = (
        (
            it["id"],
            it["state"],
            _result(it),
            it["lines"],
            it["matches"],
            when(it["endedAt"] or it["deadline"]),
            it["description"],
        )
        for it in monitors
    )
    return table(("ID", "STATE", "EXIT", "LINES", "MATCHES", "ENDS", "DESCRIPTION"), rows, "No monitors.")


COMMANDS = [
    Command(
        "sessions monitor start",
        "run a command in the background and log its lines; the timeout is 5m by default",
        "monitord sessions monitor start self --command 'gh pr checks 123 --watch' --on-line '\\tfail\\t'",
        [
            SESSION,
            arg("--command", "the shell command", "CMD", required=True),
            arg("--cwd", "the directory to run in (default: this one)", "DIR"),
            *MONITOR_ARGUMENTS,
        ],
        show=_started,
    ),
    Command(
        "sessions monitor list",
        "list a session's running monitors",
        "monitord sessions monitor list self --all",
        [
            arg("session", "a session's id, or self (default: every session)", "S", nargs="?"),
            flag("--all", "those that have ended too"),
        ],
        show=_list,
    ),
    Command(
        "sessions monitor show",
        "show one monitor",
        "monitord sessions monitor show mon_5f3a9c0e1b2d4a68",
        [_ID],
        show=_show,
    ),
    Command(
        "sessions monitor wait",
        "wait until a monitor has ended and all its output is logged",
        "monitord sessions monitor wait mon_5f3a9c0e1b2d4a68 --timeout 10m",
        [_ID, arg("--timeout", "give up after this long, with exit status 124", "D")],
        show=_show,
    ),
    Command(
        "sessions monitor stop",
        "end a monitor's command and all that it started",
        "monitord sessions monitor stop mon_5f3a9c0e1b2d4a68",
        [_ID],
        show=_stopped,
    ),
]
