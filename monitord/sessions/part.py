"""What monitors, goals, agents and the optional modules implement to take part in a daemon."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from monitord.process.launch import Command
from monitord.sessions.caller import Caller
from monitord.sessions.model import Json, Message, Outcome, Session, Wait

if TYPE_CHECKING:
    from monitord.sessions.core import Core
    from monitord.sessions.turn import Turn


class Part:
    """Every hook is optional, and none of the synchronous ones may block."""

    def __init__(self, core: Core) -> None:
        self.core = core

    def apis(self) -> Iterable[object]:
        """The objects whose `@operation` and `@tool` methods this part offers."""
        return (self,)

    def start(self) -> None:
        """Pick up from the ledger: set timers and spawn tasks."""

    def stop(self) -> None:
        """The part is being disabled in a running daemon: cancel its timers and tasks."""

    def changed(self, session_id: str) -> None:
        """Something about the session has changed, or the daemon has started. Called outside any transaction."""

    def turn_ended(self, turn: Turn, outcome: Outcome) -> None:
        """Called in the transaction that ends a turn, so exactly once, and for every status."""

    def closing(self, session: Session) -> None:
        """Called in the transaction that closes a session."""

    def busy(self, session_id: str) -> bool:
        """Whether something may still write to the session's log. `session.closed` waits for that."""
        return False

    def waiting_on(self, session_id: str) -> Iterable[Wait]:
        return ()

    def results(self, session_id: str) -> Iterable[Json]:
        """What the session's monitors have shown, for the judge of its goal."""
        return ()

    def prompt_note(self, session: Session, message: Message) -> str | None:
        """Text to add to the prompt of the turn that is starting. Called in the transaction that starts it."""
        return None

    def turn_command(self, session: Session, command: Command) -> Command:
        """The command that a turn is about to launch, changed if need be. Raising NotStarted keeps it from running."""
        return command

    def identify(self, caller: Caller) -> Session | None:
        """The caller's own session, if this part knows better than MONITORD_SESSION_ID."""
        return None

    def resolve(self, address: str) -> Session | None:
        """The local session whose queue stands in for `HOST/S`."""
        return None

    def offers(self, tool: str, caller: Caller) -> bool:
        """False keeps an MCP tool from this caller."""
        return True
