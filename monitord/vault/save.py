"""Add text to the vault. Saving never replaces anything: it starts a note, or adds to the end of one."""

import json
import re
from collections.abc import Mapping, Sequence

from monitord.errors import Invalid, Refused
from monitord.vault.folder import Folder, folders_above
from monitord.vault.notes import FRONT_MATTER, encode, fold, is_note, is_within, newline_of
from monitord.vault.receipts import Record

_MAX_NAME_BYTES = 200
# What Obsidian cannot link to, and what some system that the vault is synced to cannot store.
_UNFIT = re.compile(r'[\x00-\x1f\x7f-\x9f#|^\[\]:\\/*?"<>]|%%')


class Saved(Record):
    path: str
    link: str
    action: str  # created, appended or unchanged


def save(
    vault: Folder,
    title: str,
    text: str,
    folder: str,
    tags: Sequence[str],
    now: str,
    session: str | None,
    exclude: Sequence[str] = (),
) -> Saved:
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")).strip("\n").rstrip()
    if not text:
        raise Invalid("There is no text to save.", "Give it after the title, or give - and pipe it in.")
    title = (title.strip()[:-3] if is_note(title.strip()) else title).strip()
    tags = [re.sub(r"\s+", "-", tag.strip("# ")) for tag in tags if tag.strip("# ")]
    listing = vault.list()
    paths = [path for path in (*listing.files, *listing.skipped) if not is_within(path, exclude)]
    path = _choose(title, folder.strip("/"), paths)
    if is_within(path, exclude):
        raise Refused(f"{path} is kept from agents.", "Choose another title or folder.")
    for step in [*folders_above(path), path]:
        if reason := listing.skipped.get(step):
            raise Refused(f"{step} cannot be written to: {reason}.", "Choose another title or folder.")
    link = f"[[{path[:-3]}]]"
    old = vault.read(path)
    if old is None:
        renamed = fold(title) != fold(path.rpartition("/")[2][:-3])
        fields = {"aliases": [title] * renamed, "tags": tags, "created": now, "session": session}
        vault.place(path, f"{_with_fields(text, fields)}\n".encode())
        for step in folders_above(path):
            vault.sync(step)
        return Saved(path, link, "created")
    if old.startswith((b"\xff\xfe", b"\xfe\xff")) or (
        not text.isascii() and encode(old.decode(errors="replace")) != old
    ):
        raise Refused(
            f"{path} is not in UTF-8, so this text would be garbled there.",
            "Convert it, as with iconv, or choose another title.",
        )
    if f"\n{text}\n".encode() in b"\n" + old.replace(b"\r\n", b"\n") + b"\n":
        return Saved(path, link, "unchanged")
    newline = newline_of(old)
    gap = b"" if not old or old.endswith(newline * 2) else newline * (1 if old.endswith(b"\n") else 2)
    vault.append(path, gap + f"{_with_tags(text, tags)}\n".encode().replace(b"\n", newline))
    return Saved(path, link, "appended")


def _choose(title: str, folder: str, paths: list[str]) -> str:
    """The note that the title already names, since a second of that name could capture its links."""
    if folder and any(part != _fit(part) for part in folder.split("/")):
        raise Invalid(f"{folder!r} is not a plain folder inside the vault.", "Give one such as projects/api.")
    known = {fold(step): step for path in paths for step in [*folders_above(path), path]}
    prefix = f"{folder}/" if folder else ""
    if exact := known.get(fold(f"{prefix}{title}.md")):
        return exact
    name = _fit(title)
    if not name or len(name.encode()) > _MAX_NAME_BYTES:
        raise Invalid(f"A title needs a letter or digit, and at most {_MAX_NAME_BYTES} bytes.")
    wanted = f"{prefix}{name}.md"
    if exact := known.get(fold(wanted)):
        return exact
    same = [path for path in paths if fold(path).endswith(fold(f"/{wanted}"))] if not folder else []
    if len(same) > 1:
        raise Refused(f"{len(same)} notes are called {name}.", f"Give the path of one, such as {same[0]}.")
    if same:
        return same[0]
    inner = next(step for step in reversed(folders_above(wanted)) if not step or fold(step) in known)
    return known.get(fold(inner), "") + wanted[len(inner) :]  # Folders keep the spelling that they have.


def _fit(name: str) -> str:
    return " ".join(_UNFIT.sub(" ", name).split()).strip(". ")


def _with_fields(text: str, fields: Mapping[str, Sequence[str] | None]) -> str:
    if FRONT_MATTER.match(text):  # The writer's own front matter stands.
        return _with_tags(text, fields["tags"] or [])
    # JSON strings and lists are YAML too.
    lines = [f"{key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in fields.items() if value]
    return f"---\n{''.join(lines)}---\n{text}"


def _with_tags(text: str, tags: Sequence[str]) -> str:
    return f"{text}\n\n{' '.join(f'#{tag}' for tag in tags)}" if tags else text
