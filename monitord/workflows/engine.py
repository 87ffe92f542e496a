"""Carries a run from step to step.

A step begins in one transaction with the message, goal or job that carries it out, and each of those is
durable. `advance` only compares the run with them. So it makes no difference whether a step ended a moment
ago, while no daemon ran, or while this module was disabled.
"""

from collections.abc import Mapping
from functools import partial

import anyio

from monitord.errors import MonitordError
from monitord.goals.part import Goals
from monitord.goals.rules import LIFETIME
from monitord.goals.verdicts import failure
from monitord.process.launch import Command
from monitord.sessions.confinement import Confinement
from monitord.sessions.core import Core
from monitord.sessions.job import Ending
from monitord.sessions.model import Session, new_id
from monitord.sessions.prompts import fence
from monitord.sessions.starts import Starts
from monitord.storage.errors import describe, is_transient
from monitord.workflows.definition import Step
from monitord.workflows.store import Run, State, StepRun, Store, Version

_OUTPUT_KEPT = 4 << 10  # Of each stream.
_OUTPUTS_QUOTED = 4


def _prompt(run: Run, step: Step) -> str:
    """The step's text, then what the session has not yet been told."""
    earlier = [number for number, done in enumerate(run.steps, 1) if done.kind == "prompt"]
    parts = [step.text, *([run.message] if run.message and not earlier else [])]
    news = [(n, done) for n, done in enumerate(run.steps, 1) if done.output and n > max(earlier, default=0)]
    for number, done in news[-_OUTPUTS_QUOTED:]:
        parts.append(f"The output of step {number} ended with:\n{fence(done.output or '')}")
    return "\n\n".join(parts)


class Engine:
    def __init__(self, core: Core, store: Store) -> None:
        self._core = core
        self._store = store
        self._starts = Starts(core)
        self._following: dict[str, anyio.CancelScope] = {}

    def begin(
        self,
        version: Version,
        session: Session,
        *,
        owns_session: bool,
        cwd: str,
        env: Mapping[str, str] | None = None,
        message: str | None = None,
        schedule: str | None = None,
        key: str | None = None,
        automatic: bool = False,
        no_sandbox: bool = False,
    ) -> Run:
        """Call in a transaction. `env` is that of its commands, if it is not the session's."""
        core, definition = self._core, version.definition
        run = Run(
            id=new_id("run"),
            workflow=definition.name,
            version=version.number,
            step_count=len(definition.steps),
            session_id=session.id,
            owns_session=owns_session,
            cwd=cwd,
            started_at=core.clock.now(),
            steps=[],
            message=message,
            schedule=schedule,
            no_sandbox=no_sandbox,
            braked=automatic and not definition.steps[0].prompt,  # A prompt's turn meets the brake itself.
        )
        self._store.insert(run, key)
        core.environments.remember(run.id, session.id, env)
        self._trace(run, "workflow/started")
        return run

    def stop(self) -> None:
        """Leave the commands running, for the next engine to pick up."""
        for scope in self._following.values():
            scope.cancel()

    def confinements(self, run: Run) -> list[Confinement]:
        """One for each command of its steps."""
        return [self._confinement(run, script) for script in self._store.get(run.ref).definition.scripts]

    def _confinement(self, run: Run, script: str) -> Confinement:
        session = self._core.sessions.get(run.session_id)
        return Confinement(self._core, session, script, no_sandbox=run.no_sandbox)

    def advance(self, run: Run) -> None:
        try:
            if not self._core.copies.holds(run.session_id):
                self._advance(run)
        except Exception as error:
            if is_transient(error):
                raise
            self._core.report(error)
            self._fail(self._store.get_run(run.id), describe(error))

    def _fail(self, run: Run, cause: str) -> None:
        """End a run whose work fails with an error that will not pass."""
        with self._core.ledger.transaction():
            self.end(run, "failed", f"monitord could not carry it on: {cause.rstrip('.')}")

    def _advance(self, run: Run) -> None:
        core = self._core
        session = core.sessions.get(run.session_id)
        with core.ledger.transaction():
            if run.current:
                self._look_at(run, run.current)
            elif len(run.steps) == run.step_count:
                self.end(run, "done")
            elif session.state == "open" and self._passes_brake(run, session):
                try:
                    self._begin_step(run, session)
                except MonitordError as error:
                    self.end(
                        run, "failed", f"step {len(run.steps) + 1} could not begin: {error.cause.rstrip('.')}"
                    )
            if run.state == "running" and session.state == "closed":
                self.end(run, "failed", "its session was closed")

    def _passes_brake(self, run: Run, session: Session) -> bool:
        core = self._core
        if run.braked and (lifts_at := self._starts.claim(session, f"workflow run {run.id}")):
            core.timer.set(run.id, lifts_at, partial(core.changed, session.id), awake=True)
            self._hold(run, "the brake is on")
            return False
        if run.braked:
            run.braked, run.held = False, None
            self._store.save(run)
        return True

    def _hold(self, run: Run, reason: str | None) -> None:
        if run.held != reason:
            run.held = reason
            with self._core.ledger.transaction():
                self._store.save(run)

    def _begin_step(self, run: Run, session: Session) -> None:
        core, now = self._core, self._core.clock.now()
        step, goals = self._store.get(run.ref).definition.steps[len(run.steps)], core.part(Goals)
        if step.prompt:
            data = {
                "note": f"This is step {len(run.steps) + 1} of {run.step_count} of the workflow {run.ref}."
            }
            handle = core.queue.add(session, "workflow", _prompt(run, step), source=run.id, data=data).id
        elif step.run:
            handle = new_id("step")
        elif goals.find(session.id):
            return  # A session has one goal. This one waits for the other's end rather than replace it.
        else:
            handle = goals.set(
                *(session, step.text),
                check=step.check,
                max_turns=step.max_turns,
                timeout=step.seconds or LIFETIME,
                cwd=run.cwd,
                no_sandbox=run.no_sandbox,
            ).id
            if step.check and not run.owns_session:
                core.environments.copy(run.id, handle, session.id)
        run.steps.append(StepRun(step.title, step.kind, now, handle))
        self._store.save(run)

    def _look_at(self, run: Run, step: StepRun) -> None:
        core = self._core
        if step.kind == "prompt":
            message = core.queue.find(step.handle)
            assert message
            if message.state == "done":
                self._end_step(run, step)
            elif message.state in ("failed", "removed"):
                self._end_step(run, step, message.error or "its message was removed")
        elif step.kind == "goal":
            if ending := core.part(Goals).ending_of(step.handle):
                reason, step.output = ending
                self._end_step(run, step, None if reason == "met" else f"its goal ended with {reason}")
        elif step.handle not in self._following:
            self._following[step.handle] = anyio.CancelScope()
            core.spawn(self._follow, run.id, step.handle, give_up=partial(self._give_up, run.id, step.handle))

    def _give_up(self, run_id: str, handle: str, cause: str) -> None:
        if run := self._at(run_id, handle):
            self._fail(run, cause)
        del self._following[handle]

    def _at(self, run_id: str, handle: str) -> Run | None:
        """The run, unless it has moved on from that step."""
        run = self._store.find_run(run_id)
        return run if run and run.current and run.current.handle == handle else None

    async def _follow(self, run_id: str, handle: str) -> None:
        core = self._core
        if not self._following[handle].cancel_called:
            with anyio.CancelScope() as self._following[handle]:
                if run := await self._await_release(run_id, handle):
                    ending = await self._run_command(run)
                    await core.persist(self._record, run_id, handle, ending)
        del self._following[handle]

    def _step(self, run: Run) -> Step:
        return self._store.get(run.ref).definition.steps[len(run.steps) - 1]

    async def _await_release(self, run_id: str, handle: str) -> Run | None:
        """The run, once nothing holds its command. None if it has ended meanwhile."""
        core = self._core
        while run := self._at(run_id, handle):
            script = "" if run.steps[-1].launched else self._step(run).text
            self._hold(run, core.holds.reason(run.session_id, script, run.id, run.cwd))
            if not run.held:
                return run
            await core.next_change(run.session_id)
        return None

    async def _run_command(self, run: Run) -> Ending:
        core, state, step = self._core, run.steps[-1], self._step(run)
        if state.launched and state.handle not in core.jobs.known:  # As after `daemon stop --kill`.
            return Ending(None, "stopped", "", "", {})

        def command() -> Command:
            env = core.environments.for_command(run.session_id, run.id)
            env |= {"MONITORD_WORKFLOW": run.ref, "MONITORD_RUN_ID": run.id}
            plain = Command(step.text, run.cwd, env, (run.message or "").encode())
            confined, state.launched = self._confinement(run, step.text).apply(plain), True
            with core.ledger.transaction():
                self._store.save(run)
            return confined

        assert step.seconds
        return await core.jobs.run(state.handle, command, timeout=step.seconds, tail=_OUTPUT_KEPT)

    def _record(self, run_id: str, handle: str, ending: Ending) -> None:
        if run := self._at(run_id, handle):
            step = run.steps[-1]
            step.exit_code, step.output = ending.status, ending.stdout + ending.stderr
            passed = ending.status == 0 and not ending.reason
            error = None if passed else failure(ending).reason
            if error and (note := self._confinement(run, self._step(run).text).note()):
                error = f"{error.rstrip('.')}. {note.rstrip('.')}"
            with self._core.ledger.transaction():
                self._core.jobs.finish(handle)
                self._end_step(run, step, error)

    def _end_step(self, run: Run, step: StepRun, error: str | None = None) -> None:
        step.state, step.ended_at = "failed" if error else "done", self._core.clock.now()
        self._trace(run, "workflow/step", step=len(run.steps), **run.shown()["steps"][-1])
        if error:
            self.end(run, "failed", f"step {len(run.steps)} ({step.title}) failed: {error}")
        else:
            self._store.save(run)

    def end(self, run: Run, state: State, error: str | None = None) -> None:
        """Call in a transaction. A turn that is under way goes on to its end."""
        core = self._core
        run.state, run.error, run.ended_at = state, error, core.clock.now()
        if step := run.current:
            step.state, step.ended_at = state, run.ended_at
            goals, message = core.part(Goals), core.queue.find(step.handle)
            core.jobs.finish(step.handle)
            if message and message.state == "queued":
                core.queue.remove(message, "workflow ended")
            if (goal := goals.find(run.session_id)) and goal.id == step.handle:
                goals.clear(run.session_id)
        self._store.save(run)
        self._trace(run, "workflow/ended", state=state, error=error)
        if state == "failed":
            text = f"Workflow {run.ref} stopped, because {error}. See `monitord workflow runs {run.id}`."
            core.notices.add(run.session_id, "workflow.failed", text, runId=run.id, workflow=run.ref)
        core.environments.forget(run.id)
        core.timer.cancel(run.id)
        if run.owns_session:
            core.sessions.close_when_idle(run.session_id)
        core.targets.finished(run.id)

    def _trace(self, run: Run, event: str, /, **payload: object) -> None:
        # The session may have closed while this module was disabled, and then its log has ended.
        log = None if self._core.sessions.get(run.session_id).closed_at else run.session_id
        self._core.logs.emit(
            log, "trace", kind=event, payload={"runId": run.id, "workflow": run.ref, **payload}
        )
