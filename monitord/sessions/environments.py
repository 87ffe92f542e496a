"""Callers' environments. The whole of one is only ever in memory; the ledger has its harmless part."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import orjson

from monitord.environment import harmless_part, without_identity
from monitord.sessions.model import dump

if TYPE_CHECKING:
    from monitord.sessions.core import Core


class _Shared(dict[str, str]):
    __slots__ = ("__weakref__",)


class Environments:
    """An *owner* is a session's id, or any other unique name for something that runs commands later."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self.held: dict[str, Mapping[str, str]] = {}
        self._shared: WeakValueDictionary[int, _Shared] = WeakValueDictionary()

    def hold(self, owner: str, env: Mapping[str, str]) -> None:
        """Many owners have the same caller, so equal environments are kept once."""
        clean = _Shared(without_identity(env))
        shared = self._shared.setdefault(hash(tuple(clean.items())), clean)
        self.held[owner] = shared if shared == clean else clean

    def remember(self, owner: str, session_id: str, env: Mapping[str, str] | None) -> None:
        if env is None:
            return
        ledger = self._core.ledger
        stored = dump({name: value for name, value in harmless_part(env).items() if value.isprintable()})
        if stored != ledger.value("SELECT variables FROM environments WHERE owner = ?", owner):
            with ledger.transaction():
                ledger.execute("REPLACE INTO environments VALUES (?, ?, ?)", owner, session_id, stored)
        ledger.after_commit(lambda: self.hold(owner, env), first=True)

    def forget(self, owner: str) -> None:
        self._core.ledger.execute("DELETE FROM environments WHERE owner = ?", owner)
        self._core.ledger.after_commit(lambda: self.held.pop(owner, None), first=True)

    def forget_session(self, session_id: str) -> None:
        for (owner,) in self._core.ledger.all(
            "SELECT owner FROM environments WHERE session_id = ?", session_id
        ):
            self.forget(owner)

    def after_crash(self, owner: str | None) -> dict[str, str]:
        """What the owner's commands get once its caller's environment is gone."""
        stored = self._core.ledger.value("SELECT variables FROM environments WHERE owner = ?", owner)
        return self.unattended(orjson.loads(stored or "{}"))

    def unattended(self, stored: Mapping[str, str]) -> dict[str, str]:
        """The environment of a command that has no caller, only these harmless variables of one."""
        return {**os.environ, **stored, **self._env_file()}

    def for_command(
        self, session_id: str | None, owner: str | None = None, env: Mapping[str, str] | None = None
    ) -> dict[str, str]:
        """The environment of a session's command: `env` if given, else the owner's, else the session's."""
        if env is None:
            known = (
                self._core.ledger.value("SELECT owner FROM environments WHERE owner = ?", owner) or session_id
            )
            env = self.held[known] if known in self.held else self.after_crash(known)
        result = {**without_identity(env), "MONITORD_HOME": self._core.paths.home}
        return {**result, "MONITORD_SESSION_ID": session_id} if session_id else result

    def _env_file(self) -> dict[str, str]:
        path = self._core.paths.join("env")
        if not os.path.isfile(path):
            return {}
        from dotenv.parser import parse_stream

        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            entries = list(parse_stream(file))
        found = {}
        for key, value, (text, line), error in entries:
            if error or (key and (value is None or "=" in key)) or "\0" in text:
                self._core.notices.add(
                    None,
                    "config",
                    f"{path}: line {line} is not NAME=value in UTF-8, and was left out.",
                    once=f"env {os.stat(path).st_mtime_ns}",
                )
            elif key and value is not None:
                found[key] = value
        return found
