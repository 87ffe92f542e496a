"""`fleet join`: carries mail and jobs between the database and the local daemon, of which it is a plain client.

It keeps no state. On any error it drops its connections and joins again, which is also how it starts after
being killed. It drives procrastinate's job manager and not its worker, which fails a job when its task is
interrupted, can miss a notification until its next poll, and cannot take back a job that still runs here.
"""

import fcntl
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import anyio
import msgspec

from monitord.client.aio import AsyncClient
from monitord.client.connection import Connection, NotRunning
from monitord.environment import without_identity
from monitord.errors import Invalid, MonitordError, NoSuchMethod, Outdated, Refused, Unreachable
from monitord.fleet import hosts, jobs, mail
from monitord.fleet.database import Database, Denied, Row, answering_within, check_address, connect, opened
from monitord.fleet.hosts import Member, NameTaken
from monitord.fleet.lease import Lease
from monitord.fleet.model import Submission
from monitord.fleet.schema import Incompatible, NeedsInit
from monitord.fleet.settings import DSN_VARIABLE, read_settings
from monitord.fleet.slots import Bell, Rejoin, Slots, queues_of
from monitord.paths import Paths, private

_LONGEST_PAUSE = 2.0
_LOOK_FOR_STRANDED = 60.0


async def relay(database: Database, name: str | None, batch: list[Row]) -> int:
    """Put a batch from the outbox in the database. Returns the `seq` to acknowledge."""
    submissions = [msgspec.convert(row["item"], Submission) for row in batch if not row["to"]]
    async with database.transaction() if submissions else database.lock:
        await jobs.submit(database, submissions)
        await mail.send(database, name or "unnamed", [(row["to"], row["item"]) for row in batch if row["to"]])
    return int(batch[-1]["seq"])


@contextmanager
def _only_worker(paths: Paths) -> Iterator[None]:
    paths.create()
    with open(paths.join("fleet.lock"), "ab", opener=private) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refused(f"A fleet worker already runs in {paths.home}.", "Stop it first.") from None
        yield


class Worker:
    def __init__(
        self, paths: Paths, name: str, pools: list[str], slots: int, take_over: bool, say: Callable[..., None]
    ) -> None:
        """`say(state, text)` is told of each change: joined, waiting or stopped."""
        settings = read_settings(paths)
        self._dsn = settings.address()
        check_address(self._dsn)
        self._paths, self._take_over, self._say = paths, take_over, say
        self._member = Member(name, "", os.urandom(16).hex(), settings.timeout, pools, slots)
        # Jobs run with this environment, and have no business with the database.
        self._env = {key: value for key, value in without_identity(os.environ).items() if key != DSN_VARIABLE}
        self._daemon = AsyncClient(paths.home, start=False, env=self._env, cwd="/")
        self._has_joined = False
        self._said = ""
        self._pause = 0.0
        self._look_for_stranded_at = 0.0

    def run(self) -> None:
        with _only_worker(self._paths):
            before = self._call("fleet.host.show")["name"]
            self._call("fleet.host.check")
            # Before the database is asked, so that HOST/S is accepted even while that is down.
            self._call("fleet.host.name", name=self._member.name)
            try:
                anyio.run(self._until_signalled)
            except NameTaken:
                if not self._has_joined:
                    self._call("fleet.host.name", name=None if before == self._member.name else before)
                raise

    def _call(self, method: str, **params: object) -> Any:
        """Starts the daemon if need be, and asks once more if that dies before it answers."""
        with Connection(self._paths, env=self._env, cwd="/") as connection:
            with suppress(Unreachable):
                return connection.call(method, params)
            return connection.call(method, params)

    def _tell(self, state: str, text: str) -> None:
        if text != self._said:
            self._said = text
            self._say(state, text)

    async def _until_signalled(self) -> None:
        failure = None
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async with anyio.create_task_group() as tasks:

                async def wait() -> None:
                    await anext(signals)
                    tasks.cancel_scope.cancel()

                tasks.start_soon(wait)
                failure = await self._keep_joining()
                if self._has_joined:
                    await self._notify(f"This host's fleet worker has exited. {failure}".replace("\n", " "))
                tasks.cancel_scope.cancel()
            self._daemon.close()
            if failure:
                raise failure
            with anyio.move_on_after(3), suppress(MonitordError):
                async with connect(self._dsn) as database:
                    await hosts.stop(database, self._member)
        self._tell("stopped", f"Stopped. Messages for {self._member.name} wait until it joins again.")

    async def _keep_joining(self) -> Exception:
        """Returns only an error that trying again cannot mend."""
        while True:
            try:
                await self._serve()
            except Rejoin:
                pass
            except (NameTaken, NoSuchMethod, Invalid, Incompatible) as error:
                return error
            except Denied as error:
                if not self._has_joined:  # The address is read only once, so waiting would not mend a typo.
                    return error
                await self._wait_for_a_person(error)
            except NeedsInit as error:
                await self._wait_for_a_person(error)
            except NotRunning, Outdated:
                await self._revive_daemon()
            except MonitordError as error:
                self._wait_out(error)
            except Exception as error:
                return error
            self._pause = min(max(self._pause * 2, 0.05), _LONGEST_PAUSE)
            await anyio.sleep(self._pause)

    async def _revive_daemon(self) -> None:
        """A daemon that was stopped on purpose has removed its socket, and is left stopped."""
        if not os.path.exists(self._paths.socket()):
            self._tell("waiting", "The daemon was stopped. This host is offline until it is started again.")
            return
        try:
            await anyio.to_thread.run_sync(self._call, "fleet.host.show")
        except MonitordError as error:
            self._wait_out(error)

    async def _wait_for_a_person(self, error: MonitordError) -> None:
        self._wait_out(error)
        await self._notify(f"This host's fleet worker is waiting. {error.cause} {error.fix}")

    async def _notify(self, text: str) -> None:
        """Under a service manager, nobody reads what a worker prints."""
        with anyio.move_on_after(3), suppress(MonitordError):
            await self._daemon.call("fleet.host.warn", text=text, once=text, kind="worker")

    def _wait_out(self, error: MonitordError) -> None:
        self._tell(
            "waiting", " ".join(filter(None, (error.cause, error.fix, "Trying again until it works.")))
        )

    async def _serve(self) -> None:
        """One stay in the fleet. It ends only with an error."""
        identity = (await self._daemon.call("fleet.host.show"))["identity"]
        member = self._member._replace(identity=identity)
        profiles = (await self._daemon.call("fleet.slots.list"))["profiles"]
        async with connect(self._dsn) as database, connect(self._dsn) as listener:
            lease = Lease.starting_now(member.timeout)
            with answering_within():
                await listener.listen([mail.queue_of(member.name), *queues_of(member, profiles)])
                worker_id = await hosts.join(
                    database, member, profiles, again=self._has_joined, take_over=self._take_over
                )
            self._has_joined = True
            offer = (
                f"{', '.join(profiles) or 'none'}; pools: {', '.join(member.pools)}; slots: {member.slots}"
            )
            self._tell("joined", f"Joined the fleet as {member.name}. Profiles: {offer}.")
            slots, post = Slots(self._daemon, database, member, profiles, worker_id, lease), Bell()
            try:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._listen, listener, post, slots.bell)
                    tasks.start_soon(self._beat, database, worker_id, post, slots)
                    tasks.start_soon(self._send, database)
                    tasks.start_soon(self._receive, database, worker_id, post)
                    tasks.start_soon(slots.fill)
                    tasks.start_soon(slots.report)
            except ExceptionGroup as group:
                raise group.exceptions[0] from group.exceptions[0].__cause__

    async def _listen(self, listener: Database, post: Bell, work: Bell) -> None:
        own = mail.queue_of(self._member.name)
        async for queue in listener.news():
            (post if queue == own else work).ring()

    async def _beat(self, database: Database, worker_id: int, post: Bell, slots: Slots) -> None:
        timeout = self._member.timeout
        steady_since = last = time.time()  # The wall clock, which also shows that this machine has slept.
        while True:
            lease = Lease.starting_now(timeout)
            with answering_within(timeout):
                if not await hosts.beat(database, worker_id):
                    raise Rejoin
                slots.lease, held = lease, await jobs.held_by(database, worker_id)
            await slots.confirm(list(held))
            if not 0 <= (now := time.time()) - last < timeout / 2:
                steady_since = now
            last = now
            with answering_within(timeout):
                await hosts.sweep(database, now - steady_since)
            if time.monotonic() >= self._look_for_stranded_at:
                self._look_for_stranded_at = time.monotonic() + _LOOK_FOR_STRANDED
                with answering_within():
                    stranded = await hosts.stranded(database, self._member.name)
                for once, text in stranded.items():
                    await self._daemon.call("fleet.host.warn", text=text, once=once)
            post.ring()
            slots.bell.ring()  # procrastinate announces only new jobs, not those that are offered again.
            await anyio.sleep(min(timeout / 6, 5))
            self._pause = 0

    async def _send(self, database: Database) -> None:
        sent, known = 0, set[object]()
        while True:
            batch = await self._daemon.call("fleet.mail.take", sent=sent, wait=True)
            sent = await relay(database, self._member.name, batch)
            places = {row["to"] or (row["item"]["pool"], row["item"]["profile"]) for row in batch}
            if not places <= known:  # A misspelt name should be heard of at once.
                known |= places
                self._look_for_stranded_at = 0

    async def _receive(self, database: Database, worker_id: int, post: Bell) -> None:
        queues = [mail.queue_of(self._member.name)]
        while True:
            async with database.lock:
                job = await database.queue.fetch_job(queues, worker_id)
            if not job:
                await post.wait()
                continue
            sender, items = opened(job.task_kwargs)
            try:
                await self._daemon.call("fleet.mail.receive", host=sender, items=items)
            except Invalid as error:  # It would never get better, and would block all that is behind it.
                await self._daemon.call("fleet.host.warn", text=f"job {job.id}: {error.cause}")
            async with database.lock:
                await mail.delete(database, job)
