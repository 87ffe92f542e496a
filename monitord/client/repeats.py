"""Which requests may be sent again, and what to tell a caller whose request got no answer."""

import os
from collections.abc import Mapping

from monitord.errors import MonitordError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Carrying out a method with one of these last words, or one of these names, twice is the same as once.
_REPEATABLE = frozenset(
    """list show wait status notices unread next close stop
    check search read receipts runs verdicts preview preflight overview
    sessions.pause sessions.resume sessions.confirm sessions.release""".split()  # noqa: SIM905
)
# These take effect once for each key.
_KEYED = ("sessions.send", "sessions.wake", "fleet.submit", "schedule.run", "workflow.run")
_KEYED_TOOLS = ("schedule_event",)


def with_key(method: str, params: Mapping[str, Any]) -> tuple[Mapping[str, Any], str | None]:
    """The parameters with a key, if the method takes one, and that key."""
    if method == "tools.call" and params.get("name") in _KEYED_TOOLS:
        if not isinstance(arguments := params.get("arguments", {}), dict):
            return params, None
        key = arguments.get("key") or _new_key()
        return {**params, "arguments": {**arguments, "key": key}}, key
    if method not in _KEYED:
        return params, None
    key = _new_key() if params.get("key") is None else params["key"]
    return {**params, "key": key}, key


def _new_key() -> str:
    return f"auto-{os.urandom(12).hex()}"


def is_repeatable(method: str) -> bool:
    return method in _REPEATABLE or method.rpartition(".")[2] in _REPEATABLE


def rest_of_wait(method: str, params: Mapping[str, Any], waited: float) -> Mapping[str, Any]:
    """The parameters for sending a request again. A wait's timeout does not start over."""
    if method.split(".")[-1] in ("wait", "next") and isinstance(timeout := params.get("timeout"), str):
        from monitord.clock import parse_duration

        return {**params, "timeout": f"{max(parse_duration(timeout, '--timeout') - waited, 0):.3f}s"}
    return params


def in_doubt(error: MonitordError, method: str, key: str | None) -> MonitordError:
    """`error`, for a request that the daemon may have carried out."""
    if key is None and is_repeatable(method):
        return error
    if key is None:
        fix = "Check with a `list` or `show` command before you repeat it."
    elif method == "tools.call":
        fix = f'Call it again with "key": "{key}", and it takes effect only once.'
    else:
        from shlex import quote

        fix = f"Repeat it with --key {quote(key)} and it takes effect only once."
    cause = f"{error.cause} The outcome is unknown: the request may or may not have been carried out."
    return type(error)(cause, fix)
