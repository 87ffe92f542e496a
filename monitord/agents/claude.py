"""Claude Code: its inbox socket while it is open, `claude -p --resume` once it is closed."""

import glob
import os
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from types import MappingProxyType

import anyio
import orjson

from monitord.agents import processes, transcript
from monitord.agents.agent import (
    Agent,
    Call,
    Conversation,
    Env,
    Presence,
    Question,
    Route,
    RunCommand,
    Undelivered,
    user_folder,
)
from monitord.agents.claude_sandbox import Settings
from monitord.agents.processes import Process
from monitord.agents.relays import Relays
from monitord.agents.sandboxes import SandboxRules
from monitord.agents.steps import passing_status, steps_of, text_of
from monitord.paths import replace_file
from monitord.sessions.model import Json

# The options that set what a session may do, and what it spends. A resume forgets them all.
_GRANTS = {
    **dict.fromkeys(("--allowedTools", "--allowed-tools", "--disallowedTools", "--disallowed-tools"), "+"),
    **dict.fromkeys(("--tools", "--add-dir", "--mcp-config"), "+"),
    **dict.fromkeys(("--settings", "--setting-sources", "--agent", "--agents", "--plugin-dir"), "1"),
    **dict.fromkeys(("--max-budget-usd", "--effort", "--fallback-model", "--autocompact"), "1"),
    "--betas": "+",
    **dict.fromkeys(("--restricted", "--strict-mcp-config", "--bare", "--safe-mode"), "0"),
    **dict.fromkeys(("--disable-slash-commands", "--no-chrome"), "0"),
}
_RESTRICTIONS = (
    *("permissions", "sandbox", "hooks", "disableAllHooks", "enabledPlugins"),
    *("description", "prompt", "model", "tools", "disallowedTools", "permissionMode"),
)
_RELAY_WAIT = 5.0
_BURST, _SPACING = 15, 2.5  # Claude Code drops posts past a burst of 30, and then one in 2 s.


def config_folder(env: Env) -> str:
    return user_folder(env, "CLAUDE_CONFIG_DIR", ".claude")


def _rule(name: str, given: Json) -> str:
    if name == "Bash":
        return f"Bash({given.get('command')})"
    if name in ("Edit", "Write", "NotebookEdit", "Read") and (path := given.get("file_path")):
        return f"{'Read' if name == 'Read' else 'Edit'}(/{path})"  # An absolute path has two slashes.
    return name


def _without_secrets(name: str, values: list[str]) -> list[str]:
    """JSON on the command line may hold keys. Of such settings only the restrictions are kept."""
    kept = [value for value in values if not value.lstrip().startswith("{")]
    if kept == values or name not in ("--settings", "--agents"):
        return kept
    with suppress(ValueError, AttributeError):
        given = orjson.loads(values[0])
        safe = (
            _restrictions(given)
            if name == "--settings"
            else {key: _restrictions(given[key]) for key in given}
        )
        return [orjson.dumps(safe).decode()]
    return []


def _restrictions(settings: Json) -> Json:
    return {key: value for key, value in settings.items() if key in _RESTRICTIONS}


def _message(record: Json) -> list[Json]:
    """The steps in a `user` or `assistant` record, which the output and the transcript spell alike."""
    content = record["message"]["content"]
    if record.get("isApiErrorMessage") or record.get("is_api_error_message"):
        status = record.get("apiErrorStatus") or record.get("api_error_status")
        passing = passing_status(status) and record.get("error") != "invalid_request"
        return [
            {"kind": "error", "text": text_of(content), "passing": passing},
            *_limit(record.get("quotaLimits")),
        ]
    steps: list[Json] = []
    for block in content if isinstance(content, list) else ():
        if block["type"] == "text" and record["type"] == "assistant":
            steps.append({"kind": "text", "text": block["text"]})
        elif block["type"] == "tool_use":
            name, given = block["name"], block["input"]
            steps.append(
                {"kind": "tool", "id": block["id"], "name": name, "input": given, "rule": _rule(name, given)}
            )
        elif block["type"] == "tool_result":
            call = {"id": block["tool_use_id"]}
            steps.append(
                {
                    "kind": "result",
                    **call,
                    "text": text_of(block.get("content")),
                    "isError": block.get("is_error"),
                }
            )
            decided = record.get("permissionDecision") or {}
            if (decided.get("decision"), decided.get("source")) == ("reject", "config"):
                steps.append({"kind": "denied", **call})
    return steps


def _limit(quota: Json | None) -> list[Json]:
    reached = quota and quota.get("status") == "rejected" and quota.get("resetsAt")
    return [{"kind": "limit", "resetsAt": reached}] if reached else []


def _usage(usage: Json, key: str | None = None) -> Json:
    cached = usage.get("cache_read_input_tokens") or 0
    fresh = usage.get("input_tokens", 0) + (usage.get("cache_creation_input_tokens") or 0)
    output = usage.get("output_tokens")
    return {
        "kind": "usage",
        "key": key,
        "inputTokens": fresh + cached,
        "cachedTokens": cached,
        "outputTokens": output,
    }


def _result(record: Json) -> list[Json]:
    # `total_cost_usd` counts all of the session's turns.
    models = record.get("model_usage_since_last_result")
    cost = None if models is None else sum(model.get("costUSD", 0) for model in models.values())
    steps = [{**_usage(record.get("usage", {})), "costUsd": cost}]
    for denial in record.get("permission_denials", ()):
        steps.append({"kind": "denied", "rule": _rule(denial["tool_name"], denial["tool_input"])})
    if record.get("is_error") and record.get("terminal_reason") != "api_error":
        said = " ".join(record.get("errors", ())) or record.get("result") or record["subtype"]
        steps.append({"kind": "error", "text": said})
    return steps


class Claude(Agent):
    name = "claude"
    title = "Claude Code"
    tested_version = "2.1.358"
    id_variable = "CLAUDE_CODE_SESSION_ID"
    rules_go = "the rule to permissions.allow in .claude/settings.json"
    bounds = rb'"promptSource"|"turn_duration"'
    leftovers = (
        *("CLAUDE_CODE_CHILD_SESSION", "CLAUDE_CODE_CHILD_NOTES_DIR", "CLAUDE_CODE_EXECPATH"),
        *("CLAUDE_CODE_SSE_PORT", "CLAUDE_EFFORT", "CLAUDE_PLUGIN_ROOT", "CLAUDE_PROJECT_DIR", "AI_AGENT"),
    )

    patience = MappingProxyType({"CLAUDE_CODE_MCP_STARTUP_WAIT_MS": "30000"})
    recorded_options = MappingProxyType({"--permission-mode": "1", "--dangerously-skip-permissions": "0"})

    def __init__(self) -> None:
        self.relays = Relays()
        self._rested_at: dict[str, float] = {}  # When each session can take a whole burst again.
        self._sandboxed: dict[
            str, tuple[int, bool]
        ] = {}  # By transcript: how far it was read, and what it said.

    def _registered(self, env: Env, pid: int | str = "[0-9]*") -> list[Json]:
        """Each running Claude Code keeps a file about itself. One that was killed leaves it behind."""
        found = []
        for path in glob.glob(f"{glob.escape(config_folder(env))}/sessions/{pid}.json"):
            with suppress(OSError, ValueError), open(path, "rb") as file:
                written, text = os.fstat(file.fileno()).st_mtime, file.read()
                entry = {"pid": int(os.path.basename(path).removesuffix(".json")), "writtenAt": written}
                found.append(entry | (orjson.loads(text) if text.rstrip().endswith(b"}") else {"torn": True}))
        return found

    def identify(self, process: Process, env: Env) -> str | None:
        # An MCP server's variable goes stale at /clear; the process's own file does not.
        for entry in self._registered(env, process.pid):
            if "sessionId" in entry and processes.still(self.name, process.pid, entry["writtenAt"]):
                return str(entry["sessionId"])
        return super().identify(process, env)

    def transcript(self, conversation: Conversation) -> str | None:
        if (known := conversation.options.get("transcript")) and os.path.exists(known):
            return str(known)
        projects = glob.escape(config_folder(conversation.env)) + "/projects"
        return next(glob.iglob(f"{projects}/*/{conversation.id}.jsonl"), None)

    def read_transcript(self, record: Json) -> list[Json]:
        if record.get("isSidechain"):
            return []
        if record["type"] == "user" and "promptSource" in record:
            return [{"kind": "begin"}, {"kind": "prompt", "text": text_of(record["message"]["content"])}]
        if record["type"] == "assistant":
            return [
                *_message(record),
                _usage(record["message"].get("usage", {}), record["message"].get("id")),
            ]
        if record["type"] == "user":
            return _message(record)
        return [{"kind": "end"}] if record.get("subtype") == "turn_duration" else []

    def read_output(self, record: Json) -> list[Json]:
        match record["type"]:
            case "system" if record["subtype"] == "init":
                return [{"kind": "conversation", "id": record["session_id"]}]
            case "assistant" | "user" if not record.get("parent_tool_use_id"):
                return _message(record)
            case "rate_limit_event":
                return _limit(record["rate_limit_info"])
            case "result":
                return _result(record)
        return []

    def presence(self, conversation: Conversation) -> Presence | None:
        found = []
        for entry in self._registered(conversation.env):
            # A file that is being rewritten may be this session's, so that counts as busy.
            if (entry.get("sessionId") == conversation.id or entry.get("torn")) and (
                process := processes.still(self.name, entry["pid"], entry["writtenAt"])
            ):
                # `shell` is idle with a command in the background. A `-p` run is about to exit when it is idle.
                leaving = entry.get("entrypoint") == "sdk-cli" and "--input-format" not in " ".join(
                    process.argv
                )
                busy = leaving or entry.get("status") not in ("idle", "shell")
                found.append(
                    Presence(busy, None if entry.get("torn") else process, entry.get("messagingSocketPath"))
                )
        return max(found, key=lambda presence: presence.busy, default=None)

    async def _keep_pace(self, conversation_id: str) -> None:
        now = anyio.current_time()
        self._rested_at = {key: at for key, at in self._rested_at.items() if at > now}
        at = self._rested_at[conversation_id] = self._rested_at.get(conversation_id, now) + _SPACING
        await anyio.sleep_until(at - _BURST * _SPACING)

    async def route(self, conversation: Conversation, prompt: str) -> Route:
        # Only with the prompt in hand is a post about to be made.
        if prompt and await super().route(conversation, prompt) == "terminal":
            await self._keep_pace(conversation.id)
        return await super().route(conversation, prompt)

    async def hand_over(self, conversation: Conversation, prompt: str, run: RunCommand) -> None:
        presence = self.presence(conversation)
        if not presence or not presence.process or not presence.address:
            raise Undelivered("it is open in a Claude Code that takes no messages")
        message = {"role": "user", "content": prompt}
        post = {"type": "user", "session_id": conversation.id, "priority": "later", "message": message}
        # Without permission prompts, Claude Code asks the person about a post that is not from its own hook.
        needs_relay = "--permission-mode=bypassPermissions" in conversation.arguments
        if await self.relays.send(presence.process.pid, post, _RELAY_WAIT if needs_relay else 0):
            return
        try:
            inbox = await anyio.connect_unix(presence.address)
        except OSError as error:
            raise Undelivered(f"Claude Code's inbox cannot be reached ({error.strerror})") from None
        async with inbox:
            with suppress(anyio.BrokenResourceError):
                await inbox.send(orjson.dumps(post) + b"\n")

    def headless(self, conversation: Conversation, route: Route) -> list[str]:
        resume = ["--resume", conversation.id] if conversation.id else []
        return [*conversation.arguments, "-p", "--output-format", "stream-json", "--verbose", *resume]

    def granted_by_process(self, process: Process, env: Env) -> Json:
        flags = []
        for name, *values in processes.options(process.argv, _GRANTS):
            if (kept := _without_secrets(name, values)) or not values:
                flags += [name, *kept]
        cwd = next((entry.get("cwd") for entry in self._registered(env, process.pid)), None)
        return {"flags": flags, "cwd": cwd}

    def whole_flags(self, process: Process) -> list[str]:
        return [word for option in processes.options(process.argv, _GRANTS) for word in option]

    def granted_in_transcript(self, conversation: Conversation) -> Json:
        # A change of mode after the last turn is written as the terminal closes.
        if not (mode := self._last_recorded(conversation, "permissionMode")):
            return {"settings": conversation.options.get("settings") or ["--permission-mode=default"]}
        # /effort overrules the option. Without the option, a resume finds the effort in the settings.
        effort = "--effort" in conversation.options.get("flags", ()) and self._last_recorded(
            conversation, "effort"
        )
        return {"settings": [f"--permission-mode={mode}", *([f"--effort={effort}"] if effort else [])]}

    def _last_recorded(self, conversation: Conversation, key: str) -> str | None:
        def read(record: Json) -> list[Json]:
            return [] if record.get("isSidechain") else [{"text": record[key]}]

        lines = transcript.backwards(self.transcript(conversation), f'"{key}"'.encode())
        return next((found["text"] for _, line in lines for found in steps_of(line, read)), None)

    def is_narrowed(self, settings: list[str], earlier: list[str]) -> bool:
        """Any resume in a terminal has the default mode, so only plan mode is a choice for certain."""
        return "--permission-mode=plan" in set(settings).difference(earlier)

    def sandbox_rules(self, conversation: Conversation) -> SandboxRules | None:
        settings = Settings(conversation, config_folder(conversation.env))
        return settings.rules() if settings.enable_sandbox or self._was_sandboxed(conversation) else None

    def _was_sandboxed(self, conversation: Conversation) -> bool:
        """The transcript also shows a sandbox that no file here turns on, such as an organisation's."""
        if not (path := conversation.id and self.transcript(conversation)):
            return False

        def read(record: Json) -> list[Json]:
            told = record["attachment"]
            return [{"text": told["content"]}] if told["type"] == "sandbox_instructions" else []

        floor, answer = self._sandboxed.get(path, (0, False))
        end = next((start for start, _ in transcript.backwards(path, rb"\n", floor)), 0)
        lines = transcript.backwards(path, rb'"sandbox_instructions"', floor)
        answer = next((bool(it["text"]) for _, line in lines for it in steps_of(line, read)), answer)
        self._sandboxed[path] = end, answer
        return answer

    def give_commands(self, conversation: Conversation, variables: Env, file: str) -> Call:
        lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
        if own := conversation.env.get("CLAUDE_ENV_FILE"):
            lines.append(f"[ ! -f {shlex.quote(own)} ] || . {shlex.quote(own)}")
        replace_file(file, os.fsencode("\n".join(lines) + "\n"))
        return Call([], conversation.cwd, {"CLAUDE_ENV_FILE": file})

    def login_variables(self, env: Env, arguments: Sequence[str] = ()) -> Iterable[str]:
        return (
            *("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_BASE_URL", "CLAUDE_CODE_OAUTH_TOKEN"),
            *("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY"),
        )

    def ask(self, conversation: Conversation, question: Question) -> Call:
        argv = [
            *("-p", "--safe-mode", "--tools", "", "--strict-mcp-config", "--no-session-persistence"),
            *("--model", "haiku", "--output-format", "json", "--system-prompt", question.instructions),
            *("--json-schema", orjson.dumps(question.schema).decode()),
        ]
        for option in processes.options(["claude", *conversation.arguments], {"--settings": "1"}):
            argv += option  # It may name the login.
        return Call(argv, conversation.cwd, conversation.env)

    def read_answer(self, stdout: str) -> str:
        # With `verbose` in the person's settings, the result is the last of a list.
        for result in steps_of(stdout, lambda found: found[-1:] if isinstance(found, list) else [found]):
            answer = result.get("structured_output")
            return orjson.dumps(answer).decode() if answer else str(result.get("result", ""))
        return stdout
