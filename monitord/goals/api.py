"""The socket methods and MCP tools for goals."""

from typing import Annotated

import orjson
from msgspec import Meta

from monitord.clock import iso_or_none
from monitord.goals import evaluators
from monitord.goals.model import Goal
from monitord.goals.part import Goals
from monitord.sessions import outlook
from monitord.sessions.caller import Caller
from monitord.sessions.confinement import NoSandbox
from monitord.sessions.model import Json
from monitord.sessions.operations import ForSession, ToolParams, operation, tool

Count = Annotated[int, Meta(ge=1, le=10**6)]
_SELF = ForSession(session="self")


class Set(ForSession, frozen=True):
    condition: str
    check: str | None = None
    evaluator: str | None = None
    max_turns: Count | None = None
    expires_at: str | None = None
    cwd: str | None = None
    no_sandbox: bool = False


class Verdicts(ForSession, frozen=True):
    limit: Annotated[int, Meta(ge=1, le=200)] = 20


class SetTool(ToolParams, frozen=True):
    condition: Annotated[str, Meta(description="What must hold, in words that can be verified.")]
    check: Annotated[
        str | None,
        Meta(
            description="A shell command that decides: exit 0 is met, 8 or 75 is pending, others are unmet."
        ),
    ] = None
    max_turns: Annotated[
        Count | None, Meta(description="Give up after this many evaluations. Default 20.")
    ] = None
    expires_at: Annotated[
        str | None, Meta(description="Give up at this ISO 8601 time. Default: in 7 days.")
    ] = None
    no_sandbox: NoSandbox = False


class GoalApi:
    def __init__(self, goals: Goals) -> None:
        self._goals, self._core = goals, goals.core

    def _shown(self, goal: Goal) -> Json:
        step, at = self._goals.next_step(goal)
        confinement = evaluators.confinement(self._core, goal)
        sandbox = confinement and confinement.to_json()
        return {**goal.shown(self._core.awake), "sandbox": sandbox, "next": step, "nextAt": iso_or_none(at)}

    @operation("sessions.goal.set")
    def set(self, params: Set, caller: Caller) -> Json:
        core = self._core
        session = core.sessions.controlled(params.session, caller)
        own = core.sessions.of_caller(caller)
        old = self._goals.find(session.id)
        goal = self._goals.set(
            session,
            params.condition,
            check=params.check,
            evaluator=params.evaluator,
            max_turns=params.max_turns,
            expires_at=None
            if params.expires_at is None
            else caller.instant(params.expires_at, "--expires-at"),
            cwd=caller.directory(params.cwd, session.cwd) if params.check else None,
            # A session's own environment is refreshed when it calls again, which a copy would miss.
            env=None if own and own.id == session.id else caller.env,
            no_sandbox=params.no_sandbox,
        )
        warnings = outlook.warnings(core, session, caller)
        if confinement := evaluators.confinement(core, goal):
            warnings += confinement.warnings()
        return {**self._shown(goal), "replaced": old and old.condition, "warnings": warnings}

    @operation("sessions.goal.show")
    def show(self, params: ForSession, caller: Caller) -> Json | None:
        goal = self._goals.find(self._core.sessions.named(params.session, caller).id)
        return self._shown(goal) if goal else None

    @operation("sessions.goal.clear")
    def clear(self, params: ForSession, caller: Caller) -> Json | None:
        """Returns the goal that was cleared. It may just have been met, so having none is no error."""
        goal = self._goals.clear(self._core.sessions.controlled(params.session, caller).id)
        return goal.shown(self._core.awake) if goal else None

    @operation("sessions.goal.verdicts")
    def verdicts(self, params: Verdicts, caller: Caller) -> list[orjson.Fragment]:
        session = self._core.sessions.named(params.session, caller)
        query = "SELECT shown FROM verdicts WHERE session_id = ? ORDER BY seq DESC LIMIT ?"
        return [
            orjson.Fragment(row[0])
            for row in reversed(self._core.ledger.all(query, session.id, params.limit))
        ]

    @tool("set_goal", runs_commands=True)
    def set_tool(self, params: SetTool, caller: Caller) -> Json:
        """Keep this session working until a condition holds. Replaces any goal that it has.

        After each turn the goal is evaluated, and while it is unmet you get another turn with the reason.
        Give `check` whenever a command can decide, because waiting on a pending check costs no turn. To stay
        with a pull request until CI passes, use the check `monitord pr-checks NUMBER`. A check runs in your sandbox.
        Without one, a model judges from your last reply and tool results. End your turn once you only have to wait.
        """
        request = Set(
            session="self",
            condition=params.condition,
            check=params.check,
            max_turns=params.max_turns,
            expires_at=params.expires_at,
            no_sandbox=params.no_sandbox,
        )
        return self.set(request, caller)

    @tool("show_goal", read_only=True)
    def show_tool(self, params: ToolParams, caller: Caller) -> Json:
        """Show this session's goal, its last verdict and what happens next."""
        return {"goal": self.show(_SELF, caller)}

    @tool("clear_goal")
    def clear_tool(self, params: ToolParams, caller: Caller) -> Json:
        """Give up this session's goal. A goal that is met clears itself."""
        return {"cleared": self.clear(_SELF, caller)}
