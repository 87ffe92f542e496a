"""What happens in a turn, in terms common to all agents, and how that adds up to an outcome.

Each agent turns its own records into *steps*: JSON objects with a `kind`.

| Kind | Fields | Meaning |
|---|---|---|
| `begin`, `end` | | The bounds of a turn. |
| `conversation` | `id` | The agent's own id for the session. |
| `prompt`, `text` | `text` | What the agent was told, and what it said. |
| `tool` | `name`, `input`, `rule` | A call. The rule is what would allow it unasked. |
| `result` | `text`, `isError` | What a call returned. |
| `denied` | `rule`, or the `id` of a call | A permission was refused. |
| `usage` | the keys of `USAGE`, and `key` | Tokens and cost. It replaces a step just before with its key. |
| `limit` | `resetsAt` | A rate limit was reached. |
| `error` | `text`, `passing` | The turn failed. A passing error may be gone at the next try. |
"""

import json
from collections.abc import Callable
from typing import cast

import orjson

from monitord.sessions.model import Json, Outcome
from monitord.text import clip, one_line

Reader = Callable[[Json], list[Json]]

USAGE = ("inputTokens", "cachedTokens", "outputTokens", "costUsd")
MAX_TEXT = 64 << 10
_MAX_RESULT = 4 << 10
_RESULTS_KEPT = 8
_RULES_KEPT = 32


def steps_of(line: str | bytes, read: Reader) -> list[Json]:
    """The steps in one line. Agents print other things too, and a newer one may change a record's shape."""
    try:
        found = read(_parse(line))
    except ValueError, LookupError, TypeError, AttributeError, RecursionError:
        return []
    return [step for step in found if isinstance(step.get("text", ""), str)]


def _parse(line: str | bytes) -> Json:
    try:
        return cast(Json, orjson.loads(line))
    except (
        ValueError
    ):  # JavaScript cuts strings through the middle of an emoji, and orjson refuses the halves.
        return cast(
            Json, orjson.loads(json.dumps(json.loads(line), ensure_ascii=False).encode(errors="replace"))
        )


def text_of(content: object) -> str:
    """The text in a string, or in a list of content blocks."""
    if isinstance(content, list):
        return "\n".join(block["text"] for block in content if isinstance(block.get("text"), str))
    return content if isinstance(content, str) else ""


def passing_status(status: int | None) -> bool:
    """Whether an HTTP status is about the login, the quota or the service, and not about the request."""
    return status not in (400, 404, 413, 422)


def _ends(text: str, limit: int) -> str:
    """Commands tend to put their verdict last, so a long result loses its middle."""
    return text if len(text) <= limit else f"{text[: limit // 2]}\n…\n{text[-limit // 2 :]}"


def fold(state: Json, step: Json) -> Json | None:
    """Add a step to a turn's state. Returns the fields of its `turn.output` event, if it has one."""
    match kind := step["kind"]:
        case "conversation":
            state["conversation"] = step["id"]
        case "text" if step["text"].strip():
            text = clip(step["text"], MAX_TEXT)
            state.update(reply=text, acted=True, answered=True, error=None)
            return {"kind": kind, "text": text}
        case "tool":
            given = clip(orjson.dumps(step["input"]).decode(), _MAX_RESULT)
            calls = [
                *state.get("calls", []),
                [step.get("id"), step["name"], clip(given, 300), step.get("rule")],
            ]
            state.update(acted=True, answered=False, error=None, calls=calls[-_RULES_KEPT:])
            return {"kind": kind, "name": step["name"], "text": given}
        case "result":
            text = _ends(step["text"], _MAX_RESULT)
            call = "".join(f"{name} {given}\n" for _, name, given, _ in _calls(state, step))
            state["results"] = [*state.get("results", []), call + text][-_RESULTS_KEPT:]
            return {"kind": kind, "text": text, "isError": bool(step.get("isError"))}
        case "denied":
            rule = step.get("rule") or next((call[3] for call in _calls(state, step)), None)
            known = state.setdefault("denied", [])
            if rule and (rule := one_line(rule, 300)) not in known and len(known) < _RULES_KEPT:
                known.append(rule)
                return {"kind": kind, "text": rule}
        case "usage":
            last = state.get("lastUsage", {})
            repeated = last if step.get("key") and step["key"] == last.get("key") else {}
            totals = state.setdefault("usage", {})
            for name in USAGE:
                if step.get(name) is not None:
                    totals[name] = totals.get(name, 0) + step[name] - (repeated.get(name) or 0)
            state["lastUsage"] = step
        case "limit":
            state["resetsAt"] = max(step["resetsAt"], state.get("resetsAt", 0))
        case "error":
            state.update(error=one_line(step["text"], 500), passing=step.get("passing", False))
            return {"kind": kind, "text": state["error"]}
    return None


def _calls(state: Json, step: Json) -> list[list[str]]:
    return [call for call in state.get("calls", []) if call[0] == step.get("id")][-1:]


def outcome(state: Json, **details: object) -> Outcome:
    error, usage = state.get("error"), dict(state.get("usage", {}))
    status = "done" if not error else "retry" if state["passing"] and not state.get("acted") else "failed"
    cost = usage.pop("costUsd", None)
    return Outcome(
        status,
        state.get("reply", ""),
        error and error.rstrip("."),
        state.get("resetsAt") if status == "retry" else None,
        tuple(state.get("denied", ())),
        tuple(state.get("results", ())),
        {**details, "usage": usage or None, "costUsd": cost and round(cost, 6)},
    )
