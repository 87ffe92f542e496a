"""The work before and after a dream's session: make the copy, then review and apply what became of it.

Either may be killed and run again. The caller of `finish` holds the vault's lock.
"""

import difflib
import io
import posixpath
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from monitord.paths import make_folder
from monitord.vault import brief, journal, repair
from monitord.vault.folder import Folder
from monitord.vault.graph import Graph
from monitord.vault.notes import decode, digest, encode, fold, is_note
from monitord.vault.reading import Reader
from monitord.vault.receipts import Receipt, Record, Seen, Store, load, store
from monitord.vault.relink import Moves
from monitord.vault.review import Edits, Work, review

KEPT_DREAMS = 365  # Older ones keep their receipt, but not their diff or the notes that undo needs.
_ATTEMPTS = 5
_MOST_PROBLEMS = 100


class _Manifest(Record):
    base: dict[str, str]  # Each note's hash in the vault.
    copied: dict[str, str]  # And in the copy, where its links are repaired.


class _Unusable(Exception):
    """The copy cannot even be reviewed."""


def prepare(state: Store, receipt: Receipt, reader: Reader, live: Graph) -> str | None:
    """Make the copy and return the prompt, or None if there is nothing to dream about."""
    earlier = state.last_seen(receipt.vault)
    notes = live.visible.hashes
    if not notes or (receipt.schedule and notes == live.without_excluded(earlier or {})):
        return None
    mended = live.changed(repair.rewrite(live, repair.sure_fixes(live, earlier or {}))[0])
    copy = Folder(state.copy(receipt.id))
    shutil.rmtree(copy.root, ignore_errors=True)
    make_folder(str(copy.root))
    copied = {}
    for path, content in mended.visible.hashes.items():
        data = mended.texts[path]
        if encode(data.decode(errors="replace")) == data:  # An editor would garble any other encoding.
            try:
                copy.create(path, data, sync=False)
            except FileExistsError:  # The state folder's file system takes two of the vault's names for one.
                continue
            copied[path] = content
    facts = brief.facts(mended, live.hashes, earlier)
    store(copy.root / brief.BRIEF_FILE, facts)
    store(state.folder(receipt.id) / "manifest.json", _Manifest(live.hashes, copied))
    reader.remember()
    return brief.prompt(facts)


def finish(state: Store, receipt: Receipt, now: str, exclude: tuple[str, ...] = ()) -> Receipt:
    """End a dream. Unless its receipt already gives the outcome, that depends on the copy."""
    if not state.receipt_file(receipt.id).exists():
        receipt = replace(receipt, ended_at=now)
        if receipt.state == "running":
            try:
                _conclude(state, receipt, exclude)
            except _Unusable as error:
                receipt = replace(receipt, state="rejected", problems=[str(error)])
        if not state.receipt_file(receipt.id).exists():
            store(state.receipt_file(receipt.id), receipt)
    _tidy(state, receipt.id)
    return state.receipt(receipt.id)


def _conclude(state: Store, receipt: Receipt, exclude: tuple[str, ...]) -> None:
    vault, reader = Folder(Path(receipt.vault)), Reader(state.cache, exclude)
    work, ignored = _read_copy(state, receipt.id)
    for _ in range(_ATTEMPTS):
        live = reader.read(vault)
        plan = review(live, state.last_seen(receipt.vault) or {}, work)
        reader.remember()
        store(state.diff(receipt.id), b"".join(_diff(live, plan.writes)))
        receipt = replace(
            receipt, changes=plan.changes, repairs=plan.repairs, left_alone=plan.left_alone, ignored=ignored
        )
        if plan.problems or receipt.dry_run:
            problems = plan.problems[:_MOST_PROBLEMS]
            receipt = replace(receipt, state="rejected" if problems else "previewed", problems=problems)
            store(state.receipt_file(receipt.id), receipt)
            return
        receipt.state = "applied" if plan.writes else "unchanged"
        # What was edited meanwhile, or set aside for that, is still news to the next dream.
        seen = {
            **work.base,
            **{it.path: it.after for it in plan.changes},
            **dict.fromkeys(plan.left_alone, ""),
        }
        notes = {
            path: value for path, value in seen.items() if value is not None and (value or path in work.base)
        }
        writes = [journal.Write(it.path, it.before, plan.writes[it.path]) for it in plan.changes]
        records = {state.seen: Seen(receipt.vault, notes), state.receipt_file(receipt.id): receipt}
        try:
            return journal.apply(state, vault, writes, state.folder(receipt.id) / "before", records)
        except journal.Edited:
            continue
    problem = "Notes kept being edited while the result was applied, so it was taken back."
    store(state.receipt_file(receipt.id), replace(receipt, state="failed", problems=[problem]))


def _read_copy(state: Store, dream: str) -> tuple[Work, list[str]]:
    manifest = load(state.folder(dream) / "manifest.json", _Manifest)
    copy = Folder(state.copy(dream))
    if copy.root.is_symlink() or not copy.root.is_dir():
        raise _Unusable("The copy of the vault was removed.")
    listing = copy.list()
    for path, reason in listing.skipped.items():
        raise _Unusable(f"{path} in the copy cannot be used: {reason}.")
    edits: dict[str, bytes | None] = dict.fromkeys(manifest.copied.keys() - set(listing.files))
    try:
        for path in filter(is_note, listing.files):
            data = copy.read(path)
            if data is None or digest(data) != manifest.copied.get(path):
                edits[path] = data
        named = _named_moves(copy, [*manifest.base, *edits])
    except OSError as error:
        raise _Unusable(f"{error.filename} in the copy cannot be used: {error.strerror}.") from None
    ours = (brief.BRIEF_FILE, brief.SOURCES_FILE)
    ignored = [path for path in listing.files if not is_note(path) and path not in ours]
    return Work(manifest.base, dict(sorted(edits.items())), named), ignored


def _named_moves(copy: Folder, paths: list[str]) -> Moves:
    text = decode(copy.read(brief.SOURCES_FILE) or b"").removeprefix("\ufeff").strip() or "{}"
    try:
        named = msgspec.json.decode(encode(text), type=dict[str, list[str] | str])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _Unusable(f"{brief.SOURCES_FILE} does not map notes to lists of notes: {error}.") from None
    known, exact = {fold(path): path for path in paths}, set(paths)

    def real(name: str) -> str:
        path = posixpath.normpath(name).removeprefix(f"{copy.root}/")
        return path if path in exact else known.get(fold(path)) or known.get(fold(f"{path}.md"), path)

    return Moves(
        (real(source), real(home))
        for home, sources in named.items()
        for source in ([sources] if isinstance(sources, str) else sources)
    )


def _diff(live: Graph, writes: Edits) -> Iterator[bytes]:
    """A unified diff, as `git apply` and `patch -p1` read it."""
    for path, new in writes.items():
        old = live.texts.get(path)
        old_name = b"/dev/null" if old is None else f"a/{path}\t".encode()
        new_name = b"/dev/null" if new is None else f"b/{path}\t".encode()
        for line in difflib.diff_bytes(difflib.unified_diff, _lines(old), _lines(new), old_name, new_name):
            yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _lines(data: bytes | None) -> list[bytes]:
    return io.BytesIO(data or b"").readlines()


def _tidy(state: Store, dream: str) -> None:
    copy = state.copy(dream)
    if copy.is_symlink():
        copy.unlink()
    # Also those of an earlier dream that could not end.
    for folder in (*state.root.glob("dreams/*/copy"), *state.root.glob("dreams/*/scratch")):
        shutil.rmtree(folder, ignore_errors=True)
    (state.folder(dream) / "manifest.json").unlink(missing_ok=True)
    diffs = sorted(state.root.glob("dreams/*/changes.diff"), key=lambda path: path.stat().st_mtime_ns)
    for diff in diffs[:-KEPT_DREAMS]:
        for backup in ("before", "after"):
            (diff.parent / f"{backup}.json").unlink(missing_ok=True)
            shutil.rmtree(diff.parent / backup, ignore_errors=True)
        diff.unlink()
