"""Compiles users' patterns: `--on-line` and `--grep`."""

import re

import regex

from monitord.errors import Invalid

MAX_PATTERN = 4096
_MAX_EXPANDED = 20_000  # `regex` unrolls counted repeats, at about 275 bytes and 1 µs a copy.

_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\{\s*([0-9]+)\s*(?:,[\s0-9]*)?\}|.", re.DOTALL)

# What may match on a line alone but not among its neighbours: lookarounds and most flags, verbs,
# possessive repeats, fuzzy matching, and escapes that mean the text's edge or swallow a newline.
_LINE_ONLY = re.compile(r"\(\?(?!:|i[:)]|P<)|\(\*|[*+?}]\+|(?<!\\[pP])\{(?![0-9,]*\})|\\[ABGKRXZz]")

_JAVASCRIPT = {
    r"\\u\{": r"Write \u{1F600} as \U0001F600.",
    r"\\k<": r"Write \k<name> as (?P=name).",
    r"\\c[A-Za-z]": r"Write \cI as \x09.",
    r"\[\^\](?!.*\])": "Write [^] as a dot.",
}
_DOUBTFUL = {
    r"^/.+/$": "its slashes are matched as slashes. If you meant a JavaScript literal, leave them out",
    r"\\\|": r"\| matches a bar. For either of two, write a plain |",
    r"\\<\w+\\>": r"\< and \> match angle brackets. For a word's edge, write \b",
    r"\n|\\[nr](?![?*])": "a line never holds a line break. For its end, write $",
    r"\\(?:x1[bB]|033|u001[bB])|\x1b": "terminal escapes are removed before a line is searched",
}


def _expanded_size(source: str) -> int:
    sizes, last = [0], 0  # Of each open group, and of the item that a repeat would apply to.
    for token in _TOKEN.finditer(source):
        if token[1]:
            copies = max(int(token[1][:12]), 1)
            sizes[-1] += last * (copies - 1)
            last *= copies
        elif token[0] == "(":
            sizes.append(0)
        elif not token[0].isspace():
            last = sizes.pop() if token[0] == ")" and len(sizes) > 1 else 1
            sizes[-1] += last
    return sum(sizes)


def compile_pattern(source: str, flag: str) -> regex.Pattern[str]:
    shown = f"{flag} {source[:80]!r}"
    if len(source) > MAX_PATTERN:
        raise Invalid(f"{shown} is longer than the limit of {MAX_PATTERN:,} characters.")
    found = re.fullmatch(r"/(.+)/([gimsuy]{1,6})", source)
    if found and len(set(found[2])) == len(found[2]):
        meant = ("(?i)" if "i" in found[2] else "") + found[1]
        raise Invalid(
            f"{shown} is a JavaScript literal: here its slashes and flags would be matched as text.",
            f"Write '{meant}' instead, or '[/]{source[1:]}' if you do mean the slashes.",
        )
    if _expanded_size(source) > _MAX_EXPANDED:
        raise Invalid(
            f"{shown} repeats more than {_MAX_EXPANDED:,} items.", "Use + or * in place of large counts."
        )
    try:
        return regex.compile(source, cache_pattern=False)
    except (regex.error, ValueError, KeyError, OverflowError, RecursionError) as error:
        hint = next((fix for spelling, fix in _JAVASCRIPT.items() if re.search(spelling, source)), None)
        raise Invalid(
            f"{shown} is not a valid pattern: {error}.",
            hint
            or "Use Python's `regex` syntax, with a backslash before any of . * + ? ( ) [ ] { } that is plain text.",
        ) from None


def doubts(source: str, flag: str) -> list[str]:
    """Hints for a valid pattern that probably does not mean what its author thinks."""
    plain = re.sub(r"\\\\|\[\^?\]?(?:\\.|[^\]\\])*\]", "_", source)
    return [
        f"{flag} {source[:80]!r} may never match: {why}."
        for sign, why in _DOUBTFUL.items()
        if re.search(sign, plain)
    ]


def for_blocks(source: str) -> regex.Pattern[str] | None:
    """The pattern for searching many lines at once: it matches in every line that the original matches."""
    return None if _LINE_ONLY.search(source) else regex.compile(source, regex.MULTILINE, cache_pattern=False)
