"""`monitord fleet …`"""

import os
from collections.abc import Awaitable, Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from monitord.cli.command import Command, Context, arg, flag, print_json
from monitord.cli.render import fields, table, when
from monitord.client.connection import Connection, NotRunning
from monitord.errors import Invalid, MonitordError, Refused
from monitord.text import harmless, plural

if TYPE_CHECKING:
    from monitord.fleet.database import Database

Json = dict[str, Any]

_MOST_SLOTS, _MOST_POOLS = 1000, 32
_JOB = arg("id", "the job's id", "JOB")


def _with_extra(run: Callable[[Context], int | None]) -> Callable[[Context], int | None]:
    def checked(context: Context) -> int | None:
        if not (find_spec("procrastinate") and find_spec("psycopg")):
            raise Refused(
                "The fleet is not installed.",
                "Install monitord[fleet], as with `pip install '.[fleet]'` in monitord's source folder.",
            )
        return run(context)

    return checked


def _ask[T](context: Context, query: Callable[[Database], Awaitable[T]], *, needs_schema: bool = True) -> T:
    import anyio

    from monitord.fleet.database import connect
    from monitord.fleet.settings import read_settings

    async def run() -> T:
        async with connect(read_settings(context.paths).address(), needs_schema=needs_schema) as database:
            return await query(database)

    return anyio.run(run)


def _init(context: Context) -> None:
    from monitord.fleet import schema

    async def init(database: Database) -> Json:
        return {"created": await database.make_schema(), "migrations": await schema.migrate(database)}

    context.show(_ask(context, init, needs_schema=False))


def _show_init(result: Json) -> str:
    if result["migrations"]:
        return f"Migrated the schema, in {plural(len(result['migrations']), 'step')}. Upgrade the other hosts too."
    return "Made the schema." if result["created"] else "The schema is already there."


def _join(context: Context) -> None:
    from monitord.fleet.model import check_name
    from monitord.fleet.worker import Worker

    args = context.args
    pools = sorted({check_name(pool, "pool") for pool in args.pool or ["default"]})
    if not 0 <= args.slots <= _MOST_SLOTS:
        raise Invalid(f"--slots must be from 0 to {_MOST_SLOTS:,}.")
    if len(pools) > _MOST_POOLS:
        raise Invalid(f"A host can be in at most {_MOST_POOLS} pools.")

    def say(state: str, text: str) -> None:
        try:
            if context.json:
                print_json({"state": state, "text": text})
            else:
                print(harmless(text), flush=True)
        except OSError:  # A worker must outlive whoever read its output.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

    Worker(context.paths, check_name(args.name, "host"), pools, args.slots, bool(args.take_over), say).run()


def _submit(context: Context) -> None:
    if not (name := context.call("fleet.host.show")["name"]):  # Then nobody else will carry it.
        from monitord.fleet.database import check_address
        from monitord.fleet.settings import read_settings

        check_address(read_settings(context.paths).address())
    job = context.call("fleet.submit", **context.params)
    if job["warnings"]:
        job["warnings"] = _relay_now(context, name, job)
    if not name:
        job["warnings"].append(
            f"This machine has not joined, so no notice of a failure reaches it. See `monitord fleet show {job['id']}`."
        )
    context.show(job)
    context.mention_notices()


def _relay_now(context: Context, name: str | None, job: Json) -> list[str]:
    """With no worker here, do its part, so that any machine that has the address can submit. Returns warnings."""
    from monitord.fleet import hosts
    from monitord.fleet.worker import relay

    async def empty_outbox(database: Database) -> list[str]:
        sent = 0
        while batch := context.call("fleet.mail.take", sent=sent):
            sent = await relay(database, name, batch)
        unserved = hosts.no_host_for(job["pool"], job["profile"])
        return [unserved] if unserved in (await hosts.status(database))["warnings"] else []

    try:
        return _ask(context, empty_outbox)
    except MonitordError as error:
        return [f"{error.cause} The job waits on this machine, for its worker or the next `fleet submit`."]


def _status(context: Context) -> None:
    from monitord.fleet import hosts
    from monitord.fleet.database import DatabaseDown

    try:
        with Connection(context.paths, start=False) as connection:
            local = connection.call("fleet.host.show", {})
    except NotRunning:
        local = {"name": None, "outbox": None}
    try:
        status = _ask(context, hosts.status)
    except DatabaseDown as error:
        if local["outbox"]:
            raise Refused(f"{error.cause} Waiting on this host: {local['outbox']:,}.", error.fix) from None
        raise
    context.show({"name": local["name"], "outbox": local["outbox"], **status})


def _show_status(status: Json) -> str:
    hosts = (
        (
            it["name"] + " (this one)" * (it["name"] == status["name"]),
            "online" if it["online"] else "offline",
            when(it["heartbeatAt"]),
            f"{it['running']}/{it['slots']}",
            ", ".join(it["pools"]),
            ", ".join(it["profiles"]) or None,
            it["waitingMessages"],
        )
        for it in status["hosts"]
    )
    waiting = ((it["pool"], it["profile"], it["jobs"]) for it in status["waiting"])
    parts = [
        table(
            ("HOST", "STATE", "HEARTBEAT", "SLOTS", "POOLS", "PROFILES", "MAIL"), hosts, "No host has joined."
        ),
        table(("POOL", "PROFILE", "WAITING JOBS"), waiting, "No job is waiting."),
    ]
    if status["outbox"]:
        parts.append(f"Not yet in the database: {plural(status['outbox'], 'item')} on this host.")
    return "\n\n".join(parts)


def _jobs(context: Context) -> None:
    from monitord.fleet import jobs

    if not 1 <= (limit := context.args.limit) <= 100_000:
        raise Invalid("--limit must be from 1 to 100,000.")
    context.show(_ask(context, lambda database: jobs.latest(database, limit)))


def _where(job: Json) -> str | None:
    return "/".join(filter(None, (job["host"], job["sessionId"]))) or None


def _show_jobs(jobs: list[Json]) -> str:
    rows = (
        (it["id"], it["pool"], it["profile"], it["state"], it["attempts"], _where(it), it["error"])
        for it in jobs
    )
    return table(("ID", "POOL", "PROFILE", "STATE", "ATTEMPTS", "SESSION", "ERROR"), rows, "No jobs.")


def _show_job(job: Json) -> str:
    return fields(
        {
            "job": job["id"],
            **{key: job[key] for key in ("state", "pool", "profile", "attempts", "error")},
            "session": _where(job),
            "submitted": when(job["submittedAt"]),
            "ended": job["endedAt"] and when(job["endedAt"]),
        }
    )


def _job(context: Context) -> None:
    from monitord.fleet import jobs

    act = jobs.cancel if context.command.name == "fleet cancel" else jobs.show
    job_id = ascii(context.args.id)[1:-1]
    context.show(_ask(context, lambda database: act(database, job_id)))


def _forget(context: Context) -> None:
    from monitord.fleet import hosts
    from monitord.fleet.model import check_name

    name = check_name(context.args.host, "host")
    context.show(_ask(context, lambda database: hosts.forget(database, name)))


COMMANDS = [
    Command(
        "fleet init",
        "make the schema in the fleet's database, or migrate the one that is there",
        "monitord fleet init",
        show=_show_init,
        run=_with_extra(_init),
    ),
    Command(
        "fleet join",
        "run this host's worker, which carries messages and takes jobs, until it is interrupted",
        "monitord fleet join --name builder --pool ci --slots 4",
        [
            arg("--name", "this host's name, as in HOST/S", "HOST", required=True),
            arg(
                "--pool", "take this pool's jobs (default: default); repeat for several", "P", action="append"
            ),
            arg("--slots", "run at most this many jobs at once (default: 1)", "N", type=int, default=1),
            flag("--take-over", "take the name from another machine or state folder"),
        ],
        run=_with_extra(_join),
    ),
    Command(
        "fleet submit",
        "start a session on a host with a free slot, and print the job's id",
        "monitord fleet submit --pool ci --profile repo 'Fix the flaky upload test'",
        [
            arg("message", "the text, or - to read it from stdin", "MESSAGE"),
            arg("--pool", "the pool to take a host from (default: default)", "P"),
            arg(
                "--profile",
                "the runner and directory, by their name in each host's config",
                "NAME",
                required=True,
            ),
            arg("--key", "with a key that the fleet has seen, start nothing more", "K"),
        ],
        show=lambda job: job["id"],
        run=_with_extra(_submit),
    ),
    Command(
        "fleet status",
        "show hosts, heartbeats, slots and waiting jobs",
        "monitord fleet status",
        show=_show_status,
        run=_with_extra(_status),
    ),
    Command(
        "fleet jobs",
        "list the latest jobs",
        "monitord fleet jobs --limit 20",
        [arg("--limit", "how many (default: 100)", "N", type=int, default=100)],
        show=_show_jobs,
        run=_with_extra(_jobs),
    ),
    Command(
        "fleet show",
        "say where a job runs, or how it ended",
        "monitord fleet show job_5f3a9c0e1b2d4a68",
        [_JOB],
        show=_show_job,
        run=_with_extra(_job),
    ),
    Command(
        "fleet cancel",
        "withdraw a job, and stop it if it runs",
        "monitord fleet cancel job_5f3a9c0e1b2d4a68",
        [_JOB],
        show=lambda job: f"{job['id']} is cancelled.",
        run=_with_extra(_job),
    ),
    Command(
        "fleet forget",
        "remove an offline host, and return its messages to their senders",
        "monitord fleet forget builder",
        [arg("host", "the host's name", "HOST")],
        show=lambda it: f"Removed {it['name']}, and returned {plural(it['returned'], 'message')}.",
        run=_with_extra(_forget),
    ),
]
