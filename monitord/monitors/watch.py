"""The task that follows one monitor's command until the monitor ends."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import anyio
from msgspec.structs import replace

from monitord.monitors import matcher, reports
from monitord.monitors.matcher import Found
from monitord.monitors.model import Monitor
from monitord.process.launch import Command
from monitord.process.lines import Block
from monitord.sessions.core import Core
from monitord.sessions.job import Ending, Job, NeverRan, Plan
from monitord.sessions.output import Output, Progress
from monitord.storage.ledger import STORAGE_ERRORS

_NO_MORE_MATCHES = ("stopped", "once")
_OVERLAP = 1024  # Of a long line's pieces, so that a match across the cut is found.
_NOT_THE_EDGE = "\uffff".encode()  # Keeps ^ and $ from matching where a long line was cut.


class Watch:
    __slots__ = ("_core", "_last_output", "_patterns", "_quiet", "_spec", "_stderr_seen", "id")

    def __init__(self, core: Core, monitor: Monitor) -> None:
        self._core = core
        self.id = monitor.id
        self._spec = monitor.spec
        self._last_output = core.awake.now()
        self._adopt(monitor)

    def _adopt(self, monitor: Monitor) -> None:
        """Keep at hand what each block needs."""
        record = monitor.record
        self._patterns = [matcher.pattern(it) for it in monitor.spec.on_line if it not in record.switched_off]
        self._quiet, self._stderr_seen = record.quiet, record.stderr_seen

    @contextmanager
    def _editing(self, *, sync: bool = False) -> Iterator[Monitor]:
        ledger = self._core.ledger
        with ledger.transaction(sync=sync):
            monitor = Monitor.find(ledger, self.id)
            assert monitor
            yield monitor
            monitor.save(ledger)
            ledger.after_commit(lambda: self._adopt(monitor), first=True)

    async def launch(self, monitor: Monitor, env: Mapping[str, str] | None, *, first: bool) -> None:
        """Start a run of the command. It is in the ledger before it starts, so an error means that it did not run."""
        core, spec, ledger = self._core, self._spec, self._core.ledger
        plan = Plan(
            session_id=monitor.session_id, source=self.id, deadline=spec.deadline, grace=spec.kill_after
        )
        job = Job(core, self.id, plan, Progress())
        variables = {
            **core.environments.for_command(monitor.session_id, self.id, env),
            "MONITORD_MONITOR_ID": self.id,
        }
        command = Command(spec.command, spec.cwd, variables, line_buffered=spec.line_buffer)
        command = reports.confinement_of(core, monitor).apply(command)
        monitor.record.pid, monitor.record.run_started_at = None, core.awake.now()
        with ledger.transaction():
            (monitor.insert if first else monitor.save)(ledger)
            core.environments.remember(self.id, monitor.session_id, env)
            job.insert()
            core.changed(monitor.target_id)

        def take_back() -> None:
            with ledger.transaction():
                if not job.finished:
                    job.finish()
                if first:
                    ledger.execute("DELETE FROM monitors WHERE id = ?", self.id)
                    core.environments.forget(self.id)
                for session_id in {monitor.session_id, monitor.target_id}:
                    core.changed(session_id)

        try:
            job.launch(command)
            if not (pid := await job.started()):
                job.check_ran()
                raise NeverRan
        except OSError:
            try:
                take_back()
            except STORAGE_ERRORS:
                core.spawn(core.persist, take_back)
            raise
        monitor.record.pid = pid
        with suppress(*STORAGE_ERRORS):  # `run` tries again.
            self._announce(pid)

    def _announce(self, pid: int) -> None:
        with self._editing() as monitor:
            monitor.record.pid = pid
            shown = monitor.shown(self._core.awake)
            facts = {
                key: shown[key] for key in ("description", "command", "pid", "deadline", "onLine", "restarts")
            }
            self._core.logs.emit(monitor.session_id, "monitor.started", monitorId=self.id, **facts)

    def spawn(self) -> None:
        self._core.spawn(self._run, give_up=self._give_up)

    def _give_up(self, cause: str) -> None:
        self._core.timer.cancel(self)
        self.end(
            Ending(None, "lost", "", "", {}, cause=f"monitord could not go on with it ({cause})"), last=True
        )

    async def _run(self) -> None:
        core = self._core
        while (monitor := Monitor.find(core.ledger, self.id)) and monitor.state == "running":
            if job := core.jobs.known.get(self.id):
                if not monitor.record.pid and job.attach() and (pid := await job.started()):
                    self._announce(pid)
                elif monitor.record.restarts and job.may_launch():  # The last daemon left just before it.
                    with self._editing() as stored:
                        stored.record.restarts -= 1
                        job.finish()
                    continue
                if self._spec.on_silence and not job.child and job.attach() and job.child:
                    self._last_output = max(core.awake.now() - job.child.silent_for(), core.clocks.jumped_at)
                del monitor  # Hundreds of these tasks may sit idle for days.
                self._await_silence()
                ending = await job.follow(self._read, self._heard if self._spec.on_silence else None)
                core.timer.cancel(self)
                await core.persist(self.end, ending)
            elif (restart_at := monitor.record.restart_at or 0) > core.awake.now():
                with core.timer.move_on_at(restart_at, awake=True):
                    await core.next_change(monitor.session_id)
            elif core.holds.reason(monitor.session_id, self._spec.command, self.id, self._spec.cwd):
                await core.next_change(monitor.session_id)
            else:
                await self._restart(monitor)

    def end(self, ending: Ending, *, last: bool = False) -> None:
        """Record the end of a run. After the `last`, the command is not restarted."""
        with self._editing(sync=True) as monitor:
            lines = 0
            if job := self._core.jobs.known.get(self.id):
                lines = job.progress.lines
                job.finish()
            reports.end(self._core, monitor, ending, lines, last=last)

    async def _restart(self, monitor: Monitor) -> None:
        core, record = self._core, monitor.record
        record.restarts, record.restart_at, record.exit_code = record.restarts + 1, None, None
        try:
            await self.launch(monitor, None, first=False)
        except OSError as error:
            if error.filename != monitor.spec.cwd or self.id in core.jobs.known:
                raise
            problem = f"cannot enter {monitor.spec.cwd}: {error.strerror}"
            with self._editing() as stored:
                reports.end(core, stored, Ending(126, None, "", problem, {}), 0)
                text = f"Monitor {monitor.name} cannot be restarted: {problem}. It keeps trying."
                core.notices.add(monitor.session_id, "monitor.restart", text, once=f"restart {self.id}")
            await anyio.sleep(0)

    async def _read(self, output: Output, block: Block) -> None:
        await output.log(block)
        stream, progress = output.stream, output.job.progress
        counts = stream == "stdout" or self._spec.match_stderr
        if not self._patterns or progress.reason in _NO_MORE_MATCHES or (self._stderr_seen and not counts):
            await output.take(block)
            return
        found, carried = await self._search(progress.memo.get(stream), block)

        def report(progress: Progress, lines: list[bytes]) -> Progress:
            if progress.reason in _NO_MORE_MATCHES or not (lines or found.timed_out):
                return progress
            with self._editing() as monitor:
                if not counts:
                    reports.unmatched_stderr(self._core, monitor, lines)
                    return progress
                once = self._spec.once and bool(lines)
                reports.matches(
                    self._core, monitor, stream, Found(lines[:1] if once else lines, found.timed_out)
                )
            return replace(progress, reason="once") if once else progress

        def carry_and_report(progress: Progress) -> Progress:
            memo = {name: value for name, value in {**progress.memo, stream: carried}.items() if value}
            return report(replace(progress, memo=memo), found.lines)

        if found.timed_out or carried or stream in progress.memo:
            await output.take(block, carry_and_report)
        elif found.lines:
            await output.gather(block, found.lines, report)
        else:
            await output.take(block)

    async def _search(
        self, carried: dict[str, object] | None, block: Block
    ) -> tuple[Found, dict[str, object] | None]:
        """Search a block. A line that comes in pieces counts once; `carried` is what its last piece left."""
        data = block.data
        if carried and carried["matched"]:
            data = data.partition(b"\n")[2]
        elif carried:
            data = _NOT_THE_EDGE + bytes.fromhex(str(carried["edge"])) + data
        if not block.partial:
            return await matcher.find(self._patterns, data), None
        found = await matcher.find(self._patterns, data and data[:-1] + _NOT_THE_EDGE + b"\n")
        return found, {"matched": bool(found.lines or not data), "edge": block.data[-_OVERLAP - 1 : -1].hex()}

    def _heard(self) -> None:
        self._last_output = self._core.awake.now()
        if self._quiet:
            with self._editing() as monitor:
                monitor.record.quiet = False
            self._await_silence()

    def _await_silence(self) -> None:
        if not self._spec.on_silence or self._quiet:
            return
        core, job = self._core, self._core.jobs.known.get(self.id)
        if (due := self._last_output + self._spec.on_silence) > core.awake.now():
            core.timer.set(self, due, self._await_silence, awake=True)
        elif job and not job.progress.reason:
            with self._editing(sync=True) as monitor:
                reports.silence(core, monitor)
