"""How monitord starts its own code in another process."""

import os
import site
import sys


def python_argv(module: str = "monitord") -> list[str]:
    """The command that runs one of this copy's modules.

    Hooks, the MCP server and the daemon run outside every sandbox, with variables that were set for a project.
    So they ignore PYTHONPATH and the current directory, where an agent could leave a `sitecustomize.py`.
    """
    # After `pip install --user`, monitord is in the one folder that -I would leave out as well.
    in_user_site = site.USER_SITE and __file__.startswith(site.USER_SITE + os.sep)
    return [sys.executable, "-EP" if in_user_site else "-I", "-m", module]
