"""Decide what becomes of a dream's edits: which are set aside, and whether the rest are safe."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

from monitord.vault import protected, repair
from monitord.vault.folder import MAX_NOTE_BYTES, folders_above
from monitord.vault.graph import Graph
from monitord.vault.notes import Link, digest, encode, fold, is_note
from monitord.vault.receipts import Change, Repair, Source
from monitord.vault.relink import Moves, links_with_lines, upsets
from monitord.vault.wording import Home, Wording, in_style_of, measure

_MOST_LOST = 1 / 4  # Of the text of all the notes that were changed.
_MOST_LOST_OF_ONE = 1 / 2  # Or a large note, lightly edited, would hide the emptying of a small one.
_TELLING_LINE = 4  # A shorter line in two notes does not show that it moved from one to the other.

Edits = Mapping[str, bytes | None]


@dataclass
class Work:
    """What the dream's session did to its copy."""

    base: Mapping[str, str]  # Each note's hash in the vault when the copy was made.
    edits: Edits = field(default_factory=dict)
    named: Moves = field(default_factory=lambda: Moves([]))


@dataclass
class Plan:
    writes: Edits
    changes: list[Change]
    repairs: list[Repair]
    left_alone: list[str]
    problems: list[str]


def review(live: Graph, earlier: Mapping[str, str], work: Work) -> Plan:
    """`live` is the vault as it is now, and `earlier` its hashes at the last dream."""
    edited = {path for path in {*live.hashes, *work.base} if live.hashes.get(path) != work.base.get(path)}
    mended, repairs, _ = repair.rewrite(
        live, (fix for fix in repair.sure_fixes(live, earlier) if fix.note not in edited)
    )
    before = live.changed(mended)
    proposed = {path: data and in_style_of(before.texts.get(path), data) for path, data in work.edits.items()}
    proposed = {path: it for path, it in proposed.items() if it is None or it != before.texts.get(path)}
    whole = _Draft(before, proposed, work.named, {})
    held = edited & {*proposed, *work.named.sources}
    while True:
        draft = whole.without(held)
        if not (more := whole.depending_on(held, draft) & draft.edits.keys()):
            upset = upsets(before, draft.after, draft.edits, draft.moves) if draft.edits else []
            # A link in a note that a person edited cannot be rewritten, so what it leads to must stay.
            more = {cause for it in upset if it.note in edited for cause in it.causes} & draft.edits.keys()
            if not more:
                break
        held |= more

    fixes = [found.fix for found in upset if found.fix and found.note not in edited]
    relinked, made, failed = repair.rewrite(draft.after, fixes)
    broken = [(it.note, it.link) for it in upset if not it.fix or it.note in edited]
    broken += [(fix.note, fix.link) for fix in failed]
    problems = [*protected.problems(before, draft.after, draft.edits), *draft.problems()]
    for note, link in broken:
        where = "an excluded note" if live.is_excluded(note) else note
        problems.append(f"The link to {link.target} in {where} would no longer work.")
    writes = live.without_excluded({**mended, **draft.edits, **relinked})  # Or the diff would quote them.
    writes = {path: writes[path] for path in sorted(writes) if writes[path] != live.texts.get(path)}
    changes = [_change(live, path, data, draft.moves) for path, data in writes.items()]
    repairs = [it for it in repairs + made if it.note in writes]
    return Plan(writes, changes, repairs, sorted(held & proposed.keys()), list(dict.fromkeys(problems)))


class _Draft:
    """The vault with some of the edits made."""

    def __init__(self, before: Graph, edits: Edits, named: Moves, wordings: dict[bytes, Wording]) -> None:
        self.before, self.edits, self.named = before, edits, named
        self.after = before.changed(edits)
        self._wordings = wordings
        self._homes: dict[str, Home] = {}
        self.moves = Moves([*filter(self._is_borne_out, named.pairs), *self._moved_lines()])

    def without(self, held: set[str]) -> _Draft:
        if not held:
            return self
        edits = {path: data for path, data in self.edits.items() if path not in held}
        named = Moves(pair for pair in self.named.pairs if pair[1] not in held)
        return _Draft(self.before, edits, named, self._wordings)

    def depending_on(self, held: set[str], rest: _Draft) -> set[str]:
        """The edits that make no sense, or lose text, without the held ones."""
        if not held:
            return set()
        pairs = [*self.named.pairs, *self.moves.pairs]
        found = {source for source, home in pairs if home in held}
        found |= {home for source, home in pairs if source in held and source in self.edits}
        stranded: set[str] = set()  # Words that came into a held note from who knows where.
        for path in held:
            known = (self._old(origin).words for origin in (path, *self.moves.sources[path]))
            stranded |= self._new(path).words.difference(*known)
        for path in rest.edits:
            missing = self._old(path).words & stranded
            for home in (path, *rest.moves.into[path]):
                missing = missing - self._new(home).words
            links = rest.after.notes[path].links if path in rest.after.notes else ()
            if missing or any(self._needs(held, link, path, rest) for link in links):
                found.add(path)
        return found

    def _needs(self, held: set[str], link: Link, path: str, rest: _Draft) -> bool:
        return self.after.opens(link, path) in held and not rest.after.opens(link, path)

    def problems(self) -> list[str]:
        found = []
        for path, data in self.edits.items():
            if data is None:
                if not any(home in self.after.hashes for home in self.named.into[path]):
                    found.append(f"{path} was removed without naming the note that its content went to.")
            elif len(data) > MAX_NOTE_BYTES or encode(data.decode(errors="replace")) != data:
                found.append(f"{path} is no longer UTF-8 text of at most {MAX_NOTE_BYTES >> 20} MiB.")
            elif self.after.notes[path].bad_front_matter and not any(
                self.before.notes[old].bad_front_matter
                for old in (path, *self.moves.sources[path])
                if old in self.before.notes
            ):
                found.append(f"The front matter of {path} is no longer valid YAML.")
        return [*found, *self._clashes(), *self._confusions(), *self._lost_links(), *self._losses()]

    def _confusions(self) -> list[str]:
        """Two merged notes that each had a `[^1]` would show one's footnote for both."""
        found = []
        for path in filter(self.after.notes.__contains__, self.edits):
            origins = filter(self.before.notes.__contains__, (path, *self.moves.sources[path]))
            new = self.after.notes[path].clashing.difference(
                *(self.before.notes[x].clashing for x in origins)
            )
            found += [f"{name} would stand for two different things in {path}." for name in sorted(new)]
        return found

    def _lost_links(self) -> list[str]:
        """Working links that are in none of their note's homes.

        An edit may well drop a link to a note. But an attachment counts for no more than its name among the
        words, and a link whose line is still there has been swallowed, as by a code fence left open.
        """

        @cache
        def held_by(home: str) -> tuple[set[str | None], set[bytes]]:
            """Its links, both as they are spelt and as the files that they open, and its lines."""
            links = self.after.notes[home].links
            names = {name for link in links for name in (link.target, self.after.file_of(link, home))}
            return names, {line.strip() for line in self.after.texts[home].splitlines()}

        found = []
        for path in filter(self.before.notes.__contains__, self.edits):
            homes = [held_by(home) for home in (path, *self.moves.into[path]) if home in self.after.notes]
            for link, line in links_with_lines(self.before, path) if homes else ():
                target = self.before.opens(link, path)
                if target and all(names.isdisjoint((target, link.target)) for names, _ in homes):
                    if any(line in lines for _, lines in homes):
                        found.append(f"The link to {link.target} from {path} would no longer be read as one.")
                    elif not is_note(target):
                        found.append(f"{path} would lose its link to the attachment {target}.")
        return found

    def _clashes(self) -> list[str]:
        """New names that some file system would take for old ones, or that lead through a symbolic link."""
        files = {fold(path): path for path in self.before.paths}
        folders = {fold(folder): folder for path in self.before.paths for folder in folders_above(path)}
        found = []
        for path in self.edits:
            if path not in self.before.texts:
                others = [files.get(fold(path)), folders.get(fold(path))]
                for folder in folders_above(path):
                    spelling = folders.setdefault(fold(folder), folder)
                    others += [files.get(fold(folder)), spelling if spelling != folder else None]
                files[fold(path)] = path
                found += [f"The new note {path} clashes with {other}." for other in others if other]
        return found

    def _losses(self) -> list[str]:
        found, all_lost, all_words = [], 0, 0
        for path in self.edits:
            if path not in self.before.notes:
                continue
            # Pointing a link at a merged note drops the old name, and that is no loss.
            links = self.before.notes[path].links
            gone = [x.path for x in links if self.edits.get(self.before.file_of(x, path) or "", b"") is None]
            homes = map(self._home, (path, *self.moves.into[path]))
            lost, words = measure(self._old(path), homes, Wording(encode(" ".join(gone))).words)
            if lost > words * _MOST_LOST_OF_ONE:
                found.append(f"{path} would lose {lost} of its {words} words, which is more than half.")
            all_lost, all_words = all_lost + lost, all_words + words
        if all_lost > all_words * _MOST_LOST:
            cause = f"The changed notes would lose {all_lost} of their {all_words} words"
            found.insert(0, f"{cause}, which is more than a quarter.")
        return found

    def _is_borne_out(self, pair: tuple[str, str]) -> bool:
        """A claim counts only between real notes, of which one changed, and that now share some text."""
        source, home = pair
        if source not in self.before.hashes or home not in self.after.hashes:
            return False
        if self.edits.get(source, b"") is None:
            return True
        changed = source in self.edits or home in self.edits
        return changed and not self._old(source).words.isdisjoint(self._new(home).words)

    def _moved_lines(self) -> list[tuple[str, str]]:
        """Moves that the diff shows, named or not: a line left one note and arrived in one other."""
        left, arrived = defaultdict(list), defaultdict(list)
        for path in self.edits:
            old, new = self._old(path).lines.keys(), self._new(path).lines.keys()
            for line in old - new:
                left[line].append(path)
            for line in new - old:
                arrived[line].append(path)
        moved = [line for line in left if len(line) >= _TELLING_LINE and len(arrived[line]) == 1]
        return [(left[line][0], arrived[line][0]) for line in moved if len(left[line]) == 1]

    def _home(self, path: str) -> Home:
        if path not in self._homes:
            self._homes[path] = Home(self._old(path), self._new(path))
        return self._homes[path]

    def _old(self, path: str) -> Wording:
        return self._wording(self.before.texts.get(path, b""))

    def _new(self, path: str) -> Wording:
        return self._wording(self.after.texts.get(path, b""))

    def _wording(self, data: bytes) -> Wording:
        if data not in self._wordings:
            self._wordings[data] = Wording(data)
        return self._wordings[data]


def _change(live: Graph, path: str, data: bytes | None, moves: Moves) -> Change:
    before = live.hashes.get(path)
    if data is None:
        return Change(path, "removed", before, None, [], moves.into[path])
    sources = [Source(old, live.hashes[old]) for old in (path, *moves.sources[path]) if old in live.hashes]
    return Change(path, "updated" if before else "created", before, digest(data), sources, moves.into[path])
