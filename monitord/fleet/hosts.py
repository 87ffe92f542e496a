"""Hosts in the database: joining, heartbeats, giving up on one, and what `fleet status` shows."""

from collections.abc import Iterator
from datetime import timedelta
from typing import NamedTuple

import msgspec

from monitord.clock import iso
from monitord.errors import NotFound, Refused
from monitord.fleet import jobs, mail
from monitord.fleet.database import Database, Row, opened
from monitord.fleet.model import Letter, Mail, Refusal
from monitord.text import plural
from monitord.version import VERSION

_ONLINE = "(worker_id IS NOT NULL AND NOT stopped AND heartbeat_at > now() - timeout)"


class NameTaken(Refused):
    """Another state folder, or another worker, has this host's name."""


class Member(NamedTuple):
    """What a worker says of its host."""

    name: str
    identity: str  # Of the ledger.
    process: str  # Of this run of `fleet join`.
    timeout: float
    pools: list[str]
    slots: int


async def join(
    database: Database, member: Member, profiles: list[str], *, again: bool, take_over: bool
) -> int:
    """Register a new worker for the host, and return its id. Each connection gets one.

    The worker before it is removed, and procrastinate's foreign key then lets it take no more jobs.
    """
    name, queue = member.name, database.queue
    async with database.transaction():
        await database.all("SELECT pg_advisory_xact_lock(hashtext(%s))", f"monitord host {name}")
        old = await database.one(f"SELECT *, {_ONLINE} AS online FROM hosts WHERE name = %s FOR UPDATE", name)
        if old and again and old["online"] and old["process"] != member.process:
            raise NameTaken(
                f"Another worker has joined the fleet as {name}.", "Give each host its own --name."
            )
        if old and old["identity"] != member.identity and (again or not take_over):
            raise NameTaken(
                f"The name {name} belongs to another machine or state folder.",
                "Choose another --name, or add --take-over if this one replaces it.",
            )
        worker_id = await queue.register_worker()
        if old and old["worker_id"]:
            await jobs.reserve(database, old["worker_id"], old["heartbeat_at"] + old["timeout"])
            if old["identity"] == member.identity:
                await database.all(
                    "UPDATE procrastinate_jobs SET worker_id = %s WHERE worker_id = %s AND status = 'doing'",
                    *(worker_id, old["worker_id"]),
                )
            await queue.unregister_worker(old["worker_id"])
        for job in await database.all(
            "SELECT id FROM procrastinate_jobs WHERE queue_name = %s AND status = 'doing' FOR UPDATE",
            mail.queue_of(name),
        ):
            await queue.retry_job_by_id_async(job["id"], jobs.AT_ONCE)
        await database.all("DELETE FROM hosts WHERE name = %s", name)
        await database.all(
            "INSERT INTO hosts VALUES (%s, %s, %s, %s, now(), %s, false, %s, %s, %s, %s)",
            *(name, member.identity, member.process, worker_id, timedelta(seconds=member.timeout)),
            *(member.pools, profiles, member.slots, VERSION),
        )
    if not again:  # A backlog that the planner does not know of would be sorted for each job in it.
        await database.all("ANALYZE (SKIP_LOCKED) procrastinate_jobs")
    return worker_id


async def beat(database: Database, worker_id: int) -> bool:
    """False if the fleet has given up on this worker."""
    async with database.transaction():
        found = await database.one(
            "UPDATE hosts SET heartbeat_at = now() WHERE worker_id = %s RETURNING 1", worker_id
        )
        await database.queue.update_heartbeat(worker_id)
    return bool(found)


async def stop(database: Database, member: Member) -> None:
    """The host keeps its jobs until its timeout, so that a worker can be restarted under them."""
    await database.all(
        "UPDATE hosts SET stopped = true, heartbeat_at = now() WHERE process = %s", member.process
    )


async def sweep(database: Database, watched_for: float) -> None:
    """Give up on silent hosts, and offer their jobs again.

    After an outage of the database every heartbeat is old. So a host counts as silent only to a worker that
    has itself been in touch, for `watched_for` seconds, through the whole of that host's timeout.
    """
    async with database.transaction():
        for host in await database.all(
            "SELECT worker_id FROM hosts WHERE worker_id IS NOT NULL AND heartbeat_at < now() - timeout"
            " AND timeout < %s FOR UPDATE SKIP LOCKED",
            timedelta(seconds=watched_for),
        ):
            await database.queue.unregister_worker(host["worker_id"])
        await jobs.recover(database)
        await database.all(
            "DELETE FROM jobs WHERE id IN (SELECT id FROM jobs WHERE ended_at < now() - interval '30 days'"
            " LIMIT 1000 FOR UPDATE SKIP LOCKED)"
        )


async def stranded(database: Database, sender: str) -> dict[str, str]:
    """Why things that this host has sent are not getting anywhere, by where they should go."""
    recent = f"({_ONLINE} OR heartbeat_at > now() - interval '10 minutes')"
    found = {}
    async with database.lock:
        for row in await database.all(
            "SELECT host, name IS NULL AS unknown FROM (SELECT DISTINCT args->>'to' AS host FROM procrastinate_jobs"
            " WHERE task_name = %s AND args->>'sender' = %s) waiting LEFT JOIN hosts ON name = host"
            f" WHERE name IS NULL OR NOT {recent}",
            *(mail.TASK, sender),
        ):
            why = "has never joined the fleet" if row["unknown"] else "has been offline for over 10 minutes"
            found[f"host {row['host']}"] = (
                f"Messages wait for host {row['host']}, which {why}. They are delivered when it joins."
                f" To give up on them: `monitord fleet forget {row['host']}`."
            )
        for row in await database.all(
            "SELECT * FROM (SELECT DISTINCT pool, profile FROM jobs WHERE ended_at IS NULL AND state = 'waiting'"
            " AND submitted_from = %s) waiting WHERE NOT EXISTS"
            f" (SELECT FROM hosts WHERE pool = ANY(pools) AND profile = ANY(profiles) AND slots > 0 AND {recent})",
            sender,
        ):
            found[f"pool {row['pool']} {row['profile']}"] = no_host_for(row["pool"], row["profile"])
    return found


def no_host_for(pool: str, profile: str) -> str:
    return (
        f"No host in the pool {pool} offers the profile {profile}, so its jobs wait."
        " See `monitord fleet status`, or withdraw them with `monitord fleet cancel`."
    )


def _refusals(args: object, name: str) -> Iterator[tuple[str, Mail]]:
    sender, items = opened(args)
    try:
        for item in msgspec.convert(items, list[Mail]):
            if isinstance(item, Letter) and isinstance(sender, str):
                reason = f"Host {name} was removed from the fleet."
                yield sender, Refusal(key=f"{item.key}.r", id=item.id, session=item.session, reason=reason)
    except msgspec.ValidationError:
        return


async def forget(database: Database, name: str) -> Row:
    """Remove a host that is offline. Its messages go back to their senders, and its jobs to the pool."""
    returned = 0
    async with database.transaction():
        await database.all("SELECT pg_advisory_xact_lock(hashtext(%s))", f"monitord host {name}")
        host = await database.one(f"DELETE FROM hosts WHERE name = %s RETURNING *, {_ONLINE} AS online", name)
        if host and host["online"]:
            raise Refused(f"Host {name} is online.", "Stop its `monitord fleet join` first.")
        if host and host["worker_id"]:
            await jobs.reserve(database, host["worker_id"], host["heartbeat_at"] + host["timeout"])
            await database.queue.unregister_worker(host["worker_id"])
        await jobs.recover(database)
        waiting = await database.all(
            "SELECT id FROM procrastinate_jobs WHERE queue_name = %s ORDER BY id", mail.queue_of(name)
        )
        if not host and not waiting:
            raise NotFound(f"The fleet has no host {name}, and nothing waits for one.")
        for job in waiting:
            for row in await database.all(
                "DELETE FROM procrastinate_jobs WHERE id = %s RETURNING args", job["id"]
            ):
                refusals = list(_refusals(row["args"], name))
                await mail.send(database, name, refusals)
                returned += len(refusals)
    return {"name": name, "returned": returned}


async def status(database: Database) -> Row:
    counts = await database.all(
        "SELECT args->>'to' AS host, sum((args->'count')::integer) AS count FROM procrastinate_jobs"
        " WHERE task_name = %s AND jsonb_typeof(args->'count') = 'number' GROUP BY 1",
        mail.TASK,
    )
    messages = {row["host"]: row["count"] for row in counts}
    hosts = [
        {
            "name": row["name"],
            "online": row["online"],
            "heartbeatAt": iso(row["heartbeat_at"].timestamp()),
            **{key: row[key] for key in ("pools", "profiles", "slots", "running", "version")},
            "waitingMessages": messages.pop(row["name"], 0),
        }
        for row in await database.all(
            f"SELECT *, {_ONLINE} AS online,"
            " (SELECT count(*) FROM jobs WHERE state = 'running' AND host = name) AS running FROM hosts ORDER BY name"
        )
    ]
    waiting = await database.all(
        "SELECT pool, profile, count(*) AS jobs FROM jobs WHERE ended_at IS NULL AND state = 'waiting'"
        " GROUP BY 1, 2 ORDER BY 1, 2"
    )
    warnings = [
        f"Host {host} has never joined, and has {plural(count, 'message')} waiting. See `monitord fleet forget`."
        for host, count in messages.items()
    ]
    offered = {
        (pool, profile)
        for host in hosts
        if host["online"] and host["slots"]
        for pool in host["pools"]
        for profile in host["profiles"]
    }
    warnings += [
        no_host_for(it["pool"], it["profile"]) for it in waiting if (it["pool"], it["profile"]) not in offered
    ]
    total = sum(it["jobs"] for it in waiting)
    return {"hosts": hosts, "waitingJobs": total, "waiting": waiting, "warnings": warnings}
