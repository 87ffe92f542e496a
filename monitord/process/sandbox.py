"""What a sandboxed agent's own commands may do, and how to hold another command to the same.

Linux uses bubblewrap, because Landlock cannot keep a path read-only inside a writable folder. macOS uses
sandbox-exec. On both, a confined command can reach no Unix socket, as whatever listens there runs unconfined.
"""

import os
import pkgutil
import shlex
import subprocess
import sys

import msgspec

from monitord import programs
from monitord.errors import Refused
from monitord.process import sandbox_linux, sandbox_macos, unattended
from monitord.process.launch import Command
from monitord.process.sandbox_paths import access, rules_for
from monitord.text import one_line

# Both are fixed now, as the daemon may outlive its installation: an upgrade replaces these files.
_PYTHON = os.path.realpath(sys.executable)
_SUPERVISOR = (pkgutil.get_data(__package__, "sandbox_main.py") or b"").decode()
_LOADER = "exec(open(3, 'rb').read())"
_CARRIED = "MONITORD_CONFINED_"  # Starts the names under which the command's variables pass the supervisor.
_TRIAL_TIMEOUT = 20


class Sandbox(msgspec.Struct, frozen=True, kw_only=True):
    """Paths are absolute. It is stored with whatever runs in it, so a new field needs a default."""

    writable: tuple[str, ...] = ()
    read_only: tuple[str, ...] = ()  # Within `writable`, such as .git. They may not exist yet.
    unreadable: tuple[str, ...] = ()
    network: bool = False
    # Unix sockets and devices stay in reach. That guards against mistakes only, so it is for a person's own command.
    system_access: bool = False


def confine(command: Command, sandbox: Sandbox) -> Command:
    """The same command, held to `sandbox`. Call it just before each run, as it looks at the file system.

    Where the sandbox cannot be set up, the command does not run: it exits with 126, and says why on stderr.
    """
    rules = rules_for(sandbox.writable, sandbox.read_only, sandbox.unreadable)
    system = sandbox_macos if sys.platform == "darwin" else sandbox_linux
    try:
        plan = system.plan(rules, network=sandbox.network, system_access=sandbox.system_access)
    except Refused as refusal:
        return cannot_run(command, f"{refusal.cause} {refusal.fix}")
    inner, own = unattended.past_protected_shells(command.script, unattended.without_editor(command.env))
    plan |= {"shell": _shell(), "script": os.fsencode(inner), "carried": _CARRIED}
    if system is sandbox_linux and access(rules, os.path.realpath(own.get("TMPDIR") or "/tmp")) != "write":
        own["TMPDIR"] = "/dev/shm"  # The sandbox's own, which ends with it.
    # The shells that start the supervisor are not confined, so BASH_ENV, LD_PRELOAD and the like must not reach
    # them. The variables travel under other names, which also keeps their values off the disk and out of any argv.
    env = {
        **{_CARRIED + name: value for name, value in own.items()},
        **_for_the_job(command),
        "PATH": programs.system_path(),
        "LC_ALL": "C",
        "EDITOR": "false",  # So that starting the job leaves the choice of editor as it was made above.
    }
    start = shlex.join([_PYTHON, "-I", "-S", "-c", _LOADER, "monitord-sandbox"])
    script = f"exec {start} 3<<'END'\n{_SUPERVISOR}\nmain({plan!a})\nEND"
    return command._replace(script=script, env=env)


def cannot_run(command: Command, why: str) -> Command:
    """Stands in for a command that must not run. Its status is the shell's for that."""
    script = f"printf '%s\\n' {shlex.quote(f'monitord: {why}')} >&2; exit 126"
    return command._replace(script=script, env=_for_the_job(command))


def _for_the_job(command: Command) -> dict[str, str]:
    """monitord's own variables, which say whose job it is and carry its caller's limits."""
    return {name: value for name, value in command.env.items() if name.startswith("MONITORD_")}


def _shell() -> str:
    return programs.system("bash") or "/bin/sh"


_works = False


def check_available(way_out: str = "give --no-sandbox to run it with all your rights") -> None:
    """Raise Refused unless commands can be confined here. It blocks for one trial, until a trial has passed."""
    global _works
    if _works:
        return
    trial = confine(Command("exit 0", "/", {}), Sandbox())
    try:
        ran = subprocess.run(
            [_shell(), "-c", trial.script],
            cwd="/",
            env=trial.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TRIAL_TIMEOUT,
        )
        _works, said = ran.returncode == 0, ran.stderr.decode(errors="replace")
    except subprocess.TimeoutExpired:
        said = f"A trial did not end in {_TRIAL_TIMEOUT} s."
    if not _works:
        raise Refused(
            "The command has to run in a sandbox, and none can be made here: "
            + one_line(said.replace("monitord: ", ""), 600),
            f"Mend that, or {way_out}.",
        )
