"""Keeps a host's slots full, and its daemon and the database agreed on which jobs it has."""

from typing import Any

import anyio
import msgspec

from monitord.client.aio import AsyncClient
from monitord.errors import Invalid
from monitord.fleet import jobs
from monitord.fleet.database import Database, Row, opened
from monitord.fleet.hosts import Member
from monitord.fleet.lease import Lease
from monitord.fleet.model import Assignment


class Rejoin(Exception):
    """What the database knows of this worker is out of date."""


class Bell:
    """An event that can ring again. A ring while nobody waits is kept for the next wait."""

    def __init__(self) -> None:
        self._event = anyio.Event()

    def ring(self) -> None:
        self._event.set()

    async def wait(self) -> None:
        await self._event.wait()
        self._event = anyio.Event()


class Slots:
    def __init__(
        self,
        daemon: AsyncClient,
        database: Database,
        member: Member,
        profiles: list[str],
        worker_id: int,
        lease: Lease,
    ) -> None:
        self._daemon, self._database, self._member, self._profiles = daemon, database, member, profiles
        self._me = member.name, worker_id
        self._lock = anyio.Lock()  # Or a job that has just been released could look like one never started.
        self.bell = Bell()
        self.lease = lease  # From the last heartbeat. It covers whatever the database says this worker holds.

    async def confirm(self, job_ids: list[str]) -> None:
        if job_ids:
            await self._daemon.call("fleet.slots.confirm", ids=job_ids, lease=msgspec.to_builtins(self.lease))

    async def report(self) -> None:
        while True:
            ended = msgspec.convert(await self._daemon.call("fleet.slots.wait"), list[Assignment])
            async with self._lock:
                for job in ended:
                    await jobs.finish(self._database, job, *self._me)
                    await self._daemon.call("fleet.slots.release", id=job.id)
            self.bell.ring()

    async def fill(self) -> None:
        queues = queues_of(self._member, self._profiles)
        while True:
            async with self._lock:
                free = self._member.slots - await self._reconcile()
                # One at a time, so that hosts which are told of the same jobs share them.
                if queues and free > 0 and (job := await jobs.fetch(self._database, queues, *self._me)):
                    await self._start(job, job["args"])
                    continue
            await self.bell.wait()

    async def _reconcile(self) -> int:
        """Returns how many slots are in use."""
        view = await self._daemon.call("fleet.slots.list")
        if view["profiles"] != self._profiles:
            raise Rejoin
        held, used = await jobs.held_by(self._database, self._me[1]), 0
        for local in msgspec.convert(view["jobs"], list[Assignment]):
            known = held.pop(local.id, None)
            if local.state in ("done", "failed"):
                used += 1  # Until `report` has told the database, whose count must stay within the slots too.
            elif (known and known["session"]) or await jobs.keep(self._database, local, *self._me):
                used += 1
                if local.state == "held":
                    await self.confirm([local.id])
            else:
                await self._daemon.call("fleet.slots.release", id=local.id)
        for job in held.values():  # Taken by a worker that died before it could start them.
            await self._start(job, await jobs.arguments(self._database, job["id"]))
        return used + len(held)

    async def _start(self, job: Row, args: Any) -> None:
        try:
            body = opened(args)[1]
            if not isinstance(body, dict) or body.get("key") != job["id"]:
                raise Invalid("it is malformed")
            lease = msgspec.to_builtins(self.lease)
            await self._daemon.call("fleet.slots.start", job=body, attempt=job["attempts"], lease=lease)
        except Invalid as error:
            cause = f"its host could not read it: {error.cause}"
            failed = Assignment(id=job["id"], session=None, state="failed", error=cause)
            await jobs.finish(self._database, failed, *self._me)


def queues_of(member: Member, profiles: list[str]) -> list[str]:
    return [jobs.queue_of(pool, profile) for pool in member.pools for profile in profiles]
