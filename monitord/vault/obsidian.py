"""What Obsidian's settings say about a vault's notes: which are templates or daily notes, and which they name.

The settings are only read. They are JSON files in a hidden folder: one for each core plugin, and
`plugins/ID/data.json` for each community plugin.
"""

import json
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monitord.vault.folder import MAX_NOTE_BYTES
from monitord.vault.notes import Link, fold

# In any file, a key with "template" in its name holds a template or a folder of them. So do these.
_TEMPLATE_KEYS = {"templates.json": "folder"}
# The keys that name a note which has to stay where it is.
_NOTE_KEYS = {
    "bookmarks.json": "path",
    "starred.json": "path",
    "workspaces.json": "file",
    "plugins/homepage/data.json": "value",
}
_PERIODIC_FILES = ("daily-notes.json", "plugins/periodic-notes/data.json", "plugins/calendar/data.json")
_KNOWN_FILES = frozenset(
    {*_TEMPLATE_KEYS, *_NOTE_KEYS, *_PERIODIC_FILES}
    | {"zk-prefixer.json", "note-composer.json", "plugins/templater-obsidian/data.json"}
)

_DAILY = "YYYY-MM-DD"
_FORMATS = {
    **dict.fromkeys(("", "day", "daily"), _DAILY),
    **dict.fromkeys(("week", "weekly"), "gggg-[W]ww"),
    **dict.fromkeys(("month", "monthly"), "YYYY-MM"),
    **dict.fromkeys(("quarter", "quarterly"), "YYYY-[Q]Q"),
    **dict.fromkeys(("year", "yearly"), "YYYY"),
}
# What the tokens of a Moment.js format stand for, in any language. The first that fits counts.
_TOKENS = {
    r"L+|l+": r".*\d.*",
    r"MMMM?|dd+|[Aa]": r"[^/]+?",
    r"(?:[MQDdwW]|DDD)o": r"\d+\D{0,3}",
    r"YYYY|gggg|GGGG": r"\d{4}",
    r"DDDD?|[YXx](?!Y)|S+": r"\d+",
    r"YY|gg|GG|MM?|DD?|ww?|WW?|HH?|hh?|kk?|mm?|ss?|[QdeE]": r"\d\d?",
}
_PIECE = re.compile("|".join([*(f"({token})" for token in _TOKENS), r"\[([^\[\]]*)\]", r"\\?(.)"]))


@dataclass
class Settings:
    """Paths are from the root of monitord's vault. Each link comes with the settings file that holds it."""

    templates: list[tuple[str, Link]] = field(default_factory=list)  # Each names a note or a folder.
    named: list[tuple[str, Link]] = field(default_factory=list)
    periodic: list[re.Pattern[str]] = field(default_factory=list)
    unread: dict[str, str] = field(default_factory=dict)  # The reason, by file.

    def is_periodic(self, path: str) -> bool:
        """Whether it is a daily note, or a weekly, monthly, quarterly or yearly one."""
        return any(pattern.fullmatch(fold(path)) for pattern in self.periodic)


def read_settings(root: Path, folders: Iterable[str]) -> Settings:
    """Obsidian's vault may be monitord's, one of its `folders`, or a folder above it."""
    settings = Settings()
    for base in (*root.parents, *(root / folder for folder in sorted({"", *folders}))):
        for config in _config_folders(base):
            reader = _Reader(settings, root, base)
            reader.add_periodic("", _DAILY)  # Settings that were never changed are in no file.
            for path in sorted([*config.glob("*.json"), *config.glob("plugins/*/data.json")]):
                reader.read(path, path.relative_to(config).as_posix())
    return settings


def _config_folders(base: Path) -> list[Path]:
    """A person may give the folder another name, or have one for each device. It is often a symbolic link."""
    return [
        path
        for path in sorted(base.glob(".*/"))
        if path.name.startswith(".obsidian") or os.path.isfile(path / "core-plugins.json")
    ]


def _objects(value: Any, key: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Every JSON object at any depth, with the key that it stands under."""
    if isinstance(value, dict):
        yield key, value
        for name, inner in value.items():
            yield from _objects(inner, name)
    elif isinstance(value, list):
        for inner in value:
            yield from _objects(inner, key)


def _text(value: object) -> str:
    return value.strip() if isinstance(value, str) else ""


def _name_pattern(date_format: str) -> str:
    def piece(match: re.Match[str]) -> str:
        assert match.lastindex
        meanings = list(_TOKENS.values())
        is_token = match.lastindex <= len(meanings)
        return meanings[match.lastindex - 1] if is_token else re.escape(fold(match[match.lastindex]))

    return _PIECE.sub(piece, date_format)


class _Reader:
    def __init__(self, settings: Settings, root: Path, base: Path) -> None:
        self._settings, self._root, self._base = settings, root, base

    def read(self, path: Path, name: str) -> None:
        shown = os.fsencode(os.path.relpath(path, self._root)).decode(errors="replace")
        try:
            # Some plugins keep a search index of any size in theirs.
            if not path.is_file() or (name not in _KNOWN_FILES and path.stat().st_size > MAX_NOTE_BYTES):
                return
            data = path.read_bytes()
            objects = list(_objects(json.loads(data))) if data.strip() else []
        except (OSError, ValueError, RecursionError) as error:
            if name in _KNOWN_FILES:
                why = error.strerror if isinstance(error, OSError) else f"it is not JSON ({error})"
                self._settings.unread[shown] = str(why)
            return
        for under, fields in objects:
            self._take_names(shown, name, fields)
            if name in _PERIODIC_FILES:
                self._take_periodic(under, fields)

    def _take_names(self, shown: str, name: str, fields: dict[str, Any]) -> None:
        for key, value in fields.items():
            if "template" in key.lower() or key == _TEMPLATE_KEYS.get(name):
                found = self._settings.templates
            elif key == _NOTE_KEYS.get(name):
                found = self._settings.named
            else:
                continue
            for written in filter(None, map(_text, value if isinstance(value, list) else [value])):
                if path := self._inside(written):
                    found.append((shown, Link(path, _text(fields.get("subpath")).lstrip("#"), "wiki", 1)))

    def _take_periodic(self, under: str, fields: dict[str, Any]) -> None:
        if fields.get("showWeeklyNote") or fields.get("weeklyNoteFormat"):
            date_format = _text(fields.get("weeklyNoteFormat")) or _FORMATS["week"]
            self.add_periodic(_text(fields.get("weeklyNoteFolder")), date_format)
        elif under in _FORMATS and any(fields.get(key) for key in ("folder", "format", "enabled")):
            self.add_periodic(_text(fields.get("folder")), _text(fields.get("format")) or _FORMATS[under])

    def add_periodic(self, folder: str, date_format: str) -> None:
        """A format may hold folders. A note that has been moved to another below `folder` still counts."""
        place = os.path.normpath(self._base / folder.replace("\\", "/").strip("/"))
        inside = "" if self._root.is_relative_to(place) else self._inside(folder)
        if inside is None:
            return
        *folders, name = date_format.removesuffix(".md").split("/")
        # A name such as `DD` or `[index]` says too little without the folders before it.
        pattern = _name_pattern(name if re.search("YY|gg|GG", name) else "/".join([*folders, name]))
        prefix = re.escape(fold(f"{inside}/")) if inside else ""
        self._settings.periodic.append(re.compile(rf"{prefix}(?:.*/)?{pattern}\.md"))

    def _inside(self, written: str) -> str | None:
        """A path from Obsidian's root, as one from monitord's. None if it is outside, or the root itself."""
        path = posixpath.relpath(self._base / written.replace("\\", "/").strip("/"), self._root)
        return None if path in (".", "..") or path.startswith("../") else path
