"""Takes a dream from its start to its receipt: prepare, the session's one turn, finish.

The ledger has at most one dream, and its row says which step is next. So a new daemon joins that step where
the last one left it.
"""

from collections.abc import Mapping

import anyio
import msgspec
from msgspec.structs import replace

from monitord.clock import DAY, MINUTE, iso
from monitord.errors import Invalid, MonitordError, Refused
from monitord.sessions.caller import A_JOB
from monitord.sessions.core import Core
from monitord.sessions.model import dump, new_id
from monitord.vault import tasks
from monitord.vault.confinement import Confinement
from monitord.vault.errands import Errands, Interrupted, OutOfRoom
from monitord.vault.receipts import Receipt
from monitord.vault.settings import Vault, excluded

_BRAKE_GROUP = "dreams"
_MOST_RESTARTS = 3


class Dream(msgspec.Struct):
    receipt: Receipt
    vault: Vault
    asked_by: str | None  # The session or the job that asked for it.
    step: str = "prepare"
    message_id: str | None = None
    restarts: int = 0
    joined: bool = False  # Someone has asked for a dream while this one ran.
    exclude: tuple[str, ...] = ()

    def fail(self, problem: str) -> None:
        self.receipt = replace(self.receipt, state="failed", problems=[problem])
        self.step = "finish"


class Dreams:
    def __init__(self, core: Core, errands: Errands) -> None:
        self._core, self._errands = core, errands
        self._driver: anyio.CancelScope | None = None
        self._ended = anyio.Event()
        self._abandoned: tuple[str, str] | None = None  # The last dream that got no receipt, and what to say.

    def current(self) -> Dream | None:
        stored = self._core.ledger.value("SELECT dream FROM vault_dream")
        return msgspec.json.decode(stored, type=Dream) if stored else None

    def of_session(self, session_id: str) -> Dream | None:
        dream = self.current()
        return dream if dream and dream.receipt.session_id == session_id else None

    def confinement(self, dream: Dream) -> Confinement:
        return Confinement(dream.vault, dream.exclude, self._errands.state, dream.receipt.id)

    def begin(
        self,
        vault: Vault,
        *,
        dry_run: bool = False,
        schedule: str | None = None,
        asked_by: str | None = None,
        env: Mapping[str, str] | None = None,
        problem: str | None = None,
    ) -> Dream:
        """None may be under way. With a `problem`, it only leaves a receipt and a notice."""
        core = self._core
        receipt = Receipt(new_id("drm"), vault.dir, iso(core.clock.now()), dry_run=dry_run, schedule=schedule)
        dream = Dream(receipt, vault, asked_by)
        try:
            dream.exclude = excluded(core.config, vault.dir)
        except Invalid as mistake:
            problem = problem or " ".join(filter(None, (mistake.cause, mistake.fix)))
        if problem:
            dream.fail(problem)
        with core.ledger.transaction():
            core.ledger.execute("INSERT INTO vault_dream VALUES (1, ?)", dump(dream))
            core.environments.remember(receipt.id, None, env)
            core.ledger.after_commit(self.start)
        return dream

    def start(self) -> None:
        if not self._driver and self.current():
            self._driver = anyio.CancelScope()
            self._core.spawn(self._drive, give_up=self._give_up)

    def stop(self) -> None:
        """The module is being disabled. The receipt is written when it is enabled again."""
        if self._driver:
            self._driver.cancel()
        if (dream := self.current()) and dream.step != "finish":
            self.cut_short(dream, "The vault module was disabled during the dream.")
        self._ended.set()

    def cut_short(self, dream: Dream, problem: str) -> None:
        with self._core.ledger.transaction():
            self._errands.forget(_key(dream))
            dream.fail(problem)
            self._end_session(dream)

    def _give_up(self, cause: str) -> None:
        self._driver = None
        if dream := self.current():
            if dream.receipt.state == "failed":
                self._abandon(dream, f"The cause was {cause}.")
            else:
                self.cut_short(dream, f"It could not go on because {cause}.")
                self.start()

    def _abandon(self, dream: Dream, why: str) -> None:
        text = f"Dream {dream.receipt.id} failed, and its receipt cannot be written. {why}"
        with self._core.ledger.transaction():
            self._core.notices.add(None, "dream.failed", text, dreamId=dream.receipt.id)
            self._abandoned = dream.receipt.id, text
            self._remove(dream, "failed")

    def _remove(self, dream: Dream, state: str) -> None:
        """Call in a transaction."""
        core, dream_id = self._core, dream.receipt.id
        self._errands.forget(_key(dream))
        core.ledger.execute("DELETE FROM vault_dream")
        core.environments.forget(dream_id)
        core.logs.emit(None, "trace", kind="vault/dream", payload={"id": dream_id, "state": state})

        def announce() -> None:
            self._ended.set()
            self._ended = anyio.Event()
            core.targets.finished(dream_id)

        core.ledger.after_commit(announce)

    async def wait(self, dream_id: str) -> None:
        while (dream := self.current()) and dream.receipt.id == dream_id and not self._ended.is_set():
            await self._ended.wait()
        if self._abandoned and self._abandoned[0] == dream_id:
            raise Refused(self._abandoned[1])

    def join(self, dream: Dream) -> None:
        """A nightly dream is from now on one that somebody waits for."""
        if dream.receipt.schedule and dream.step != "finish":
            with self._core.ledger.transaction():
                self._core.ledger.execute(
                    "UPDATE vault_dream SET dream = ?", dump(replace(dream, joined=True))
                )
                if dream.receipt.session_id:
                    self._core.changed(dream.receipt.session_id)

    async def end_if_stalled(self) -> None:
        """A nightly dream whose agent cannot start would be in the way for a day, and then so would the next."""
        dream = self.current()
        if dream and (message := self._core.queue.find(dream.message_id)) and message.retry_at:
            self.join(dream)
            await self.wait(dream.receipt.id)

    async def _drive(self) -> None:
        steps = {"prepare": self._prepare, "turn": self._await_turn, "finish": self._finish}
        if self._driver and self._driver.cancel_called:
            return
        with anyio.CancelScope() as self._driver:
            while dream := self.current():
                await steps[dream.step](dream)
            self._driver = None

    async def _prepare(self, dream: Dream) -> None:
        core, key = self._core, _key(dream)
        if (reply := await self._run(dream, tasks.Prepare(dream.receipt, exclude=dream.exclude))) is None:
            return
        prompt = msgspec.json.decode(reply, type=str | None)
        with core.ledger.transaction():
            self._errands.forget(key)
            dream.step = "finish"
            if prompt is None:
                dream.receipt.state = "skipped"
            elif dream.vault.setup:
                self._start_session(dream, prompt)
            self._save(dream)

    def _start_session(self, dream: Dream, prompt: str) -> None:
        core, receipt = self._core, dream.receipt
        given = core.environments.held.get(receipt.id) or core.environments.unattended(dream.vault.env)
        setup, env = self.confinement(dream).session(given)
        session = core.sessions.create(
            setup,
            id=receipt.id.replace("drm_", "dream-"),
            created_by=dream.asked_by,
            env=env,
            brake_group=_BRAKE_GROUP,
        )
        origin = "schedule" if receipt.schedule else "send" if dream.asked_by else "user"
        source = receipt.schedule or (None if dream.asked_by == A_JOB else dream.asked_by)
        message = core.queue.add(session, origin, prompt, source=source, data={"lastOfSession": True})
        dream.step, dream.message_id, receipt.session_id = "turn", message.id, session.id

    async def _await_turn(self, dream: Dream) -> None:
        core, session_id = self._core, dream.receipt.session_id
        assert session_id
        while (message := core.queue.find(dream.message_id)) and message.state in ("queued", "running"):
            if message.retry_at and (not dream.receipt.schedule or self._is_joined()):
                break  # Someone is waiting, and would rather hear why than sit through a day of retries.
            if core.sessions.get(session_id).state == "closed":
                core.turns.interrupt(session_id)
            await core.next_change(session_id)
        dream.step = "finish"
        if not message or message.state == "removed" or core.sessions.get(session_id).state == "closed":
            dream.fail("It was cancelled: its session was closed, or its message removed.")
        elif message.state != "done":
            dream.fail(f"Its turn failed: {message.error}.")
        self._end_session(dream)

    def _end_session(self, dream: Dream) -> None:
        core = self._core
        with core.ledger.transaction():
            if session := core.sessions.find(dream.receipt.session_id or ""):
                core.sessions.close(session)
                core.ledger.after_commit(lambda: core.turns.interrupt(session.id))
            self._save(dream)

    async def _finish(self, dream: Dream) -> None:
        core, receipt = self._core, dream.receipt
        if (reply := await self._run(dream, tasks.Finish(receipt, exclude=dream.exclude))) is None:
            return
        finished = msgspec.json.decode(reply, type=tasks.Finished)
        with core.ledger.transaction():
            self._remove(dream, finished.state)
            if finished.problem and not dream.vault.copied:
                text = (
                    f"Dream {receipt.id} changed no note. {finished.problem}"
                    f" See `monitord vault receipts {receipt.id}`."
                )
                core.notices.add(None, f"dream.{finished.state}", text, dreamId=receipt.id)

    async def _run(self, dream: Dream, task: tasks.Task) -> bytes | None:
        """The worker's reply, or None once the ledger says what follows from its failure."""
        core, key = self._core, _key(dream)
        try:
            return await self._errands.run(key, task)
        except MonitordError as error:
            stuck = False
            if isinstance(error, Interrupted) and dream.restarts < _MOST_RESTARTS:
                dream.restarts += 1
            elif dream.receipt.state != "failed":
                dream.fail(error.cause)
            elif not (stuck := isinstance(error, OutOfRoom)):
                self._abandon(dream, " ".join(filter(None, (error.cause, error.fix))))
                return None
            with core.ledger.transaction():
                self._errands.forget(key)
                self._save(dream)
                if stuck:  # Not even the receipt can be written.
                    text = (
                        f"Dream {dream.receipt.id} cannot end yet, and is tried every minute. {error.cause}"
                    )
                    core.notices.add(None, "vault", text, once=dream.receipt.id, again_after=DAY)
        if stuck:
            with core.timer.move_on_after(MINUTE):
                await anyio.sleep_forever()
        return None

    def _is_joined(self) -> bool:
        dream = self.current()
        return bool(dream and dream.joined)

    def _save(self, dream: Dream) -> None:
        dream.joined = self._is_joined()  # A step's own copy is from before it began.
        self._core.ledger.execute("UPDATE vault_dream SET dream = ?", dump(dream))


def _key(dream: Dream) -> str:
    return f"{dream.receipt.id}-{dream.step}"
