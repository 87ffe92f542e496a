"""The process that reads and writes notes for the daemon: one request on stdin, one result in a file.

All that touches the vault runs here, so neither a large vault nor a stalled disk holds up the daemon, and the
parsers never take up its memory.
"""

import fcntl
import gc
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from monitord.errors import MonitordError, NotFound, Refused
from monitord.paths import make_folder
from monitord.storage.errors import is_transient
from monitord.text import clip
from monitord.vault import journal, tasks
from monitord.vault.folder import Folder
from monitord.vault.graph import Graph
from monitord.vault.notes import Link, fold, is_note, is_within
from monitord.vault.reading import Reader
from monitord.vault.receipts import Receipt, Store

_MOST_TEXT = 4 << 20


@contextmanager
def _locked(state: Store) -> Iterator[None]:
    """Writers take turns, and nobody sees a dream half applied."""
    with open(state.lock, "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        journal.recover(state)
        yield


def _read(state: Store, reader: Reader, vault: str) -> Graph:
    with _locked(state):
        return reader.read(Folder(Path(vault)))


def _carry_out(state: Store, task: tasks.Task, now: str) -> object:
    reader = Reader(state.cache, task.exclude)
    # Each case imports its own code, because a worker starts for every request.
    match task:
        case tasks.Search():
            from monitord.vault.search import search

            return search(_read(state, reader, task.vault).visible.texts, task.query, task.limit)
        case tasks.Read():
            with _locked(state):
                return _note(Folder(Path(task.vault)), task.note, task.exclude)
        case tasks.Check():
            from monitord.vault.check import check, shortened

            report = check(_read(state, reader, task.vault).visible, state.last_seen(task.vault) or {})
            reader.remember()
            return shortened(report, task.limit)
        case tasks.Save():
            from monitord.vault.save import save

            with _locked(state):
                vault = Folder(Path(task.vault))
                return save(
                    vault, task.title, task.text, task.folder, task.tags, now, task.session, task.exclude
                )
        case tasks.Prepare():
            from monitord.vault.dream import prepare

            return prepare(state, task.receipt, reader, _read(state, reader, task.receipt.vault))
        case tasks.Finish():
            from monitord.vault.dream import finish

            with _locked(state):
                receipt = finish(state, task.receipt, now, task.exclude)
            return tasks.Finished(receipt.state, next(iter(receipt.problems), None))
        case tasks.Undo():
            from monitord.vault.undo import undo

            with _locked(state):
                return undo(state, task.vault, task.id, task.keep_edits, now)
        case tasks.ListReceipts():
            return _receipts(state, task)
        case tasks.ShowReceipt():
            return _with_diff(state, state.receipt(task.id))
        case tasks.Recover():
            with _locked(state):
                return None
        case tasks.AdoptCopy():
            with _locked(state):
                journal.adopt_copied(state, Folder(Path(task.vault)))
            return None


def _note(vault: Folder, name: str, exclude: tuple[str, ...]) -> dict[str, str]:
    graph = Graph.of_names(
        [path for path in vault.list().files if is_note(path) and not is_within(path, exclude)]
    )
    written = name.strip().removeprefix("![[").removeprefix("[[").removesuffix("]]")
    # A file's own name may hold these too, so that goes first.
    bare = re.split(r"#|\\?\|", written)[0].strip()
    path = next(filter(None, (graph.file_of(Link(it, "", "wiki", 0), "") for it in (written, bare))), None)
    if not path or (data := vault.read(path)) is None:
        raise NotFound(f"The vault has no note {name!r}.", "Look for it with `monitord vault search`.")
    return {"path": path, "text": clip(data.decode("utf-8-sig", "replace"), _MOST_TEXT)}


def _receipts(state: Store, task: tasks.ListReceipts) -> list[Receipt]:
    receipts = state.receipts()
    if task.running and all(receipt.id != task.running.id for receipt in receipts):
        receipts.insert(0, task.running)
    if task.note:
        names = fold(task.note), fold(f"{task.note}.md")
        receipts = [it for it in receipts if any(fold(change.path) in names for change in it.changes)]
    return receipts[: task.limit]


def _with_diff(state: Store, receipt: Receipt) -> dict[str, object]:
    path = state.diff(receipt.id)
    if not path.exists():
        return {**msgspec.to_builtins(receipt), "diff": None, "diffFile": None}
    with open(path, encoding="utf-8", errors="replace", newline="") as file:
        diff = clip(file.read(_MOST_TEXT + 1), _MOST_TEXT)
    return {**msgspec.to_builtins(receipt), "diff": diff, "diffFile": str(path)}


def main() -> int:
    os.umask(0o077)
    gc.set_threshold(100_000)  # Or the collector walks every parsed note again and again.
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=tasks.Request)
    if isinstance(request.task, tasks.Check | tasks.Prepare | tasks.Finish):
        os.nice(5)  # These are long, and monitors and turns come first.
    try:
        make_folder(os.path.dirname(request.reply))
        result = _carry_out(Store(request.state), request.task, request.now)
        Path(request.reply).write_bytes(msgspec.json.encode(result))
        return 0
    except MonitordError as error:
        failure = tasks.Failure(error.code, error.cause, error.fix)
    except OSError as error:
        where = f" ({error.filename!r})" if error.filename else ""
        cause = f"The vault could not be read or written: {error.strerror}{where}."
        failure = tasks.Failure(
            Refused.code, cause, "No note was lost. Mend that, and try again.", is_transient(error)
        )
    sys.stdout.buffer.write(msgspec.json.encode(failure))
    return 1


if __name__ == "__main__":
    sys.exit(main())
