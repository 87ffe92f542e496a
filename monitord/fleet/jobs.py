"""Pool jobs in the database. There is a procrastinate queue for each pool and profile.

procrastinate's row holds the message and decides who has the job. The row in `jobs` says the same for people,
changes in the same transaction, and stays when the job has ended.
"""

from datetime import UTC, datetime
from typing import Any

from procrastinate.jobs import Status

from monitord.clock import iso
from monitord.errors import NotFound, Refused
from monitord.fleet import mail
from monitord.fleet.database import Database, Row, new_job, queue_name
from monitord.fleet.model import MAX_ATTEMPTS, Assignment, Result, Submission
from monitord.text import one_line

TASK = "monitord.start"
AT_ONCE = datetime(2000, 1, 1, tzinfo=UTC)  # Not now, as this host's clock may be ahead of the database's.


def queue_of(pool: str, profile: str) -> str:
    return queue_name("pool", pool, profile)


async def submit(database: Database, submissions: list[Submission]) -> None:
    """Call in a transaction."""
    for it in submissions:
        if await database.one(
            "INSERT INTO jobs (id, pool, profile, submitted_from, submitter) VALUES (%s, %s, %s, %s, %s)"
            " ON CONFLICT DO NOTHING RETURNING 1",
            *(it.key, it.pool, it.profile, it.host, it.submitter),
        ):
            job = new_job(queue_of(it.pool, it.profile), TASK, it)
            job = await database.queue.defer_job_async(job)
            await database.all("UPDATE jobs SET job_id = %s WHERE id = %s", job.id, it.key)


async def _locked(database: Database, job_id: str) -> Row | None:
    """A job that has not ended, with its `worker_id`. procrastinate's row is locked first, as `fetch` does."""
    held = await database.one(
        "SELECT worker_id FROM procrastinate_jobs WHERE id = (SELECT job_id FROM jobs WHERE id = %s) FOR UPDATE",
        job_id,
    )
    job = held and await database.one("SELECT * FROM jobs WHERE id = %s", job_id)
    return held and job and {**job, **held}


async def fetch(database: Database, queues: list[str], host: str, worker_id: int) -> Row | None:
    """Take the oldest waiting job. Returns its `id`, `attempts` and `args`."""
    async with database.transaction():
        while job := await database.queue.fetch_job(queues, worker_id):
            if row := await database.one(
                "UPDATE jobs SET state = 'running', host = %s, session = NULL, attempts = attempts + 1"
                " WHERE job_id = %s RETURNING id, attempts",
                *(host, job.id),
            ):
                return {**row, "args": job.task_kwargs}
            await database.queue.finish_job(job, Status.FAILED, delete_job=False)  # None of ours.
    return None


async def held_by(database: Database, worker_id: int) -> dict[str, Row]:
    async with database.lock:
        rows = await database.all(
            "SELECT j.id, j.attempts, session FROM jobs j JOIN procrastinate_jobs p ON p.id = job_id"
            " WHERE status = 'doing' AND worker_id = %s",
            worker_id,
        )
    return {row["id"]: row for row in rows}


async def arguments(database: Database, job_id: str) -> Any:
    async with database.lock:
        row = await database.one(
            "SELECT args FROM jobs j JOIN procrastinate_jobs p ON p.id = job_id WHERE j.id = %s", job_id
        )
    return row and row["args"]


async def keep(database: Database, local: Assignment, host: str, worker_id: int) -> bool:
    """Record that a job runs here, unless it has ended or another host has it. One that waits is taken back."""
    async with database.transaction():
        job = await _locked(database, local.id)
        if not job:
            return False
        # A job whose worker has been removed may still run there, for as long as it is reserved.
        is_ours = job["worker_id"] == worker_id or (job["worker_id"] is None and job["host"] == host)
        if job["state"] == "running" and not is_ours:
            return False
        await database.all(
            "UPDATE procrastinate_jobs SET status = 'doing', worker_id = %s WHERE id = %s",
            worker_id,
            job["job_id"],
        )
        await database.all(
            "UPDATE jobs SET state = 'running', host = %s, session = %s WHERE id = %s",
            *(host, local.session, local.id),
        )
    return True


async def _end(
    database: Database, job: Row, state: str, host: str | None, session: str | None, error: str | None
) -> None:
    error = error and one_line(error, 500)
    await database.queue.finish_job_by_id_async(job["job_id"], Status.SUCCEEDED, delete_job=True)
    await database.all(
        "UPDATE jobs SET state = %s, host = %s, session = %s, error = %s, ended_at = now(), job_id = NULL"
        " WHERE id = %s",
        *(state, host, session, error, job["id"]),
    )
    if to := job["submitted_from"]:
        key = f"{job['id']}.{job['job_id']}"
        result = Result(key=key, job=job["id"], submitter=job["submitter"], session=session, error=error)
        await mail.send(database, host or to, [(to, result)])


async def finish(database: Database, local: Assignment, host: str, worker_id: int) -> None:
    """Work that was done counts even if the job had been given up on. A failure then does not."""
    async with database.transaction():
        job = await _locked(database, local.id)
        if job and (local.state == "done" or job["worker_id"] == worker_id):
            await _end(database, job, local.state, host, local.session, local.error)


async def reserve(database: Database, worker_id: int, until: datetime) -> None:
    """Keep a worker's jobs from other hosts while its lease may last, even if it is removed before that."""
    await database.all(
        "UPDATE procrastinate_jobs SET scheduled_at = greatest(scheduled_at, %s)"
        " WHERE worker_id = %s AND status = 'doing' AND task_name = %s",
        *(until, worker_id, TASK),
    )


async def recover(database: Database) -> None:
    """Offer again the jobs whose worker has been removed. Call in a transaction."""
    for job in await database.all(
        "SELECT j.* FROM jobs j JOIN procrastinate_jobs p ON p.id = job_id"
        " WHERE state = 'running' AND status = 'doing' AND worker_id IS NULL"
        " AND coalesce(scheduled_at <= now(), true) FOR UPDATE OF p SKIP LOCKED"
    ):
        if job["attempts"] >= MAX_ATTEMPTS:
            error = f"its host stopped answering in each of {job['attempts']} attempts"
            await _end(database, job, "failed", job["host"], job["session"], error)
        else:
            await database.queue.retry_job_by_id_async(job["job_id"], AT_ONCE)
            await database.all("UPDATE jobs SET state = 'waiting' WHERE id = %s", job["id"])


async def cancel(database: Database, job_id: str) -> Row:
    """Its host stops it at its next heartbeat."""
    async with database.transaction():
        if job := await _locked(database, job_id):
            await _end(database, job, "cancelled", job["host"], job["session"], "it was cancelled")
    shown = await show(database, job_id)
    if not job:
        raise Refused(f"Job {job_id} has already ended: its state is {shown['state']}.")
    return shown


def _shown(job: Row) -> Row:
    return {
        **{key: job[key] for key in ("id", "pool", "profile", "state", "attempts", "host")},
        "sessionId": job["session"],
        "error": job["error"],
        "submittedFrom": job["submitted_from"],
        "submittedAt": iso(job["submitted_at"].timestamp()),
        "endedAt": job["ended_at"] and iso(job["ended_at"].timestamp()),
    }


async def show(database: Database, job_id: str) -> Row:
    if job := await database.one("SELECT * FROM jobs WHERE id = %s", job_id):
        return _shown(job)
    raise NotFound(f"The fleet's database has no job {job_id[:60]!r}.", "See `monitord fleet jobs`.")


async def latest(database: Database, limit: int) -> list[Row]:
    rows = await database.all("SELECT * FROM jobs ORDER BY submitted_at DESC LIMIT %s", limit)
    return [_shown(row) for row in reversed(rows)]
