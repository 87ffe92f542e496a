"""Starts a session's agent, so that nothing which the session wrote runs outside its sandbox on the way.

The program is the first of these that there is:

1. the recorded one, if the session could not write it;
2. one on the session's PATH that it could not write, as after an upgrade has removed the recorded one;
3. the recorded one, if it has not changed since the person chose it.

An agent itself runs git and other tools outside its sandbox as it starts. So a sandboxed one starts without the
variables that lead to files which it could write, and they are put back for its shell commands only.
"""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress

from monitord import programs
from monitord.agents.agent import Agent, Conversation, Env
from monitord.process.launch import Command

# These tell a loader, an interpreter or git where to find code.
_LOADS_CODE = re.compile(
    r"(LD|DYLD)_\w*(PATH|PRELOAD|AUDIT|LIBRARIES)|(NODE|BUN|JAVA_TOOL)_OPTIONS|NODE_PATH|(BASH_)?ENV|ZDOTDIR"
    r"|PYTHON(PATH|HOME|STARTUP|USERBASE)|(PERL5?|RUBY)(LIB|OPT)|GCONV_PATH|OPENSSL_(CONF|MODULES|ENGINES)"
    r"|GIT_(CONFIG_GLOBAL|CONFIG_SYSTEM|EXEC_PATH)|RIPGREP_CONFIG_PATH|CLAUDE_CODE_SHELL(_PREFIX)?|SHELL"
)
_PACKAGE = re.compile(r".*?/node_modules/[^/]+")
_ARGUMENT = "MONITORD_ARGUMENT_"


class Launcher:
    def __init__(self, agent: Agent, conversation: Conversation) -> None:
        self._agent, self._conversation = agent, conversation
        self._path = conversation.env.get("PATH", os.defpath)
        rules = agent.sandbox_rules(conversation)
        self._sandboxed = bool(rules and "/" not in rules.writable)
        self._writable = writable_by(agent, conversation)

    def program(self) -> list[str] | None:
        """The agent's executable, after its interpreter if it is a script."""
        return next(filter(None, map(self._with_interpreter, self._candidates())), None)

    def _candidates(self) -> Iterator[str]:
        recorded = self._conversation.options.get("program") or ""
        known = is_program_of(self._agent, recorded) and programs.is_executable(recorded)
        if known and not programs.is_exposed(recorded, self._writable):
            yield recorded
        if found := programs.find(self._agent.name, self._path, self._writable):
            yield found
        if known and self._is_unchanged(recorded):
            yield recorded

    def _is_unchanged(self, path: str) -> bool:
        """No program can set a file's ctime back. A program from npm also loads the rest of its package."""
        found = _PACKAGE.match(path)
        paths = [path, *(_everything_in(found[0]) if found else ())]
        with suppress(OSError):
            newest = max(os.lstat(each).st_ctime for each in paths)
            return os.path.realpath(path) == path and newest <= self._conversation.options.get("programAt", 0)
        return False

    def _with_interpreter(self, path: str) -> list[str] | None:
        first = b""
        with suppress(OSError), open(path, "rb") as file:
            first = file.readline(256)
        words = os.fsdecode(first[2:]).split() if first.startswith(b"#!") else []
        if not words:
            return [path]
        if os.path.basename(words[0]) != "env":
            exposed = programs.is_exposed(words[0], self._writable)
            return None if exposed and not self._is_unchanged(words[0]) else [path]
        name, *arguments = [word for word in words[1:] if word != "-S"] or [""]
        if not re.fullmatch(r"\w[\w.-]*", name):
            return [path]  # It has options of env's own, which is left to read them.
        interpreter = programs.find(name, self._path, self._writable)
        if not interpreter and (found := programs.find(name, self._path, ())):
            found = os.path.realpath(found)
            interpreter = found if os.path.basename(found) == name and self._is_unchanged(found) else None
        return [interpreter, *arguments, path] if interpreter else None

    def why_not(self) -> str:
        """Why `program` is None, with the fix."""
        name = self._agent.name
        if not programs.find(name, self._path, ()):
            return f"`{name}` is not on the session's PATH"
        return (
            f"the only `{name}`, or its interpreter, is a file that the session could have written. Install it outside"
            " the session's writable folders, or open the session yourself and have it call monitord"
        )

    def withheld(self) -> dict[str, str]:
        """The variables that the agent's own process must not have as they are."""
        env = self._conversation.env if self._sandboxed else {}
        found = {name: value for name, value in env.items() if self._leads_to_writable(name, value)}
        if self._sandboxed and programs.trusted_path(self._path, self._writable) != self._path:
            found["PATH"] = self._path
        return found

    def _leads_to_writable(self, name: str, value: str) -> bool:
        if not value or not _LOADS_CODE.fullmatch(name):
            return False
        parts = re.split(r"\s+|[:=]", value.replace("file://", "").strip())
        # An option or a number names no file. An empty entry of a list is the current directory.
        paths = [part.strip("\"'") for part in parts if not re.fullmatch(r"--[\w-]+|-\w|\d+", part)]
        return any(programs.is_exposed(path, self._writable) for path in paths)

    def command(self, argv: list[str], cwd: str, env: Env, stdin: bytes = b"") -> Command:
        withheld = self.withheld()
        env = {name: value for name, value in env.items() if name not in withheld}
        if "PATH" in withheld:
            env["PATH"] = programs.trusted_path(self._path, self._writable)
        # The command's text is written to disk, so arguments that may be secret travel in the environment.
        private = [word for word in dict.fromkeys(argv) if word in self._conversation.private_arguments]
        if not private:
            return Command.of(argv, cwd, env, stdin)
        names = [f"{_ARGUMENT}{number}" for number in range(len(private))]
        words = (f'"${{{private.index(it) + 1}}}"' if it in private else shlex.quote(it) for it in argv)
        take = " ".join(f'"${name}"' for name in names)
        script = f"set -- {take}; unset {' '.join(names)}; exec {' '.join(words)}"
        return Command(script, cwd, env | dict(zip(names, private, strict=True)), stdin)


def writable_by(agent: Agent, conversation: Conversation) -> set[str]:
    """Where the session can write, or could before its rights were narrowed. No limit at all protects nothing."""
    rules = agent.sandbox_rules(conversation)
    folders = {
        *programs.project_folders(conversation.cwd, conversation.env.get("HOME")),
        *conversation.options.get("writable", ()),
        *(rules.writable if rules else ()),
    }
    return folders - {"/"}


def is_program_of(agent: Agent, path: str) -> bool:
    """A process with the agent's name may be an interpreter that has renamed itself. An installer may use a version."""
    name = os.path.basename(path).lstrip(".")
    return name.startswith(agent.name) or name[:1].isdigit()


def _everything_in(folder: str) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        yield parent
        yield from (os.path.join(parent, name) for name in (*folders, *files))
