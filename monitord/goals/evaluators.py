"""The four ways to a verdict: a check, a Python callable, the `judge` command, and the session's own agent."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol, runtime_checkable

import msgspec

from monitord.clock import span
from monitord.goals import verdicts, wording
from monitord.goals.model import Goal
from monitord.goals.rules import Broken, Verdict
from monitord.process.launch import Command
from monitord.sessions.confinement import Confinement
from monitord.sessions.core import Core
from monitord.sessions.job import Ending
from monitord.sessions.model import Json, Session
from monitord.sessions.runners import call_users
from monitord.text import one_line

Run = Callable[[Command], Awaitable[Ending]]

_ANSWER = 256 << 10  # How much of the end of a judge's output is kept.


@runtime_checkable
class Judge(Protocol):
    """A runner that has this method judges its sessions' goals, unless `judge` is set in config.toml."""

    async def judge(
        self,
        session: Session,
        run: Run,
        *,
        env: dict[str, str],
        instructions: str,
        question: str,
        schema: Json,
    ) -> str:
        """Put `question` to the session's model, once and without tools, and return the text of its answer.

        Await `run` exactly once. It applies the timeout, and after a restart it joins the call that was under
        way. Raise RuntimeError, with the cause, if the model could not be asked.
        """


def can_judge(core: Core, session: Session) -> bool:
    return bool(core.config.current.judge) or isinstance(core.runners.get(session.runner), Judge)


def confinement(core: Core, goal: Goal) -> Confinement | None:
    """That of the goal's shell command, if it has one. A judge runs in the project too, but has to reach a model."""
    if goal.evaluator or not (script := _script(core, goal)):
        return None
    session = core.sessions.get(goal.session_id)
    return Confinement(core, session, script, no_sandbox=goal.no_sandbox, needs_network=not goal.check)


def _script(core: Core, goal: Goal) -> str:
    return "" if goal.evaluator else goal.check or core.config.current.judge or ""


def hold_reason(core: Core, goal: Goal) -> str | None:
    """Why the goal cannot be evaluated until a person acts. A command that has started is past holding."""
    job = core.jobs.known.get(goal.id)
    started = job and not job.may_launch()
    return core.holds.reason(goal.session_id, "" if started else _script(core, goal), goal.id, goal.cwd)


async def evaluate(core: Core, goal: Goal) -> tuple[Verdict | Broken, Json]:
    """The result and its evidence. The job that this may leave has the goal's id as its key."""
    await _await_release(core, goal)
    if goal.check:
        ending = await _run(core, goal, partial(_command, core, goal, goal.cwd), tail=verdicts.MAX_REASON)
        shown = {
            "check": goal.check,
            "exitCode": ending.status,
            "stdout": ending.stdout,
            "stderr": ending.stderr,
        }
        return verdicts.of_check(ending), shown
    assert goal.evidence
    if goal.evaluator:
        return await _call(core, goal.evaluator, goal.evidence), goal.evidence
    return await _judge(core, goal, goal.evidence), goal.evidence


async def _await_release(core: Core, goal: Goal) -> None:
    while hold_reason(core, goal):
        await core.next_change(goal.session_id)


def _env(core: Core, goal: Goal) -> dict[str, str]:
    return {**core.environments.for_command(goal.session_id, goal.id), "MONITORD_GOAL_ID": goal.id}


def _command(core: Core, goal: Goal, cwd: str, stdin: bytes = b"") -> Command:
    command = Command(_script(core, goal), cwd, _env(core, goal), stdin)
    return confined.apply(command) if (confined := confinement(core, goal)) else command


async def _run(
    core: Core, goal: Goal, command: Command | Callable[[], Command], *, tail: int = _ANSWER
) -> Ending:
    while True:
        ending = await core.jobs.run(goal.id, command, timeout=verdicts.TIMEOUT, tail=tail)
        if not (ending.unseen or ending.output_cut):
            return ending
        core.jobs.finish(goal.id)  # A reboot took it or its answer, which says nothing against the evaluator.
        await _await_release(core, goal)


async def _call(core: Core, name: str, evidence: Json) -> Verdict | Broken:
    if not (function := core.evaluators.get(name)):
        return Broken(f"this daemon has no evaluator {name!r}")
    with core.timer.move_on_after(verdicts.TIMEOUT):
        try:
            # It gets a copy, so that what is recorded is what it was given.
            return verdicts.of_value(await call_users(function, msgspec.to_builtins(evidence)))
        except Exception as error:
            return Broken(one_line(f"it raised {error!a}", 400))
    return Broken(f"it gave no answer in {span(verdicts.TIMEOUT)}")


async def _judge(core: Core, goal: Goal, evidence: Json) -> Verdict | Broken:
    session = core.sessions.get(goal.session_id)
    runner = core.runners.get(session.runner)
    if core.config.current.judge:
        stdin = msgspec.json.encode(evidence) + b"\n"
        ending = await _run(core, goal, partial(_command, core, goal, session.cwd, stdin))
        return (
            verdicts.failure(ending) if ending.reason or ending.status else verdicts.of_judge(ending.stdout)
        )
    if not isinstance(runner, Judge):
        return Broken("config.toml no longer sets `judge`")
    try:
        answer = await runner.judge(
            session,
            partial(_run, core, goal),
            env=_env(core, goal),
            instructions=wording.INSTRUCTIONS,
            question=wording.question(evidence),
            schema=wording.SCHEMA,
        )
    except RuntimeError as error:
        return Broken(one_line(str(error), 400))
    return verdicts.of_judge(answer)
