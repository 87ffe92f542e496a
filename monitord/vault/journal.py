"""Change many notes all or nothing, while a person may be editing them and the process may be killed.

A journal moves through three states, each on disk before its work starts:

    staging    Back up each old note. Put each new one beside its place, as a hidden spare.
    swapping   Swap each note with its spare in one step, and check that what came out is what was expected.
               Notes are removed last, so their text is always somewhere in sight.
    committed  Publish the receipt. Delete the spares.

`recover` finishes a committed journal, and takes back any other. What a spare holds shows whether its swap
happened, so recovery may itself be killed and run again. Bytes that the journal does not know are a person's,
and are never deleted. The caller holds the vault's lock.
"""

import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Literal, NamedTuple

from monitord.paths import make_folder
from monitord.vault.folder import DRAFT, Attributes, Folder, folders_above
from monitord.vault.notes import digest
from monitord.vault.receipts import Record, Store, load, publish, store


class Edited(Exception):
    """A note is no longer what the change was planned for."""


class Write(NamedTuple):
    path: str
    before: str | None  # The hash that the note must have, or None if it must not exist.
    data: bytes | None
    like: Attributes | None = None


class Step(Record):
    path: str
    spare: str
    before: str | None
    after: str | None
    attributes: Attributes | None


class Journal(Record):
    vault: str
    backup: str
    steps: list[Step]
    new_folders: list[str]
    records: list[str]
    state: Literal["staging", "swapping", "committed"] = "staging"


def apply(
    state: Store,
    vault: Folder,
    writes: list[Write],
    backup: Path,
    records: Mapping[Path, object],
    spent_folders: Sequence[str] = (),
) -> None:
    """Make all the writes and store all the records, or else do neither and raise.

    The old notes are kept in the folder `backup`, and the journal beside it. `spent_folders` go if they end
    up empty.
    """
    writes = sorted(writes, key=lambda write: write.data is None)
    token = os.urandom(4).hex()
    steps = [
        Step(path, f"{_prefix(path)}.monitord-{token}-{n}", before, _hash(data), vault.all_attributes(path))
        for n, (path, before, data, _) in enumerate(writes)
    ]
    new_folders = [folder for folder in _folders(steps) if folder and not vault.attributes(folder)]
    new_folders += spent_folders
    journal = Journal(str(vault.root), str(backup), steps, new_folders, [str(path) for path in records])
    shutil.rmtree(backup, ignore_errors=True)
    make_folder(str(backup))
    store(backup.with_suffix(".json"), journal)
    store(state.journal, journal)
    try:
        for step, write in zip(steps, writes, strict=True):
            _stage(vault, Folder(backup), step, write)
        for path, value in records.items():
            store(_pending(str(path)), value)
        for folder in _folders(steps):
            Folder(backup).sync(folder)
        _advance(state, journal, "swapping")
        for step in steps:
            _swap(vault, step)
        _advance(state, journal, "committed")
    finally:
        recover(state)


def recover(state: Store) -> None:
    if not state.journal.exists():
        return
    journal = load(state.journal, Journal)
    vault = Folder(Path(journal.vault))
    vault.require()
    # The state folder may have been moved or copied since.
    old_root = Path(journal.backup).parents[2]
    journal.backup, *journal.records = (
        str(state.root / Path(path).relative_to(old_root)) for path in (journal.backup, *journal.records)
    )
    if journal.state == "swapping":
        for step in reversed(journal.steps):
            _take_back(vault, Folder(Path(journal.backup)), step)
        _advance(state, journal, "staging")
    for step in journal.steps:
        _drop_spare(vault, step)
    for record in journal.records:
        if journal.state == "committed" and _pending(record).exists():
            publish(_pending(record), Path(record))
        _pending(record).unlink(missing_ok=True)
    for folder in reversed(_folders(journal.steps)):
        with suppress(NotADirectoryError, PermissionError):
            vault.remove(f"{folder}/{DRAFT}".lstrip("/"))
        if folder in journal.new_folders:
            vault.remove_if_empty(folder)
    state.journal.unlink()


def adopt_copied(state: Store, vault: Folder) -> None:
    """Recover a journal that came with a copy of the state folder, unless the original has seen to it."""
    if not state.copied_journal.exists():
        return
    journal = load(state.copied_journal, Journal)
    if journal.vault == str(vault.root) and any(vault.attributes(step.spare) for step in journal.steps):
        state.copied_journal.replace(state.journal)
        recover(state)
    state.copied_journal.unlink(missing_ok=True)


def beside(vault: Folder, path: str, label: str) -> str:
    """A free name for another version of a note."""
    stem = _prefix(path) + path[len(_prefix(path)) : -3].encode()[:200].decode(errors="ignore")
    names = (f"{stem} ({label}{f' {n}' * (n > 1)}).md" for n in count(1))
    return next(name for name in names if not vault.attributes(name))


def hash_at(vault: Folder, path: str) -> str | None:
    try:
        return _hash(vault.read(path))
    except OSError:
        return "unreadable"  # It became a link, a folder or the like, and so equals no hash.


def _stage(vault: Folder, backup: Folder, step: Step, write: Write) -> None:
    old = vault.read(step.path)
    if _hash(old) != step.before:
        raise Edited(step.path)
    if old is not None:
        backup.create(step.path, old)
    if write.data is not None:
        like = write.like or (step.attributes and step.attributes._replace(modified_ns=None))
        vault.place(step.spare, write.data, like)


def _swap(vault: Folder, step: Step) -> None:
    if hash_at(vault, step.path) != step.before:
        raise Edited(step.path)
    try:
        _trade(vault, step, leaving=step.before, coming=step.after)
    except FileExistsError, FileNotFoundError:
        raise Edited(step.path) from None
    if hash_at(vault, step.spare) not in (step.before, None):  # Saved between the check and the swap.
        raise Edited(step.path)


def _trade(vault: Folder, step: Step, leaving: str | None, coming: str | None) -> None:
    if leaving is None:
        vault.rename(step.spare, step.path)
    elif coming is None:
        vault.rename(step.path, step.spare)
    else:
        vault.exchange(step.spare, step.path)


def _take_back(vault: Folder, backup: Folder, step: Step) -> None:
    spare, note = hash_at(vault, step.spare), hash_at(vault, step.path)
    untouched = spare == step.after and (spare is not None or note is not None)
    if untouched or (spare is None and note == step.before) or spare == "unreadable":
        return
    if spare is None and (old := backup.read(step.path)) is not None:
        vault.place(step.spare, old, step.attributes)  # The file system could not swap, and replaced it.
    if note == step.after:
        _trade(vault, step, leaving=step.after, coming=step.before)
    elif step.before is not None:
        # Edited since the swap. The edit stays, and may lack text that has just left another note.
        vault.rename(step.spare, beside(vault, step.path, "recovered"))


def _drop_spare(vault: Folder, step: Step) -> None:
    spare = hash_at(vault, step.spare)
    if spare in (step.before, step.after):
        vault.remove(step.spare)
    elif spare not in (None, "unreadable"):  # An editor that had the note open wrote to it after the swap.
        vault.rename(step.spare, beside(vault, step.path, "recovered"))


def _advance(state: Store, journal: Journal, to: Literal["staging", "swapping", "committed"]) -> None:
    for folder in _folders(journal.steps):
        with suppress(NotADirectoryError):
            Folder(Path(journal.vault)).sync(folder)
    journal.state = to
    store(state.journal, journal)


def _folders(steps: list[Step]) -> list[str]:
    return sorted({folder for step in steps for folder in folders_above(step.path)})


def _prefix(path: str) -> str:
    return path[: path.rfind("/") + 1]


def _pending(record: str) -> Path:
    return Path(f"{record}.pending")


def _hash(data: bytes | None) -> str | None:
    return None if data is None else digest(data)
