"""Answers "will this session continue, when and why"."""

import os
from collections.abc import Mapping

from monitord.clock import iso, iso_or_none, span
from monitord.paths import service_file
from monitord.sessions.caller import Caller
from monitord.sessions.core import Core
from monitord.sessions.model import Json, Session, Wait
from monitord.text import one_line, plural

_MESSAGES_SHOWN = 10


def waiting_on(core: Core, session: Session) -> list[Wait]:
    waits = []
    upcoming = core.turns.next(session)
    if upcoming and upcoming.braked_until:
        why = f"{session.max_turns_per_hour} automatic turns within an hour"
        waits.append(Wait("brake", None, why, upcoming.braked_until))
    for message in core.queue.first(session.id, _MESSAGES_SHOWN) if upcoming else ():
        why = f"to be tried again: {message.error}" if message.retry_at else message.text
        kind = "wake" if message.origin == "wake" else "message"
        waits.append(Wait(kind, message.id, one_line(why, 120), message.retry_at or message.run_at))
    if session.queued > _MESSAGES_SHOWN:
        waits.append(
            Wait("message", None, f"{plural(session.queued - _MESSAGES_SHOWN, 'more message')} in the queue")
        )
    return [*waits, *(wait for part in core.parts for wait in part.waiting_on(session.id))]


def warnings(core: Core, session: Session | None, caller: Caller) -> list[str]:
    """Why a turn that is due later might not start, each with its fix. With no session, only the daemon's part."""
    found = []
    if session and session.runner == "pull":
        found.append(
            f"Nothing starts a turn in {session.id}, a pull session. Take its messages with"
            f" `monitord sessions next {session.id}`, or make a session with --agent or --exec."
        )
    elif session and session.runner in core.runners:
        found += core.runners[session.runner].warnings(session)
    elif session:
        found.append(f"This daemon has no runner {session.runner!r}. Start the program that embeds it.")
    if session and session.state == "paused":
        found.append(
            f"Session {session.id} is paused. Resume it with `monitord sessions resume {session.id}`."
        )
    if session:
        found += core.holds.warnings(session.id)
    if not os.path.exists(service_file(caller.env or os.environ)):
        found.append(
            "After a reboot, no daemon runs until the next monitord command."
            " `monitord install service` mends that."
        )
    return found


def unattended_warnings(core: Core, runner: str, stored: Mapping[str, str], caller: Caller) -> list[str]:
    """Why a session made later, with only `stored` of this caller's environment, might lack a login."""
    needed = core.runners[runner].login_variables(caller.env or {}) if runner in core.runners else []
    later = core.environments.unattended(stored) if needed else {}
    if not (lost := [name for name in needed if name not in later]):
        return []
    return [
        f"Its turns will lack {', '.join(lost)}, and so their login. Log in with {runner} itself,"
        f" or put NAME=value lines in {core.paths.env}."
    ]


def shown(core: Core, session: Session) -> Json:
    turn = core.turns.running(session.id)
    runner = core.runners.get(session.runner)
    return {
        "id": session.id,
        "runner": session.runner,
        "state": session.state if session.state != "open" else "running" if turn else "idle",
        "waitingOn": [
            {"kind": wait.kind, "id": wait.id, "why": wait.why, "at": iso_or_none(wait.at)}
            for wait in waiting_on(core, session)
        ],
        "queued": session.queued,
        "turn": turn
        and {
            "messageId": turn.message_id,
            "conversationId": turn.conversation_id,
            "startedAt": iso(turn.started_at),
        },
        "cwd": session.cwd,
        "createdAt": iso(session.created_at),
        "createdBy": session.created_by,
        "closedAt": iso_or_none(session.closed_at),
        "maxTurnsPerHour": session.max_turns_per_hour,
        "turnTimeout": span(session.turn_timeout),
        "log": os.path.join(core.paths.log_folder(session.id), "events.jsonl"),
        **(runner.describe(session) if runner else {}),
    }
