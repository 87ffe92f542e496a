"""Who made a request, and from where."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from monitord.clock import named_zone, parse_time
from monitord.errors import Invalid
from monitord.sessions.descent import Descent

# Where a session's id says who did something, this stands for any job that has no session, such as `notify`.
# It cannot be the name of a session.
A_JOB = "(job)"


class Reply(NamedTuple):
    """A socket method's result, with something to do only once it is known whether the caller was sent that."""

    result: object
    then: Callable[[bool], object]


@dataclass(slots=True)
class Caller:
    """A plain JSON-RPC client gives no `env` and no `cwd`. The server finds out the rest by itself."""

    env: Mapping[str, str] | None = None
    cwd: str | None = None  # Empty if the caller has one that cannot be used: deleted, or not UTF-8.
    pid: int | None = None
    connected: Callable[[], bool] = lambda: True
    lends_env: bool = True  # Whether `env` becomes that of its session's later commands.
    pid_is_local: bool = False  # The kernel gave `pid`, so it is not one from another container.
    descent: Descent | None = None  # The job that it descends from.
    untraced: bool = False  # It had exited before its ancestors could be read, while some job ran.

    def get(self, variable: str) -> str | None:
        return (self.env or {}).get(variable) or None

    def instant(self, text: str, flag: str) -> float:
        """Read a time. One without an offset is in the caller's zone."""
        return parse_time(text, flag, None if self.env is None else named_zone(self.env.get("TZ")))

    def path(self, given: str | None, default: str) -> str:
        """Make a path absolute from the caller's directory, or from `default` if the caller named none."""
        if given and given.startswith("~/") and (home := self.get("HOME")):
            given = home + given[1:]
        if self.cwd == "" and not os.path.isabs(given or ""):
            raise Invalid(
                "The current directory has been deleted, or its name is not UTF-8.",
                "Change to another, or give an absolute path with --cwd.",
            )
        return os.path.normpath(os.path.join(self.cwd or default, given or ""))

    def directory(self, given: str | None, default: str) -> str:
        """Where a command that this caller asks for runs."""
        path = self.path(given, default)
        if "\0" in path or not os.path.isdir(path):
            raise Invalid(f"{path[:300]!r} is not a directory.", "Give one that exists with --cwd.")
        return path
