"""How monitord starts its own code in another process."""

import os
import site
import sys
from collections.abc import Mapping
from contextlib import suppress

from monitord import programs
from monitord.environment import harmless_part


def python_argv(module: str = "monitord") -> list[str]:
    """The command that runs one of this copy's modules.

    Hooks, the MCP server and the daemon run outside every sandbox, with variables that were set for a project.
    So they ignore PYTHONPATH and the current directory, where an agent could leave a `sitecustomize.py`.
    """
    # After `pip install --user`, monitord is in the one folder that -I would leave out as well.
    in_user_site = site.USER_SITE and __file__.startswith(site.USER_SITE + os.sep)
    return [sys.executable, "-EP" if in_user_site else "-I", "-m", module]


def daemon_variables(env: Mapping[str, str]) -> dict[str, str]:
    """What a daemon inherits from the caller that starts it, which is nothing that points into their project.

    `notify` runs with these variables, outside every sandbox, and any agent can cause a notice.
    """
    kept, writable = harmless_part(env), project_folders(env)
    if "PATH" in kept:
        kept["PATH"] = programs.trusted_path(kept["PATH"], writable)
    for name in ("PYTHONPATH", "VIRTUAL_ENV"):
        entries = [it for it in kept.pop(name, "").split(os.pathsep) if not programs.is_exposed(it, writable)]
        # A process that was told to ignore these must not pass them on.
        if entries and not sys.flags.ignore_environment:
            kept[name] = os.pathsep.join(entries)
    return kept


def project_folders(env: Mapping[str, str]) -> list[str]:
    """The project in which this process was started, and the one whose virtual environment is active.

    One that holds monitord's own files is left out, since to avoid its other files would protect nothing.
    """
    places = [env["VIRTUAL_ENV"]] if env.get("VIRTUAL_ENV") else []
    with suppress(OSError):  # The directory may have been deleted.
        places.append(os.getcwd())
    folders = [folder for place in places for folder in programs.project_folders(place, env.get("HOME"))]
    return [folder for folder in folders if not programs.is_exposed(__file__, [folder])]
