"""Makes the changes that an install needs, or with `dry_run` only lists them."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from monitord import programs
from monitord.errors import Refused
from monitord.interpreter import project_folders
from monitord.text import one_line


def find_program(name: str) -> str | None:
    """`name` on PATH, but never a file in the current project, which an agent may have written."""
    return programs.find(name, os.environ.get("PATH"), project_folders(os.environ))


def run(argv: list[str], env: Mapping[str, str] = os.environ) -> subprocess.CompletedProcess[str]:
    """Run a short command of an agent or a service manager, outside any project."""
    if not (program := find_program(argv[0])):
        return subprocess.CompletedProcess(argv, 127, "", f"{argv[0]} is not on PATH outside this project")
    # The program may be a script that looks for its interpreter on PATH.
    env = {**env, "PATH": programs.trusted_path(env.get("PATH"), project_folders(os.environ))}
    try:
        return subprocess.run(
            [program, *argv[1:]],
            env=env,
            cwd="/",
            input="",
            capture_output=True,
            text=True,
            errors="replace",
            timeout=60,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(argv, 126, "", str(error))


def holds(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes() == os.fsencode(text)


def check_writable(path: Path) -> None:
    """Settings are often a link into a read-only store, from which some other tool manages them."""
    folder = path.resolve().parent
    if folder.exists() and not os.access(folder, os.W_OK):
        raise Refused(
            f"{path} cannot be changed, because the folder {folder} is read-only.",
            "Make it writable, or put a copy of the file in its place, then run this again.",
        )


class Changes:
    def __init__(self, dry_run: bool) -> None:
        self.dry_run = dry_run
        self.made: list[str] = []

    def write(self, path: Path, text: str, what: str = "") -> bool:
        """Returns whether that changed the file. A link stays a link, and a file keeps its mode."""
        if holds(path, text):
            return False
        check_writable(path)
        self.made.append(f"{'edit' if path.exists() else 'write'} {path}{what and ': '}{what}")
        if not self.dry_run:
            path = path.resolve()
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f".{path.name}.draft")
            draft.touch(0o600)
            draft.write_bytes(os.fsencode(text))
            if path.exists():
                shutil.copymode(path, draft)
            draft.replace(path)
        return True

    def remove(self, path: Path, up_to: Path) -> None:
        """Also removes the folders below `up_to` that this leaves empty."""
        if not os.path.lexists(path):
            return
        self.made.append(f"remove {path}")
        if not self.dry_run:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
            with suppress(OSError):
                for folder in path.parents[: path.parents.index(up_to)]:
                    folder.rmdir()

    def run(self, *argv: str) -> None:
        self.made.append(f"run {shlex.join(argv)}")
        if not self.dry_run and (done := run(list(argv))).returncode:
            raise Refused(
                f"`{shlex.join(argv)}` failed: {one_line(done.stderr[-400:] or done.stdout[-400:], 400)}",
                "Mend that, then run this again.",
            )
