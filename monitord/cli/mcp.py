"""`monitord mcp`"""

import gc
import os
import signal
import sys
import threading
from contextlib import suppress

from monitord.cli.command import Command, Context, arg, note
from monitord.errors import MonitordError


def _start_daemon(context: Context) -> None:
    with suppress(MonitordError), context.connection:  # The client hears of it when it lists the tools.
        context.call("daemon.status")


def _serve(context: Context) -> None:
    # The SDK reads stdin in a thread that cannot be cancelled, and nothing here needs tidying.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if os.isatty(0):
        note(
            "This speaks MCP, and is for an agent to start. `monitord install claude|codex|opencode` sets that up."
        )
    if not sys.flags.ignore_environment:  # So it may be version 0.1's plugin that runs this.
        from monitord.install.outdated import withdraw

        withdraw(context.paths)
    # An agent's first turn waits for this server. So the daemon starts while the SDK loads,
    # and the collector does not walk the SDK's thousands of classes as they are made.
    threading.Thread(target=_start_daemon, args=[context], daemon=True).start()
    gc.disable()
    from monitord.mcp.server import serve

    gc.freeze()
    gc.enable()
    serve(context.args.agent)


COMMANDS = [
    Command(
        "mcp",
        "serve the MCP tools on stdin and stdout; an agent starts this",
        "monitord mcp --agent claude",
        [arg("--agent", "the kind of agent that is served", choices=("claude", "codex", "opencode"))],
        run=_serve,
    )
]
