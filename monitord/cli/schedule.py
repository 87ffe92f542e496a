"""`monitord schedule …`"""

from typing import Any

from monitord.cli.command import Command, Context, arg, flag
from monitord.cli.goals import sandbox_text
from monitord.cli.render import fields, table, when
from monitord.cli.sessions import RUNNER_ARGUMENTS
from monitord.text import plural

_NAME = arg("name", "the schedule's name", "NAME")
_CRON_HELP = "five fields, as in '30 2 * * *', or @daily and its kin"
_ZONE = arg("--timezone", "the IANA zone of --cron, such as Europe/Rome (default: UTC)", "ZONE")
_OPTIONS = [
    _NAME,
    arg("--cron", _CRON_HELP, "EXPR"),
    _ZONE,
    arg("--every", "at this interval, counted from now", "D"),
    arg("--at", "once, at this ISO 8601 time; local unless it has an offset", "TIME"),
    arg("--session", "continue this session; --agent and --exec start a new one each time", "S"),
    *RUNNER_ARGUMENTS,
    arg("--workflow", "run this version of a workflow; NAME alone pins its latest", "NAME@VERSION"),
    arg("--message", "what each firing says, or - to read it from stdin", "TEXT"),
    arg("--if", "run this first, and skip the slot unless it exits with 0", "CMD"),
    flag("--no-sandbox", "run its commands outside the agent's sandbox, until one of them is changed"),
    arg("--missed", "what slots do that no daemon saw (default: fire once)", choices=["once", "skip"]),
    arg("--overlap", "what slots do while the last is unfinished (default: fold)", choices=["fold", "skip"]),
]


def _target(target: dict[str, Any]) -> str:
    kind = target["kind"]
    if kind != "newSession":
        return f"{kind} {target[kind]}".strip()
    return f"new session: {target.get('agent') or target.get('exec') or target.get('runner')}"


def _in_zone(stamp: str, zone: str | None) -> str:
    """The time as the caller's clock shows it, and as the schedule's does if that differs."""
    from datetime import datetime
    from zoneinfo import ZoneInfo

    moment = datetime.fromisoformat(stamp)
    there = moment.astimezone(ZoneInfo(zone) if zone else None)
    if there.utcoffset() == moment.astimezone().utcoffset():
        return f"{there:%a} {when(stamp)}"
    return f"{there:%a %Y-%m-%d %H:%M %Z}, here {when(stamp)}"


def _outcome(run: dict[str, Any]) -> str:
    started = [run[key] for key in ("runId", "messageId") if run[key]]
    place = [f"in {run['sessionId']}"] if run["sessionId"] else []
    return " ".join([*started, *place]) or run["detail"] or "-"


def _run_line(run: dict[str, Any]) -> str:
    if run["outcome"] == "waiting":
        return f"waiting for {run['heldBy']}"
    reason = f" ({run['reason']})" if run["reason"] else ""
    return f"{run['outcome']}{reason} at {when(run['at'])}: {_outcome(run)}".removesuffix(": -")


def _show(it: dict[str, Any]) -> str:
    waiting = f"{plural(it['waitingSlots'], 'slot')}, held by {it['heldBy']}" if it["waitingSlots"] else None
    return fields(
        {
            "schedule": it["name"],
            "state": it["state"],
            "because": it["pausedBecause"],
            "when": it["meaning"],
            "cron": it["cron"],
            "zone": it["timezone"],
            "next": [_in_zone(stamp, it["timezone"]) for stamp in it["next"]] or None,
            "waiting": waiting,
            "target": _target(it["target"]),
            "message": it["message"],
            "if": it["if"],
            "sandbox": sandbox_text(it),
            "directory": it["cwd"] if it["if"] or it["target"]["kind"] != "session" else None,
            "slots": f"missed: {it['missed']}, overlapping: {it['overlap']}",
            "granted by": it["setIn"] or (f"session {it['owner']}" if it["owner"] else "the operator"),
            "last": it["lastRun"] and _run_line(it["lastRun"]),
        }
    )


def _list(schedules: list[dict[str, Any]]) -> str:
    rows = (
        (
            it["name"],
            it["state"],
            it["meaning"],
            it["pausedBecause"] or when(it["nextAt"]),
            _target(it["target"]),
        )
        for it in schedules
    )
    return table(("NAME", "STATE", "WHEN", "NEXT", "TARGET"), rows, "No schedules.")


def _runs(runs: list[dict[str, Any]]) -> str:
    rows = ((when(it["slot"]), it["count"], it["outcome"], it["reason"], _outcome(it)) for it in runs)
    return table(("SLOT", "COUNT", "OUTCOME", "REASON", "RESULT"), rows, "No slot has come yet.")


def _preview(context: Context) -> None:
    slots = context.call("schedule.preview", **context.params)
    if context.json:
        return context.show(slots)
    from monitord.zones import find_zone

    zone = find_zone(context.args.timezone or "UTC").key
    print(*(_in_zone(stamp, zone) for stamp in slots), sep="\n")


def _revoked(schedules: list[dict[str, Any]]) -> str:
    names = ", ".join(it["name"] for it in schedules)
    return f"Revoked {plural(len(schedules), 'schedule')}: {names}." if names else "It has no schedules."


def _state(it: dict[str, Any]) -> str:
    return f"{it['name']} is {it['state']}." + (f" Next: {when(it['nextAt'])}." if it["nextAt"] else "")


COMMANDS = [
    Command(
        "schedule add",
        "start work at set times",
        "monitord schedule add triage --cron '0 9 * * MON-FRI' --timezone Europe/Rome"
        " --agent claude --message 'Triage the new issues'",
        _OPTIONS,
        show=_show,
    ),
    Command(
        "schedule list",
        "list the schedules",
        "monitord schedule list",
        [arg("--owner", "only those that this session granted", "S")],
        show=_list,
    ),
    Command("schedule show", "show one schedule", "monitord schedule show triage", [_NAME], show=_show),
    Command(
        "schedule update",
        "change what is given, and keep the rest; an empty --if or --message removes it",
        "monitord schedule update triage --cron '30 8 * * MON-FRI'",
        _OPTIONS,
        show=_show,
    ),
    Command(
        "schedule pause",
        "fire nothing until `resume`",
        "monitord schedule pause triage",
        [_NAME],
        show=_state,
    ),
    Command(
        "schedule resume",
        "go on from the next slot",
        "monitord schedule resume triage",
        [_NAME, flag("--adopt", "grant it as the operator, in place of the session that made it")],
        show=_state,
    ),
    Command(
        "schedule remove",
        "delete a schedule and its history",
        "monitord schedule remove triage",
        [_NAME],
        show=_state,
    ),
    Command(
        "schedule runs",
        "list what became of each slot",
        "monitord schedule runs triage --limit 20",
        [_NAME, arg("--limit", "only the latest N (default: 1000)", "N", type=int)],
        show=_runs,
    ),
    Command(
        "schedule run",
        "fire once more, now",
        "monitord schedule run triage --key deploy-4711",
        [
            _NAME,
            arg("--key", "with a key that the schedule has seen, return that firing and start nothing", "K"),
        ],
        show=_run_line,
    ),
    Command(
        "schedule revoke",
        "withdraw the grant of all schedules that a session made, which pauses them",
        "monitord schedule revoke --owner build",
        [arg("--owner", "the session", "S", required=True)],
        show=_revoked,
    ),
    Command(
        "schedule preview",
        "print when a cron expression would fire",
        "monitord schedule preview --cron '30 2 * * *' --timezone Europe/Rome --count 3",
        [
            *(arg("--cron", _CRON_HELP, "EXPR", required=True), _ZONE),
            arg("--after", "start after this ISO 8601 time (default: now)", "TIME"),
            arg("--count", "how many to print (default: 5)", "N", type=int),
        ],
        run=_preview,
    ),
]
