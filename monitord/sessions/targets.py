"""Where the optional modules meet: things that a schedule can start, and schedules that a module asks for.

A module registers a `Target` under a kind, and the scheduler looks that kind up at each firing. Neither
imports the other, and the registry outlives both, so they may be enabled in any order.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from monitord.sessions.caller import Caller
from monitord.sessions.store import Setup


@dataclass(frozen=True, slots=True)
class Firing:
    """One start of a target by a schedule."""

    schedule: str
    slot: float
    count: int  # How many slots it stands for, missed and folded ones included.
    message: str | None
    cwd: str | None
    owner: str | None  # Who granted the schedule, as `created_by` takes it; None for the operator.
    brake_group: str  # Sessions made for one schedule share a brake under this name.
    env: Mapping[str, str] = field(default_factory=dict)  # The whole environment of its commands.
    no_sandbox: bool = False


@dataclass(frozen=True, slots=True)
class Started:
    """The work that a firing began, such as a workflow run or a dream."""

    id: str
    session_id: str | None = None


class Target(Protocol):
    """One kind of work that schedules can start. No method may block or wait."""

    def resolve(self, ref: str) -> str:
        """Return `ref` in the pinned form that a schedule stores.

        Called when a schedule is saved, and before each firing. A `MonitordError` refuses the first, and
        at the second pauses the schedule with a notice.
        """

    def fire(self, ref: str, firing: Firing) -> Started:
        """Record the work in the ledger, and leave doing it to a task.

        This runs inside the transaction that uses up the slot, so a crash keeps both or neither. A
        `MonitordError` pauses the schedule with a notice.
        """

    def is_running(self, work_id: str) -> bool:
        """Whether that work is unfinished. Slots that come meanwhile are folded or skipped."""


@runtime_checkable
class MakesSessions(Protocol):
    """A target that has this method is checked as `--agent` and `--exec` are."""

    def setup(self, ref: str, caller: Caller) -> Setup:
        """That of the session which a firing would make. A `MonitordError` says why it could not."""


@runtime_checkable
class RunsCommands(Protocol):
    """A target that has this method is held and confined as `--exec` is."""

    def scripts(self, ref: str) -> list[str]:
        """The shell text that a firing may run."""


@dataclass(frozen=True, slots=True)
class Standing:
    """A schedule that a module wants to exist. People may pause it; its timing is the module's setting."""

    name: str
    ref: str
    cron: str
    timezone: str
    setting: str  # Where a person changes it, such as "[dream_mode] in config.toml".


class Listener(Protocol):
    """The scheduler's side of the registry."""

    def standing_changed(self, kind: str, standing: Standing | None) -> None: ...

    def work_finished(self, work_id: str) -> None: ...

    def listed(self) -> list[dict[str, Any]]:
        """Every schedule, as `schedule list` shows it."""

    def names(self, kinds: list[str] | None, paused: str | None = None) -> list[str]:
        """The active schedules with these kinds of target, or with None any; or those paused for that reason."""

    def suspend(self, names: list[str], module: str) -> None:
        """Pause these schedules, because `module` is going away."""

    def restore(self, names: list[str]) -> list[str]:
        """Resume those of these schedules that can fire, and return their names."""


class Targets:
    """The host's one registry."""

    def __init__(self) -> None:
        self._targets: dict[str, Target] = {}
        self._modules: dict[str, str] = {}
        self._standing: dict[str, Standing | None] = {}
        self.listener: Listener | None = None

    def register(self, kind: str, target: Target, *, module: str) -> None:
        self._targets[kind] = target
        self._modules[kind] = module

    def unregister(self, kind: str) -> None:
        """Call when the module stops. Its schedules, the standing one included, stay stored."""
        for table in (self._targets, self._modules, self._standing):
            table.pop(kind, None)

    def get(self, kind: str) -> Target | None:
        return self._targets.get(kind)

    def kinds_of(self, module: str) -> list[str]:
        return [kind for kind, provider in self._modules.items() if provider == module]

    def keep(self, kind: str, standing: Standing | None) -> None:
        """State the kind's one standing schedule, or None for none. Call at start, and on any change.

        Repeating the same wish changes nothing, so a slot missed while the host was down still fires.
        """
        self._standing[kind] = standing
        if self.listener:
            self.listener.standing_changed(kind, standing)

    def finished(self, work_id: str) -> None:
        """Call once `is_running` has turned false, so that slots folded meanwhile fire now."""
        if self.listener:
            self.listener.work_finished(work_id)

    def listen(self, listener: Listener | None) -> None:
        """Attach or detach the scheduler. It hears at once of every wish made before it started."""
        self.listener = listener
        if listener:
            for kind, standing in self._standing.items():
                listener.standing_changed(kind, standing)

    @property
    def scheduler_active(self) -> bool:
        return self.listener is not None
