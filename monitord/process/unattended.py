"""Changes a command's environment so that it behaves well with no terminal and nobody to ask."""

import functools
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress

from monitord import programs

_EDITORS = ("GIT_EDITOR", "VISUAL", "EDITOR")
_NEEDS_A_PERSON = re.compile(
    r"(?:.*/)?['\"]?(?:[gmn]?vim?|vim\.\w+|view|nano|pico|micro|hx|helix|kak|emacs\w*|mg|joe|mcedit|ne|ed|editor"
    r"|sensible-editor|code(?:-insiders)?|codium|cursor|windsurf|zed|subl|mate|bbedit|gedit|kate|idea|open)"
    r"['\"]?(?: |$)"
)

# AddressSanitizer refuses to start unless the first library that is loaded has "libasan.so" in its path. So
# stdbuf's library, which replaces nothing of the sanitizer's, is preloaded through a link of this name.
_LINK = "libstdbuf-not-libasan.so"


def without_editor(env: Mapping[str, str]) -> dict[str, str]:
    """An editor would wait for ever, so opening one fails. A script that stands in for one is left alone."""
    chosen = next(filter(None, map(env.get, _EDITORS)), "vi")
    return {**env, **dict.fromkeys(_EDITORS, "false")} if _NEEDS_A_PERSON.match(chosen) else dict(env)


@functools.cache
def _stdbuf_variables() -> dict[str, str]:
    """What `stdbuf -oL` sets. Setting that directly saves every monitor one exec."""
    if not (program := programs.system("stdbuf") or programs.system("gstdbuf")):
        return {}
    # Not `env`: macOS strips DYLD_* variables from the programs that it protects.
    show = "import os; print(*map('='.join, os.environ.items()), sep='\\n')"
    argv = [program, "-oL", sys.executable, "-IS", "-c", show]
    shown = subprocess.run(argv, env={}, capture_output=True, text=True).stdout
    return dict(re.findall(r"(?m)^(_STDBUF_\w+|LD_PRELOAD|DYLD_\w+)=(.*)", shown))


def link_stdbuf(home: str) -> str | None:
    """The link to stdbuf's library in the state folder, made if it is missing. None where there can be none."""
    link, library = os.path.join(home, _LINK), _stdbuf_variables().get("LD_PRELOAD")
    if not library or re.search(r"[\s:$]", link):  # The loader would split or expand it.
        return None
    with suppress(OSError):
        if os.readlink(link) == library:
            return link
    with suppress(OSError):
        with suppress(FileNotFoundError):
            os.unlink(link)
        os.symlink(library, link)
        return link
    return None


def line_buffered(env: Mapping[str, str], home: str) -> dict[str, str]:
    added = _stdbuf_variables()
    if link := link_stdbuf(home):
        added = {**added, "LD_PRELOAD": link}
    elif "LD_PRELOAD" in added:
        added = {**added, "ASAN_OPTIONS": "verify_asan_link_order=0"}
    result = {**env, "PYTHONUNBUFFERED": "1"}
    for name, value in added.items():
        known = [part for part in env.get(name, "").split(":") if part and part != value]
        result[name] = value if name.startswith("_STDBUF") else ":".join([*known, value])
    return result


def past_protected_shells(script: str, env: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """macOS strips DYLD_* variables from its own shells, so they travel under other names and the script sets them."""
    names = [name for name in env if re.fullmatch("DYLD_[A-Z_]+", name)]
    restore = "".join(f'export {name}="$MONITORD_{name}"; unset MONITORD_{name}; ' for name in names)
    return restore + script, {**env, **{f"MONITORD_{name}": env[name] for name in names}}
