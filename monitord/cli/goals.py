"""`monitord sessions goal …`"""

from monitord.cli.command import SESSION, Command, arg, flag
from monitord.cli.render import fields, table, when
from monitord.text import one_line

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def sandbox_text(it: dict[str, Any]) -> str | None:
    """For anything that has `sandbox` and `noSandbox`."""
    if not (sandbox := it.get("sandbox")):
        return "none, by --no-sandbox" if it.get("noSandbox") else None
    return f"writes in {', '.join(sandbox['writable']) or 'no folder'}; {'' if sandbox['network'] else 'no '}network"


def _show(goal: dict[str, Any] | None) -> str:
    if not goal:
        return "No goal."
    evaluator = goal["evaluator"] and f"the Python evaluator {goal['evaluator']}"
    return fields(
        {
            "goal": goal["condition"],
            "session": goal["sessionId"],
            "check": goal["check"],
            "sandbox": sandbox_text(goal),
            "judged by": None if goal["check"] else evaluator or "a model",
            "evaluated": f"{goal['turnsEvaluated']} of at most {goal['maxTurns']} times",
            "expires": when(goal["expiresAt"]),
            "last verdict": goal["lastVerdict"],
            "last reason": goal["lastReason"],
            "no verdict": goal["error"],
            "next": goal["next"] + (f" at {when(goal['nextAt'])}" if goal["nextAt"] else ""),
            "replaces": goal.get("replaced"),
        }
    )


def _cleared(goal: dict[str, Any] | None) -> str:
    return f"Cleared the goal: {one_line(goal['condition'])}" if goal else "There was no goal."


def _verdicts(verdicts: list[dict[str, Any]]) -> str:
    rows = ((when(it["at"]), it["verdict"], it["messageId"], it["reason"]) for it in verdicts)
    return table(("AT", "VERDICT", "AFTER", "REASON"), rows, "No verdicts.")


COMMANDS = [
    Command(
        "sessions goal set",
        "keep a session working until a condition holds; replaces any goal that it has",
        "monitord sessions goal set self --condition 'CI passes on PR 123' --check 'monitord pr-checks 123'",
        [
            SESSION,
            arg("--condition", "what must hold", "TEXT", required=True),
            arg("--check", "decides by exit status: 0 met, 8 or 75 pending (default: a model judges)", "CMD"),
            arg("--evaluator", "a Python callable that decides, by its name in open_host", "NAME"),
            arg("--max-turns", "give up after this many evaluations (default: 20)", "N", type=int),
            arg("--expires-at", "give up at this time (default: in 7 days)", "TIME"),
            arg("--cwd", "the directory that the check runs in (default: this one)", "DIR"),
            flag("--no-sandbox", "run the check or the judge command outside the agent's sandbox"),
        ],
        show=_show,
    ),
    Command(
        "sessions goal show",
        "show a session's goal, its last verdict and what happens next",
        "monitord sessions goal show self",
        [SESSION],
        show=_show,
    ),
    Command(
        "sessions goal clear",
        "end a session's goal; a turn that it has queued stays",
        "monitord sessions goal clear self",
        [SESSION],
        show=_cleared,
    ),
    Command(
        "sessions goal verdicts",
        "list the verdicts on a session's goals; --json adds the evidence",
        "monitord sessions goal verdicts self --limit 5",
        [SESSION, arg("--limit", "how many of the latest (default: 20)", "N", type=int)],
        show=_verdicts,
    ),
]
