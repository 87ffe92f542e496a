"""Workflows in a daemon: the socket methods, the hooks, and the target that schedules start."""

from collections.abc import Iterable
from typing import Annotated

import anyio
import msgspec
from msgspec.structs import replace

from monitord.clock import iso
from monitord.errors import Invalid, Refused
from monitord.sessions import outlook
from monitord.sessions.caller import Caller
from monitord.sessions.confinement import NoSandbox
from monitord.sessions.core import Core
from monitord.sessions.model import Json, Message, Session, Wait
from monitord.sessions.operations import Named, Params, ToolParams, check_text, operation, tool
from monitord.sessions.part import Part
from monitord.sessions.session_api import wait_at_most
from monitord.sessions.store import RunnerParams, Setup
from monitord.sessions.targets import Firing, Started
from monitord.workflows import definition
from monitord.workflows.engine import Engine
from monitord.workflows.store import Run, Store, Version

_MOST_WAITING = 100  # Runs in one session.
_PAGE = 50


class Publish(Params, frozen=True):
    file: str


class Start(RunnerParams, frozen=True):
    name: str | None = None
    id: str | None = None
    session: str | None = None
    message: str | None = None
    key: str | None = None


class Runs(Named, frozen=True):
    limit: Annotated[int, msgspec.Meta(ge=1, le=100_000)] = 100


class ForRun(Params, frozen=True):
    id: str


class Await(ForRun, frozen=True):
    timeout: str | None = None


class StartHere(ToolParams, frozen=True):
    name: Annotated[str, msgspec.Meta(description="NAME for its latest version, or NAME@VERSION.")]
    message: Annotated[str, msgspec.Meta(description="Added to its first prompt.")] | None = None
    no_sandbox: NoSandbox = False


def _summary(version: Version) -> Json:
    return {
        "name": version.definition.name,
        "version": version.number,
        "description": version.definition.description,
        "stepCount": len(version.definition.steps),
        "publishedAt": iso(version.published_at),
        "file": version.file,
    }


def _runner_for(version: Version, params: RunnerParams) -> RunnerParams:
    """The file's runner options, with those that the caller gave in their place."""
    options = version.definition.runner_params
    given = {
        key: it for key in RunnerParams.__struct_fields__ if (it := getattr(params, key)) not in (None, ())
    }
    if given.keys() & {"agent", "exec", "runner"}:
        options = replace(options, agent=None, exec=None, runner=None)
        if params.agent != version.definition.agent:  # These two mean nothing to another runner.
            options = replace(options, model=None, agent_arg=())
    elif version.definition.takes_turns and not version.definition.has_runner:
        raise Refused(
            f"Workflow {version.ref} names no runner for its turns.",
            'Add agent = "…" or exec = "…" to its file, or give `workflow run` --agent, --exec or --session.',
        )
    return replace(options, **given)


class Workflows(Part):
    def __init__(self, core: Core, *, works: bool) -> None:
        super().__init__(core)
        self._works = works  # Without the `workers` surface, runs are kept but none moves.
        self._store = Store(core)
        self._engine = Engine(core, self._store)

    def start(self) -> None:
        target = WorkflowTarget(self.core, self._store, self._engine)
        self.core.targets.register("workflow", target, module="workflows")
        for (session_id,) in self.core.ledger.all(
            "SELECT session_id FROM workflow_runs WHERE state = 'running'"
        ):
            self.core.changed(session_id)

    def stop(self) -> None:
        self.core.targets.unregister("workflow")
        self._engine.stop()

    def changed(self, session_id: str) -> None:
        if self._works and not self.core.jobs.closing:
            for run in self._store.running_in(session_id, 1):
                self._engine.advance(run)

    def closing(self, session: Session) -> None:
        for run in self._store.running_in(session.id, _MOST_WAITING):
            self._engine.end(run, "failed", "its session was closed")

    def waiting_on(self, session_id: str) -> Iterable[Wait]:
        for run in self._store.running_in(session_id, 10):
            step = run.current
            where = f"step {len(run.steps)} of {run.step_count}, {step.title}" if step else "its next step"
            yield Wait(
                "workflow", run.id, f"{run.ref}: {where}" + (f", held as {run.held}" if run.held else "")
            )

    def prompt_note(self, session: Session, message: Message) -> str | None:
        return message.data.get("note") if message.origin == "workflow" else None

    @operation("workflow.publish")
    def publish(self, params: Publish, caller: Caller) -> Json:
        path = caller.path(params.file, "/")
        version, new = self._store.publish(definition.read(path, caller.get("HOME")), path)
        return {**_summary(version), "new": new}

    @operation("workflow.list")
    async def list_workflows(self, params: Params, caller: Caller) -> list[Json]:
        found = []
        for name in self._store.names():
            found.append(_summary(self._store.get(name)))
            await anyio.sleep(0)
        return found

    @operation("workflow.show")
    def show(self, params: Named, caller: Caller) -> Json:
        version = self._store.get(params.given_name)

        def camel(value: msgspec.Struct) -> Json:
            items = msgspec.to_builtins(value).items()
            return {key[0] + key.title().replace("_", "")[1:]: it for key, it in items}

        return {
            **camel(version.definition),
            **_summary(version),
            "latestVersion": self._store.latest(version.definition.name),
            "steps": [camel(step) for step in version.definition.steps],
        }

    @operation("workflow.run")
    def run(self, params: Start, caller: Caller) -> Json:
        core, version = self.core, self._store.get(Named(name=params.name, id=params.id).given_name)
        if params.message is not None:
            check_text(params.message, "--message", definition.MAX_TEXT)
        if params.key is not None:
            check_text(params.key, "--key", 512)
            for first in self._store.runs("workflow = ? AND key = ?", version.definition.name, params.key):
                return first.shown()
        if not self._works:
            raise Refused("No workflow runs in this host.", "Add `workers` to the surfaces of workflows.")
        core.sessions.of_caller(caller)  # The caller's own session takes its environment, as on any call.
        maker = core.sessions.actor(caller)
        with core.ledger.transaction():
            if params.session is None:
                setup = core.sessions.setup(_runner_for(version, params), caller)
                session = core.sessions.create(setup, created_by=maker, env=caller.env)
                cwd = session.cwd
            else:
                session = self._existing_session(params.session, params, caller)
                cwd = caller.directory(params.cwd or version.definition.cwd or session.cwd, session.cwd)
            run = self._engine.begin(
                *(version, session),
                owns_session=params.session is None,
                cwd=cwd,
                env=caller.env,
                message=params.message,
                key=params.key,
                automatic=core.sessions.is_automatic(caller),
                no_sandbox=params.no_sandbox,
            )
            lacks = [it for confinement in self._engine.confinements(run) for it in confinement.check()]
        warnings = outlook.warnings(core, session, caller) if version.definition.takes_turns else []
        return {**self._shown(run), "warnings": [*warnings, *dict.fromkeys(lacks)]}

    def _shown(self, run: Run) -> Json:
        """One run, with the sandbox that its commands have now."""
        sandboxes = (confinement.to_json() for confinement in self._engine.confinements(run))
        return {
            **run.shown(),
            "sandbox": next(filter(None, sandboxes), None) if run.state == "running" else None,
        }

    def _existing_session(self, name: str, params: Start, caller: Caller) -> Session:
        options = set(RunnerParams.__struct_fields__) - {"cwd", "no_sandbox"}
        if any(getattr(params, key) not in (None, ()) for key in options):
            raise Invalid("--session has its own runner.", "Leave out --agent, --exec and their options.")
        session = self.core.sessions.check_open(self.core.sessions.controlled(name, caller))
        if len(self._store.running_in(session.id, _MOST_WAITING)) == _MOST_WAITING:
            raise Refused(
                f"Session {session.id} already has the limit of {_MOST_WAITING} unfinished runs.",
                "Let them finish, or end some with `monitord workflow cancel`.",
            )
        return session

    @operation("workflow.runs")
    async def runs(self, params: Runs, caller: Caller) -> list[Json]:
        """The latest runs, oldest first: of all workflows, of one, or the one run with that id."""
        name = params.id if params.name is None else params.name
        if name is not None and (run := self._store.find_run(name)):
            return [self._shown(run)]
        clause, values = "1", list[object]()
        if name is not None:
            version = self._store.get(name)
            clause, values = "workflow = ?", [version.definition.name]
            if "@" in name:
                clause, values = f"{clause} AND json_extract(run, '$.version') = ?", [*values, version.number]
        query = f"SELECT id FROM workflow_runs WHERE {clause} ORDER BY seq DESC LIMIT ?"
        found = []
        for count, (run_id,) in enumerate(reversed(self.core.ledger.all(query, *values, params.limit)), 1):
            if run := self._store.find_run(run_id):
                found.append(run.shown())
            if count % _PAGE == 0:
                await anyio.sleep(0)
        return found

    @operation("workflow.wait", waits=True)
    async def wait(self, params: Await, caller: Caller) -> Json:
        with wait_at_most(self.core, params.timeout, f"workflow run {params.id} to end"):
            while (run := self._store.get_run(params.id)).state == "running":
                await self.core.next_change(run.session_id)
        return run.shown()

    @operation("workflow.cancel")
    def cancel(self, params: ForRun, caller: Caller) -> Json:
        run = self._store.get_run(params.id)
        self.core.sessions.controlled(run.session_id, caller)
        if run.state != "running":
            raise Refused(f"Run {run.id} has already ended: it is {run.state}.")
        with self.core.ledger.transaction():
            self._engine.end(run, "cancelled")
        return run.shown()

    @tool("workflow_list", read_only=True)
    async def list_tool(self, params: ToolParams, caller: Caller) -> list[Json]:
        """List the published workflows, each with its latest version and description."""
        return await self.list_workflows(Params(), caller)

    @tool("workflow_run", runs_commands=True)
    def run_tool(self, params: StartHere, caller: Caller) -> Json:
        """Carry out a published workflow in this session. Its prompts arrive as turns after this one."""
        start = Start(name=params.name, session="self", message=params.message, no_sandbox=params.no_sandbox)
        return self.run(start, caller)


class WorkflowTarget:
    """Lets a schedule start one pinned version, in a new session each time."""

    def __init__(self, core: Core, store: Store, engine: Engine) -> None:
        self._core, self._store, self._engine = core, store, engine

    def resolve(self, ref: str) -> str:
        version = self._store.get(ref)
        _runner_for(version, RunnerParams())
        return version.ref

    def setup(self, ref: str, caller: Caller) -> Setup:
        return self._core.sessions.setup(_runner_for(self._store.get(ref), RunnerParams()), caller)

    def scripts(self, ref: str) -> list[str]:
        found = self._store.get(ref).definition
        return [*found.scripts, *filter(None, [found.exec])]

    def fire(self, ref: str, firing: Firing) -> Started:
        core, version = self._core, self._store.get(ref)
        params = _runner_for(version, RunnerParams(no_sandbox=firing.no_sandbox))
        setup = core.sessions.setup(params, Caller(firing.env, firing.cwd))
        session = core.sessions.create(
            setup, created_by=firing.owner, env=firing.env, brake_group=firing.brake_group
        )
        run = self._engine.begin(
            version,
            session,
            owns_session=True,
            cwd=session.cwd,
            message=firing.message,
            schedule=firing.schedule,
            automatic=firing.owner is not None,
            no_sandbox=firing.no_sandbox,
        )
        return Started(run.id, session.id)

    def is_running(self, work_id: str) -> bool:
        run = self._store.find_run(work_id)
        return run is not None and run.state == "running"


def create(core: Core, surfaces: frozenset[str]) -> Part:
    return Workflows(core, works="workers" in surfaces)
