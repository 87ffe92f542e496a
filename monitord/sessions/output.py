"""Reads one stream of a job, so that each line is logged once and acted on once.

The job's row in the ledger has a *mark* for the stream: how far its reader has got. After a crash the reader
starts again from the mark, and the log's tally says which of those lines are logged already. What a reader does
about a line commits together with the mark after that line.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio
import anyio.lowlevel
import msgspec
import orjson
from msgspec.structs import replace

from monitord.process.lines import Block, Splitter
from monitord.process.platform import boot_id
from monitord.process.spool import READ_SIZE, SEGMENT, Spool
from monitord.sessions.allowance import Allowance, NoRoom
from monitord.sessions.model import Json
from monitord.storage.disk import is_full
from monitord.storage.ledger import STORAGE_ERRORS
from monitord.storage.records import Records, encode_lines, output_head

if TYPE_CHECKING:
    from monitord.sessions.job import Job


_FLOOD = 4096  # A block of this many bytes waits its turn behind the other large ones.
_WRITE_BEHIND = 64 << 10
_SAVE_EVERY = 4 * SEGMENT
_RECORD = 120  # About what a record adds to its line.
_GATHER_FOR = 0.02
_SHRINK_AFTER = 5.0


class Mark(msgspec.Struct, frozen=True, gc=False):
    offset: int = 0
    after_cr: bool = False
    records: int = 0
    lines: int = 0
    tail: bytes = b""


class Progress(msgspec.Struct, frozen=True):
    stdout: Mark = Mark()
    stderr: Mark = Mark()
    reason: str | None = None  # Why monitord is ending the job.
    memo: Json = {}  # The reader's own state at the marks. Replace it; never change it.
    launched: bool = False  # The command may have run, which is then known even without its folder.
    cause: str | None = None  # As in `Ending`.
    swept: tuple[str, ...] = ()

    @property
    def lines(self) -> int:
        return self.stdout.lines + self.stderr.lines


# Runs in the transaction that saves a mark. It returns the progress, perhaps with another memo or reason.
Act = Callable[[Progress], Progress]

# Is given each block. It calls `log`, and then `take` or `gather`.
Reader = Callable[["Output", Block], Awaitable[None]]


class _Write(NamedTuple):
    """A block on its way to the log."""

    tally: int  # After it.
    write: Callable[[], None]
    size: int


class _Deleted(Exception):
    """Someone has deleted output that was yet to be read."""


class Output:
    __slots__ = (
        "_act",
        "_allowance",
        "_gathered",
        "_limit",
        "_mark",
        "_saved",
        "_saved_at",
        "_spool",
        "_unconfirmed",
        "_waiting",
        "job",
        "stream",
    )

    def __init__(self, job: Job, stream: str, spool: Spool) -> None:
        self.job, self.stream, self._spool = job, stream, spool
        self._mark: Mark = getattr(job.progress, stream)  # Ahead of the job's own in a flood.
        self._gathered: list[Any] = []
        self._act: Act | None = None
        self._saved, self._saved_at = self._mark.offset, 0.0
        self._unconfirmed: list[_Write] = []
        self._allowance: Allowance | None = None
        self._limit: int | None = None
        self._waiting: anyio.CancelScope | None = None

    def seal(self) -> None:
        """The command has ended. A background process may write on for ever, so only what is there now counts."""
        self._limit = self._spool.end + self._spool.waiting()
        if self._waiting:
            self._waiting.cancel()

    async def pump(self, reader: Reader, on_output: Callable[[], object] | None) -> None:
        try:
            await self._pump(reader, on_output)
        except NoRoom:
            await self._drop_the_rest()
        except _Deleted:  # To read on would join what is before the gap to what is after it.
            self.job.files_deleted()
            await self._confirm()
            await self._drop_the_rest()

    def _missing(self) -> None:
        """The spool lacks what it once held. Only after a power cut is that to be expected, and passed over."""
        if self.job.plan.boot == boot_id():
            raise _Deleted

    async def _drop_the_rest(self) -> None:
        job = self.job
        self._unconfirmed.clear()
        await self._settle()
        await job.core.persist(job.log_dropped, self.stream)

    async def _store[T](self, write: Callable[[], T], size: Callable[[], int]) -> T:
        """Like `persist`, for output. On a full disk it gets only its allowance of the reserve."""
        core = self.job.core
        try:
            return write()
        except STORAGE_ERRORS as error:
            if not is_full(error):
                return await core.persist(write)
            core.ledger.disk.note_full(error)
        self._allowance = self._allowance or Allowance(self.job)
        return await self._allowance.store(write, size)

    async def _pump(self, reader: Reader, on_output: Callable[[], object] | None) -> None:
        core, spool = self.job.core, self._spool
        if spool.end < self._mark.offset:
            self._missing()
        splitter = Splitter(min(self._mark.offset, spool.end), self._mark.after_cr, self.job.plan.max_line)
        caught_up = False
        while self._limit is None or splitter.offset < self._limit:
            if splitter.offset == spool.end:
                if not caught_up and self._log_is_ahead():
                    self._missing()
                caught_up = True
                if not spool.waiting() and not await self._wait_for_more():
                    continue
                if on_output and spool.waiting():
                    await core.persist(on_output)
            await self._feed(splitter, reader)
        for block in splitter.finish():
            await reader(self, block)
        await self._settle()

    def _log_is_ahead(self) -> bool:
        """Whether the log has more of the stream than the whole spool accounts for."""
        job = self.job
        if not (job.plan.session_id and job.plan.source and job.child) or job.finished:
            return False
        if not job.child.running and self._spool.end > self._mark.offset:
            return False  # An earlier daemon may have logged the unfinished last line.
        return job.core.logs.tally(job.plan.session_id, job.plan.source)[self.stream] > self._mark.records

    async def _wait_for_more(self) -> bool:
        spool = self._spool
        await self._settle()
        if self._limit is not None:
            return False
        with anyio.move_on_after(_SHRINK_AFTER if spool.grown else None) as self._waiting:
            await (anyio.wait_readable(spool.fd) if spool.writers else anyio.sleep_forever())
            return True
        spool.shrink()
        return False

    async def _feed(self, splitter: Splitter, reader: Reader) -> None:
        core, spool = self.job.core, self._spool
        data = await self._store(
            partial(spool.read, splitter.offset), lambda: min(spool.waiting(), READ_SIZE)
        )
        if data is None:
            self._missing()
            data = b""
        if not data:  # Unless the FIFO has ended, a power cut has left a hole in the spool.
            splitter.offset = min(spool.end, (splitter.offset // SEGMENT + 1) * SEGMENT)
        yielded = False
        for block in splitter.feed(data):
            await reader(self, block)
            if yielded := len(block.data) >= _FLOOD:
                # However many commands flood, the loop then comes round after each single block.
                async with core.jobs.flood_lane:
                    await anyio.lowlevel.checkpoint()
        if len(data) < _FLOOD:  # Such as the start of a line that is long in coming.
            await self._settle()
        if not yielded:
            await anyio.lowlevel.checkpoint()

    async def log(self, block: Block, events: list[Json] | None = None) -> None:
        """Log the block's lines, or `events` in their place, but for those that an earlier daemon has logged."""
        core, stream, taken = self.job.core, self.stream, self._mark.records
        session_id, source = self.job.plan.session_id, self.job.plan.source
        if not (session_id and source):
            return
        count = block.size if events is None else len(events)

        def encode(skip: int) -> Records:
            head = output_head(core.clock.now(), source, stream)
            if events is None:
                return encode_lines(
                    head, block.data.split(b"\n", skip)[-1] if skip else block.data, block.partial
                )
            return b"".join(head + orjson.dumps(event)[1:] + b"\n" for event in events[skip:])

        def write() -> None:
            if self.job.finished:
                return
            tally = core.logs.tally(session_id, source)
            tally[stream] = max(tally[stream], taken)  # It is less only if someone has cut the log.
            if (skip := tally[stream] - taken) < count:
                core.logs.write_output(session_id, source, stream, encode(skip), count - skip)

        self._unconfirmed.append(_Write(taken + count, write, len(block.data) + count * _RECORD))
        if len(block.data) >= _WRITE_BEHIND and not self.job.finished:
            with suppress(OSError):
                landed = core.logs.write_behind(session_id, source, stream, taken, encode(0), count)
                if landed is not None:
                    self._unconfirmed = [entry for entry in self._unconfirmed if entry.tally > landed]
                    return
        await self._confirm()

    async def _confirm(self) -> None:
        """Make sure that each block so far is in the log. Writing one that is there does nothing."""
        while self._unconfirmed:
            await self._store(self._unconfirmed[0].write, lambda: self._unconfirmed[0].size)
            del self._unconfirmed[0]

    def _advance(self, block: Block, records: int) -> None:
        old, size = self._mark, self.job.plan.tail
        text = block.data[:-1] if block.partial else block.data
        lines = old.lines + (0 if block.partial else block.size)
        self._mark = Mark(
            block.end, block.after_cr, old.records + records, lines, (old.tail + text[-size:])[-size:]
        )

    async def take(self, block: Block, act: Act | None = None, records: int | None = None) -> None:
        """Move the mark past the block. `records` is how many events stood in for its lines."""
        if act and self._act:
            await self._save()
        self._advance(block, block.size if records is None else records)
        self._act = act or self._act
        save_every = SEGMENT // 4 if self.job.core.logs.cramped else _SAVE_EVERY
        if act or len(block.data) < _FLOOD or self._mark.offset - self._saved >= save_every:
            await self._settle()
        elif self._act and anyio.current_time() - self._saved_at > _GATHER_FOR:
            await self._save()

    async def gather[T](
        self, block: Block, items: list[T], act: Callable[[Progress, list[T]], Progress]
    ) -> None:
        """Like `take`. While output floods in, `act` is called once with the items of several blocks."""
        self._gathered += items
        self._act = lambda progress: act(progress, self._gathered)
        await self.take(block)

    async def _settle(self) -> None:
        """Bring the job's own mark up to this one."""
        await self._confirm()
        if self._act or self._mark.offset // SEGMENT != self._saved // SEGMENT:
            await self._save()
        elif getattr(self.job.progress, self.stream) is not self._mark:
            self.job.progress = replace(self.job.progress, **{self.stream: self._mark})

    async def _save(self) -> None:
        job = self.job
        await self._confirm()

        def commit() -> None:
            with job.core.ledger.transaction(sync=False):
                progress = replace(job.progress, **{self.stream: self._mark})
                job.save(self._act(progress) if self._act else progress)

        await job.core.persist(commit)
        self._act, self._gathered, self._saved_at = None, [], anyio.current_time()
        self._saved = self._mark.offset
        self._spool.discard_before(self._saved)
        if job.progress.reason:
            job.interrupt()


async def log_and_take(output: Output, block: Block) -> None:
    """The reader of a job whose lines cause nothing."""
    await output.log(block)
    await output.take(block)
