"""Callers' environments.

The whole of one is only ever in memory: the daemon's, and the keeper's, which outlasts the daemon. The ledger has
the variables that hold no secret, and the names of the rest, so that a daemon knows which ones a reboot has taken.
"""

import hashlib
import os
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

import orjson

from monitord.environment import pack, storable_env, unpack, without_identity, worth_missing
from monitord.masking import secrets_in
from monitord.sessions.model import dump
from monitord.storage.ledger import STORAGE_ERRORS

if TYPE_CHECKING:
    from monitord.sessions.core import Core

_ENV, _OWNER = "environment ", "owner "  # Start the keeper's keys. An owner's value is its environment's key.


class _Shared(dict[str, str]):
    """Many owners have the same caller, so equal environments are kept once."""

    key: str

    @cached_property
    def secrets(self) -> frozenset[str]:
        return secrets_in(self)


class Environments:
    """An *owner* is a session's id, or any other unique name for something that runs commands later."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self.held: dict[str, _Shared] = {}
        self._shared: dict[str, _Shared] = {}
        self._owners = Counter[str]()

    def restore(self, kept: Mapping[str, bytes]) -> None:
        """Take back what the last daemon gave its keeper."""
        unpacked = {key.encode(): unpack(value) for key, value in kept.items() if key.startswith(_ENV)}
        for (owner,) in self._core.ledger.all("SELECT owner FROM environments") if unpacked else ():
            if (key := kept.get(_OWNER + owner)) in unpacked and owner not in self.held:
                self.hold(owner, unpacked[key])

    def adopt(self, owners: Collection[str], env: Mapping[str, str]) -> None:
        """Take an environment whose names the ledger lacks."""
        ledger, unstored = self._core.ledger, dump(sorted(self._unstored(env)))
        with suppress(*STORAGE_ERRORS), ledger.transaction():
            ledger.execute_many(
                "UPDATE environments SET variables = ?, unstored = ? WHERE owner = ?",
                [(dump(self._stored(env)), unstored, owner) for owner in owners],
            )
        for owner in owners:
            self.hold(owner, env)

    def _give_to_keeper(self, owner: str, env: Mapping[str, str]) -> str:
        """Returns the environment's key."""
        keeper, packed = self._core.keeper, pack(env)
        key = _ENV + hashlib.blake2b(packed, digest_size=16).hexdigest()
        # A program that embeds the daemon brings its own variables again, and so needs no keeper for them.
        if self._core.embedded and all(os.environ.get(name) == env[name] for name in self._unstored(env)):
            keeper.put(_OWNER + owner, None)
        else:
            keeper.put(key, packed)
            keeper.put(_OWNER + owner, key.encode())
        return key

    def hold(self, owner: str, env: Mapping[str, str]) -> None:
        key = self._give_to_keeper(owner, clean := without_identity(env))
        if key not in self._shared:
            self._shared[key] = _Shared(clean)
            self._shared[key].key = key
        earlier, self.held[owner] = self.held.get(owner), self._shared[key]
        self._owners[key] += 1
        self._let_go(earlier)

    def _let_go(self, env: _Shared | None) -> None:
        if env is not None:
            self._owners[env.key] -= 1
            if not self._owners[env.key]:
                del self._owners[env.key], self._shared[env.key]
                self._core.keeper.put(env.key, None)

    def _stored(self, env: Mapping[str, str]) -> dict[str, str]:
        return storable_env(env, self._core.config.current.stored_variables)

    def _unstored(self, env: Mapping[str, str]) -> set[str]:
        return set(filter(worth_missing, env.keys() - self._stored(env).keys()))

    def remember(self, owner: str, session_id: str | None, env: Mapping[str, str] | None) -> None:
        """Make `env` the owner's. With a session, it is forgotten when that closes."""
        if env is not None and (env := without_identity(env)) != self.held.get(owner):
            self._save(owner, session_id, env, self._unstored(env))

    def update(self, owner: str, session_id: str | None, env: Mapping[str, str] | None) -> None:
        """Add to the owner's variables and change them, but remove none: an agent hides its key from its shell."""
        held = self.held.get(owner)
        if env is None or (held is not None and without_identity(env).items() <= held.items()):
            return
        stored, unstored = self._row(owner) or ({}, [])
        merged = {**(held or stored), **without_identity(env)}
        self._save(owner, session_id, merged, self._unstored(merged) | (set(unstored) - merged.keys()))

    def _save(self, owner: str, session_id: str | None, env: Mapping[str, str], unstored: set[str]) -> None:
        ledger, row = self._core.ledger, (self._stored(env), sorted(unstored))
        # Before the commit, so that no crash leaves work in the ledger whose environment nobody has.
        self._give_to_keeper(owner, without_identity(env))
        if row != self._row(owner):
            with ledger.transaction():
                ledger.execute(
                    "REPLACE INTO environments VALUES (?, ?, ?, ?)", owner, session_id, *map(dump, row)
                )
        ledger.after_commit(lambda: self.hold(owner, env), first=True)

    def _row(self, owner: str | None) -> tuple[dict[str, str], list[str]] | None:
        row = self._core.ledger.one("SELECT variables, unstored FROM environments WHERE owner = ?", owner)
        return (orjson.loads(row["variables"]), orjson.loads(row["unstored"])) if row else None

    def copy(self, source: str, owner: str, session_id: str | None) -> None:
        """Give `owner` what `source`'s commands get, and the names that it has lost."""
        if row := self._row(source):
            self._save(owner, session_id, self._of(source), set(row[1]))

    def forget(self, owner: str) -> None:
        def release() -> None:
            self._core.keeper.put(_OWNER + owner, None)
            self._let_go(self.held.pop(owner, None))

        self._core.ledger.execute("DELETE FROM environments WHERE owner = ?", owner)
        self._core.ledger.after_commit(release, first=True)

    def owners_in(self, session_id: str) -> list[str]:
        rows = self._core.ledger.all("SELECT owner FROM environments WHERE session_id = ?", session_id)
        return [row["owner"] for row in rows]

    def forget_session(self, session_id: str) -> None:
        for owner in self.owners_in(session_id):
            self.forget(owner)

    def after_crash(self, owner: str | None) -> dict[str, str]:
        """What the owner's commands get once its caller's environment is gone, as after a reboot."""
        return self.unattended((self._row(owner) or [{}])[0])

    def unattended(self, stored: Mapping[str, str]) -> dict[str, str]:
        """The environment of a command that has no caller, only these stored variables of one."""
        return {**os.environ, **stored, **self._env_file()}

    def _of(self, owner: str | None) -> Mapping[str, str]:
        stored, unstored = self._row(owner) or ({}, [])
        held = self.held.get(owner or "")
        if held is not None and all(name in held for name in unstored):
            return held
        return {**self.unattended(stored), **(held or {})}

    def _owner(self, session_id: str | None, owner: str | None) -> str | None:
        return self._core.ledger.value("SELECT owner FROM environments WHERE owner = ?", owner) or session_id

    def for_command(
        self, session_id: str | None, owner: str | None = None, env: Mapping[str, str] | None = None
    ) -> dict[str, str]:
        """The environment of a session's command: `env` if given, else the owner's, else the session's."""
        env = self._of(self._owner(session_id, owner)) if env is None else env
        result = {**without_identity(env), "MONITORD_HOME": self._core.paths.home}
        return {**result, "MONITORD_SESSION_ID": session_id} if session_id else result

    def lost(self, session_id: str | None, owner: str | None = None) -> list[str]:
        """The variables that the caller had, and that `for_command` no longer gives."""
        owner = self._owner(session_id, owner)
        if not (row := self._row(owner)) or not row[1]:
            return []
        env = self._of(owner)
        return [name for name in row[1] if name not in env]

    def secrets(self) -> set[str]:
        """Of every environment that a command may have."""
        unattended = secrets_in({**os.environ, **self._env_file(complain=False)})
        return set(unattended).union(*(env.secrets for env in self._shared.values()))

    def _env_file(self, *, complain: bool = True) -> dict[str, str]:
        path = self._core.paths.env
        if not os.path.isfile(path) or not os.access(path, os.R_OK):
            return {}
        from dotenv.parser import parse_stream

        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            entries = list(parse_stream(file))
        found = {}
        for key, value, (text, line), error in entries:
            if not (error or (key and (value is None or "=" in key)) or "\0" in text):
                found.update({key: value} if key and value is not None else {})
            elif complain:
                self._core.notices.add(
                    None,
                    "config",
                    f"{path}: line {line} is not NAME=value in UTF-8, and was left out.",
                    once=f"env {os.stat(path).st_mtime_ns}",
                )
        return found
