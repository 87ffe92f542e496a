"""A vault at one moment, and the file that each of its links opens.

Resolution follows Obsidian. A name gets `.md` unless a file has it as written. A path from the vault's root
wins; otherwise any file whose path ends that way does, those below the linking note's folder first, then
the shortest path. A Markdown link is tried from its own folder before all that, as other programs read it.
"""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from monitord.vault.folder import SYMLINK, folders_above
from monitord.vault.notes import Link, Note, digest, fold, holds_links, is_note, is_within
from monitord.vault.obsidian import Settings

Parse = Callable[[str, bytes], Note]


class Found(NamedTuple):
    path: str
    rivals: list[str]  # Every file that fits, when more than one does.


@dataclass
class Graph:
    texts: Mapping[str, bytes]  # Notes, canvases and bases.
    others: list[str]  # Attachments, and what was skipped: links may lead to them.
    skipped: Mapping[str, str]
    parse: Parse
    settings: Settings = field(default_factory=Settings)
    exclude: tuple[str, ...] = ()  # The folders and notes that no model may see.
    whole: Graph | None = None  # In the `visible` part of a vault, the vault with its excluded notes.

    @classmethod
    def of_names(cls, paths: list[str]) -> Graph:
        """Enough to resolve links, with no file read."""
        return cls({}, paths, {}, lambda path, data: Note())

    @cached_property
    def notes(self) -> dict[str, Note]:
        return {path: self.parse(path, data) for path, data in self.texts.items()}

    @cached_property
    def hashes(self) -> dict[str, str]:
        return {path: digest(data) for path, data in self.texts.items() if is_note(path)}

    def changed(self, edits: Mapping[str, bytes | None]) -> Graph:
        """The vault as it would be with these notes written, or removed where None."""
        if not edits:
            return self
        texts = {path: data for path, data in {**self.texts, **edits}.items() if data is not None}
        return replace(self, texts=texts)

    def is_excluded(self, path: str) -> bool:
        return bool(self.exclude) and is_within(path, self.exclude)

    @cached_property
    def visible(self) -> Graph:
        """The vault as a model may see it."""
        if not self.exclude or self.whole:
            return self
        return replace(
            self,
            texts=self.without_excluded(self.texts),
            others=[path for path in self.others if not self.is_excluded(path)],
            skipped=self.without_excluded(self.skipped),
            whole=self,
        )

    def without_excluded[T](self, by_path: Mapping[str, T]) -> dict[str, T]:
        return {path: value for path, value in by_path.items() if not self.is_excluded(path)}

    def can_rewrite(self, link: Link, source: str) -> bool:
        return link.start >= 0 and not self.is_excluded(source)

    def template_setting(self, path: str) -> str | None:
        """The file of Obsidian's settings that makes this path a template, if one does."""
        known = self._templates
        return known.get(path) or next(
            filter(None, (known.get(fold(it) + "/") for it in folders_above(path))), None
        )

    @cached_property
    def _templates(self) -> dict[str, str]:
        """By a note's path, or by a folder's folded path with a slash at its end."""
        found = {}
        for setting, link in self.settings.templates:
            is_folder = fold(link.path) in self._folders
            if is_folder:
                found[fold(link.path) + "/"] = setting
            # A setting for a folder does not mean a note of that name somewhere else.
            if note := self.file_of(Link(f"/{link.path}", "", "wiki", 1) if is_folder else link, ""):
                found[note] = setting
        return found

    @cached_property
    def unread(self) -> dict[str, str]:
        """The files whose links are not known, with the reason. What is behind a symbolic link is not the vault's."""
        skipped = {path: why for path, why in self.skipped.items() if holds_links(path) and why != SYMLINK}
        unparsed = {path: note.unread for path, note in self.notes.items() if note.unread}
        return {**skipped, **unparsed, **self.settings.unread}

    def links(self) -> Iterator[tuple[str, Link]]:
        return ((path, link) for path, note in self.notes.items() for link in note.links)

    def find(self, link: Link, source: str) -> Found | None:
        """The file that the link names, whether or not its heading or block is there."""
        if not link.path:
            return Found(source, [])
        folder = source.rpartition("/")[0]
        for path in (link.path, link.path + ".md"):
            if found := self._find(path, folder, link.style == "markdown"):
                return found
        return None

    def file_of(self, link: Link, source: str) -> str | None:
        found = self.find(link, source)
        return found.path if found else None

    def opens(self, link: Link, source: str) -> str | None:
        """The file that the link leads to, if all of it works."""
        path = self.file_of(link, source)
        return path if path and self.has(path, link.anchor) else None

    def has(self, path: str, anchor: str) -> bool:
        """An attachment's anchors, such as a page of a PDF, are taken on trust."""
        return not anchor or not is_note(path) or path not in self.notes or self.notes[path].has(anchor)

    def named(self, ending: str) -> list[str]:
        """The files whose path ends with these whole parts, shortest first."""
        return self._by_ending.get(fold(ending), [])

    def ending_in(self, written: str) -> list[str]:
        """Like `named`, for a path as a link spells it."""
        return self.named(written) or self.named(written + ".md")

    def leaves(self, link: Link, source: str) -> bool:
        """Whether a link that finds no file points where monitord does not look, so may well work."""
        near = posixpath.normpath(posixpath.join(posixpath.dirname(source), link.path))
        parts = link.path.split("/")[: None if link.style == "markdown" else -1]
        hidden = any(part.startswith(".") and part.strip(".") for part in parts)
        behind = any(
            fold(folder) in self._skipped for path in (near, link.path) for folder in folders_above(path)
        )
        to_folder = link.style == "markdown" and (near == "." or fold(near) in self._folders)
        excluded = bool(self.whole and self.whole.find(link, source))
        return near.startswith("../") or hidden or behind or to_folder or excluded

    def _find(self, path: str, folder: str, near_first: bool) -> Found | None:
        if path.startswith("/"):
            return self._at(posixpath.normpath(path).lstrip("/"))
        relative = path.startswith(("./", "../"))
        if relative or near_first:
            found = self._at(posixpath.normpath(posixpath.join(folder, path)))
            if found or relative:
                return found
        fitting = self.named(path)
        if len(fitting) <= 1:
            return Found(fitting[0], []) if fitting else None
        return self._at(path) or Found(self._nearest(fold(path)).get(folder, fitting[0]), fitting)

    def _at(self, path: str) -> Found | None:
        same = self._by_path.get(fold(path))
        if not same:
            return None
        return Found(path, []) if path in same else Found(same[0], same if len(same) > 1 else [])

    def _nearest(self, ending: str) -> dict[str, str]:
        """The best file below each folder. Kept, because a vault may hold thousands of `index.md`."""
        if ending not in self._nearest_by_ending:
            self._nearest_by_ending[ending] = {
                folder: path for path in reversed(self._by_ending[ending]) for folder in folders_above(path)
            }
        return self._nearest_by_ending[ending]

    @cached_property
    def _nearest_by_ending(self) -> dict[str, dict[str, str]]:
        return {}

    @cached_property
    def paths(self) -> list[str]:
        return sorted([*self.texts, *self.others], key=lambda path: (len(path), path))

    @cached_property
    def _by_path(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for path in self.paths:
            index[fold(path)].append(path)
        return index

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for path in self.paths:
            parts = fold(path).split("/")
            for depth in range(len(parts)):
                index["/".join(parts[depth:])].append(path)
        return index

    @cached_property
    def _folders(self) -> set[str]:
        return {folder for path in self._by_path for folder in folders_above(path)}

    @cached_property
    def _skipped(self) -> set[str]:
        return set(map(fold, self.skipped))
