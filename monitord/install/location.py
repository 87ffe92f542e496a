"""Whether agents can write monitord's own files, which its hooks, server and service run outside every sandbox."""

import os
import sys
from pathlib import Path

from monitord import programs
from monitord.install.plugin import Finding
from monitord.paths import Paths

_PACKAGE = Path(__file__).resolve().parents[1]
_PROJECT_MARKS = (".git", ".hg", ".jj", "pyproject.toml", "setup.py", "requirements.txt", "package.json")
_FIX = "Install it outside your projects, with `pipx install` or `uv tool install`, and run `install` from there."


def _project_around(folder: Path) -> Path | None:
    """The home folder and those above it are no projects, even with dotfiles in a repository."""
    home = Path.home().resolve()
    for parent in folder.parents:
        if home.is_relative_to(parent):
            break
        if (parent / ".venv" == folder) or any(os.path.lexists(parent / mark) for mark in _PROJECT_MARKS):
            # Homebrew and pyenv keep whole Pythons in a clone of their own repository.
            manages_pythons = any((parent / "bin" / name).exists() for name in ("brew", "pyenv", "asdf"))
            return None if manages_pythons else parent
    return None


def _temporary_folders() -> list[str]:
    return ["/tmp", os.environ.get("TMPDIR") or "/tmp"]


def state_findings(paths: Paths) -> list[Finding]:
    if not _project_around(Path(paths.home)) and not programs.is_exposed(paths.home, _temporary_folders()):
        return []
    why = f"a sandboxed agent may be able to write {paths.config}, which names commands"
    return [Finding("location", why, "Set MONITORD_HOME outside your projects and /tmp.", minor=True)]


def finding() -> Finding:
    """A problem is reason enough to refuse an install."""
    prefix = Path(sys.prefix)
    # A link that lies in a project can be redirected, wherever it leads now.
    folders = (prefix.parent.resolve() / prefix.name, prefix.resolve(), _PACKAGE)
    projects = [project for folder in folders if (project := _project_around(folder))]
    danger = "so an agent that works there can have its own code run outside its sandbox"
    if other := next((project for project in projects if project != _PACKAGE.parent), None):
        return Finding("location", f"monitord is installed in the project {other}, {danger}", _FIX)
    if projects:  # Whoever works on monitord itself means to run the code that is being edited.
        return Finding(
            "location", f"monitord runs from its source in {projects[0]}, {danger}", _FIX, minor=True
        )
    if programs.is_exposed(str(_PACKAGE), _temporary_folders()):
        why = "monitord is installed in a temporary folder, which sandboxes let an agent write"
        return Finding("location", why, _FIX, minor=True)
    return Finding("location", str(_PACKAGE))
