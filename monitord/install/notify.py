"""Whether the `notify` command can run. To try it would send a notification, so its text is examined instead."""

import json
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from string import Template

import psutil

from monitord import programs
from monitord.install.plugin import Finding
from monitord.interpreter import daemon_variables
from monitord.paths import Paths
from monitord.text import one_line

# A command follows each of these words.
_PREFIXES = ("!", "{", "time", "exec", "env", "nohup")
# After one of these commands, only running the rest would show what it needs.
_OPAQUE = (
    *("if", "case", "while", "until", "for", "function", "eval", "source", ".", "export", "mkdir"),
    *("command", "which", "type", "hash", "test", "[", "[["),
)
_INTERPRETER = r"(?:ba|da|z)?sh|python[\d.]*|node|ruby|perl"
_SINGLE_QUOTED = r"'[^']*'"
_QUOTED = rf"""\\.|{_SINGLE_QUOTED}|"(?:\\.|[^"\\])*\""""
_SUBSTITUTION = r"\$\((?:[^()]|\([^()]*\))*\)|`[^`]*`"
_REDIRECTION = r"\d*(?:&?>[>|&]?|<+&?)"
_TOKEN = rf"(?s)#[^\n]*|{_REDIRECTION}|[;&|()\n]+|(?:{_QUOTED}|{_SUBSTITUTION}|[^\s;&|()<>])+"


def env_file(paths: Paths) -> dict[str, str]:
    """The variables that the person keeps in the state folder."""
    from dotenv import dotenv_values

    with suppress(OSError, UnicodeDecodeError):
        kept = dotenv_values(paths.join("env"), interpolate=False, encoding="utf-8-sig")
        return {name: value for name, value in kept.items() if value is not None}
    return {}


def _environment(paths: Paths, daemon_pid: int | None) -> dict[str, str]:
    """That of the daemon that runs, or of one that this shell would start."""
    env = daemon_variables(os.environ)
    if daemon_pid:
        with suppress(psutil.Error):
            env = psutil.Process(daemon_pid).environ() or env
    return env | env_file(paths) | {"MONITORD_HOME": paths.home}


def _expanded(word: str, env: Mapping[str, str]) -> str | None:
    """None if only running the command would tell."""
    with suppress(KeyError, ValueError):
        word = re.sub(r"^~(?=/)", "${HOME}", word)
        word = re.sub(_SINGLE_QUOTED, lambda found: found[0].replace("$", "$$"), word)
        if not re.search(r"[`*?]|^~", word):
            [plain] = shlex.split(word)
            return Template(plain).substitute(env)
    return None


def _commands(script: str) -> Iterator[tuple[list[str], list[str]]]:
    """The words of each simple command that is sure to run, and the files that it writes, all still quoted."""
    words: list[str] = []
    outputs: list[str] = []
    tokens = iter([*re.findall(_TOKEN, script.replace("\\\n", "")), ";"])
    for token in tokens:
        # `a || b` expects that `a` may fail, and `a()` defines it.
        if (
            token.startswith(("||", "PATH="))
            or (token[0] == "(" and words)
            or (not words and token in _OPAQUE)
        ):
            return
        if re.fullmatch(_REDIRECTION, token):
            if (target := next(tokens)) == "(" or token == "<<":  # What follows is no ordinary command.
                yield words, outputs
                return
            outputs += [target] if token.endswith((">", ">|")) else []
        elif token[0] in ";&|()\n":
            yield words, outputs
            words, outputs = [], []
        elif token[0] != "#" and (words or not (token in _PREFIXES or re.match(r"\w+=", token))):
            words.append(token)


def _cannot_start(name: str, path: str, cwd: str) -> str | None:
    program = os.path.join(cwd, name) if "/" in name else shutil.which(name, path=path)
    if not program:
        return f"`{name}` is not on the daemon's PATH"
    if not programs.is_executable(program):
        return f"{program} {'is not executable' if os.path.exists(program) else 'does not exist'}"
    with suppress(OSError), open(program, "rb") as file:
        if first := re.match(rb"#![ \t]*(?:/usr/bin/env +(?!-))?([^ \t\n]+)", file.readline(256)):
            interpreter = os.fsdecode(first[1])
            if not shutil.which(interpreter, path=path):
                return f"{program} needs the interpreter {interpreter!r}, which is missing"
    return None


def _faults(script: str, env: Mapping[str, str], cwd: str) -> Iterator[str | None]:
    shell = programs.system("bash") or "/bin/sh"
    run = partial(subprocess.run, env={}, capture_output=True, text=True, errors="replace")
    if (parsed := run([shell, "-n"], input=script)).returncode:
        yield one_line(parsed.stderr, 300)
    for words, outputs in _commands(script):
        name, argument, *_ = (*(_expanded(word, env) for word in words), None, None)
        if name and not name.startswith("-"):
            # With an empty PATH, the shell knows only its own keywords and built-in commands.
            ask = [shell, "-c", 'PATH=/dev/null; command -v "$1"', "sh", name]
            if "/" in name or run(ask, input="").returncode:
                yield _cannot_start(name, env.get("PATH", os.defpath), cwd)
            if argument and argument[0] != "-" and re.fullmatch(_INTERPRETER, os.path.basename(name)):
                yield (
                    None if os.path.exists(file := os.path.join(cwd, argument)) else f"{file} does not exist"
                )
        if name == "cd":
            if not argument:
                return
            yield None if os.path.isdir(cwd := os.path.join(cwd, argument)) else f"{cwd} does not exist"
        for output in filter(None, (_expanded(word, env) for word in outputs)):
            target = Path(cwd, output)
            if not target.is_relative_to("/dev"):
                writable = os.access(target if os.path.exists(target) else target.parent, os.W_OK)
                yield None if writable else f"{target} cannot be written"


def finding(script: str, paths: Paths, daemon_pid: int | None) -> Finding:
    fix = f"Mend that, or change `notify` in {paths.config}."
    if fault := next(filter(None, _faults(script, _environment(paths, daemon_pid), paths.home)), None):
        return Finding("notify", f"it cannot run: {fault}", fix)
    with suppress(OSError, ValueError, KeyError):
        failure = json.loads(Path(paths.join("notify-failed.json")).read_bytes())
        if failure["notify"] == script:
            why = one_line(f"its last run failed ({failure['result']}) {failure['stderr']}", 400)
            return Finding("notify", why, f"{fix} This clears when a notice gets through.")
    return Finding("notify", "no fault found, without running it")
