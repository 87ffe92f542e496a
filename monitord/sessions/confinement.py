"""How a command that monitord runs again and again for a session is confined.

A person approves such a command once, but the agent can then edit what it runs. So the rules are:

- It gets the session's sandbox as that is at each run. A session that has none gets that of its maker.
- `--no-sandbox` lifts this for the one command that it was given with.
- It has the network if the agent has, or if it runs only *plain tools*: programs that ask a server or filter text,
  and load nothing from the project. Then what was approved is all that runs.
- A command that is `monitord pr-checks` and nothing else is monitord's own, and runs outside for gh's login.
"""

import re
import shlex
import sys
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta
from msgspec.structs import replace

import monitord
from monitord import programs
from monitord.errors import Refused
from monitord.interpreter import python_argv
from monitord.paths import make_folder
from monitord.process.launch import Command
from monitord.process.sandbox import Sandbox, check_available, confine
from monitord.process.sandbox_shell import literal_words, programs_of
from monitord.sessions.model import Json, Session
from monitord.text import one_line, printable

if TYPE_CHECKING:
    from monitord.sessions.core import Core

# The parameter of an MCP tool. Only a tool that `runs_commands` may have it, as no other asks the person.
NoSandbox = Annotated[
    bool, Meta(description="Run the command outside your sandbox. Only if it failed for lack of a right.")
]

_MAKER_CONFINED = "makerConfined"  # In a session's options. It outlasts the maker.

_CLIENTS = frozenset(("monitord", "gh", "curl", "wget", "nc", "pg_isready"))
_FILTERS = frozenset(
    "jq grep test [ head tail wc cat cut tr uniq sort echo date sleep true false : exit".split()  # noqa: SIM905
)
_NAMES_CLIENT = re.compile(rf"(?<![\w.-])({'|'.join(sorted(_CLIENTS))})\s")
_NAMES_PROCESSES = re.compile(r"(?<![\w.-])(pgrep|pidof|ps|kill -0)\s(?!.?\$!)|--pid\b")

# These make a shell or a plain tool load code.
_LOADS_CODE = re.compile(
    r"BASH|LD_|DYLD_|GIT_|(ENV|SHELLOPTS|PS4|GCONV_PATH|OPENSSL_(CONF|MODULES|ENGINES))$"
)
_FOR_GH = re.compile(
    r"GH_|GITHUB_|MONITORD_|XDG_|SSL_CERT_|LC_|(HOME|USER|LOGNAME|LANG|TZ|DBUS_SESSION_BUS_ADDRESS)$"
    r"|(?i:(https?|all|no)_proxy$)"
)


def sandbox_of(core: Core, session: Session | None) -> Sandbox | None:
    """What holds the commands that are run for this session now, if anything does."""
    seen = set()
    while session and session.id not in seen:
        seen.add(session.id)
        if (runner := core.runners.get(session.runner)) and (sandbox := runner.sandbox(session)):
            return sandbox
        maker = core.sessions.find(session.created_by) if session.created_by else None
        if not maker or maker.created_at > session.created_at:  # It was pruned, and its rights with it.
            return Sandbox() if session.options.get(_MAKER_CONFINED) else None
        session = maker
    return None


def inherited_options(core: Core, maker_id: str | None) -> Json:
    """What to add to the options of a new session, so that pruning its maker cannot set it free."""
    return {_MAKER_CONFINED: True} if maker_id and sandbox_of(core, core.sessions.find(maker_id)) else {}


class Confinement:
    """That of one command, as it is now. Make a new one for each run."""

    def __init__(
        self,
        core: Core,
        session: Session | None,
        script: str,
        *,
        no_sandbox: bool = False,
        needs_network: bool = False,
    ) -> None:
        """`needs_network` is for a command of the person's own that has to ask a model."""
        self._core, self._script = core, script
        self._agents = None if no_sandbox else sandbox_of(core, session)
        self._own_arguments = self._agents and _pr_checks_arguments(script, self._agents)
        found = programs_of(script) if self._agents else None
        self._is_plain = bool(found and found & _CLIENTS and found <= _CLIENTS | _FILTERS)
        self.sandbox: Sandbox | None = None  # None if the command runs outside.
        if self._agents and not self._own_arguments:
            network = self._agents.network or self._is_plain or needs_network
            self.sandbox = replace(self._agents, network=network)

    def check(self) -> list[str]:
        """Call when the command is set. Raises Refused if it cannot be confined here, and returns any warnings."""
        if self.sandbox:
            check_available()
            if found := _NAMES_PROCESSES.search(
                self._script
            ):  # A check such as `! pgrep make` would pass at once.
                raise Refused(
                    f"The command looks for processes with `{found[0].strip()}`, but it would run in the agent's"
                    " sandbox, where it sees none but its own.",
                    "Give --no-sandbox to run it with all your rights.",
                )
        return self.warnings()

    def warnings(self) -> list[str]:
        """What the command's text says that it needs, and will not have."""
        if not self.sandbox or self.sandbox.network or not (found := _NAMES_CLIENT.search(self._script)):
            return []
        return [
            f"The command runs in the agent's sandbox, where it has no network for {found[1]}, because it also runs"
            " other programs. --no-sandbox lifts that."
        ]

    def apply(self, command: Command) -> Command:
        """What to launch in place of `command`, whose script is the one that this was made for."""
        if not self._agents:
            return command
        if self._own_arguments:
            env = {name: value for name, value in command.env.items() if _FOR_GH.match(name)}
            script = "exec " + shlex.join([*python_argv(), *self._own_arguments])
            return command._replace(script=script, env=env | self._trusted(command))
        assert self.sandbox
        if self.sandbox.network != self._agents.network:
            env = {name: value for name, value in command.env.items() if not _LOADS_CODE.match(name)}
            command = command._replace(env=env | self._trusted(command))
        if self._is_plain:
            command = command._replace(
                script=f'monitord() {{ {shlex.join(python_argv())} "$@"; }}; {command.script}'
            )
        # The state folder may lie in a writable one, and a FIFO takes writes even on a read-only mount.
        paths = self._core.paths
        make_folder(jobs := paths.join("jobs"))
        read_only, unreadable = (*self.sandbox.read_only, paths.home), (*self.sandbox.unreadable, jobs)
        return confine(command, replace(self.sandbox, read_only=read_only, unreadable=unreadable))

    def _trusted(self, command: Command) -> dict[str, str]:
        assert self._agents
        writable = [*self._agents.writable, *programs.project_folders(command.cwd, command.env.get("HOME"))]
        return {**programs.INERT_GIT, "PATH": programs.trusted_path(command.env.get("PATH"), writable)}

    def to_json(self) -> Json | None:
        """The `sandbox` field of a `show`."""
        if not self.sandbox:
            return None
        return {
            "writable": [printable(path) for path in self.sandbox.writable],
            "network": self.sandbox.network,
        }

    def note(self) -> str | None:
        """For whoever reads that the command failed."""
        if not self.sandbox:
            return None
        folders = one_line(printable(", ".join(self.sandbox.writable)), 400)
        return (
            f"It ran in the agent's sandbox, where it can write {f'only in {folders}' if folders else 'nowhere'},"
            f" and has no {'' if self.sandbox.network else 'network, '}Unix sockets or sight of other processes."
            " If that is why it failed, set it again with --no-sandbox (`no_sandbox` in a tool), which a person has"
            " to approve."
        )


def _pr_checks_arguments(script: str, sandbox: Sandbox) -> list[str] | None:
    """Those of a script that only calls `monitord pr-checks`, unless the agent could rewrite monitord itself."""
    program, *arguments = literal_words(script) or [""]
    if arguments[:1] != ["pr-checks"] or not re.fullmatch(r"(/.*/)?monitord", program):
        return None
    own = [sys.executable, sys.prefix, monitord.__file__]
    return None if any(programs.is_exposed(path, sandbox.writable) for path in own) else arguments
