"""Monitors as a part of the daemon: their socket methods, and picking them up after a restart."""

import resource
from collections.abc import Iterable
from contextlib import suppress

from monitord.errors import NotFound, Refused
from monitord.masking import secrets_in
from monitord.monitors import model, options
from monitord.monitors.model import Monitor, Record
from monitord.monitors.options import Start
from monitord.monitors.reports import confinement_of
from monitord.monitors.watch import Watch
from monitord.sessions import outlook
from monitord.sessions.caller import Caller
from monitord.sessions.core import Core
from monitord.sessions.job import Ending
from monitord.sessions.model import Json, Session, Wait, new_id
from monitord.sessions.operations import Params, operation
from monitord.sessions.part import Part
from monitord.sessions.session_api import wait_at_most
from monitord.storage.ledger import STORAGE_ERRORS
from monitord.text import one_line

MAX_MONITORS = 5000
_RESULTS = 6
_SPARE_DESCRIPTORS = 256  # For clients, turns and files. Each monitor holds three.


class List(Params, frozen=True):
    session: str | None = None  # None lists every session's.
    all: bool = False


class ForMonitor(Params, frozen=True):
    id: str


class Await(ForMonitor, frozen=True):
    timeout: str | None = None


class Monitors(Part):
    def __init__(self, core: Core) -> None:
        super().__init__(core)
        core.ledger.migrate("monitors", model.MIGRATIONS)

    def _where(self, condition: str, *params: object) -> list[Monitor]:
        rows = self.core.ledger.all(f"SELECT * FROM monitors WHERE {condition} ORDER BY rowid", *params)
        return [Monitor.from_row(row) for row in rows]

    def start(self) -> None:
        core, monitors = self.core, self._where("state = 'running'")
        # A full disk must not keep the daemon from starting.
        with suppress(*STORAGE_ERRORS), core.ledger.transaction(sync=False):
            for monitor in monitors:
                if monitor.id in core.jobs.known:
                    core.logs.emit(
                        monitor.session_id, "monitor.resumed", monitorId=monitor.id, pid=monitor.record.pid
                    )
        for monitor in monitors:
            Watch(core, monitor).spawn()

    def waiting_on(self, session_id: str) -> Iterable[Wait]:
        for monitor in self._where("target_id = ? AND state = 'running'", session_id):
            if triggers := monitor.spec.triggers:
                why = f"{one_line(monitor.spec.description, 100)}: when {', or '.join(triggers)}"
                yield Wait(
                    "monitor",
                    monitor.id,
                    why,
                    monitor.spec.deadline and self.core.awake.to_wall(monitor.spec.deadline),
                    bounded=monitor.spec.deadline is not None,
                )

    def results(self, session_id: str) -> Iterable[Json]:
        """Of the monitors that started last, and of those that still run."""
        started = "SELECT rowid FROM monitors WHERE session_id = ?1 ORDER BY rowid DESC LIMIT ?2"
        running = "SELECT rowid FROM monitors WHERE target_id = ?1 AND state = 'running' LIMIT ?2"
        for monitor in self._where(f"rowid IN ({started}) OR rowid IN ({running})", session_id, _RESULTS):
            output = monitor.record.last_output
            if job := self.core.jobs.known.get(monitor.id):
                stdout, stderr = job.progress.stdout.tail, job.progress.stderr.tail
                output = stdout.decode(errors="replace"), stderr.decode(errors="replace")
            yield monitor.result(self.core.awake, output)

    def busy(self, session_id: str) -> bool:
        return bool(
            self.core.ledger.one(
                "SELECT 1 FROM monitors WHERE session_id = ? AND state = 'running'", session_id
            )
        )

    def closing(self, session: Session) -> None:
        for monitor in self._where("session_id = ? AND state = 'running'", session.id):
            self._stop(monitor)

    def stop_all(self) -> None:
        with self.core.ledger.transaction():
            for monitor in self._where("state = 'running'"):
                self._stop(monitor)

    def _stop(self, monitor: Monitor) -> None:
        if job := self.core.jobs.known.get(monitor.id):
            job.stop("stopped")
        elif monitor.state == "running":  # Between two runs of a command that is restarted.
            Watch(self.core, monitor).end(Ending(monitor.record.exit_code, "stopped", "", "", {}))

    def get(self, monitor_id: str) -> Monitor:
        if monitor := Monitor.find(self.core.ledger, monitor_id):
            return monitor
        raise NotFound(
            f"There is no monitor {monitor_id[:60]!r}.", "See `monitord sessions monitor list S --all`."
        )

    def _shown(self, monitor: Monitor) -> Json:
        job = self.core.jobs.known.get(monitor.id)
        shown = monitor.shown(self.core.awake, job.progress.lines if job else 0)
        confined = monitor.spec.restart and monitor.state == "running"
        return {**shown, "sandbox": confinement_of(self.core, monitor).to_json() if confined else None}

    def _check_room(self) -> None:
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        most = min(MAX_MONITORS, max(descriptors - _SPARE_DESCRIPTORS, descriptors // 2) // 3)
        if self.core.jobs.closing:
            raise Refused("The daemon is stopping.")
        if len(self.core.jobs.known) >= most:
            fix = (
                "Stop some."
                if most == MAX_MONITORS
                else "Stop some, or raise the hard limit on open files (ulimit -Hn)."
            )
            raise Refused(f"The daemon already runs its limit of {most:,} commands.", fix)

    @operation("sessions.monitor.start")
    async def start_monitor(self, params: Start, caller: Caller) -> Json:
        core, sessions = self.core, self.core.sessions
        session = target = sessions.check_open(sessions.controlled(params.session, caller))
        if params.deliver_to is not None:
            target = sessions.check_open(sessions.controlled(params.deliver_to, caller, remote=True))
        own = sessions.of_caller(caller)
        conversation_id = core.turns.conversation((own or session).id)
        cwd, secrets = caller.directory(params.cwd, session.cwd), secrets_in(caller.env or {})
        spec = options.to_spec(params, cwd, core.clock.now(), core.awake, conversation_id, secrets)
        self._check_room()
        monitor = Monitor(new_id("mon"), session.id, target.id, "running", spec, Record())
        confinement_warnings = confinement_of(core, monitor).check()
        watch = Watch(core, monitor)
        await watch.launch(monitor, caller.env, first=True)
        watch.spawn()
        warnings = outlook.warnings(core, target, caller) if spec.triggers else []
        return {
            **self._shown(monitor),
            "hints": options.doubts(spec),
            "warnings": confinement_warnings + warnings,
        }

    @operation("sessions.monitor.list")
    def list_monitors(self, params: List, caller: Caller) -> list[Json]:
        state = "1" if params.all else "state = 'running'"
        if params.session is None:
            return [self._shown(monitor) for monitor in self._where(state)]
        session = self.core.sessions.named(params.session, caller)
        return [self._shown(monitor) for monitor in self._where(f"session_id = ? AND {state}", session.id)]

    @operation("sessions.monitor.show")
    def show(self, params: ForMonitor, caller: Caller) -> Json:
        return self._shown(self.get(params.id))

    @operation("sessions.monitor.wait", waits=True)
    async def wait(self, params: Await, caller: Caller) -> Json:
        with wait_at_most(self.core, params.timeout, f"monitor {params.id} to end"):
            while (monitor := self.get(params.id)).state == "running":
                await self.core.next_change(monitor.session_id)
        return self._shown(monitor)

    @operation("sessions.monitor.stop", waits=True)
    async def stop_monitor(self, params: ForMonitor, caller: Caller) -> Json:
        monitor = self.get(params.id)
        self.core.sessions.controlled(monitor.session_id, caller)
        with self.core.ledger.transaction():
            self._stop(monitor)
        return await self.wait(Await(id=monitor.id), caller)
