"""Holds back a command that would do the wrong thing if it ran now, until a person acts.

There are two reasons. It, or a script that it names, uses a variable that a reboot has taken, so
`${TARGET:-production}` would deploy to production. Or the state folder is a copy, so it would do the
original's work a second time.
"""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from monitord.environment import used_in
from monitord.process.platform import boot_id
from monitord.sessions.script_files import with_its_scripts
from monitord.storage.config import signature

if TYPE_CHECKING:
    from monitord.sessions.core import Core

_LOOK_AT_ENV_FILE = 2.0
_MOST_NAMED = 60


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")


class Holds:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._told: dict[str, dict[str | None, str]] = {}  # By session and owner: the notice of each hold.

    def is_new_copy(self, component: str) -> bool:
        return self._core.copies.is_new(component)

    def reason(
        self, session_id: str | None, script: str, owner: str | None = None, cwd: str | None = None
    ) -> str | None:
        """Why this shell text must not run now, or None. The session is `changed` when that may be over.

        `cwd` is where it runs, if that is not the session's directory.
        """
        core = self._core
        if core.copies.holds(session_id):
            return "the state folder is a copy that nobody has resumed"
        if not (names := self._lost_and_used(session_id, script, owner, cwd)):
            self._told.get(session_id or "", {}).pop(owner, None)
            return None
        why = f"it uses {_listed(names)}, which monitord no longer has, as after a reboot"
        subject = owner if owner and owner != session_id else "each turn"
        # What has no session is a schedule, whose owner is `schedule NAME`.
        resume = f"sessions resume {session_id}" if session_id else f"{owner}".replace(" ", " resume ", 1)
        text = (
            f"The command of {subject}{f' in session {session_id}' if session_id else ''} is held: {why}. Run"
            f" `monitord {resume}` in a shell that has that, or put {names[0]}=value in {core.paths.env}."
        )
        core.notices.add(session_id, "held", text, once=f"held {session_id} {owner} {names} {boot_id()}")
        if session_id:
            if not any(self._told.values()):
                core.timer.after(
                    self, _LOOK_AT_ENV_FILE, partial(self._watch_env_file, signature(core.paths.env))
                )
            self._told.setdefault(session_id, {})[owner] = text
        return why

    def _lost_and_used(
        self, session_id: str | None, script: str, owner: str | None, cwd: str | None
    ) -> list[str]:
        core = self._core
        if not script or not (lost := core.environments.lost(session_id, owner)):
            return []
        cwd = cwd or (core.sessions.get(session_id).cwd if session_id else "/")
        path = core.environments.for_command(session_id, owner).get("PATH")
        return used_in(with_its_scripts(script, cwd, path), lost)

    def warnings(self, session_id: str) -> list[str]:
        return list(self._told.get(session_id, {}).values())

    def prompt_note(self, session_id: str, owner: str) -> str | None:
        if not (lost := self._core.environments.lost(session_id, owner)):
            return None
        return (
            f"These environment variables were lost, as in a reboot, and are not set now: {_listed(lost)}."
            " Do not run anything that depends on one without setting it first."
        )

    def release(self, session_id: str, env: Mapping[str, str] | None) -> None:
        """A person has resumed the session. What it has lost is taken from their environment, if that has it."""
        core, given = self._core, env or {}
        with core.ledger.transaction():
            core.copies.release(session_id)
            for owner in core.environments.owners_in(session_id):
                lost = core.environments.lost(session_id, owner)
                if found := {name: given[name] for name in lost if name in given}:
                    core.environments.update(owner, session_id, found)
            self._told.pop(session_id, None)
            core.changed(session_id)

    def _watch_env_file(self, seen: object) -> None:
        if signature(self._core.paths.env) != seen:
            held, self._told = self._told, {}
            for session_id in held:
                self._core.changed(session_id)
        elif any(self._told.values()):
            self._core.timer.after(self, _LOOK_AT_ENV_FILE, partial(self._watch_env_file, seen))
