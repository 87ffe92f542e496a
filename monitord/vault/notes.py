"""What is known of a note once it is parsed, and when two names count as the same."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable
from typing import Literal

import msgspec

BOM = "\ufeff"
# Brackets may stand in the target only for a footnote, and in the label in pairs.
WIKILINK = re.compile(
    r"\[\[(?!\])((?:[^\[\]|\r\n]|\[\^[^\[\]\r\n]*\])*+(?:\|(?:[^\[\]\r\n]|\[[^\[\]\r\n]*\])*+)?)\]\]"
)
FRONT_MATTER = re.compile(r"\ufeff?---[ \t]*(?:\r\n?|\n)(.*?)(?<=[\r\n])---[ \t]*(?:\r\n?|\n|\Z)", re.DOTALL)

Style = Literal["wiki", "markdown", "canvas"]
Place = Literal["text", "table", "yaml", "yaml'", 'yaml"']


class Link(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One link. Offsets count characters of the note's text; `start` is -1 where it cannot be rewritten."""

    path: str  # Empty for a link within the note.
    anchor: str  # What follows the first "#".
    style: Style
    line: int
    start: int = -1  # The span of the path.
    end: int = -1
    label_at: int = -1  # Where a label can be put, if the link shows its path for want of one.
    embed: bool = False
    place: Place = "text"

    @property
    def target(self) -> str:
        return f"{self.path}#{self.anchor}" if self.anchor else self.path


class Note(msgspec.Struct, frozen=True, array_like=True, gc=False):
    links: tuple[Link, ...] = ()
    anchors: frozenset[str] = frozenset()  # Headings, blocks and footnotes, by `anchor_key`.
    aliases: tuple[str, ...] = ()
    body: str = ""  # A hash of the words below the front matter; empty if there are none.
    bad_front_matter: bool = False
    # Blocks, footnotes and link labels that name two different things.
    clashing: frozenset[str] = frozenset()
    unread: str = ""  # Why a canvas or a base could not be parsed.

    def has(self, anchor: str) -> bool:
        return all(anchor_key(part) in self.anchors for part in anchor.split("#") if part.strip())


def decode(data: bytes) -> str:
    """The text of a note. `encode` gives back the same bytes, whatever they were."""
    return data.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def is_note(path: str) -> bool:
    return path[-3:].lower() == ".md"


def holds_links(path: str) -> bool:
    return path.lower().endswith((".md", ".canvas", ".base"))


def fold(name: str) -> str:
    """The form in which names are compared: letter case, Unicode form and no-break spaces do not count."""
    if name.isascii():
        return name.lower()
    return unicodedata.normalize("NFC", name.lower()).replace("\u00a0", " ").replace("\u202f", " ")


def is_within(path: str, places: Iterable[str]) -> bool:
    """Whether a path is one of these folders or notes, or below one."""
    return any(f"{fold(path)}/".startswith(f"{fold(place)}/") for place in places)


def anchor_key(anchor: str) -> str:
    """Punctuation does not count in a heading: Obsidian drops it from links, and GitHub makes it hyphens."""
    anchor = fold(anchor.strip())
    if anchor.startswith(("^", "[^")):
        return anchor
    return re.sub(r"[\W_]+", "", anchor) or anchor


def newline_of(data: bytes) -> bytes:
    return b"\r\n" if data.count(b"\r\n") * 2 > data.count(b"\n") else b"\n"


def wikilink(match: re.Match[str], line: int, place: Place) -> Link | None:
    """The link that a match of WIKILINK spells, unless it is a template's placeholder."""
    target, bar, _ = match[1].partition("|")
    if bar:
        target = target.removesuffix("\\")  # In a table the bar is escaped.
    if not target.strip() or is_placeholder(target):
        return None
    path, _, anchor = target.partition("#")
    start = match.start(1) + len(path) - len(path.lstrip())
    path = path.strip()
    embed = match.string.endswith("!", 0, match.start())
    label_at = -1 if bar or embed else match.end(1)
    return Link(path, anchor.strip(), "wiki", line, start, start + len(path), label_at, embed, place)


def is_placeholder(target: str) -> bool:
    return "{{" in target or "<%" in target
