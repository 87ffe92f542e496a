"""The typed methods of `Client` and `AsyncClient`, declared once for both.

Each declaration is only a signature. Its arguments go to the daemon, which has all the rules.
"""

# mypy: disable-error-code="empty-body"

import functools
import os
from collections.abc import Callable, Coroutine, Sequence
from datetime import datetime, timedelta
from typing import Any, Concatenate, Literal, TypedDict, Unpack, overload

from monitord.client.results import Delivery, Goal, Json, Message, Monitor, Notice, Session, Status

Duration = str | timedelta
Time = str | datetime
Path = str | os.PathLike[str]


class RunnerOptions(TypedDict, total=False):
    agent: str
    exec: str
    runner: str
    cwd: Path
    model: str
    agent_arg: Sequence[str]
    max_turns_per_hour: int
    turn_timeout: Duration
    no_sandbox: bool


class ScheduleOptions(RunnerOptions, total=False):
    cron: str
    timezone: str
    every: Duration
    at: Time
    session: str
    workflow: str
    message: str
    if_: str
    missed: Literal["once", "skip"]
    overlap: Literal["fold", "skip"]


def to_params(arguments: dict[str, Any]) -> Json:
    """Python's names and values, as the socket takes them."""
    params = {}
    for name, value in arguments.items():
        first, *rest = name.split("_")
        if isinstance(value, timedelta):
            value = f"{value.total_seconds():f}s"
        elif isinstance(value, datetime):
            value = value.isoformat()
        elif isinstance(value, os.PathLike):
            value = os.fspath(value)
        if value is not None:
            params[first + "".join(map(str.capitalize, rest))] = value
    return params


class Blocking:
    """Marks the client whose methods return their results."""


class Awaiting:
    """Marks the client whose methods are coroutines."""


class Method[**P, T]:
    def __init__(self, name: str, signature: Callable[Concatenate[Any, P], T]) -> None:
        positional = signature.__code__.co_varnames[1 : signature.__code__.co_argcount]

        @functools.wraps(signature)
        def call(client: Any, *args: P.args, **kwargs: P.kwargs) -> Any:
            signature(client, *args, **kwargs)  # For Python's own TypeError.
            return client.call(name, **dict(zip(positional, args, strict=False)), **kwargs)

        self._call = call

    @overload
    def __get__(self, client: Blocking, owner: object = None) -> Callable[P, T]: ...
    @overload
    def __get__(self, client: Awaiting, owner: object = None) -> Callable[P, Coroutine[Any, Any, T]]: ...
    def __get__(self, client: object, owner: object = None) -> Any:
        return self._call if client is None else self._call.__get__(client)


def method[**P, T](name: str) -> Callable[[Callable[Concatenate[Any, P], T]], Method[P, T]]:
    return lambda signature: Method(name, signature)


class Methods:
    @method("daemon.status")
    def status(self) -> Status: ...

    @method("sessions.new")
    def new_session(
        self,
        id: str | None = None,
        *,
        agent: str | None = None,
        exec: str | None = None,
        runner: str | None = None,
        cwd: Path | None = None,
        model: str | None = None,
        agent_arg: Sequence[str] = (),
        max_turns_per_hour: int | None = None,
        turn_timeout: Duration | None = None,
        no_sandbox: bool = False,
    ) -> Session: ...

    @method("sessions.list")
    def list_sessions(self) -> list[Session]: ...

    @method("sessions.show")
    def show_session(self, session: str) -> Session: ...

    @method("sessions.pause")
    def pause_session(self, session: str) -> Session: ...

    @method("sessions.resume")
    def resume_session(self, session: str) -> Session: ...

    @method("sessions.wait")
    def wait_session(self, session: str, *, timeout: Duration | None = None) -> Session:
        """Return once no turn runs and nothing is pending."""

    @method("sessions.close")
    def close_session(self, session: str, *, kill: bool = False) -> Session: ...

    @method("sessions.prune")
    def prune(self, *, older_than: Duration | None = None) -> list[str]: ...

    @method("sessions.send")
    def send(
        self,
        session: str,
        message: str,
        *,
        from_: str | None = None,
        conversation: str | None = None,
        key: str | None = None,
    ) -> Message: ...

    @method("sessions.wake")
    def wake(
        self,
        session: str,
        message: str,
        *,
        delay: Duration | None = None,
        run_at: Time | None = None,
        key: str | None = None,
    ) -> Message: ...

    @method("sessions.queue.list")
    def list_queue(self, session: str, *, limit: int | None = None) -> list[Message]: ...

    @method("sessions.queue.remove")
    def remove_message(self, session: str, id: str) -> Message: ...

    @method("sessions.queue.retry")
    def retry_message(self, session: str, id: str) -> Message: ...

    @method("sessions.next")
    def next_message(self, session: str, *, timeout: Duration | None = None) -> Delivery:
        """Take a pull session's next message, waiting until one is due."""

    @method("sessions.monitor.start")
    def start_monitor(
        self,
        session: str,
        command: str,
        *,
        description: str | None = None,
        timeout: Duration | None = None,
        timeout_ms: int | None = None,
        persistent: bool = False,
        restart: bool = False,
        cwd: Path | None = None,
        on_line: str | Sequence[str] = (),
        match_stderr: bool = False,
        once: bool = False,
        on_exit: bool | None = None,
        on_silence: Duration | None = None,
        message: str | None = None,
        cooldown: Duration | None = None,
        kill_after: Duration | None = None,
        no_line_buffer: bool = False,
        deliver_to: str | None = None,
        no_sandbox: bool = False,
    ) -> Monitor: ...

    @method("sessions.monitor.list")
    def list_monitors(self, session: str | None = None, *, all: bool = False) -> list[Monitor]: ...

    @method("sessions.monitor.show")
    def show_monitor(self, id: str) -> Monitor: ...

    @method("sessions.monitor.wait")
    def wait_monitor(self, id: str, *, timeout: Duration | None = None) -> Monitor:
        """Return once the monitor has ended and all its output is logged."""

    @method("sessions.monitor.stop")
    def stop_monitor(self, id: str) -> Monitor: ...

    @method("sessions.goal.set")
    def set_goal(
        self,
        session: str,
        condition: str,
        *,
        check: str | None = None,
        evaluator: str | None = None,
        max_turns: int | None = None,
        expires_at: Time | None = None,
        cwd: Path | None = None,
        no_sandbox: bool = False,
    ) -> Goal: ...

    @method("sessions.goal.show")
    def show_goal(self, session: str) -> Goal | None: ...

    @method("sessions.goal.clear")
    def clear_goal(self, session: str) -> Goal | None: ...

    @method("sessions.goal.verdicts")
    def list_verdicts(self, session: str, *, limit: int | None = None) -> list[Json]: ...

    @method("schedule.add")
    def add_schedule(self, name: str, **options: Unpack[ScheduleOptions]) -> Json: ...

    @method("schedule.update")
    def update_schedule(self, name: str, **options: Unpack[ScheduleOptions]) -> Json: ...

    @method("schedule.list")
    def list_schedules(self, *, owner: str | None = None) -> list[Json]: ...

    @method("schedule.show")
    def show_schedule(self, name: str) -> Json: ...

    @method("schedule.pause")
    def pause_schedule(self, name: str) -> Json: ...

    @method("schedule.resume")
    def resume_schedule(self, name: str, *, adopt: bool = False) -> Json: ...

    @method("schedule.remove")
    def remove_schedule(self, name: str) -> Json: ...

    @method("schedule.run")
    def run_schedule(self, name: str, *, key: str | None = None) -> Json: ...

    @method("schedule.runs")
    def schedule_runs(self, name: str, *, limit: int | None = None) -> list[Json]: ...

    @method("schedule.revoke")
    def revoke_schedules(self, owner: str) -> list[Json]: ...

    @method("schedule.preview")
    def preview_schedule(
        self, cron: str, *, timezone: str | None = None, after: Time | None = None, count: int | None = None
    ) -> list[str]: ...

    @method("workflow.publish")
    def publish_workflow(self, file: Path) -> Json: ...

    @method("workflow.list")
    def list_workflows(self) -> list[Json]: ...

    @method("workflow.show")
    def show_workflow(self, name: str) -> Json: ...

    @method("workflow.run")
    def run_workflow(
        self,
        name: str,
        *,
        session: str | None = None,
        message: str | None = None,
        key: str | None = None,
        **options: Unpack[RunnerOptions],
    ) -> Json: ...

    @method("workflow.runs")
    def workflow_runs(self, name: str | None = None, *, limit: int | None = None) -> list[Json]: ...

    @method("workflow.wait")
    def wait_workflow(self, id: str, *, timeout: Duration | None = None) -> Json:
        """Return the run once it has ended."""

    @method("workflow.cancel")
    def cancel_workflow(self, id: str) -> Json: ...

    @method("vault.init")
    def init_vault(self, dir: Path | None = None, **options: Unpack[RunnerOptions]) -> Json: ...

    @method("vault.show")
    def show_vault(self) -> Json: ...

    @method("vault.save")
    def save_note(self, title: str, message: str, *, folder: str = "", tag: Sequence[str] = ()) -> Json: ...

    @method("vault.search")
    def search_notes(self, query: str, *, limit: int | None = None) -> list[Json]: ...

    @method("vault.read")
    def read_note(self, note: str) -> Json: ...

    @method("vault.check")
    def check_vault(self, *, limit: int | None = None) -> Json: ...

    @method("vault.dream")
    def dream(self, *, dry_run: bool = False, no_wait: bool = False) -> Json:
        """Return the receipt, whose `state` says whether the result was applied."""

    @method("vault.wait")
    def wait_dream(self, id: str) -> Json: ...

    @method("vault.receipts")
    def list_receipts(self, *, note: str | None = None, limit: int | None = None) -> list[Json]: ...

    @method("vault.undo")
    def undo_dream(self, id: str | None = None, *, keep_edits: bool = False) -> Json: ...

    @method("notices")
    def notices(
        self, session: str | None = None, *, after: int = 0, wait: bool = False, peek: bool = False
    ) -> list[Notice]: ...

    @method("trace")
    def trace(self, kind: str, payload: object = None, *, session: str | None = None) -> Json: ...
