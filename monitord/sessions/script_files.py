"""Reads the scripts that a command names, to tell which variables it may use."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress

_MOST_FILES, _LARGEST, _MOST_WORDS = 20, 256 << 10, 2000
_SOURCE = re.compile(r"\.(?:sh|bash|zsh|py|[cm]?js|ts|rb|pl|mk)$")
_PACKAGE = ("package.json",)
_READ_BY = {
    "make": ("GNUmakefile", "makefile", "Makefile"),
    "just": ("justfile", "Justfile"),
    **dict.fromkeys(("npm", "pnpm", "yarn", "bun"), _PACKAGE),
}


def _text_of(path: str, known_script: bool) -> str:
    """Empty for anything but a small script, so that a log which a command follows says nothing."""
    with suppress(OSError, ValueError):
        if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST:
            with open(path, errors="replace") as file:
                if (start := file.read(2)) == "#!" or known_script or _SOURCE.search(path):
                    return start + file.read()
    return ""


def _named(text: str, cwd: str, path: str | None) -> Iterator[tuple[str, bool]]:
    """The files that the text may run, and whether each is known to be a script."""
    for word in list(dict.fromkeys(re.findall(r"[\w./+-]+", text)))[:_MOST_WORDS]:
        yield from ((os.path.join(cwd, name), True) for name in _READ_BY.get(word, ()))
        yield os.path.join(cwd, word), False
        if path and (program := shutil.which(word, path=path)):
            yield program, False


def with_its_scripts(script: str, cwd: str, path: str | None) -> str:
    """The shell text, followed by that of the scripts which it names, and of those in `cwd` which they name."""
    texts, seen = [script], set[str]()
    for depth, text in enumerate(texts):
        for file, known_script in _named(text, cwd, None if depth else path):
            if (file := os.path.normpath(file)) not in seen and len(texts) <= _MOST_FILES:
                seen.add(file)
                texts += filter(None, [_text_of(file, known_script)])
    return "\n".join(texts)
