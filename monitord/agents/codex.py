"""Codex: `codex queue` while a terminal has the thread, `codex exec resume` otherwise."""

import fcntl
import glob
import math
import os
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType

import anyio
import orjson

from monitord import programs
from monitord.agents import codex_config, codex_sandbox, processes, transcript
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
from monitord.agents.codex_config import override
from monitord.agents.processes import Process
from monitord.agents.sandboxes import SandboxRules
from monitord.agents.steps import passing_status, steps_of, text_of
from monitord.paths import replace_file
from monitord.sessions.model import Json

_GRANTS = {"-p": "1", "--profile": "1", "--oss": "0", "--local-provider": "1"}
_EXEC_GRANTS = {"--ignore-rules": "0", "--ignore-user-config": "0"}
_SANDBOX_OPTIONS = {
    **dict.fromkeys(("-s", "--sandbox", "--add-dir"), "1"),
    **dict.fromkeys(("--dangerously-bypass-approvals-and-sandbox", "--yolo", "--approve-for-me"), "0"),
}
# The config keys that say where the model is, and how to log in to it.
_CONNECTION = re.compile(
    r"model(_providers?|_reasoning_effort|_catalog_json)?|\w+_base_url|(oss|forced|cli_auth)_\w+"
)
_NOT_A_TERMINAL = frozenset({"exec", "e", "review", "app-server", "queue", "exec-server", "mcp-server"})
_TOOLS_OFF = (
    *("shell_tool", "hooks", "plugins", "apps", "multi_agent", "goals", "view_image"),
    *("image_generation", "browser_use", "computer_use", "sleep_tool", "memories"),
)
_POLICY = "shell_environment_policy"
_WAIT_FOR_MCP = "--config=mcp_optional_startup_grace_ms=30000"
_PASSING = (
    r"(?i)usage limit|rate limit|quota|at capacity|high demand|overloaded|disconnected|connection|timed out"
    r"|sending request|missing environment variable|log ?in|sign ?in|access token|active writer"
)


def config_folder(env: Env) -> str:
    return user_folder(env, "CODEX_HOME", ".codex")


def read_config(env: Env, profile: str | None = None) -> Json:
    return _read_toml(
        os.path.join(config_folder(env), f"{profile}.config.toml" if profile else "config.toml")
    )


def _read_toml(path: str) -> Json:
    import tomllib

    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, encoding="utf-8-sig") as file:
                return tomllib.loads(file.read())
    return {}


def _config(env: Env, arguments: Sequence[str], cwd: str | None = None) -> Json:
    """The config that a run with these arguments has. With `cwd`, `trusted` says whether that project is."""
    argv, config = ["codex", *arguments], _read_toml("/etc/codex/config.toml")
    overrides = codex_config.overrides_in(argv)
    profiles = [option[-1] for option in processes.options(argv, {"-p": "1", "--profile": "1"})]
    for profile in [] if "--ignore-user-config" in argv else [None, *profiles]:
        config = codex_config.merged(config, read_config(env, profile))
    if cwd:
        projects = codex_config.merged(config, overrides).get("projects", {})
        folders = [cwd, *programs.project_folders(cwd, env.get("HOME"))]
        trust = next((projects[it].get("trust_level") for it in folders if it in projects), None)
        for folder in reversed(folders) if trust == "trusted" else ():
            config = codex_config.merged(config, _read_toml(f"{folder}/.codex/config.toml"))
        config["trusted"] = trust == "trusted"
    return codex_config.merged(config, overrides)


def _rollout_id(path: str) -> str:
    """The last UUID in the name. These sort by time, which the name's local time does not always."""
    return path.removesuffix(".jsonl")[-36:]


def _fits_an_argument(text: str) -> bool:
    return len(text.encode()) <= 120 << 10 and "\0" not in text  # Linux allows 128 KiB.


def _error(text: str) -> Json:
    status = re.search(r"status:? (\d{3})", text)
    passing = passing_status(int(status[1])) if status else bool(re.search(_PASSING, text))
    return {"kind": "error", "text": text, "passing": passing}


def _prefix_rule(command: str) -> str:
    words = [command]
    with suppress(ValueError):
        words = shlex.split(command)
        if len(words) == 3 and words[1] in ("-c", "-lc"):
            words = shlex.split(words[2])
    return f'prefix_rule(pattern={orjson.dumps(words).decode()}, decision="allow")'


def _item(item: Json) -> list[Json]:
    """The steps in a finished item. The output has `agent_message` where the transcript has `AgentMessage`."""
    failed = item.get("status") in ("failed", "declined")
    given: Json
    match item["type"].replace("_", "").lower():
        case "usermessage":
            return [{"kind": "prompt", "text": text_of(item["content"])}]
        case "agentmessage":
            return [{"kind": "text", "text": item.get("text") or text_of(item.get("content"))}]
        case "commandexecution":
            command = item["command"] if isinstance(item["command"], str) else shlex.join(item["command"])
            name, given, code = "shell", {"command": command}, item.get("exit_code")
            said = (item.get("aggregated_output") or "") + (
                "(not run)" if code is None else f"(exit code {code})"
            )
            rule = failed and code is None and _prefix_rule(command)
        case "mcptoolcall":
            name, given = f"{item['server']}.{item['tool']}", item.get("arguments") or {}
            error = (item.get("error") or {}).get("message", "")
            said = error or text_of((item.get("result") or {}).get("content"))
            rule = "approval" in error and f'approval_mode = "approve" for the MCP tool {name}'
        case "filechange":
            name, said = "edit", item.get("status", "")
            given = {"paths": [each if isinstance(each, str) else each["path"] for each in item["changes"]]}
            rule = item.get("status") == "declined" and f"writable_roots for {', '.join(given['paths'])}"
        case _:
            return []
    steps: list[Json] = [
        {"kind": "tool", "name": name, "input": given},
        {"kind": "result", "text": said, "isError": failed},
    ]
    return [*steps, {"kind": "denied", "rule": rule}] if rule else steps


def _event(event: Json) -> list[Json]:
    match event["type"]:
        case "task_started":
            return [{"kind": "begin", "at": event.get("started_at", math.inf)}]
        case "item_completed":
            return _item(event["item"])
        case "token_count":
            windows = [event["rate_limits"].get(name) or {} for name in ("primary", "secondary")]
            full = [window for window in windows if window.get("used_percent", 0) >= 100]
            return [
                {"kind": "limit", "resetsAt": window["resets_at"]} for window in full if window["resets_at"]
            ]
        case "task_complete":
            return [*([_error(event["error"]["message"])] if event.get("error") else []), {"kind": "end"}]
        case "turn_aborted":
            return [{"kind": "error", "text": "it was interrupted"}, {"kind": "end", "aborted": True}]
    return []


class Codex(Agent):
    name = "codex"
    title = "Codex"
    tested_version = "0.177.4"
    id_variable = "CODEX_SESSION_ID"
    rules_go = "it to a file in ~/.codex/rules, or to ~/.codex/config.toml"
    bounds = rb'"task_started"|"task_complete"|"turn_aborted"'
    leftovers = (
        *("CODEX_SANDBOX", "CODEX_SANDBOX_NETWORK_DISABLED", "CODEX_PERMISSION_PROFILE"),
        *("CODEX_TOOL_CALL_ID", "CODEX_CI"),
    )
    only_in_transcript = ("usage", "limit")  # The output's usage counts all of the thread's turns.
    recorded_options = MappingProxyType({**_SANDBOX_OPTIONS, "-m": "1", "--model": "1"})

    def transcript(self, conversation: Conversation) -> str | None:
        """The thread's newest file. Editing an earlier message starts another, in the folder of that day."""
        known = conversation.options.get("transcript")
        found = [known] if known and os.path.exists(known) else []
        days = glob.glob(glob.escape(config_folder(conversation.env)) + "/sessions/*/*/*")
        for day in sorted(days, reverse=True):
            last = any(
                os.path.dirname(path) > day for path in found
            )  # One more, as the zone may have changed.
            with suppress(OSError):
                names = (name for name in os.listdir(day) if f"-{conversation.id}" in name)
                pattern = rf"rollout-.*-{conversation.id}(_[\w-]+)?\.jsonl"
                found += [os.path.join(day, name) for name in names if re.fullmatch(pattern, name)]
            if last:
                break
        return max(found, key=_rollout_id, default=None)

    def read_transcript(self, record: Json) -> list[Json]:
        if record["type"] == "token_usage_record":
            usage = record["payload"]["usage"]
            tokens = {"inputTokens": usage["input_tokens"], "outputTokens": usage["output_tokens"]}
            return [{"kind": "usage", **tokens, "cachedTokens": usage.get("cached_input_tokens")}]
        return _event(record["payload"]) if record["type"] == "event_msg" else []

    def read_output(self, record: Json) -> list[Json]:
        match record["type"]:
            case "thread.started":
                return [{"kind": "conversation", "id": record["thread_id"]}]
            case "item.completed":
                return _item(record["item"])
            case "turn.failed":
                return [_error(record["error"]["message"])]
        return []

    def read_stderr(self, text: str) -> list[Json]:
        return [_error(found) for found in re.findall(r"(?m)^Error: (.*)", text)[-1:]]

    def _lock(self, conversation: Conversation) -> str:
        return os.path.join(config_folder(conversation.env), "thread-writer-locks", f"{conversation.id}.lock")

    def presence(self, conversation: Conversation) -> Presence | None:
        with suppress(OSError), open(self._lock(conversation), "rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                # A turn that was killed has no end either, but it began before this lock was made.
                _, bound = self.last_bound(conversation) or (0, {})
                return Presence(bound.get("at", 0) >= int(os.fstat(lock.fileno()).st_mtime))
        return None

    async def route(self, conversation: Conversation, prompt: str) -> Route:
        if (route := await super().route(conversation, prompt)) != "terminal":
            return route
        return await anyio.to_thread.run_sync(self._route_when_idle, conversation, prompt)

    def _route_when_idle(self, conversation: Conversation, prompt: str) -> Route:
        running = processes.named(self.name)
        holder = next(
            (each for each in running if processes.has_open(each.pid, self._lock(conversation))), None
        )
        if holder and {"exec", "e"} & set(holder.argv):
            return "wait"
        if holder and "--managed-daemon" in holder.argv:
            # The terminals' shared server keeps a thread for a minute after its terminal has closed, with nobody
            # to approve anything. And after Esc it holds back its queue until the next turn.
            home = config_folder(conversation.env)
            attended = any(
                each.has_terminal
                and config_folder(processes.environment(each.pid) or conversation.env) == home
                for each in running
                if _NOT_A_TERMINAL.isdisjoint(each.argv)
            )
            bound = self.last_bound(conversation)
            if not attended or not _fits_an_argument(prompt) or (bound and bound[1].get("aborted")):
                return "server"
        return "terminal"

    async def hand_over(self, conversation: Conversation, prompt: str, run: RunCommand) -> None:
        if not _fits_an_argument(prompt):
            raise Undelivered(
                "a Codex that is open without its server takes no message this long, or with a NUL"
            )
        await run(["queue", f"--thread={conversation.id}", f"--message={prompt}"])

    def headless(self, conversation: Conversation, route: Route) -> list[str]:
        # The server has the thread loaded, with its settings.
        given = ["--remote", "unix://"] if route == "server" else [_WAIT_FOR_MCP, *conversation.arguments]
        resume = ["resume", conversation.id] if conversation.id else []
        anywhere = [] if "--skip-git-repo-check" in given else ["--skip-git-repo-check"]
        return ["exec", "--json", *anywhere, *given, *resume, "-"]

    def granted_by_process(self, process: Process, env: Env) -> Json:
        return {"flags": self._flags(process, codex_config.without_secrets)}

    def whole_flags(self, process: Process) -> list[str]:
        return self._flags(process, dict)

    def _flags(self, process: Process, choose: Callable[[Json], Json]) -> list[str]:
        options = processes.options(process.argv, _GRANTS | _EXEC_GRANTS)
        overrides = codex_config.overrides_in(process.argv)
        overrides = {key: overrides[key] for key in overrides if key not in codex_sandbox.RECORDED_KEYS}
        return [*(word for option in options for word in option), *codex_config.as_options(choose(overrides))]

    def _recorded(self, conversation: Conversation) -> Json | None:
        path = self.transcript(conversation) if conversation.id else None
        lines = transcript.backwards(path, codex_sandbox.SETTINGS_RECORDS)
        records = (found for _, line in lines for found in steps_of(line, codex_sandbox.settings_in))
        if (last := next(records, None)) and "model_provider_id" not in last:  # A `turn_context` has none.
            return last | {"model_provider_id": next(records, {}).get("model_provider_id")}
        return last

    def granted_in_transcript(self, conversation: Conversation) -> Json:
        if settings := self._recorded(conversation):
            return {"settings": codex_sandbox.resume_options(settings), "cwd": settings.get("cwd")}
        return {"settings": conversation.options.get("settings") or ["--sandbox=read-only"]}

    def is_narrowed(self, settings: list[str], earlier: list[str]) -> bool:
        return codex_sandbox.breadth(settings) < codex_sandbox.breadth(earlier)

    def sandbox_rules(self, conversation: Conversation) -> SandboxRules | None:
        env = conversation.env
        try:
            config = _config(env, conversation.arguments, conversation.cwd)
            if settings := self._recorded(conversation):
                rules = codex_sandbox.recorded_rules(settings, env)
            else:
                options = processes.options(["codex", *conversation.arguments], _SANDBOX_OPTIONS)
                rules = codex_sandbox.configured_rules(config, options, conversation.cwd, env)
            # Behind its proxy a command reaches only some hosts, which a Sandbox cannot say.
            proxied = config.get("features", {}).get("network_proxy") or (settings or {}).get("network")
        except TypeError, AttributeError, ValueError:  # Codex will refuse such a config too.
            return SandboxRules()
        return rules and rules._replace(
            read_only=[*rules.read_only, config_folder(env)], network=rules.network and not proxied
        )

    def give_commands(self, conversation: Conversation, variables: Env, file: str) -> Call:
        policy = _config(conversation.env, conversation.arguments, conversation.cwd).get(_POLICY, {})
        wanted = {name: value for name, value in variables.items() if name not in policy.get("set", ())}
        return Call(
            [override(f"{_POLICY}.set.{name}", wanted[name]) for name in wanted], conversation.cwd, {}
        )

    def withholds_from_servers(self, conversation: Conversation) -> bool:
        """A person who has set a policy does not want commands to get everything."""
        cwd = Path(conversation.cwd)
        files = [
            *Path(config_folder(conversation.env)).glob("*config.toml"),
            *Path("/etc/codex").glob("*.toml"),
            *(folder / ".codex/config.toml" for folder in (cwd, *cwd.parents)),
        ]
        for file in files:
            with suppress(OSError):
                if _POLICY.encode() in file.read_bytes():
                    return False
        return not any(_POLICY in word for word in conversation.arguments)

    def login_variables(self, env: Env, arguments: Sequence[str] = ()) -> Iterable[str]:
        config = _config(env, arguments)
        provider = config.get("model_providers", {}).get(config.get("model_provider"), {})
        return [provider["env_key"]] if "env_key" in provider else ["CODEX_API_KEY"]

    def ask(self, conversation: Conversation, question: Question) -> Call:
        schema, instructions = (
            os.path.join(question.folder, name) for name in ("schema.json", "instructions.md")
        )
        replace_file(schema, orjson.dumps(question.schema))
        replace_file(instructions, question.instructions.encode())
        given = ["codex", *conversation.arguments]
        options = processes.options(
            given, {**_GRANTS, "--ignore-user-config": "0", "--model": "1", "-m": "1"}
        )
        # The words stay as they are, so that the secret ones are known for that.
        options += [
            [f"--config={value}"]
            for _, *values in processes.options(given, {"-c": "1", "--config": "1"})
            for value in values
            if _CONNECTION.fullmatch(re.split(r"[.= ]", value)[0])
        ]
        kept = [word for option in options for word in option]
        servers = _config(conversation.env, kept).get("mcp_servers", ())
        argv = [
            *(
                "exec",
                "--ephemeral",
                "--skip-git-repo-check",
                "--sandbox=read-only",
                f"--output-schema={schema}",
            ),
            *kept,
            override("model_instructions_file", instructions),
            override("web_search", "disabled"),
            # Unlike --disable, these pass in a version that lacks the feature.
            *(override(f"features.{feature}", False) for feature in _TOOLS_OFF),
            *(override(f"mcp_servers.{server}.enabled", False) for server in sorted(servers)),
            "-",
        ]
        return Call(argv, question.folder, conversation.env)  # A project's own config could add servers.
