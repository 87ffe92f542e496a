"""Codex's `-c key=value` overrides: reading them, writing them, and telling which may be stored."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from monitord.agents import processes
from monitord.sessions.model import Json

OPTIONS = {"-c": "1", "--config": "1", "--enable": "1", "--disable": "1", "--search": "0"}

# Patterns for a value's dotted key. Text may be a secret unless its key is known to hold none.
_NEVER_STORED = re.compile(r"(^|\.)(env|set|headers|http_headers|query_params|auth)\.")
_PLAIN_TEXT = re.compile(
    r"^(permissions|projects|features|tools|shell_environment_policy|history|tui)\.|\.env_http_headers\."
    r"|^(model|review|plan_mode|oss|forced|cli_auth)_[^.]*$|^(web_search|personality|service_tier)$"
    r"|\.(name|wire_api|env_key|command|cwd|env_vars|\w+_env_var|\w+_tools|\w*approval_mode)$"
)
# An address with no user, no query, and nothing in its path that is long enough to be a key.
_PLAIN_URL = re.compile(r"https?://[\w.:\[\]-]+(/[\w.-]{0,15})*")


def overrides_in(argv: Sequence[str]) -> Json:
    """The table that the options in `argv` lay over config.toml."""
    import tomllib

    table: Json = {}
    for name, *values in processes.options(argv, OPTIONS):
        text = "".join(values)
        if name == "--search":
            text = "web_search=live"
        elif name in ("--enable", "--disable"):
            text = f"features.{text}={json.dumps(name == '--enable')}"
        key, equals, text = (part.strip() for part in text.partition("="))
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except ValueError:
            value = text.strip("\"'")
        for part in reversed(key.split(".")):
            value = {part: value}
        table = merged(table, value) if equals else table
    return table


def merged(lower: Json, upper: Json) -> Json:
    both = (key for key in upper if isinstance(upper[key], dict) and isinstance(lower.get(key), dict))
    return lower | upper | {key: merged(lower[key], upper[key]) for key in both}


def override(key: str, value: object) -> str:
    return f"--config={key}={_toml(value)}"


def as_options(table: Json, prefix: str = "") -> Iterator[str]:
    for key, value in table.items():
        # Codex splits a key at every dot, so other keys than plain words stay inside an inline table.
        if isinstance(value, dict) and value and all(re.fullmatch(r"[\w-]+", inner) for inner in value):
            yield from as_options(value, f"{prefix}{key}.")
        else:
            yield override(prefix + key, value)


def _toml(value: object) -> str:
    """JSON's strings, numbers and booleans are TOML as well."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{_toml(key)}={_toml(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")


def without_secrets(table: Json) -> Json:
    kept = _storable(table, "")
    for name, server in list(kept.get("mcp_servers", {}).items()):
        # A server that lacks an argument could do more than it was meant to, and one with no address is an error.
        if isinstance(server, dict) and (lost := table["mcp_servers"][name]) != server:
            server |= {"enabled": False} | ({"url": "http://localhost"} if "url" in lost else {})
    return kept


def _storable(table: Json, prefix: str) -> Json:
    kept: Json = {}
    for key, value in table.items():
        if isinstance(value, dict):
            kept[key] = _storable(value, f"{prefix}{key}.")
        elif _is_plain(prefix + key, value):
            kept[key] = value
    return kept


def _is_plain(key: str, value: Any) -> bool:
    if _NEVER_STORED.search(key):
        return False
    if key.endswith("base_url"):
        return bool(_PLAIN_URL.fullmatch(str(value)))
    return isinstance(value, int | float) or bool(_PLAIN_TEXT.search(key))
