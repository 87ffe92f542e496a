"""Reads the JSON Lines file in which an agent records a session, while the agent appends to it."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

_BLOCK = 256 << 10


def size(path: str | None) -> int:
    try:
        return os.path.getsize(path) if path else 0
    except OSError:
        return 0


def is_replaced(path: str | None, newest: str | None) -> bool:
    """Whether the session has gone on in a new file. One that has only moved keeps its name and its offsets."""
    return bool(path and newest and os.path.basename(path) != os.path.basename(newest))


def forwards(path: str | None, offset: int) -> list[tuple[int, int, bytes]]:
    """About one block of whole lines from `offset`, each with its start and end."""
    if not path or size(path) <= offset:
        return []
    found = []
    with suppress(FileNotFoundError, PermissionError), open(path, "rb") as file:
        file.seek(offset)
        for line in file.readlines(_BLOCK):
            if line.endswith(b"\n"):
                found.append((offset, offset + len(line), line))
                offset += len(line)
    return found


def backwards(path: str | None, words: bytes, floor: int = 0) -> Iterator[tuple[int, bytes]]:
    """The lines that start at or after `floor` and match the pattern `words`, last first, with their starts.

    A transcript can run to hundreds of megabytes, and what is wanted is nearly always near its end.
    """
    end, block = size(path), _BLOCK
    if not path or end <= floor:
        return
    with suppress(FileNotFoundError, PermissionError), open(path, "rb") as file:
        while end > floor:
            start = max(floor, end - block)
            data = os.pread(file.fileno(), end - start, start)
            whole = 0 if start == floor else data.find(b"\n", 0, -1) + 1
            if not whole and start > floor:
                block *= 4  # One line fills the block.
                continue
            matches = re.compile(words).finditer(data, whole)
            for at in sorted({data.rfind(b"\n", 0, match.start()) + 1 for match in matches}, reverse=True):
                if line := data[at : data.find(b"\n", at) + 1]:  # The last may be unfinished.
                    yield start + at, line
            end = start + whole
