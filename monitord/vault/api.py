"""The vault's socket methods. A worker's JSON is passed on as it is, never parsed on the loop."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import anyio
import msgspec
import orjson

from monitord.environment import storable_env
from monitord.errors import Invalid, Refused
from monitord.paths import make_folder
from monitord.sessions import outlook
from monitord.sessions.caller import Caller
from monitord.sessions.model import Json, Session
from monitord.sessions.operations import Params, check_text, operation
from monitord.sessions.store import RunnerParams, Setup
from monitord.vault import confinement, tasks
from monitord.vault.dreams import Dream
from monitord.vault.settings import LIFT_HOLD, Vault, excluded, night_off

if TYPE_CHECKING:
    from monitord.vault.part import VaultPart

Limit = Annotated[int, msgspec.Meta(ge=1, le=100_000)]
Name = Annotated[str, msgspec.Meta(max_length=1000)]
Tags = Annotated[tuple[Name, ...], msgspec.Meta(max_length=100)]


class Init(RunnerParams, frozen=True):
    dir: Name | None = None
    no_sandbox: bool = False


class Save(Params, frozen=True):
    title: Name
    message: str
    folder: Name = ""
    tag: Tags = ()


class Search(Params, frozen=True):
    query: Name
    limit: Limit = 10


class Read(Params, frozen=True):
    note: Name


class Check(Params, frozen=True):
    limit: Limit | None = None


class StartDream(Params, frozen=True):
    dry_run: bool = False
    no_wait: bool = False


class ForDream(Params, frozen=True):
    id: Name


class Receipts(Params, frozen=True):
    id: Name | None = None
    note: Name | None = None
    limit: Limit = 20


class Undo(Params, frozen=True):
    id: Name | None = None
    keep_edits: bool = False


class VaultApi:
    def __init__(self, part: VaultPart, *, for_a_model: bool = False) -> None:
        self.part, self._core, self._for_a_model = part, part.core, for_a_model

    @operation("vault.init")
    async def init(self, params: Init, caller: Caller) -> Json:
        part, old = self.part, self.part.vault
        setup = self._runner(params, caller)
        if params.dir is None:
            path = old.dir if old else self._core.paths.join("notes")
        else:
            path = caller.path(check_text(params.dir, "DIR", 4096), "/")
        path = await anyio.to_thread.run_sync(_make_vault, path, part.errands.state.root)
        await part.dreams.end_if_stalled()
        if old and old.copied and (dream := part.dreams.current()):  # It only has its receipt left to write.
            await part.dreams.wait(dream.receipt.id)
        if dream := part.dreams.current():
            raise _in_the_way(dream)
        if old and old.copied:
            if self._core.sessions.is_automatic(caller):
                raise Refused(old.why_held, "Only a person can change that, with `monitord vault init`.")
            await self._ask(tasks.AdoptCopy(path))
        if old and not setup:
            part.settle_on(Vault(path, old.setup, old.env, old.no_sandbox or params.no_sandbox))
        else:
            env = storable_env(caller.env or {}, self._core.config.current.stored_variables)
            part.settle_on(Vault(path, setup, env, params.no_sandbox))
        return self.show(Params(), caller)

    def _runner(self, params: Init, caller: Caller) -> Setup | None:
        if params.cwd is not None:
            raise Invalid("A dream's session runs in its copy of the vault, so it takes no cwd.")
        setup = self._core.sessions.setup(params, Caller(caller.env, "/"))
        if setup.runner == "pull" and (params.turn_timeout or params.max_turns_per_hour is not None):
            raise Invalid("--turn-timeout and --max-turns-per-hour go with --agent or --exec.")
        return None if setup.runner == "pull" else setup

    @operation("vault.show")
    def show(self, params: Params, caller: Caller) -> Json:
        part, core, vault = self.part, self._core, self.part.required()
        part.follow_config()
        warnings, nightly = confinement.warnings(vault), None
        try:
            exclude = excluded(core.config, vault.dir)
        except Invalid as mistake:
            exclude = ()
            warnings.append(f"{mistake.cause} Until that is mended, dreams and agents' requests fail.")
        if not vault.setup:
            warnings.append(
                "Dreams only repair links. For one that merges notes too, run `monitord vault init --agent A`."
            )
        try:
            mode = part.dream_mode()
            if vault.copied:
                warnings.append(f"{vault.why_held} {LIFT_HOLD}")
            elif mode.enabled and core.targets.scheduler_active and "workers" in part.surfaces:
                nightly = {"time": "{}:{:02}".format(*mode.hour_and_minute), "timezone": mode.timezone}
                warnings += self._nightly_warnings(vault.setup, caller)
            elif mode.enabled:
                warnings.append(
                    "Nothing schedules dreams, so run `monitord vault dream`, or enable the scheduler."
                )
        except Invalid as mistake:
            warnings.append(night_off(mistake))
        dream = part.dreams.current()
        return {
            "dir": vault.dir,
            "runner": vault.setup and vault.setup.runner,
            "nightly": nightly,
            "exclude": exclude,
            "dreaming": dream and dream.receipt.id,
            "warnings": warnings,
        }

    def _nightly_warnings(self, setup: Setup | None, caller: Caller) -> list[str]:
        """Ask the runner about a session with this caller's environment, which a nightly dream will lack."""
        core, name = self._core, "nightly dream"
        session = setup and Session(name, setup.runner, setup.options, "/", "open", None, 0, None, 0, 0, "")
        core.environments.hold(name, caller.env or {})
        try:
            found = (
                core.runners[session.runner].warnings(session)
                if session and session.runner in core.runners
                else []
            )
        finally:
            core.environments.forget(name)
        starts = "A nightly dream starts without your shell's variables, as after a reboot."
        return [*(f"{starts} {warning}" for warning in found), *outlook.warnings(core, None, caller)]

    @operation("vault.save")
    async def save(self, params: Save, caller: Caller) -> orjson.Fragment:
        vault, own = self.part.writable(), self._not_dreaming(caller)
        title, text = check_text(params.title, "TITLE", 4096), check_text(params.message, "TEXT", 1 << 20)
        return await self._ask(
            tasks.Save(
                vault.dir, title, text, params.folder, params.tag, own, exclude=self._kept_from(caller)
            )
        )

    @operation("vault.search", waits=True)
    async def search(self, params: Search, caller: Caller) -> orjson.Fragment:
        return await self._ask(
            tasks.Search(
                self.part.required().dir, params.query, params.limit, exclude=self._kept_from(caller)
            )
        )

    @operation("vault.read", waits=True)
    async def read(self, params: Read, caller: Caller) -> orjson.Fragment:
        return await self._ask(
            tasks.Read(self.part.required().dir, params.note, exclude=self._kept_from(caller))
        )

    @operation("vault.check", waits=True)
    async def check(self, params: Check, caller: Caller) -> orjson.Fragment:
        return await self._ask(
            tasks.Check(self.part.required().dir, params.limit, exclude=self._kept_from(caller))
        )

    @operation("vault.dream", waits=True)
    async def dream(self, params: StartDream, caller: Caller) -> object:
        """Joins a dream of the same kind that is under way, so that a request sent again starts no second."""
        part = self.part
        self._not_dreaming(caller)
        await part.dreams.end_if_stalled()
        vault, dream = part.writable(), part.dreams.current()
        if not dream:
            dream = part.dreams.begin(
                vault, dry_run=params.dry_run, asked_by=self._core.sessions.actor(caller), env=caller.env
            )
        elif dream.receipt.dry_run == params.dry_run:
            part.dreams.join(dream)
        else:
            raise _in_the_way(dream)
        return _under_way(dream) if params.no_wait else await self.wait(ForDream(id=dream.receipt.id), caller)

    @operation("vault.wait", waits=True)
    async def wait(self, params: ForDream, caller: Caller) -> orjson.Fragment:
        await self.part.dreams.wait(params.id)
        return await self._ask(tasks.ShowReceipt(params.id))

    @operation("vault.receipts", waits=True)
    async def receipts(self, params: Receipts, caller: Caller) -> object:
        dream = self.part.dreams.current()
        if params.id is None:
            return await self._ask(
                tasks.ListReceipts(dream.receipt if dream else None, params.note, params.limit)
            )
        if dream and dream.receipt.id == params.id:
            return _under_way(dream)
        return await self._ask(tasks.ShowReceipt(params.id))

    @operation("vault.undo")
    async def undo(self, params: Undo, caller: Caller) -> orjson.Fragment:
        self._not_dreaming(caller)
        return await self._ask(tasks.Undo(self.part.writable().dir, params.id, params.keep_edits))

    def _kept_from(self, caller: Caller) -> tuple[str, ...]:
        if self._for_a_model or self._core.sessions.is_automatic(caller):
            return excluded(self._core.config, self.part.required().dir)
        return ()

    def _not_dreaming(self, caller: Caller) -> str | None:
        """The caller's session. A dream's own may change the vault only through its copy."""
        own = self._core.sessions.of_caller(caller)
        if own and self.part.dreams.of_session(own.id):
            raise Refused("A dream cannot do this.", "Edit the notes in the working directory instead.")
        return own.id if own else None

    async def _ask(self, task: tasks.Task) -> orjson.Fragment:
        return orjson.Fragment(await self.part.errands.ask(task))


def _in_the_way(dream: Dream) -> Refused:
    session = dream.receipt.session_id if dream.step == "turn" else None
    cancel = f", or cancel it with `monitord sessions close {session}`" if session else ""
    return Refused(f"Dream {dream.receipt.id} is under way.", f"Try again when it has ended{cancel}.")


def _under_way(dream: Dream) -> Json:
    return {**msgspec.to_builtins(dream.receipt), "diff": None, "diffFile": None}


def _make_vault(given: str, state: Path) -> str:
    try:
        path = Path(os.path.realpath(given))
        str(path).encode()
        inside = state.is_relative_to(path) and state.relative_to(path).parts
        if path.is_relative_to(state) or (inside and not any(part.startswith(".") for part in inside)):
            raise Invalid(f"{path} would hold monitord's own copies of the notes.", "Choose another folder.")
        make_folder(str(path))
        os.listdir(path)
    except (OSError, ValueError) as error:
        why = (
            "it is not a folder" if isinstance(error, FileExistsError) else getattr(error, "strerror", error)
        )
        raise Invalid(f"{given[:300]!r} cannot be a vault: {why}.", "Choose another folder.") from None
    return str(path)
