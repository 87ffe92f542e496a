"""`monitord notices` and `monitord trace`"""

import json
from typing import Any

from monitord.cli.command import Command, Context, arg, check_stdout, flag, print_json
from monitord.cli.render import paint, when
from monitord.errors import Invalid
from monitord.text import harmless


def _notice(notice: dict[str, Any]) -> str:
    about = f"{when(notice['createdAt'])}  {notice['sessionId'] or 'daemon'}  {notice['kind']}"
    lines = [paint(about, "dim" if notice["read"] else "bold"), *harmless(notice["text"]).split("\n")]
    if notice["sessionId"] and notice["conversationId"]:
        answer = (
            f"monitord sessions send {notice['sessionId']} MESSAGE --conversation {notice['conversationId']}"
        )
        lines.append(paint(f"To answer: {harmless(answer)}", "dim"))
    return "\n  ".join(lines)


def _notices(context: Context) -> None:
    """A notice is marked read only once it has been printed."""

    def mark_read() -> None:
        if unread := [notice["seq"] for notice in notices if not notice["read"]]:
            context.call("notices.read", seqs=unread)

    check_stdout()
    params = {name: value for name, value in context.params.items() if name != "follow"} | {"peek": True}
    notices = context.call("notices", **params)
    if not context.args.follow:
        context.show(notices)
        mark_read()
        return
    while True:
        for notice in notices:
            params["after"] = notice["seq"]
            if context.json:
                print_json(notice)
            else:
                print(_notice(notice), flush=True)
        mark_read()
        notices = context.call("notices", **params, wait=True)


def _trace(context: Context) -> None:
    def no_constant(name: str) -> None:
        raise ValueError(f"{name} is not a JSON number")

    try:
        payload = json.loads(context.params.get("payload", "null"), parse_constant=no_constant)
    except (ValueError, RecursionError) as error:
        raise Invalid(f"--payload is not JSON: {error}.", """Write it like '{"what": "build"}'.""") from None
    context.show(context.call("trace", **{**context.params, "payload": payload}))


COMMANDS = [
    Command(
        "notices",
        "list the latest notices, and mark them read",
        "monitord notices --follow",
        [
            flag("--follow", "go on printing new ones"),
            arg("--session", "only this session's", "S"),
            arg("--limit", "how many (default: 1000)", "N", type=int),
        ],
        show=lambda notices: "\n".join(map(_notice, notices)) or "No notices.",
        run=_notices,
    ),
    Command(
        "trace",
        "put an event of your own in a session's log, or with no session in the daemon's",
        """monitord trace obs/self/scheduled --payload '{"what": "check the build", "via": "at"}'""",
        [
            arg("kind", "a name for this kind of event", "KIND"),
            arg("--payload", "any JSON value", "JSON"),
            arg("--session", "the session (default: the caller's own, if it has one)", "S"),
        ],
        show=lambda trace: f"Logged for {trace['sessionId'] or 'the daemon'}.",
        run=_trace,
    ),
]
