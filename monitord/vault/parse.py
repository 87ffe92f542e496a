"""Turn a note's bytes into its links, anchors and aliases.

markdown-it knows what is code, maths or HTML, but not where in the source an inline token began. So every
piece of text that might be a link first gets a mark that holds its offset. The marks that come out of the
parser as links say which of them are real, and exactly which characters to change to repair one.
"""

import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import unquote

import msgspec
from markdown_it import MarkdownIt
from markdown_it.helpers import parseLinkDestination
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.footnote import footnote_plugin
from msgspec.structs import replace

from monitord.vault import bases, frontmatter, notes
from monitord.vault.notes import WIKILINK, Link, Note, Place

# U+FDD0 and U+FDD1 are noncharacters, which Unicode sets aside for such internal use.
_MARK = re.compile("\ufdd0(\\d+)\ufdd1")
_MARKED_WIKILINK = re.compile("\\[\\[\ufdd0(\\d+)\ufdd1.*?\\]\\]")
_UNUSABLE = re.compile("[\ufdd0\ufdd1\ud800-\udfff]")
_URL = r"(?:[A-Za-z][A-Za-z0-9+.-]{0,30}:|//)"
_CANDIDATE = re.compile(WIKILINK.pattern + rf"|\](?:\(\s*+|:[ \t]*+)<?+(?!{_URL}|\[\[)(?=\S)")
_PLAIN_LABEL = str.maketrans("|[]", "   ")  # Or a table would cut the link in two, and a bracket end it.
_MAY_HIDE_OR_ADD_LINKS = re.compile(r"[`\\<$]|\]\(")
_BLOCK_ID = re.compile(r"(?:^|[\s\]])(\^[A-Za-z0-9-]+)[ \t]*$", re.MULTILINE)
# Obsidian's editor shows a wikilink below a `<br>` or inside `<details>`, which CommonMark makes an HTML block.
_HTML_CODE = re.compile(r"<!--.*?(?:-->|\Z)|<(pre|code|script|style|textarea)\b.*?(?:</\1>|\Z)", re.S | re.I)
_HTML_ID = re.compile(r"""\s(?:id|name)=["']([^"'<>]+)["']""")


class _Parser(MarkdownIt):
    def normalizeLink(self, url: str) -> str:
        return url  # Percent-encoding would hide the marks.


class _CanvasNode(msgspec.Struct):
    file: str = ""
    subpath: str = ""
    text: str = ""


class _Canvas(msgspec.Struct):
    nodes: list[_CanvasNode] = []


def parse_file(path: str, data: bytes) -> Note:
    if notes.is_note(path):
        return parse_note(data)
    if path.lower().endswith(".canvas"):
        return parse_canvas(data)
    try:
        return Note(tuple(bases.links_in(data)))
    except ValueError as error:
        return Note(unread=str(error))


def parse_note(data: bytes) -> Note:
    text = _UNUSABLE.sub("\ufffd", notes.decode(data))
    if fence := notes.FRONT_MATTER.match(text):
        front, start = frontmatter.read(text, *fence.span(1)), fence.end()
    else:
        front, start = frontmatter.FrontMatter(), int(text.startswith(notes.BOM))
    links, anchors, clashing = _read_body(text, start)
    for span in front.markdown:
        links += [
            replace(x, place=span.place)
            for x in _read_body(text[: span.end], span.start)[0]
            if x.style == "markdown"
        ]
    line_starts = [0, *(match.end() for match in re.finditer(r"\r\n?|\n", text))]
    links = sorted(front.links + links, key=lambda link: link.start)
    words = " ".join(notes.fold(text[start:]).split())
    return Note(
        tuple(replace(link, line=bisect_right(line_starts, link.start) or 1) for link in links),
        frozenset(map(notes.anchor_key, anchors)),
        tuple(front.aliases),
        notes.digest(words.encode()) if words else "",
        not front.valid,
        clashing,
    )


def parse_canvas(data: bytes) -> Note:
    """The links of an Obsidian canvas. They are never rewritten, only kept from breaking."""
    try:
        nodes = msgspec.convert(json.loads(data), _Canvas).nodes if data.strip() else []
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        return Note(unread=f"it is not a canvas ({error})")
    links = [Link(node.file, node.subpath.lstrip("#"), "canvas", 1) for node in nodes if node.file]
    for node in nodes:
        links += [
            Link(x.path, x.anchor, x.style, 1) for x in parse_note(node.text.encode(errors="replace")).links
        ]
    return Note(tuple(links))


def _read_body(text: str, start: int) -> tuple[list[Link], list[str], frozenset[str]]:
    def mark(match: re.Match[str]) -> str:
        if match[1] is None:
            return f"{match[0]}\ufdd0{start + match.end()}\ufdd1"
        return f"[[\ufdd0{start + match.start()}\ufdd1{match[1].translate(_PLAIN_LABEL)}]]"

    env: dict[str, Any] = {}
    links: list[Link | None] = []
    anchors: list[str] = []
    meanings: dict[str, set[str]] = defaultdict(set)
    opener, footnote = "", None
    for token in _parser().parse(_CANDIDATE.sub(mark, text[start:]), env):
        if token.type == "inline":
            links += _inline_links(token.content, text, "table" if opener in ("td", "th") else "text")
            if "^" in token.content:
                for block in _BLOCK_ID.findall(token.content):
                    anchors.append(block)
                    meanings[block].add(_MARK.sub("", token.content))
            if footnote:
                meanings[footnote].add(_MARK.sub("", token.content))
                footnote = None
            if re.fullmatch(r"h\d", opener):
                anchors.append(_MARK.sub("", token.content))
        elif token.type == "footnote_reference_open":
            anchors.append(footnote := f"[^{token.meta['label']}]")
        elif token.type == "fence" and token.info.strip() == "base":
            with suppress(ValueError):
                links += bases.links_in(_restored(token.content, text))
        elif token.type == "html_block":
            shown = _MARKED_WIKILINK.findall(_HTML_CODE.sub("", token.content))
            links += [_wikilink_at(offset, text, "text") for offset in shown]
        if token.type in ("inline", "html_block") and "<" in token.content:
            anchors += _HTML_ID.findall(token.content)
        opener = token.tag
    links += [_markdown_link(known["href"], text, False) for known in env.get("references", {}).values()]
    for again in env.get("duplicate_refs", ()):
        both = (again, env["references"][again["label"]])
        meanings[f"[{again['label'].lower()}]"].update(_MARK.sub("", known["href"]) for known in both)
    clashing = frozenset(name for name, meant in meanings.items() if len(meant) > 1)
    return [link for link in links if link], anchors, clashing


def _restored(content: str, text: str) -> str:
    """A piece of the marked text, as it was written."""

    def written(match: re.Match[str]) -> str:
        original = WIKILINK.match(text, int(match[1]))
        return original[0] if original else ""

    return _MARK.sub("", _MARKED_WIKILINK.sub(written, content))


def _wikilink_at(offset: str, text: str, place: Place) -> Link | None:
    match = WIKILINK.match(text, int(offset))
    return notes.wikilink(match, 0, place) if match else None


def _inline_links(content: str, text: str, place: Place) -> Iterator[Link | None]:
    def walk(tokens: list[Token]) -> Iterator[Link | None]:
        for token in tokens:
            if token.type == "wikilink":
                yield _wikilink_at(token.content, text, place)
            elif token.type in ("link_open", "image"):
                embed = token.type == "image"
                yield _markdown_link(str(token.attrs["src" if embed else "href"]), text, embed)
            yield from walk(token.children or [])

    if "\ufdd0" not in content:
        return
    if _MAY_HIDE_OR_ADD_LINKS.search(content):
        yield from walk(_parser().inline.parse(content, _parser(), {}, []))
    else:  # Most paragraphs. The inline parser is the slow half, and would find just these.
        yield from (_wikilink_at(offset, text, place) for offset in _MARKED_WIKILINK.findall(content))


def _markdown_link(href: str, text: str, embed: bool) -> Link | None:
    mark = _MARK.match(href)
    if not mark:
        return None
    start = int(mark[1])
    angled = text[start - 1] == "<"
    written = parseLinkDestination(text, start - angled, len(text))
    if not written.ok or not written.str or notes.is_placeholder(written.str):
        return None
    path, _, anchor = written.str.partition("#")
    end = start + len(text[start : written.pos - angled].partition("#")[0])
    return Link(unquote(path), unquote(anchor), "markdown", 0, start, end, embed=embed)


def _wikilink_rule(state: StateInline, silent: bool) -> bool:
    match = _MARKED_WIKILINK.match(state.src, state.pos, state.posMax)
    if not match:
        return False
    if not silent:
        state.push("wikilink", "", 0).content = match[1]
    state.pos = match.end()
    return True


@cache
def _parser() -> MarkdownIt:
    parser = _Parser("commonmark", {"maxNesting": 100}).enable("table")
    parser.use(footnote_plugin, inline=False, move_to_end=False)
    strict = dict.fromkeys(("allow_space", "allow_digits", "allow_blank_lines", "allow_labels"), False)
    parser.use(dollarmath_plugin, double_inline=True, **strict)  # So that two prices are not maths.
    parser.inline.ruler.before("link", "wikilink", _wikilink_rule)
    parser.core.ruler.enableOnly(["normalize", "block"])  # Inline content is parsed only where it matters.
    parser.inline.ruler.disable("emphasis")
    return parser
