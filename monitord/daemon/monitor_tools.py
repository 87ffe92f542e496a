"""The MCP tools for the calling session's monitors."""

from contextlib import suppress
from typing import Annotated

from msgspec import Meta
from msgspec.structs import asdict

from monitord.daemon.session_tools import fitting, shortened
from monitord.errors import NotFound, TimedOut
from monitord.monitors.model import Monitor
from monitord.monitors.options import Start
from monitord.monitors.part import Await, ForMonitor, List, Monitors
from monitord.sessions.caller import Caller
from monitord.sessions.core import Core
from monitord.sessions.model import Json
from monitord.sessions.operations import ToolParams, tool


class StartMonitor(ToolParams, frozen=True):
    command: Annotated[str, Meta(description="The shell command.")]
    description: Annotated[str | None, Meta(description="A few words on what is watched.")] = None
    on_line: Annotated[
        tuple[str, ...],
        Meta(description="Regular expressions, in Python's syntax. A stdout line that matches wakes you."),
    ] = ()
    match_stderr: Annotated[bool, Meta(description="Search stderr too.")] = False
    once: Annotated[bool, Meta(description="Stop the command at the first match.")] = False
    on_exit: Annotated[bool | None, Meta(description="Wake when it ends. on_line implies it.")] = None
    on_silence: Annotated[str | None, Meta(description="Wake after this long with no output: 10m.")] = None
    message: Annotated[str | None, Meta(description="What to do when woken. It opens your prompt.")] = None
    cooldown: Annotated[str | None, Meta(description="The time between wakes. Default 15s, doubling.")] = None
    timeout: Annotated[str | None, Meta(description="Kill it after this long. Default 5m, at most 1h.")] = (
        None
    )
    timeout_ms: Annotated[int | None, Meta(description="The same, in milliseconds.")] = None
    persistent: Annotated[bool, Meta(description="No timeout: it lasts as long as the session.")] = False
    restart: Annotated[bool, Meta(description="Run a persistent command again when it ends.")] = False
    no_sandbox: Annotated[bool, Meta(description="With restart: run it outside your sandbox.")] = False
    cwd: Annotated[str | None, Meta(description="The directory to run in.")] = None


class ListMonitors(ToolParams, frozen=True):
    all: Annotated[bool, Meta(description="Those that have ended too.")] = False


class ByMonitor(ToolParams, frozen=True):
    id: Annotated[str, Meta(description="The monitor's id.")]


class WaitMonitor(ByMonitor, frozen=True):
    timeout: Annotated[str, Meta(description="Return after this long, even if it still runs.")] = "30s"


class MonitorTools:
    def __init__(self, core: Core) -> None:
        self._core, self._monitors = core, core.part(Monitors)

    def _own(self, params: ByMonitor, caller: Caller) -> ForMonitor:
        session, monitor = (
            self._core.sessions.named("self", caller),
            Monitor.find(self._core.ledger, params.id),
        )
        if not monitor or monitor.session_id != session.id:
            raise NotFound(f"Session {session.id} has no monitor {params.id[:60]!r}.", "See list_monitors.")
        return ForMonitor(id=monitor.id)

    @tool("start_monitor", runs_commands=True)
    async def start(self, params: StartMonitor, caller: Caller) -> Json:
        """Run a command in the background, and be woken when it prints a matching line, ends or falls silent.

        Use it for builds, tests, deploys, CI and servers' logs, in place of sleeping or polling, then end your
        turn. Give `on_line`, `on_exit` or `on_silence`: without one the output is only logged, for read_log.
        The command is killed after 5 minutes unless you give `timeout` or `persistent`. It outlives this turn
        and this terminal. The reply's `wakesWhen` says what will wake you; heed its `hints` and `warnings`.
        """
        start = Start(session="self", **{**asdict(params), "on_line": list(params.on_line)})
        return shortened(await self._monitors.start_monitor(start, caller))

    @tool("list_monitors", read_only=True)
    def list_own(self, params: ListMonitors, caller: Caller) -> Json:
        """List this session's running monitors, newest first."""
        monitors = self._monitors.list_monitors(List(session="self", all=params.all), caller)
        kept = fitting(monitors[::-1])
        return {"monitors": kept, "more": len(kept) < len(monitors)}

    @tool("show_monitor", read_only=True)
    def show(self, params: ByMonitor, caller: Caller) -> Json:
        """Show one of this session's monitors: its state, exit code, and counts of lines and matches."""
        return shortened(self._monitors.show(self._own(params, caller), caller))

    @tool("wait_monitor", read_only=True)
    async def wait(self, params: WaitMonitor, caller: Caller) -> Json:
        """Wait some seconds for a monitor to end, and show it. For longer, use `on_exit` and end your turn."""
        with suppress(TimedOut):
            await self._monitors.wait(Await(id=self._own(params, caller).id, timeout=params.timeout), caller)
        return self.show(params, caller)

    @tool("stop_monitor")
    async def stop(self, params: ByMonitor, caller: Caller) -> Json:
        """End one of this session's monitors, and all that it started. Follow-ups already queued stay."""
        return shortened(await self._monitors.stop_monitor(self._own(params, caller), caller))
