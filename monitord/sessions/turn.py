"""One turn, as its runner sees it."""

import sqlite3
from collections.abc import Callable
from typing import TYPE_CHECKING

import orjson
from msgspec.structs import replace

from monitord.process.launch import Command
from monitord.process.lines import MAX_LINE, Block
from monitord.sessions.job import UNSWEPT, Ending, Job, NeverRan, Plan
from monitord.sessions.model import Json, Message, Outcome, Session, dump, new_id
from monitord.sessions.output import Output, Progress, log_and_take

if TYPE_CHECKING:
    from monitord.sessions.core import Core

MAX_REPLY = 256 << 10
_MAX_PARSED_LINE = 32 << 20  # An agent prints a whole tool result or image as one line of JSON.

# Reads one stdout line. It may change the state, which is JSON, and returns the `turn.output` events' fields.
# After a restart it is given some lines again, with the state from before them, so it must be pure.
Parser = Callable[[Json, str], list[Json]]


class NotStarted(Exception):
    """A turn's command could not be started, so the turn did nothing."""


class Turn:
    def __init__(self, core: Core, row: sqlite3.Row) -> None:
        self.core = core
        self.seq: int = row["seq"]
        self.id: str = row["id"]
        self.session_id: str = row["session_id"]
        self.message_id: str | None = row["message_id"]  # None for a turn that a person typed.
        self.conversation_id: str = row["conversation_id"]
        self.started_at: float = row["started_at"]
        self._started_awake: float = row["started_awake"]
        self.notes: Json = orjson.loads(row["notes"])
        self.resumed = True  # False while the runner is given this turn for the first time.

    @property
    def session(self) -> Session:
        return self.core.sessions.get(self.session_id)

    @property
    def message(self) -> Message:
        message = self.core.queue.find(self.message_id)
        assert message
        return message

    @property
    def prompt(self) -> str:
        return str(self.notes["prompt"])

    @property
    def deadline(self) -> float:
        """In awake time."""
        return self._started_awake + self.session.turn_timeout

    @property
    def env(self) -> dict[str, str]:
        return {
            **self.core.environments.for_command(self.session_id),
            "MONITORD_MESSAGE_ID": self.message.id,
            "MONITORD_ORIGIN": self.message.origin,
            "MONITORD_CONVERSATION_ID": self.conversation_id,
        }

    @property
    def job(self) -> Job | None:
        return self.core.jobs.known.get(self.id)

    def note(self, **values: object) -> None:
        """Store what the runner must know if it is given this turn again after a restart."""
        ledger = self.core.ledger
        stored = orjson.loads(ledger.value("SELECT notes FROM turns WHERE seq = ?", self.seq))
        with ledger.transaction():
            ledger.execute("UPDATE turns SET notes = ? WHERE seq = ?", dump(stored | values), self.seq)
            ledger.after_commit(lambda: setattr(self, "notes", stored | values), first=True)

    def output(self, **fields: object) -> None:
        """Log a `turn.output` event that comes from no command. It must have no `stream`."""
        self.core.logs.emit(self.session_id, "turn.output", messageId=self.message_id, **fields)

    async def run_command(self, command: Command, parser: Parser | None = None) -> Ending:
        """Run the turn's command, or after a restart join it. The parser's last state is the ending's `memo`."""
        if not (job := self.job):
            plan = Plan(
                name=new_id(UNSWEPT),
                session_id=self.session_id,
                source=self.message_id,
                deadline=self.deadline,
                sweep=False,
                tail=4096 if parser else MAX_REPLY,
                max_line=_MAX_PARSED_LINE if parser else MAX_LINE,
            )
            job = Job(self.core, self.id, plan, Progress())
            with self.core.ledger.transaction():
                job.insert()
        if job.may_launch():
            for part in self.core.parts:
                command = part.turn_command(self.session, command)
            try:
                job.launch(command)
            except OSError as error:
                where = f"its directory {command.cwd}: " if error.filename == command.cwd else ""
                raise NotStarted(f"it could not be started ({where}{error.strerror})") from error

        async def read(output: Output, block: Block) -> None:
            if not parser or output.stream == "stderr":
                await log_and_take(output, block)
                return
            memo = orjson.loads(orjson.dumps(job.progress.memo))
            events = [event for line in block.lines() for event in parser(memo, line)]
            await output.log(block, events)
            await output.take(block, lambda progress: replace(progress, memo=memo), len(events))

        try:
            return await job.follow(read)
        except NeverRan as error:
            raise NotStarted(error.strerror) from error

    def drop_command(self) -> None:
        """Forget the command that has ended, so that `run_command` starts another. Note why in the same transaction."""
        self.core.jobs.finish(self.id)


def cut_short(ending: Ending) -> Outcome | None:
    """The outcome of a turn whose command did not end by itself, or None if it did."""
    if not ending.reason:
        return None
    details = {"exitCode": ending.status, "signal": ending.signal, "reason": ending.reason}
    return Outcome(
        "interrupted" if ending.unseen else "failed", error=f"it {ending.summary}", details=details
    )
