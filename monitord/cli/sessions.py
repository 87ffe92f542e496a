"""`monitord sessions …`"""

import json
import os
import sys
from contextlib import suppress

from monitord.cli.command import SESSION, Command, Context, arg, check_stdout, flag
from monitord.cli.render import fields, table, when
from monitord.errors import MonitordError, Unreachable
from monitord.text import harmless, plural

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

RUNNER_ARGUMENTS = [
    arg("--agent", "continue this agent's conversation", choices=["claude", "codex", "opencode"]),
    arg("--exec", "run this shell command for each turn, with the prompt on stdin", "CMD"),
    arg("--cwd", "the directory to run in (default: this one)", "DIR"),
    arg("--model", "the agent's model", "M"),
    arg("--agent-arg", "one more argument for the agent; repeat for several", "ARG", action="append"),
    arg("--max-turns-per-hour", "the brake on automatic turns (default: 60; 0 for none)", "N", type=int),
    arg("--turn-timeout", "end a turn that takes longer (default: 1h)", "D"),
]
_NO_SANDBOX = flag("--no-sandbox", "let --exec run outside the sandbox of the agent that asks for it")
_MESSAGE = arg("message", "the text, or - to read it from stdin", "MESSAGE")
_KEY = arg("--key", "with a key that the session has seen, return that message and queue nothing", "K")
_TIMEOUT = arg("--timeout", "give up after this long, with exit status 124", "D")
_SHOWN_ELSEWHERE = {"id", "runner", "state", "waitingOn", "queued", "turn", "cwd", "log", "warnings"}
_SHOWN_ELSEWHERE |= {"createdAt", "createdBy", "closedAt", "maxTurnsPerHour", "turnTimeout"}


def waiting_line(wait: dict[str, Any]) -> str:
    at = (
        f", {'until' if wait['kind'] in ('monitor', 'brake') else 'at'} {when(wait['at'])}"
        if wait["at"]
        else ""
    )
    return f"{' '.join(filter(None, (wait['kind'], wait['id'])))}{at}: {wait['why']}"


def _show(session: dict[str, Any]) -> str:
    turn = session["turn"]
    return fields(
        {
            "session": session["id"],
            "state": session["state"],
            "runner": session["runner"],
            **{key: value or None for key, value in session.items() if key not in _SHOWN_ELSEWHERE},
            "turn": turn and f"{turn['messageId'] or 'typed by a person'}, since {when(turn['startedAt'])}",
            "waiting on": [*map(waiting_line, session["waitingOn"])]
            or "nothing: it will not continue by itself",
            "directory": session["cwd"],
            "log": session["log"],
        }
    )


def _list(sessions: list[dict[str, Any]]) -> str:
    rows = (
        (
            it["id"],
            it["runner"],
            it["state"],
            it["queued"],
            waiting_line(it["waitingOn"][0]) if it["waitingOn"] else None,
        )
        for it in sessions
    )
    return table(("ID", "RUNNER", "STATE", "QUEUED", "WAITING ON"), rows, "No sessions.")


def _queued(message: dict[str, Any]) -> str:
    if message["state"] != "queued":
        return f"{message['id']} for {message['sessionId']} is {message['state']}."
    return f"{message['id']} queued for {message['sessionId']}, due {when(message['runAt'])}."


def _state(session: dict[str, Any]) -> str:
    return f"{session['id']} is {session['state']}."


def _next(context: Context) -> None:
    """The message is taken only once it has been printed."""
    check_stdout()
    message = context.call("sessions.next", **context.params, confirm="after", key=os.urandom(12).hex())
    turn = {"session": message["sessionId"], "id": message["turnId"]}
    text = json.dumps({**message, "state": "done"}) if context.json else harmless(message["prompt"])
    left = whole = memoryview(
        (text.removesuffix("\n") + "\n").encode(sys.stdout.encoding, "backslashreplace")
    )
    try:
        while left:
            left = left[os.write(sys.stdout.fileno(), left) :]
    except OSError:
        with suppress(MonitordError):  # The daemon also takes it back once this process has gone.
            context.call("sessions.release", **turn, used=len(left) < len(whole))
        raise
    try:
        try:
            context.call("sessions.confirm", **turn)
        except Unreachable:  # The daemon was being stopped. The next one can record it.
            context.connection.close()
            context.call("sessions.confirm", **turn)
    except MonitordError as error:
        raise type(error)(
            f"Message {message['id']} was printed, but may come again, marked as a repeat. {error.cause}",
            error.fix,
        ) from None


COMMANDS = [
    Command(
        "sessions new",
        "make a session, and print its id",
        "monitord sessions new --id build --exec 'cat >> turns.txt'",
        [arg("--id", "the id to give it (default: a random one)", "ID"), *RUNNER_ARGUMENTS, _NO_SANDBOX],
        show=lambda session: session["id"],
    ),
    Command("sessions list", "list the sessions", "monitord sessions list", show=_list),
    Command(
        "sessions show",
        "say whether a session will continue, when and why",
        "monitord sessions show self",
        [SESSION],
        show=_show,
    ),
    Command(
        "sessions send",
        "queue a message that is due now",
        "monitord sessions send build 'Run the tests again'",
        [
            *(SESSION, _MESSAGE, _KEY),
            arg("--from", "the session that sends it (default: the caller's own, if it has one)", "S"),
            arg("--conversation", "answer in this conversation, as a notice names it", "C"),
        ],
        show=_queued,
    ),
    Command(
        "sessions wake",
        "queue a message that is due later",
        "monitord sessions wake self 'Check CI again' --delay 5m",
        [
            *(SESSION, _MESSAGE, _KEY),
            arg("--delay", "how long from now, such as 30s, 5m or 1h30m", "D"),
            arg("--run-at", "when, in ISO 8601; local time unless it has an offset", "TIME"),
        ],
        show=_queued,
    ),
    Command(
        "sessions next",
        "take a pull session's next message and print its prompt, waiting until one is due",
        "monitord sessions next inbox --timeout 1m",
        [SESSION, _TIMEOUT],
        run=_next,
    ),
    Command(
        "sessions wait",
        "wait until no turn runs and nothing is pending",
        "monitord sessions wait build --timeout 10m",
        [SESSION, _TIMEOUT],
        show=_state,
    ),
    Command(
        "sessions pause",
        "start no more turns until `resume`",
        "monitord sessions pause build",
        [SESSION],
        show=_state,
    ),
    Command("sessions resume", "undo `pause`", "monitord sessions resume build", [SESSION], show=_state),
    Command(
        "sessions close",
        "end a session's monitors, goal and queue",
        "monitord sessions close build",
        [SESSION, flag("--kill", "also end the turn that is under way")],
        show=_state,
    ),
    Command(
        "sessions prune",
        "delete closed sessions and their logs",
        "monitord sessions prune --older-than 7d",
        [arg("--older-than", "only those closed at least this long ago", "D")],
        show=lambda ids: f"Deleted {plural(len(ids), 'closed session')}.",
    ),
]
