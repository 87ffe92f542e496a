"""The links in an Obsidian base: YAML whose filters and formulas are expressions that may name files."""

import re
from collections.abc import Iterator

import yaml

from monitord.vault.notes import WIKILINK, Link, is_placeholder, wikilink

_MAX_DEPTH = 100  # The scanner's time grows with the square of the depth.
_STRING = r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_FIELD = r"\bfile\.(?:name|basename|path)"
# A string that is joined to another, as in `link("Daily/" + date)`, names no file by itself.
_NAMES_A_FILE = [
    re.compile(rf"\b(?:link|file|image|hasLink|linksTo)\(\s*{_STRING}\s*[,)]"),
    re.compile(rf"{_FIELD}\s*[!=]=\s*{_STRING}(?!\s*\+)"),
    re.compile(rf"(?:^|[(&|,!])\s*{_STRING}\s*[!=]=\s*(?:this\.)?{_FIELD}(?![\w.])"),
]


def links_in(source: str | bytes) -> list[Link]:
    """They are never rewritten, only kept from breaking. Raises ValueError if it is not YAML."""
    links, key, depth = [], "", 0
    try:
        for event in yaml.parse(source, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_DEPTH:
                raise ValueError("it is nested too deeply")
            value = event.value if isinstance(event, yaml.ScalarEvent) else ""
            line = event.start_mark.line + 1 if event.start_mark else 1
            names = [value] if key == "newItemTemplate" and value else _names(value)
            links += [Link(*_parts(name), "wiki", line) for name in names if _is_a_path(name)]
            key = value
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise ValueError(f"it is not YAML{f' (line {mark.line + 1})' if mark else ''}") from None
    return links


def _names(expression: str) -> Iterator[str]:
    for pattern in _NAMES_A_FILE:
        strings = (re.sub(r"\\(.)", r"\1", quoted[1:-1]) for quoted in pattern.findall(expression))
        yield from (string for string in strings if not WIKILINK.search(string))
    for match in WIKILINK.finditer(expression):
        # Not a list in a list, nor a link that is put together, as in `"[[" + name + "]]"`.
        in_a_list = expression[: match.start()].rstrip().endswith(("(", ",", "="))
        if (
            not in_a_list
            and not re.search(r"""["']\s*\+""", match[1])
            and (link := wikilink(match, 0, "yaml"))
        ):
            yield link.target.replace("\\", "")


def _is_a_path(name: str) -> bool:
    return bool(_parts(name)[0]) and not is_placeholder(name) and not re.match(r"[a-z][a-z0-9+.-]*:\S", name)


def _parts(name: str) -> tuple[str, str]:
    path, _, anchor = name.partition("|")[0].partition("#")
    return path.strip(), anchor.strip()
