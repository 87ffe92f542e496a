"""An agent's own rules for its shell commands, and the Sandbox that allows no more than they do."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from monitord.process.sandbox import Sandbox

_WILDCARD = re.compile(r"[*?[]")


class SandboxRules(NamedTuple):
    """Paths are absolute. Those in `read_only` and `unreadable` may be glob patterns."""

    writable: Sequence[str] = ()
    read_only: Sequence[str] = ()
    unreadable: Sequence[str] = ()
    readable: Sequence[str] = ()  # Exceptions to `unreadable`.
    network: bool = False

    def sandbox(self) -> Sandbox:
        """This looks at the file system, as the agents do before each command."""
        writable = _unique(map(os.path.normpath, self.writable))
        return Sandbox(
            writable=writable,
            read_only=_unique(
                path for path in _matches(self.read_only) if any(is_within(path, root) for root in writable)
            ),
            unreadable=_unique(
                part
                for path in _matches(self.unreadable)
                for part in _all_but(path, [*self.readable, *writable])
            ),
            network=self.network,
        )


def is_within(path: str, folder: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def has_wildcard(path: str) -> bool:
    return bool(_WILDCARD.search(path)) and not os.path.lexists(path)


def _unique(paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(paths))


def _matches(patterns: Iterable[str]) -> Iterator[str]:
    for pattern in map(os.path.normpath, patterns):
        # The part that exists is taken literally, since a project's own name may hold a bracket.
        base = pattern
        while not os.path.lexists(base):
            base = os.path.dirname(base)
        if not _WILDCARD.search(rest := os.path.relpath(pattern, base)):
            yield pattern
        else:
            with suppress(OSError, ValueError):
                yield from map(str, Path(base).glob(rest))


def _all_but(path: str, kept: Sequence[str]) -> Iterator[str]:
    """The fewest paths that cover `path`, less the `kept` ones inside it."""
    inside = [each for each in kept if each != path and is_within(each, path)]
    if not inside:
        yield path
        return
    with suppress(OSError):
        for entry in sorted(os.listdir(path)):
            # A link is judged by where it leads.
            if (child := os.path.join(path, entry)) not in inside and not os.path.islink(child):
                yield from _all_but(child, inside)
