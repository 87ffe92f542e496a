"""The vault in a daemon: its settings, the reminder, and the nightly dream's place in the scheduler."""

from collections.abc import Iterable
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from monitord.clock import MINUTE
from monitord.errors import Invalid, NotFound, Refused
from monitord.process.launch import Command
from monitord.sessions.caller import Caller
from monitord.sessions.core import Core
from monitord.sessions.model import Message, Session, dump
from monitord.sessions.part import Part
from monitord.sessions.targets import Firing, Standing, Started
from monitord.vault.api import VaultApi
from monitord.vault.dreams import Dreams
from monitord.vault.errands import Errands
from monitord.vault.settings import LIFT_HOLD, DreamMode, Vault, night_off
from monitord.vault.tools import VaultTools

_MIGRATIONS = [
    """
    -- The checks prevent a second vault, and a second dream at once.
    CREATE TABLE vault (only INTEGER PRIMARY KEY CHECK (only = 1), settings TEXT NOT NULL);
    CREATE TABLE vault_dream (only INTEGER PRIMARY KEY CHECK (only = 1), dream TEXT NOT NULL);
    CREATE TABLE vault_prompts (
        session_id TEXT PRIMARY KEY REFERENCES sessions ON DELETE CASCADE,
        prompts INTEGER NOT NULL
    );
    """
]
_KIND = "dream"
_REMIND_EVERY = 3
_CONVERSATIONS_KEPT = 1000
_REMINDER = (
    "If you have learned something that a later session will need, such as a decision, a fix or a fact about"
    " this project, keep it in the vault with the vault_save tool or `monitord vault save TITLE TEXT`."
    " vault_search or `monitord vault search WORDS` finds what is there. Save no secrets."
)


class VaultPart(Part):
    def __init__(self, core: Core, surfaces: frozenset[str]) -> None:
        super().__init__(core)
        core.ledger.migrate("vault", _MIGRATIONS)
        self.surfaces = surfaces
        self.errands = Errands(core)
        self.dreams = Dreams(core, self.errands)
        stored = core.ledger.value("SELECT settings FROM vault")
        self.vault = msgspec.json.decode(stored, type=Vault) if stored else None
        self._standing: Standing | str | None = "not yet stated"
        self._typed: dict[str, int] = {}  # Prompts by conversation, the longest idle first.
        self._apis = (VaultApi(self), VaultTools(VaultApi(self, for_a_model=True)))

    def apis(self) -> Iterable[object]:
        return self._apis

    def start(self) -> None:
        with self.core.ledger.transaction():
            if self.core.holds.is_new_copy("vault") and self.vault:
                self._leave_to_the_original(replace(self.vault, copied=True))
        self.errands.start()
        self.dreams.start()
        if "workers" in self.surfaces:
            self.core.targets.register(_KIND, _Nightly(self), module="vault")
        self.core.timer.set(self, 0, self.follow_config)

    def _leave_to_the_original(self, vault: Vault) -> None:
        """Both state folders name the same notes, and the original may be in the middle of changing them."""
        with suppress(FileNotFoundError):
            self.errands.state.journal.replace(self.errands.state.copied_journal)
        if dream := self.dreams.current():
            self.dreams.cut_short(
                replace(dream, vault=vault), "It began in the state folder that this one is a copy of."
            )
        self.settle_on(vault)
        self.core.notices.add(None, "copied", f"{vault.why_held} {LIFT_HOLD}", deliver=False)

    def stop(self) -> None:
        self.core.timer.cancel(self)
        self.core.targets.unregister(_KIND)
        self.dreams.stop()

    def required(self) -> Vault:
        if not self.vault:
            raise NotFound("There is no vault yet.", "Make one with `monitord vault init [DIR]`.")
        return self.vault

    def writable(self) -> Vault:
        if (vault := self.required()).copied:
            raise Refused(vault.why_held, LIFT_HOLD)
        return vault

    def settle_on(self, vault: Vault) -> None:
        with self.core.ledger.transaction():
            self.core.ledger.execute("REPLACE INTO vault VALUES (1, ?)", dump(vault))
        self.vault = vault
        self.core.operations.tools_changed()

    def dream_mode(self) -> DreamMode:
        from monitord.zones import find_zone  # Not needed until there is a vault.

        mode = self.core.config.section("dream_mode", DreamMode)
        try:
            return replace(mode, timezone=find_zone(mode.timezone).key)
        except Invalid as error:
            raise Invalid(
                f"{self.core.paths.config}: dream_mode.timezone: {error.cause}", error.fix
            ) from None

    def follow_config(self) -> None:
        """Tell the scheduler when to dream. An edit of config.toml is noticed within a minute."""
        core = self.core
        if not self.vault or "workers" not in self.surfaces:
            return
        core.timer.after(self, MINUTE, self.follow_config)
        try:
            mode = self.dream_mode()
        except Invalid as mistake:
            core.notices.add(None, "config", night_off(mistake), once=mistake.cause)
            return
        hour, minute = mode.hour_and_minute
        standing = Standing(
            _KIND, "vault", f"{minute} {hour} * * *", mode.timezone, "[dream_mode] in config.toml"
        )
        if (wish := standing if mode.enabled and not self.vault.copied else None) != self._standing:
            self._standing = wish
            core.targets.keep(_KIND, wish)

    def prompt_note(self, session: Session, message: Message) -> str | None:
        if not self._reminds() or self.dreams.of_session(session.id):
            return None
        step = 0 if message.attempts else 1  # A prompt that never arrived does not count twice.
        count = self.core.ledger.all(
            "INSERT INTO vault_prompts VALUES (?, 1) ON CONFLICT DO UPDATE SET prompts = prompts + ?"
            " RETURNING prompts",
            *(session.id, step),
        )[0][0]
        return None if count % _REMIND_EVERY else _REMINDER

    def turn_command(self, session: Session, command: Command) -> Command:
        if not (dream := self.dreams.of_session(session.id)):
            return command
        return self.dreams.confinement(dream).command(session.runner, command)

    def typed_note(self, conversation_id: str) -> str | None:
        """Most conversations that people type in are no session of monitord's, so these are counted in memory."""
        if not self._reminds():
            return None
        count = self._typed[conversation_id] = self._typed.pop(conversation_id, 0) + 1
        if len(self._typed) > _CONVERSATIONS_KEPT:
            del self._typed[next(iter(self._typed))]
        return None if count % _REMIND_EVERY else _REMINDER

    def _reminds(self) -> bool:
        return self.vault is not None and "agent_tools" in self.surfaces

    def offers(self, tool: str, caller: Caller) -> bool:
        return not tool.startswith("vault_") or self.vault is not None


class _Nightly:
    """The dream as a schedule's target."""

    def __init__(self, part: VaultPart) -> None:
        self._part = part

    def resolve(self, ref: str) -> str:
        self._part.required()
        return ref

    def fire(self, ref: str, firing: Firing) -> Started:
        part, problem = self._part, None
        try:
            if not part.dream_mode().enabled:
                problem = "Dream Mode has just been switched off."
            part.writable()
        except (Invalid, Refused) as mistake:
            problem = mistake.cause
        dream = part.dreams.current() or part.dreams.begin(
            part.required(), schedule=firing.schedule, problem=problem
        )
        return Started(dream.receipt.id)

    def is_running(self, work_id: str) -> bool:
        dream = self._part.dreams.current()
        return dream is not None and dream.receipt.id == work_id


def create(core: Core, surfaces: frozenset[str]) -> Part:
    return VaultPart(core, surfaces)
