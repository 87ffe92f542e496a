"""`monitord sessions queue …`"""

from monitord.cli.command import SESSION, Command, arg
from monitord.cli.render import table, when

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ID = arg("id", "the message's id", "MESSAGE_ID")


def _list(messages: list[dict[str, Any]]) -> str:
    rows = (
        (it["id"], it["origin"], it["state"], when(it["retryAt"] or it["runAt"]), it["text"])
        for it in messages
    )
    return table(("ID", "ORIGIN", "STATE", "RUNS AT", "TEXT"), rows, "The queue is empty.")


def _state(message: dict[str, Any]) -> str:
    return f"{message['id']} is {message['state']}."


COMMANDS = [
    Command(
        "sessions queue list",
        "list the messages that are queued or have failed",
        "monitord sessions queue list self",
        [SESSION, arg("--limit", "only the first N", "N", type=int)],
        show=_list,
    ),
    Command(
        "sessions queue remove",
        "remove a message whose turn has not started, or has failed",
        "monitord sessions queue remove self msg_5f3a9c0e1b2d4a68",
        [SESSION, _ID],
        show=_state,
    ),
    Command(
        "sessions queue retry",
        "run a failed message again, or end its wait for a retry",
        "monitord sessions queue retry build msg_5f3a9c0e1b2d4a68",
        [SESSION, _ID],
        show=_state,
    ),
]
