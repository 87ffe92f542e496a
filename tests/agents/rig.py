"""A throwaway home in which the real agent CLIs talk to a mock model.

Run `tests/agents/setup.sh` once, then `run.sh PYTEST_ARGS` or `isolate.sh COMMAND` from beside it.
`$MONITORD_TEST_TOOLS` names an existing `.tools` folder to use. Tests in this folder get a `rig` fixture;
elsewhere, mark them `needs_agents` and use `with Rig() as rig`.

    rig.model.on("hello", Shell("monitord sessions show self"), Say("done"))
    rig.headless("claude", "hello")        # one turn, to its end; returns the agent's own session id
    terminal = rig.terminal("codex")       # the real interface, under tmux
    terminal.submit("hello")
    rig.monitord("sessions", "list")       # the parsed --json output
    rig.env, rig.project, rig.home, rig.state
"""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.agents.mock_model import MockModel

AGENTS = ("claude", "codex", "opencode")
KEY = "sk-dummy-7f3a9c51e2b84d06a1c7f3a9c51e2b84"
TOOLS = Path(os.environ.get("MONITORD_TEST_TOOLS", Path(__file__).parents[2] / ".tools"))
# What a person gives a run that may use all of monitord unasked.
TRUSTING = {
    "claude": ["--allowedTools", "Bash(monitord *)"],
    "codex": ["-s", "danger-full-access"],
    "opencode": [],
}

needs_agents = pytest.mark.skipif(
    "MONITORD_TEST_ISOLATED" not in os.environ, reason="uses the real agent CLIs: run `make test-agents`"
)


def until(check, what, timeout=60):
    """Returns `check()` once it is true. `what` may be a function, to describe a failure late."""
    deadline = time.monotonic() + timeout
    while not (value := check()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.2)
    return value


class Rig:
    def __init__(self):
        assert "MONITORD_TEST_ISOLATED" in os.environ, "start this through tests/agents/isolate.sh"
        self.model = MockModel()
        # Codex treats the system's temporary folder as writable, and will not put its helpers there.
        self.root = Path(tempfile.mkdtemp(prefix="rig-", dir="/var/tmp"))
        self.home, self.project, self.state = self.root / "home", self.root / "project", self.root / "state"
        for folder in (self.home, self.project, self.root / "tmp", self.root / "run", self.root / "bin"):
            folder.mkdir(mode=0o700)
        (self.root / "bin/node").symlink_to(shutil.which("node"))
        path = [TOOLS / "agents/node_modules/.bin", Path(sys.executable).parent, self.root / "bin"]
        self.env = {
            "PATH": ":".join([*map(str, path), "/usr/bin", "/bin"]),
            "HOME": str(self.home),
            "TMPDIR": str(self.root / "tmp"),
            "XDG_RUNTIME_DIR": str(self.root / "run"),
            "MONITORD_HOME": str(self.state),
            "LANG": "C.UTF-8",
            "SHELL": "/bin/bash",
            "TERM": "xterm-256color",
            "ANTHROPIC_BASE_URL": self.model.url,
            "ANTHROPIC_API_KEY": KEY,
            "MOCK_API_KEY": KEY,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "ENABLE_TOOL_SEARCH": "false",
            "OPENCODE_DISABLE_AUTOUPDATE": "1",
            "OPENCODE_DISABLE_MODELS_FETCH": "1",
        }
        self._terminals = 0
        self.run("git", "init", "-q")
        self._configure()

    def _configure(self):
        first_run = {
            "hasCompletedOnboarding": True,
            "hasSeenAutoDefaultNudge": True,
            "customApiKeyResponses": {"approved": [KEY[-20:]], "rejected": []},
            "projects": {str(self.project): {"hasTrustDialogAccepted": True}},
        }
        self.write(".claude.json", json.dumps(first_run))
        # Claude Code's auto mode needs a check that only the real service makes.
        self.write(".claude/settings.json", json.dumps({"permissions": {"defaultMode": "default"}}))
        self.write(".npmrc", "offline=true\n")  # Once it has a plugin, opencode asks npm for their SDK.
        self.write(".profile", f"PATH={shlex.quote(self.env['PATH'])}\n")  # Codex uses login shells.
        self.write(
            ".codex/config.toml",
            f'model = "mock"\nmodel_provider = "mock"\ncheck_for_update_on_startup = false\n\n'
            f"[analytics]\nenabled = false\n\n"
            f'[model_providers.mock]\nname = "mock"\nbase_url = "{self.model.url}/v1"\n'
            f'env_key = "MOCK_API_KEY"\nwire_api = "responses"\n\n'
            f'[projects."{self.project}"]\ntrust_level = "trusted"\n',
        )
        options = {"baseURL": f"{self.model.url}/v1", "apiKey": "{env:MOCK_API_KEY}"}
        provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"mock": {}}}
        config = {"$schema": "https://opencode.ai/config.json", "model": "mock/mock"}
        self.write(".config/opencode/opencode.json", json.dumps({**config, "provider": {"mock": provider}}))

    def allow_shell_wakes(self):
        """As a person could, lets `monitord sessions wake` and `show` run unasked and outside the sandbox."""
        commands = ["monitord sessions wake *", "monitord sessions show *"]
        settings = json.loads((self.home / ".claude/settings.json").read_text())
        settings.setdefault("permissions", {}).setdefault("allow", []).extend(
            f"Bash({it})" for it in commands
        )
        if "sandbox" in settings:
            settings["sandbox"].setdefault("excludedCommands", []).extend(commands)
        self.write(".claude/settings.json", json.dumps(settings))
        rule = 'prefix_rule(pattern=["monitord", "sessions", ["wake", "show"]], decision="allow")\n'
        self.write(".codex/rules/default.rules", rule)

    def install(self, agent):
        """Installs monitord, for a person who also lets the agent set wakes from its shell."""
        self.monitord("install", agent)
        self.allow_shell_wakes()

    def write(self, name, text):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def run(self, *argv, input="", check=True, env=None, timeout=150):
        done = subprocess.run(
            argv,
            input=input,
            cwd=self.project,
            env=self.env | (env or {}),
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert not check or done.returncode == 0, (
            f"{argv} gave {done.returncode}:\n{done.stdout}{done.stderr}"
        )
        return done

    def monitord(self, *args):
        return json.loads(self.run("monitord", *args, "--json").stdout)

    def session(self):
        """The id of the one session that monitord knows, once there is one."""
        [session] = until(lambda: self.monitord("sessions", "list"), "a session")
        return session["id"]

    def events(self, kind, session=None):
        path = self.state / "sessions" / (session or self.session()) / "events.jsonl"
        events = map(json.loads, path.read_bytes().split(b"\n")[:-1])
        return [event for event in events if event["type"] == kind]

    def ended(self, count, session=None):
        """The `turn.ended` events, once there are `count` of them."""
        session = session or self.session()
        until(
            lambda: len(self.events("turn.ended", session)) >= count,
            lambda: f"turn {count} to end:\n{self.run('monitord', 'logs', session).stdout}",
        )
        return self.events("turn.ended", session)

    def crash_daemon(self):
        daemon = psutil.Process(self.monitord("daemon", "status")["pid"])
        daemon.kill()
        until(lambda: not daemon.is_running(), "the daemon to die")

    def reboot(self):
        """Kills everything, so that what monitord held only in memory is gone."""
        while found := self.processes():
            for stop in (psutil.Process.suspend, psutil.Process.kill):
                for process in found:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        stop(process)

    def headless(self, agent, prompt, *args, resume=None):
        """The mock answers at once, so this waits for the MCP servers as a real model's first reply would."""
        again = {"claude": "--resume", "codex": "resume", "opencode": "-s"}[agent]
        argv = {
            "claude": [
                "env",
                "MCP_CONNECTION_NONBLOCKING=false",
                "CLAUDE_CODE_MCP_STARTUP_WAIT_MS=60000",
                "MCP_TIMEOUT=60000",
                "claude",
                "-p",
                "--output-format",
                "stream-json",
                "--verbose",
            ],
            "codex": ["codex", "exec", "--json", "-c", "mcp_optional_startup_grace_ms=30000"],
            "opencode": ["opencode", "run", "--format", "json"],
        }[agent]
        argv += [*args, *([again, resume] if resume else []), *(["-"] if agent == "codex" else [])]
        stdout = self.run(*argv, input=prompt).stdout
        return re.search(r'"(?:session_id|thread_id|sessionID)":"([^"]+)"', stdout)[1]

    def terminal(self, agent, *args, trust_hooks=False):
        self._terminals += 1
        return Terminal(self, f"t{self._terminals}", agent, args, trust_hooks)

    def processes(self, word=""):
        """Those with this rig's HOME or state folder, and `word` in their command line."""
        found = psutil.process_iter(["environ", "cmdline"], ad_value={})
        marks = {("HOME", str(self.home)), ("MONITORD_HOME", str(self.state))}
        ours = [each for each in found if not marks.isdisjoint(each.info["environ"].items())]
        return [each for each in ours if word in " ".join(each.info["cmdline"])]

    def kill(self, word=""):
        for process in self.processes(word):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def close(self):
        self.reboot()
        self.model.close()
        shutil.rmtree(self.root, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Terminal:
    _READY = (("claude", "❯"), ("codex", "mock"), ("opencode", "ctrl+p"))

    def __init__(self, rig, name, agent, args, trust_hooks):
        self._rig, self._name = rig, name
        command = "exec " + shlex.join([agent, *args])
        self._tmux("new-session", "-d", "-s", name, "-x", "160", "-y", "50", command)
        self.pid = int(self._tmux("display-message", "-p", "-t", name, "#{pane_pid}"))
        self.wait_for(dict(self._READY)[agent], "Hooks need review")
        if "Hooks need review" in self.screen():
            self.keys(*(("Down", "Enter") if trust_hooks else ("Escape",)))
            until(lambda: "Hooks need review" not in self.screen(), "the dialog to close")
            self.wait_for(dict(self._READY)[agent])

    def _tmux(self, *args):
        return self._rig.run("tmux", "-S", str(self._rig.root / "run/tmux"), *args).stdout

    def screen(self):
        return self._tmux("capture-pane", "-p", "-J", "-t", self._name)

    def wait_for(self, *texts):
        until(
            lambda: any(map(self.screen().count, texts)), lambda: f"{texts} on this screen:\n{self.screen()}"
        )

    def keys(self, *keys):
        self._tmux("send-keys", "-t", self._name, *keys)

    def submit(self, text):
        self.keys("-l", text)
        self.wait_for(text)
        time.sleep(0.3)  # Codex takes an Enter that follows text at once for part of a paste.
        self.keys("Enter")

    def close(self):
        """Closes the window, as a person would, and waits for the agent to go."""
        process = psutil.Process(self.pid)
        self._tmux("kill-session", "-t", self._name)
        until(lambda: not process.is_running(), "the agent to exit")
