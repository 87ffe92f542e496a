"""Decide which broken links have one sure target, and point links at a file with the fewest changed bytes."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from urllib.parse import quote

from monitord.vault.graph import Graph
from monitord.vault.notes import Link, decode, encode, fold, is_note
from monitord.vault.receipts import Repair


class Fix(NamedTuple):
    note: str
    link: Link
    target: str
    reason: str


class Guesser:
    """Finds what a link that opens nothing was meant to open.

    A near miss in spelling is never sure, and neither is a note of the same name in another folder:
    `[[2027/Plan]]` may be still to be written, and `docs/setup.md` a file of some project.
    """

    def __init__(self, graph: Graph, earlier: Mapping[str, str]) -> None:
        """`earlier` holds each note's hash at the last dream, which shows what was renamed since."""
        self._graph = graph = (
            graph.visible
        )  # A repair must not bring the name of an excluded note into sight.
        earlier = graph.without_excluded(earlier)
        self._aliases: dict[str, set[str]] = defaultdict(set)
        self._spellings: dict[str, set[str]] = defaultdict(set)
        by_content, copies = defaultdict(list), Counter(earlier.values())
        for path, content in graph.hashes.items():
            self._spellings[loose_name(path)].add(path)
            for alias in graph.notes[path].aliases:
                self._aliases[fold(alias)].add(path)
            # Bytes that several notes had, as a template gives them, do not tell which of them this one was.
            if path not in earlier and graph.notes[path].body and copies[content] == 1:
                by_content[content].append(path)
        gone = [path for path in earlier if path not in graph.texts and path not in graph.skipped]
        self._renamed = {path: by_content[earlier[path]] for path in gone}
        self._gone = Graph.of_names(gone)

    def candidates(self, link: Link, source: str) -> tuple[str, list[str]]:
        """Why the link may have meant some files, and which. It is sure when there is just one."""
        name = posixpath.basename(link.path)
        if (old := self._gone.find(link, source)) and not old.rivals and self._renamed[old.path]:
            return "renamed", self._renamed[old.path]
        if link.style == "wiki" and (aliased := self._aliases.get(fold(link.path))):
            return "alias", sorted(aliased)
        if name == link.path:
            return "spelling", sorted(self._spellings.get(loose_name(name), ()))
        if (
            link.embed and not is_note(name) and "." in name
        ):  # Nobody embeds a picture that is yet to be made.
            return "moved", self._graph.named(name)
        if link.style == "markdown" and (way_there := re.match(r"(\.\.?/)+", link.path)):
            return "moved", self._graph.ending_in(link.path[way_there.end() :])
        return "", []


def loose_name(path: str) -> str:
    """A note's name, with spaces, hyphens and underscores between words made alike."""
    return re.sub(r"(?<=\w)[ _-]+(?=\w)", " ", fold(posixpath.basename(path)).removesuffix(".md"))


def sure_fixes(graph: Graph, earlier: Mapping[str, str]) -> list[Fix]:
    guesser, fixes = Guesser(graph, earlier), []
    for source, link in graph.links():
        if (
            graph.can_rewrite(link, source)
            and not graph.find(link, source)
            and not graph.leaves(link, source)
        ):
            reason, targets = guesser.candidates(link, source)
            if len(targets) == 1 and graph.has(targets[0], link.anchor):
                fixes.append(Fix(source, link, targets[0], reason))
    return fixes


def rewrite(graph: Graph, fixes: Iterable[Fix]) -> tuple[dict[str, bytes], list[Repair], list[Fix]]:
    """The notes with their links changed, a record of each change, and the fixes that could not be made."""
    by_note = defaultdict(list)
    for fix in fixes:
        by_note[fix.note].append(fix)
    edits, repairs, failed = {}, [], []
    for path, wanted in by_note.items():
        wanted.sort(key=lambda fix: fix.link.start)
        if all(graph.can_rewrite(fix.link, path) for fix in wanted):
            data = _rewritten(graph, wanted)
            if made := _verified(graph, wanted, data):
                edits[path] = data
                repairs += made
                continue
        failed += wanted
    return edits, repairs, failed


def _rewritten(graph: Graph, fixes: list[Fix]) -> bytes:
    text, pieces, done = decode(graph.texts[fixes[0].note]), [], 0
    for fix in fixes:
        link = fix.link
        pieces += [text[done : link.start], _escaped(_address(graph, fix), link, text)]
        done = link.end
        if link.label_at >= 0 and link.path:  # The sentence must read as it did.
            bar = "\\|" if link.place == "table" else "|"
            pieces += [text[link.end : link.label_at], bar, text[link.start : link.end]]
            done = link.label_at
    return encode("".join([*pieces, text[done:]]))


def _verified(graph: Graph, fixes: list[Fix], data: bytes) -> list[Repair]:
    """Read the result again, since a name such as `C#.md` cannot be spelt in every kind of link."""
    path = fixes[0].note
    old, new = graph.notes[path], graph.parse(path, data)
    if len(old.links) != len(new.links) or new.bad_front_matter > old.bad_front_matter:
        return []
    becomes = dict(zip(old.links, new.links, strict=True))
    if any(graph.file_of(becomes[fix.link], path) != fix.target for fix in fixes):
        return []
    return [Repair(path, x.link.line, x.link.target, becomes[x.link].target, x.reason) for x in fixes]


def _address(graph: Graph, fix: Fix) -> str:
    if fix.link.style == "markdown":
        return posixpath.relpath(f"/{fix.target}", f"/{posixpath.dirname(fix.note)}")
    name = posixpath.basename(fix.target)
    address = name if len(graph.named(name)) == 1 else fix.target
    return address[:-3] if is_note(address) and not graph.named(address[:-3]) else address


def _escaped(address: str, link: Link, text: str) -> str:
    if link.style == "markdown":
        special = r"[%#<>\\&|]" if text[link.start - 1] == "<" else r"[%#<>\\&|\s():]"
        special += "" if link.place in ("text", "table") else "|['\"]"
        return re.sub(special, lambda match: quote(match[0]), address)
    if link.place == "yaml'":
        return address.replace("'", "''")
    return re.sub(r'["\\]', r"\\\g<0>", address) if link.place == 'yaml"' else address
