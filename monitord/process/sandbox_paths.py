"""Turns a sandbox's lists of paths into rules that renaming and linking cannot get around.

- The rule for the longest path decides. Of two for one path, the stricter does.
- A writable path that passes through a link in a writable folder is left out, since the link may have been aimed
  anywhere.
- Everything else is read-only.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

Access = Literal["write", "read", "none"]
Rules = Mapping[str, Access]  # By real path. A folder comes before what is in it.


def rules_for(writable: Iterable[str], read_only: Iterable[str], unreadable: Iterable[str]) -> Rules:
    real = {path: os.path.realpath(path) for path in writable}
    roots = set(real.values())
    rules: dict[str, Access] = {
        target: "write" for path, target in real.items() if not _is_redirectable(path, roots)
    }
    rules |= dict.fromkeys(map(os.path.realpath, unreadable), "none")
    for path in map(os.path.realpath, read_only):
        if access(rules, path) == "write":  # Anywhere else the rule would add nothing, or reveal the path.
            rules[path] = "read"
    return dict(sorted(rules.items()))


def access(rules: Rules, path: str) -> Access:
    return next((rules[step] for step in upwards(path) if step in rules), "read")


def upwards(path: str) -> Iterator[str]:
    """An absolute path, and then each folder above it."""
    yield path
    while (parent := os.path.dirname(path)) != path:
        yield (path := parent)


def _is_redirectable(path: str, roots: set[str], links: int = 40) -> bool:
    for step in filter(os.path.islink, upwards(path)):
        folder = os.path.realpath(os.path.dirname(step))
        if not links or not roots.isdisjoint(upwards(folder)):
            return True
        if _is_redirectable(os.path.join(folder, os.readlink(step)), roots, links - 1):
            return True
    return False
