"""The record of a dream, and the files that the vault module keeps in the state folder."""

import os
from pathlib import Path
from typing import Literal

import msgspec

from monitord.errors import NotFound, Refused
from monitord.paths import make_folder, private
from monitord.storage.fsync import full_fsync

State = Literal["running", "applied", "unchanged", "skipped", "previewed", "rejected", "failed", "undone"]


class Record(msgspec.Struct, rename="camel"):
    pass


class Repair(Record):
    note: str
    line: int
    before: str
    after: str
    reason: str


class Source(Record):
    path: str
    hash: str


class Change(Record):
    """Hashes are SHA-256, and None where there was, or is, no such note."""

    path: str
    action: Literal["created", "updated", "removed"]
    before: str | None
    after: str | None
    sources: list[Source]
    into: list[str]


class Receipt(Record):
    id: str
    vault: str
    started_at: str
    state: State = "running"
    dry_run: bool = False
    schedule: str | None = None
    session_id: str | None = None
    ended_at: str | None = None
    undone_at: str | None = None
    problems: list[str] = msgspec.field(default_factory=list)
    changes: list[Change] = msgspec.field(default_factory=list)
    repairs: list[Repair] = msgspec.field(default_factory=list)
    left_alone: list[str] = msgspec.field(default_factory=list)
    ignored: list[str] = msgspec.field(default_factory=list)


class Seen(Record):
    """Each note's hash, as the last dream left it."""

    vault: str
    notes: dict[str, str]


class Store:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root)
        self.lock = self.root / "lock"
        self.cache = self.root / "cache.msgpack"
        self.journal = self.root / "journal.json"
        self.runner_cache = self.root / "runner-cache"
        self.copied_journal = self.root / "journal.copied.json"
        self.seen = self.root / "seen.json"

    def folder(self, dream: str) -> Path:
        return self.root / "dreams" / dream

    def copy(self, dream: str) -> Path:
        return self.folder(dream) / "copy"

    def scratch(self, dream: str) -> Path:
        return self.folder(dream) / "scratch"

    def diff(self, dream: str) -> Path:
        return self.folder(dream) / "changes.diff"

    def receipt_file(self, dream: str) -> Path:
        return self.folder(dream) / "receipt.json"

    def receipt(self, dream: str) -> Receipt:
        if "/" in dream or not self.receipt_file(dream).exists():
            raise NotFound(f"No dream {dream!r} has ended.", "See `monitord vault receipts`.")
        return load(self.receipt_file(dream), Receipt)

    def receipts(self) -> list[Receipt]:
        """Newest first."""
        found = [load(path, Receipt) for path in self.root.glob("dreams/*/receipt.json")]
        # Without its Z, a time with no fraction sorts before those of the same second that have one.
        return sorted(found, key=lambda receipt: (receipt.started_at[:-1], receipt.id), reverse=True)

    def last_seen(self, vault: str) -> dict[str, str] | None:
        seen = load(self.seen, Seen) if self.seen.exists() else None
        return seen.notes if seen and seen.vault == vault else None


def load[T](path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Refused(f"{path} is damaged: {error}.", "Restore it, or move it away.") from None


def store(path: Path, value: object) -> None:
    """Write bytes, or anything else as JSON, so that it is whole and survives a power cut."""
    data = value if isinstance(value, bytes) else msgspec.json.format(msgspec.json.encode(value)) + b"\n"
    make_folder(str(path.parent))
    draft = path.with_name(f".{path.name}.draft")
    with open(draft, "wb", opener=private) as file:
        file.write(data)
        file.flush()
        full_fsync(file.fileno())
    publish(draft, path)


def publish(draft: Path, path: Path) -> None:
    draft.replace(path)
    for folder in (path.parent, path.parent.parent):  # The folder may be new as well.
        fd = os.open(folder, os.O_RDONLY)
        try:
            full_fsync(fd)
        finally:
            os.close(fd)
