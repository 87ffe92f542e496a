"""The shell commands of a schedule: their variables and their sandbox.

An operator's schedule holds the operator's environment, as a session does. One that a session or a job has made
holds only the variables that its commands name.
"""

from collections.abc import Mapping

from monitord.environment import used_in
from monitord.process.launch import Command
from monitord.scheduler.model import Schedule, Spec
from monitord.sessions.confinement import Confinement, sandbox_of
from monitord.sessions.core import Core
from monitord.sessions.model import Session
from monitord.sessions.script_files import with_its_scripts
from monitord.sessions.store import Setup
from monitord.sessions.targets import RunsCommands


def _owner(schedule: Schedule) -> str:
    """Its name among the environments."""
    return f"schedule {schedule.name}"


class Commands:
    def __init__(self, core: Core) -> None:
        self._core = core

    def of_target(self, spec: Spec) -> list[str]:
        """The shell text that a firing runs."""
        if spec.aim.setup:
            return [spec.aim.setup.options["exec"]] if spec.aim.setup.runner == "exec" else []
        target = self._core.targets.get(spec.aim.kind)
        return target.scripts(spec.aim.ref) if isinstance(target, RunsCommands) else []

    def _text(self, spec: Spec) -> str:
        return "\n".join([spec.condition or "", *self.of_target(spec)])

    def take_variables(self, schedule: Schedule, env: Mapping[str, str] | None, *, operator: bool) -> None:
        """Keep those of a caller who has given the schedule its commands."""
        spec, env = schedule.spec, env or {}
        if not operator or spec.owner:
            text = with_its_scripts(self._text(spec), spec.cwd or "/", env.get("PATH"))
            env = {name: env[name] for name in used_in(text, env)}
        if env and (spec.condition or not schedule.session_id):
            self._core.environments.update(_owner(schedule), None, env)

    def restore_variables(self, schedule: Schedule, env: Mapping[str, str] | None) -> None:
        """Take what a reboot has lost from the operator who resumes the schedule."""
        lost = self._core.environments.lost(None, _owner(schedule))
        if found := {name: value for name, value in (env or {}).items() if name in lost}:
            self._core.environments.update(_owner(schedule), None, found)

    def forget_variables(self, schedule: Schedule) -> None:
        self._core.environments.forget(_owner(schedule))

    def env(self, schedule: Schedule) -> dict[str, str]:
        """The `env` file may replace a stored variable such as PATH, but no other that the maker had."""
        environments, stored = self._core.environments, schedule.spec.env
        kept = environments.for_command(None, _owner(schedule))
        return environments.unattended(stored) | {name: it for name, it in kept.items() if name not in stored}

    def pass_on_losses(self, schedule: Schedule, session_id: str) -> None:
        """Let a firing's own session know which variables are gone, so that its prompts say so."""
        environments = self._core.environments
        if environments.lost(None, _owner(schedule)):
            environments.copy(_owner(schedule), session_id, session_id)
            environments.update(session_id, session_id, self.env(schedule))

    def hold_reason(self, schedule: Schedule) -> str | None:
        """Why its commands must not run now. A person is told."""
        return self._core.holds.reason(None, self._text(schedule.spec), _owner(schedule), schedule.spec.cwd)

    def confinement(self, schedule: Schedule, script: str, setup: Setup | None) -> Confinement:
        """The sandbox is that of the session which a firing continues or makes, or else of the owner."""
        core, spec = self._core, schedule.spec
        session = core.sessions.find(schedule.session_id) if schedule.session_id else None
        if setup:
            session = Session(
                *("", setup.runner, setup.options, setup.cwd, "open", None, core.clock.now(), None),
                *(setup.max_turns_per_hour, setup.turn_timeout, ""),
            )
        if spec.owner and not sandbox_of(core, session):
            session = core.sessions.find(spec.owner)
        return Confinement(core, session, script, no_sandbox=spec.no_sandbox)

    def condition(self, schedule: Schedule, setup: Setup | None) -> Command:
        """What runs for `--if` now. That of a session's schedule speaks as that session."""
        spec = schedule.spec
        assert spec.condition and spec.cwd
        env = self._core.environments.for_command(spec.owner, env=self.env(schedule))
        command = Command(spec.condition, spec.cwd, {**env, "MONITORD_SCHEDULE": schedule.name})
        return self.confinement(schedule, spec.condition, setup).apply(command)
