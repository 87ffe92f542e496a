"""Read a folder into a Graph, parsing only the notes that were not parsed before."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from monitord import version
from monitord.vault.folder import Folder, folders_above
from monitord.vault.graph import Graph
from monitord.vault.notes import Note, digest, holds_links, is_note
from monitord.vault.obsidian import read_settings


class _Cache(msgspec.Struct):
    version: str
    notes: dict[str, Note]


class Reader:
    """The cache is keyed by a hash of the bytes, so no edit can leave it stale."""

    def __init__(self, cache: Path, exclude: tuple[str, ...] = ()) -> None:
        self._cache, self._exclude = cache, exclude
        self._stored: dict[str, Note] | None = None
        self._used: dict[str, Note] = {}

    def read(self, folder: Folder) -> Graph:
        listing = folder.list()
        texts, others = {}, []
        for path in listing.files:
            if not holds_links(path):
                others.append(path)
                continue
            try:
                if (data := folder.read(path)) is not None:
                    texts[path] = data
            except OSError as error:
                listing.skipped[path] = str(error.strerror)
        settings = read_settings(folder.root, {above for path in texts for above in folders_above(path)})
        return Graph(
            texts, [*others, *listing.skipped], listing.skipped, self._parse, settings, self._exclude
        )

    def remember(self) -> None:
        if self._stored is None or self._used.keys() <= self._stored.keys():
            return
        draft = self._cache.with_suffix(f".{os.getpid()}")
        with suppress(OSError):  # On a full disk the next run is merely slower.
            draft.write_bytes(msgspec.msgpack.encode(_Cache(version.VERSION, self._used)))
            draft.replace(self._cache)
        draft.unlink(missing_ok=True)

    def _parse(self, path: str, data: bytes) -> Note:
        if self._stored is None:
            self._stored = self._load()
        key = digest(data) if is_note(path) else f"{path.rpartition('.')[2]} {digest(data)}"
        note = self._used.get(key) or self._stored.get(key)
        if note is None:
            from monitord.vault import parse  # Slow to import, and not needed when nothing changed.

            note = parse.parse_file(path, data)
        self._used[key] = note
        return note

    def _load(self) -> dict[str, Note]:
        with suppress(OSError, ValueError, msgspec.DecodeError):
            cache = msgspec.msgpack.decode(self._cache.read_bytes(), type=_Cache)
            if cache.version == version.VERSION:
                return cache.notes
        return {}
