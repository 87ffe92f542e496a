"""What an agent's hooks run. It starts no daemon, prints only a note for the model, and cannot fail."""

import json
import os
import re
import socket
import sys
import time
from contextlib import suppress

from monitord.client.connection import Connection
from monitord.environment import SESSION_VARIABLES
from monitord.errors import Unreachable
from monitord.paths import Paths

_PATIENCE = 2.0
_PROMPT = "UserPromptSubmit"
_OURS = r"\[monitord \w+ \w+\]"


def run_hook(agent: str) -> None:
    if not sys.flags.ignore_environment:  # So it is a hook of version 0.1 that runs this.
        from monitord.install.outdated import withdraw

        withdraw(Paths())
    if os.environ.get("MONITORD_SESSION_ID"):
        return  # monitord runs this turn itself.
    with suppress(Exception):
        event = json.load(sys.stdin)
        env = {**os.environ, SESSION_VARIABLES[agent]: event["session_id"]}
        typed = event.get("hook_event_name") == _PROMPT and not re.search(_OURS, event.get("prompt", ""))
        with Connection(Paths(), start=False, timeout=_PATIENCE, env=env) as connection:
            reply = connection.call("agents.hook", {"typed": typed})
        if reply["note"]:  # The agent reads it once this has exited, so relaying is left to the next hook.
            print(
                json.dumps(
                    {"hookSpecificOutput": {"hookEventName": _PROMPT, "additionalContext": reply["note"]}}
                )
            )
        elif reply["sessionId"] and agent == "claude" and env.get("CLAUDE_CODE_SESSION_ATTENDED") == "1":
            _relay(env)


def _relay(env: dict[str, str]) -> None:
    """Post the daemon's messages to this Claude Code for as long as it lives, unless another hook does."""
    while True:
        os.kill(int(env["CLAUDE_PID"]), 0)  # Raises once it has gone.
        try:
            with Connection(Paths(), start=False, env=env) as connection:
                post = connection.call("agents.relay", {})
        except Unreachable:
            time.sleep(1)
            continue
        if not post:
            return
        login = {"type": "auth", "token": env.get("CLAUDE_CODE_MESSAGING_TOKEN")}
        with socket.socket(socket.AF_UNIX) as inbox:
            inbox.connect(env["CLAUDE_CODE_MESSAGING_SOCKET"])
            inbox.sendall(f"{json.dumps(login)}\n{json.dumps(post)}\n".encode())
