"""Follows a turn that runs in the agent's own process, by reading its transcript."""

import time

import anyio

from monitord.agents import steps, transcript
from monitord.agents.agent import Agent
from monitord.agents.conversations import Conversations
from monitord.sessions.model import Json, Outcome
from monitord.sessions.turn import Turn

CONFIRM_WITHIN = 60.0
_SETTLE = 2.0  # An agent may say that it is idle before it has written the turn's last records.
_QUICKEST, _SLOWEST = 0.05, 1.0


class Progress:
    """Picks one turn out of a transcript's steps: the first, or the one whose prompt holds `marker`."""

    def __init__(self, offset: int, marker: str | None) -> None:
        self.offset = offset
        self.state: Json = {}
        self.events: list[Json] = []
        self.under_way = False  # A turn is, be it this one or another.
        self.found = False
        self.ended = False
        self._marker = marker

    def add(self, start: int, end: int, found: list[Json]) -> None:
        """Take the steps of the line between two offsets."""
        for step in found:
            kind = step["kind"]
            if kind == "begin" and self.found:  # Esc and a kill leave no `end`.
                self.stop("it was interrupted")
                self.offset = start
                return
            if kind in ("begin", "end"):
                self.under_way = kind == "begin"
            if self._marker is None:
                self.found |= kind in ("begin", "tool", "result", "text")  # Claude Code's `!` has no `begin`.
            elif kind == "prompt":
                self.found |= self._marker in step["text"]
            if self.found and kind == "end":
                self.ended = True
            elif self.found and (event := steps.fold(self.state, step)):
                self.events.append(event)
        self.offset = end

    def stop(self, why: str) -> None:
        """The turn is over, with no record of that. It was whole if the agent's answer came last."""
        self.ended = True
        if not self.state.get("answered") and not self.state.get("error"):
            steps.fold(self.state, {"kind": "error", "text": why})


async def follow(turn: Turn, agent: Agent, conversations: Conversations) -> Outcome:
    """Log the turn from the offset in its notes. After a restart this reads it again, and logs what is new."""
    marker = turn.message_id and f"[monitord {turn.message_id} "
    progress, count = Progress(turn.notes["offset"], marker), 0
    conversation = conversations.of(turn.session)
    lost = turn.resumed and not agent.presence(conversation)
    path, pause, active_at = turn.notes.get("transcript"), _QUICKEST, time.monotonic()
    while not progress.ended:
        presence = agent.presence(conversation)
        path = path if transcript.size(path) else agent.transcript(conversation)
        lines = transcript.forwards(path, progress.offset)
        if (
            not lines
            and marker
            and not progress.found
            and transcript.is_replaced(path, agent.transcript(conversation))
        ):
            # The person edited an earlier message as this one was handed over, and the thread went on in a new file.
            path, progress = agent.transcript(conversation), Progress(0, marker)
            turn.note(transcript=path, offset=0)
            continue
        for start, end, line in lines:
            if not progress.ended:
                progress.add(start, end, steps.steps_of(line, agent.read_transcript))
        new, count = (
            progress.events[max(0, turn.notes.get("logged", 0) - count) :],
            count + len(progress.events),
        )
        progress.events = []
        for event in new:
            turn.output(**event)
        if new:
            turn.note(logged=count)

        # A dialog that holds the message back also makes the session busy, but starts no turn.
        if not lines and progress.found and transcript.is_replaced(path, agent.transcript(conversation)):
            progress.stop("it was interrupted")
        elif lines or (presence and presence.busy and (progress.under_way or not marker)):
            active_at = time.monotonic()
        unconfirmed = marker and not progress.found
        gone = not presence and not lines and progress.state.get("answered")
        if gone or time.monotonic() - active_at > (CONFIRM_WITHIN if unconfirmed and presence else _SETTLE):
            if unconfirmed:
                return _unconfirmed(agent)
            progress.stop("it was interrupted" if presence else f"{agent.title} was closed before it ended")
        pause = _QUICKEST if lines else min(pause * 1.5, _SLOWEST)
        await anyio.sleep(0 if lines else pause)

    turn.note(seen=progress.offset, transcript=path)
    if lost and progress.state.get("error") and marker and progress.under_way:
        return Outcome("interrupted", error=progress.state["error"])
    return steps.outcome(progress.state, route="terminal")


def _unconfirmed(agent: Agent) -> Outcome:
    error = (
        f"it was handed to the open {agent.title}, which never showed it. It may be waiting there, so it is not sent"
        " again: look at that session, and run `monitord doctor`"
    )
    return Outcome("failed", error=error, details={"route": "terminal", "reason": "unconfirmed"})
