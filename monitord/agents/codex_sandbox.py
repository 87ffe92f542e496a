"""A Codex thread's rights: as its rollout records them, as options for a resume, and as sandbox rules."""

import os
from collections.abc import Iterator
from contextlib import suppress

from monitord.agents.agent import Env
from monitord.agents.codex_config import override
from monitord.agents.sandboxes import SandboxRules
from monitord.sessions.model import Json

# A `turn_context` starts each turn. A `thread_settings_applied` also follows each change between turns.
SETTINGS_RECORDS = rb'"type":"(?:turn_context|thread_settings_applied)"'
# The config keys that those records overrule, since a person can change them in the session.
RECORDED_KEYS = frozenset(
    """model model_reasoning_effort approval_policy approvals_reviewer
    sandbox_mode sandbox_workspace_write default_permissions""".split()  # noqa: SIM905
)
FULL_ACCESS, WORKSPACE, READ_ONLY = "danger-full-access", "workspace-write", "read-only"

_PROTECTED = (
    ".git",
    ".codex",
    ".agents",
    ".aws",
)  # In each writable folder, whether the record says so or not.
_SYSTEM = ("/bin", "/sbin", "/usr", "/etc", "/lib", "/lib64", "/nix", "/dev", "/proc", "/System", "/Library")


def settings_in(record: Json) -> list[Json]:
    payload = record["payload"]
    if record["type"] == "turn_context":
        return [{**payload, "reasoning_effort": payload.get("effort")}]
    return [payload["thread_settings"]] if payload["type"] == "thread_settings_applied" else []


def _entries(settings: Json) -> Iterator[tuple[str, str]]:
    """Each path with its access. A special path is a colon and its name."""
    files = settings["permission_profile"]["file_system"]
    for entry in files["entries"] if files["type"] == "restricted" else ():
        path = entry["path"]
        special = path.get("value") or {}
        name = path.get("path") or path.get("pattern") or f":{special['kind']}"
        if name == ":project_roots":
            name = os.path.normpath(os.path.join(settings["cwd"], special.get("subpath") or ""))
        yield name, entry["access"]
    if files["type"] == "unrestricted":
        yield ":root", "write"


def _is_unconfined(settings: Json) -> bool:
    return (settings.get("permission_profile") or {}).get("type") == "disabled"


def _has_network(settings: Json) -> bool:
    return bool(settings["permission_profile"]["network"] == "enabled")


def resume_options(settings: Json) -> list[str]:
    """A resume takes from config.toml what it is not told, and that may be wider than what the thread had."""
    values = {
        "model_provider": settings.get("model_provider_id"),
        "model_reasoning_effort": settings.get("reasoning_effort"),
        "approval_policy": settings.get("approval_policy"),
        "approvals_reviewer": settings.get("approvals_reviewer"),
    }
    return [
        *([f"--model={settings['model']}"] if settings.get("model") else []),
        *_sandbox_options(settings),
        *(override(key, value) for key, value in values.items() if value),
    ]


def _sandbox_options(settings: Json) -> list[str]:
    if _is_unconfined(settings):
        return [f"--sandbox={FULL_ACCESS}"]
    # A record in a newer shape must not fall back on an older record, which may be wider.
    with suppress(LookupError, TypeError, AttributeError):
        if not (profile := (settings.get("active_permission_profile") or {}).get("id", ":")).startswith(":"):
            return [override("default_permissions", profile)]
        writable = [path for path, access in _entries(settings) if access == "write"]
        if settings["cwd"] in writable:
            limits = {
                "writable_roots": [path for path in writable if path[0] == "/" and path != settings["cwd"]],
                "network_access": _has_network(settings),
                "exclude_tmpdir_env_var": ":tmpdir" not in writable,
                "exclude_slash_tmp": ":slash_tmp" not in writable,
            }
            options = (override(f"sandbox_workspace_write.{key}", value) for key, value in limits.items())
            return [f"--sandbox={WORKSPACE}", *options]
    return [f"--sandbox={READ_ONLY}"]


def breadth(options: list[str]) -> int:
    """Orders the results of `resume_options` by how much they allow."""
    return 2 if f"--sandbox={FULL_ACCESS}" in options else int(f"--sandbox={READ_ONLY}" not in options)


def recorded_rules(settings: Json, env: Env) -> SandboxRules | None:
    if _is_unconfined(settings):
        return None
    with suppress(LookupError, TypeError, AttributeError):
        return _rules(list(_entries(settings)), env, _has_network(settings))
    return SandboxRules()


def configured_rules(config: Json, options: list[list[str]], cwd: str, env: Env) -> SandboxRules | None:
    """For a thread that is yet to start. A profile of the person's own counts as read-only until it has."""
    mode = config.get("sandbox_mode") or (WORKSPACE if config["trusted"] else READ_ONLY)
    if profile := config.get("default_permissions"):
        mode = {":workspace": WORKSPACE, f":{FULL_ACCESS}": FULL_ACCESS}.get(profile, READ_ONLY)
    added = []
    for name, *values in options:
        if name == "--add-dir":
            added += values
        else:
            mode = values[0] if values else WORKSPACE if name == "--approve-for-me" else FULL_ACCESS
    if mode == FULL_ACCESS:
        return None
    if mode != WORKSPACE:
        return SandboxRules()
    limits = {} if profile else config.get("sandbox_workspace_write", {})
    writable = [os.path.join(cwd, path) for path in (".", *added, *limits.get("writable_roots", ()))]
    writable += [] if limits.get("exclude_slash_tmp") else [":slash_tmp"]
    writable += [] if limits.get("exclude_tmpdir_env_var") else [":tmpdir"]
    entries = [(":root", "read"), *((path, "write") for path in writable)]
    return _rules(entries, env, limits.get("network_access") is True)


def _rules(entries: list[tuple[str, str]], env: Env, network: bool) -> SandboxRules:
    special = {
        ":root": ["/"],
        ":slash_tmp": ["/tmp"],
        ":tmpdir": [env.get("TMPDIR", "")],
        ":minimal": _SYSTEM,
    }

    def having(*accesses: str) -> list[str]:
        paths = (path for name, it in entries if it in accesses for path in special.get(name, [name]))
        return [os.path.normpath(path) for path in paths if os.path.isabs(path)]

    writable, readable = having("write"), having("read")
    protected = [os.path.join(root, name) for root in writable for name in _PROTECTED]
    return SandboxRules(
        writable=writable,
        read_only=[path for path in (*readable, *protected) if path not in writable and path != "/"],
        unreadable=[*having("deny", "none"), *([] if "/" in (*readable, *writable) else ["/"])],
        readable=readable,
        network=network,
    )
