"""The fleet as a part of the daemon: `HOST/S`, `fleet submit`, and the socket methods that the worker calls."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec

from monitord.clock import DAY
from monitord.errors import Refused
from monitord.fleet import assignments, inbox, tables
from monitord.fleet.assignments import Assignments
from monitord.fleet.inbox import Inbox
from monitord.fleet.lease import Lease
from monitord.fleet.model import Name, Submission, check_name, digest
from monitord.fleet.outbox import Outbox, StandIn
from monitord.sessions.caller import Caller
from monitord.sessions.core import Core
from monitord.sessions.model import STAND_IN, Json, Message, Session, Wait, new_id
from monitord.sessions.operations import Params, check_text, operation
from monitord.sessions.part import Part
from monitord.sessions.queue import MAX_MESSAGE, MAX_QUEUED


class Submit(Params, frozen=True):
    message: str
    profile: str
    pool: str = "default"
    key: str | None = None


class Join(Params, frozen=True):
    name: Name | None = None  # None leaves the fleet.


class Take(Params, frozen=True):
    sent: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 0  # The `seq` of the last row that the database has.
    wait: bool = False


class Receive(Params, frozen=True):
    host: Name
    items: list[Any]


class Warn(Params, frozen=True):
    text: str
    once: str | None = None  # None if it is about something that could not be read.
    kind: Literal["waiting", "worker"] = "waiting"


class Start(Params, frozen=True):
    job: Submission
    attempt: Annotated[int, msgspec.Meta(ge=1)]
    lease: Lease | None = None  # None is a whole one, from now.


class Confirm(Params, frozen=True):
    ids: list[str]
    lease: Lease


class ForJob(Params, frozen=True):
    id: str


class Fleet(Part):
    def __init__(self, core: Core) -> None:
        super().__init__(core)
        core.ledger.migrate("fleet", tables.MIGRATIONS)
        self.outbox = Outbox(core)
        self.inbox = Inbox(core, self.outbox)
        self.assignments = Assignments(core)
        core.runners[STAND_IN] = StandIn(self.outbox)

    @property
    def name(self) -> str | None:
        name: str | None = self.core.ledger.value("SELECT name FROM fleet_host")
        return name

    def start(self) -> None:
        with self.core.ledger.transaction():
            if self.core.holds.is_new_copy("fleet"):
                self._become_a_new_host()
        self.assignments.hold_all()
        if self.outbox.length:
            self.outbox.ring()

    def _become_a_new_host(self) -> None:
        """With the original's identity, a copy's worker would take its name, its mail and its jobs."""
        if name := self.name:
            text = (
                f"This state folder is a copy of the fleet host {name}, so it has left the fleet. Run `monitord fleet"
                f" join --name NEW`, or if it replaces the original, `monitord fleet join --name {name} --take-over`."
            )
            self.core.notices.add(None, "copied", text, deliver=False)
        self.core.ledger.execute("UPDATE fleet_host SET identity = lower(hex(randomblob(16))), name = NULL")
        self.assignments.disown_all()

    def resolve(self, address: str) -> Session | None:
        host, _, name = address.partition("/")
        if not (own := self.name):
            return None
        return (
            self.core.sessions.get(name) if host.lower() == own else self.outbox.stand_in(host.lower(), name)
        )

    def changed(self, session_id: str) -> None:
        if session_id in self.outbox.stand_ins:
            self.outbox.ring()
        else:
            self.assignments.changed(session_id)

    def closing(self, session: Session) -> None:
        if session.runner == STAND_IN:
            self.outbox.closing(session)
        else:
            self.assignments.closing(session)

    def waiting_on(self, session_id: str) -> Iterable[Wait]:
        return self.assignments.waiting_on(session_id)

    def prompt_note(self, session: Session, message: Message) -> str | None:
        return inbox.prompt_note(message) or assignments.prompt_note(message)

    @operation("fleet.submit")
    def submit(self, params: Submit, caller: Caller) -> Json:
        core = self.core
        check_text(params.message, "MESSAGE", MAX_MESSAGE)
        if self.outbox.length >= MAX_QUEUED:
            raise Refused(
                f"This host already holds the limit of {MAX_QUEUED:,} items for the fleet.",
                "See `monitord fleet status`.",
            )
        own = core.sessions.of_caller(caller)
        job = Submission(
            key=new_id("job")
            if params.key is None
            else f"job_{digest(check_text(params.key, '--key', 512))}",
            pool=check_name(params.pool, "pool"),
            profile=check_name(params.profile, "profile"),
            text=params.message,
            conversation=core.turns.conversation(own.id if own else None) or new_id("conv"),
            host=self.name,
            submitter=own.id if own else None,
            brake=self._brake_group(own) if core.sessions.is_automatic(caller) else None,
        )
        self.outbox.put(None, job)
        return {"id": job.key, "pool": job.pool, "profile": job.profile, "warnings": self.outbox.warnings()}

    def _brake_group(self, submitter: Session | None) -> str:
        """A job that submits another passes its own group on, so that a chain is braked however it travels."""
        group = submitter.brake_group if submitter else "jobs"
        return group if group.startswith("fleet ") else f"fleet {self.name or '?'} {digest(group)}"

    @operation("fleet.host.show")
    def show(self, params: Params, caller: Caller) -> Json:
        return {
            "name": self.name,
            "identity": self.core.ledger.value("SELECT identity FROM fleet_host"),
            "relayed": self.outbox.relayed,
            "outbox": self.outbox.waiting,
        }

    @operation("fleet.host.check")
    def check(self, params: Params, caller: Caller) -> None:
        self.assignments.check_profiles(caller)

    @operation("fleet.host.name")
    def rename(self, params: Join, caller: Caller) -> None:
        with self.core.ledger.transaction():
            self.core.ledger.execute("UPDATE fleet_host SET name = ?", params.name)

    @operation("fleet.host.warn")
    def warn(self, params: Warn, caller: Caller) -> None:
        if params.once is None:
            self.inbox.unreadable(params.text)
        else:
            once = f"fleet {params.once}"
            self.core.notices.add(
                None, f"fleet.{params.kind}", params.text[:1000], once=once, again_after=DAY
            )

    @operation("fleet.mail.take", waits=True)
    async def take(self, params: Take, caller: Caller) -> list[Json]:
        if params.sent:
            self.outbox.acknowledge(params.sent)
        return await self.outbox.take() if params.wait else self.outbox.peek()

    @operation("fleet.mail.receive")
    def receive(self, params: Receive, caller: Caller) -> None:
        self.inbox.receive(params.host, params.items, automatic=self.core.sessions.is_automatic(caller))

    @operation("fleet.slots.list")
    def list_slots(self, params: Params, caller: Caller) -> Json:
        return {
            "profiles": self.assignments.usable_profiles(caller),
            "jobs": msgspec.to_builtins(self.assignments.all()),
        }

    @operation("fleet.slots.wait", waits=True)
    async def wait_for_an_end(self, params: Params, caller: Caller) -> Any:
        return msgspec.to_builtins(await self.assignments.ended())

    @operation("fleet.slots.start")
    def start_job(self, params: Start, caller: Caller) -> None:
        self.assignments.start(params.job, params.attempt, params.lease, caller)

    @operation("fleet.slots.confirm")
    def confirm(self, params: Confirm, caller: Caller) -> None:
        self.assignments.confirm(params.ids, params.lease, caller)

    @operation("fleet.slots.release", waits=True)
    async def release(self, params: ForJob, caller: Caller) -> None:
        await self.assignments.release(params.id)
