"""Mends the commands with which version 0.1 had itself started. They obeyed a project's PYTHONPATH."""

import os
import re
from pathlib import Path

from monitord.install.changes import Changes

# `-P -m monitord`, as it is spelt in a shell command, a JSON list, a unit file or a plist.
_GAP = r"(?:[\s\",]|</?string>)+"
_OLD_FLAG = rf"(?<=[ \">])-P(?={_GAP}-m{_GAP}monitord\b)"


def _read(path: Path) -> str:
    return os.fsdecode(path.read_bytes()) if path.is_file() else ""


def is_outdated(path: Path) -> bool:
    return re.search(_OLD_FLAG, _read(path)) is not None


def isolate(path: Path, changes: Changes) -> None:
    """The command keeps its Python, which may be another copy's. -I could hide that copy's packages from it."""
    if is_outdated(path):
        changes.write(path, re.sub(_OLD_FLAG, "-EP", _read(path)), "ignore PYTHONPATH")
