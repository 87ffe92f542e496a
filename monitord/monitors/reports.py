"""Turns what a monitor saw into follow-ups, events and notices. Each function runs in a transaction."""

from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from monitord.clock import MINUTE, iso_or_none
from monitord.monitors.followup import FollowUp, quotable
from monitord.monitors.matcher import Found
from monitord.monitors.model import RESULT_OUTPUT, Monitor
from monitord.sessions.confinement import Confinement
from monitord.sessions.core import Core
from monitord.sessions.job import Ending
from monitord.sessions.model import Message
from monitord.sessions.prompts import fence
from monitord.text import one_line

_MOST_WAITING = 10  # Past this many of a monitor's follow-ups in a queue, quiet spells fold too.
_LONGEST_RESTART_PAUSE = MINUTE
_TO_KEEP = "To keep such a process, run it in the foreground of a --persistent monitor, or end the command with `wait`."


def _waiting(core: Core, monitor: Monitor) -> Message | None:
    """The queued follow-up that is due last. A quiet spell's may have overtaken it."""
    query = (
        "SELECT id FROM messages WHERE source = ? AND state = 'queued' AND origin = 'monitor'"
        " ORDER BY run_at DESC, seq DESC LIMIT 1"
    )
    return core.queue.find(core.ledger.value(query, monitor.id))


def _follow_up(
    core: Core,
    monitor: Monitor,
    add: Callable[[FollowUp], FollowUp],
    *,
    at_once: bool = False,
    apart: bool = False,
) -> str | None:
    """Fold news into the monitor's waiting follow-up, or queue a new one. Returns its id."""
    spec, record, now = monitor.spec, monitor.record, core.clock.now()
    target = core.sessions.find(monitor.target_id)
    if not target or target.state == "closed":
        if monitor.target_id != monitor.session_id:
            text = f"Monitor {monitor.name} has news for session {monitor.target_id}, which is closed."
            core.notices.add(
                monitor.session_id, "monitor.undelivered", text, once=f"undelivered {monitor.id}"
            )
        return None
    waiting = None if apart else _waiting(core, monitor)
    content = add(msgspec.convert(waiting.data, FollowUp) if waiting else FollowUp())
    heading = "\n\n".join(filter(None, (spec.message, f"Monitor {monitor.name}:")))
    text = content.text(
        heading, spec.on_silence, f"monitord logs {monitor.session_id} --monitor {monitor.id} --tail 100"
    )
    earlier = waiting.data if waiting else {}
    data = {name: earlier[name] for name in earlier if name not in FollowUp.__struct_fields__}
    data |= msgspec.to_builtins(content)
    if waiting:
        record.pace = replace(record.pace, last_match=core.awake.now())
        core.queue.update(
            waiting, text=text, data=data, run_at=min(waiting.run_at, now) if at_once else waiting.run_at
        )
        return waiting.id
    if not at_once:
        record.pace = record.pace.next(core.awake.now(), spec.cooldown)
    return core.queue.add(
        target,
        "monitor",
        text,
        run_at=now if at_once else core.awake.to_wall(record.pace.last_due),
        source=monitor.id,
        conversation_id=spec.conversation_id,
        data=data,
    ).id


def matches(core: Core, monitor: Monitor, stream: str, found: Found) -> None:
    record = monitor.record
    switched_off = tuple(source for source in found.timed_out if source not in record.switched_off)
    record.switched_off += switched_off
    record.matches += len(found.lines)

    def add(content: FollowUp) -> FollowUp:
        return replace(content.with_matches(found.lines), switched_off=content.switched_off + switched_off)

    message_id = _follow_up(core, monitor, add) if found.lines or switched_off else None
    if found.lines:
        core.logs.emit(
            monitor.session_id,
            "monitor.matched",
            monitorId=monitor.id,
            stream=stream,
            line=quotable(found.lines[0]),
            count=len(found.lines),
            messageId=message_id,
        )


def unmatched_stderr(core: Core, monitor: Monitor, lines: list[bytes]) -> None:
    monitor.record.stderr_seen = True
    if lines:
        text = (
            f"Monitor {monitor.name} printed a line on stderr that --on-line would have matched:"
            f" {one_line(quotable(lines[0]))!r}. Only stdout is searched, unless you add --match-stderr."
        )
        core.notices.add(monitor.session_id, "monitor.stderr", text, monitorId=monitor.id)


def silence(core: Core, monitor: Monitor) -> None:
    monitor.record.quiet = True
    queued = core.ledger.value(
        "SELECT count(*) FROM messages WHERE source = ? AND state = 'queued'", monitor.id
    )
    _follow_up(
        core,
        monitor,
        lambda content: replace(content, quiet_spells=content.quiet_spells + 1),
        at_once=True,
        apart=queued < _MOST_WAITING,
    )


def confinement_of(core: Core, monitor: Monitor) -> Confinement:
    """A command that runs once was approved as it is. One that is restarted may run what an agent has since edited."""
    spec = monitor.spec
    session = core.sessions.find(monitor.session_id) if spec.restart else None
    return Confinement(core, session, spec.command, no_sandbox=spec.no_sandbox)


def _swept(ending: Ending) -> str:
    return f"It had left {', '.join(ending.swept)} in the background, which monitord then ended. {_TO_KEEP}"


def _notes_on_end(core: Core, monitor: Monitor, ending: Ending) -> list[str]:
    notes = []
    if swept := [process for process in ending.swept if process not in ending.survivors]:
        notes.append(
            f"It had left these in the background, and monitord ended them:\n{fence('\n'.join(swept))}"
        )
        notes.append(_TO_KEEP)
    if ending.survivors:
        notes.append(f"These could not be ended, and still run:\n{fence('\n'.join(ending.survivors))}")
    if ending.status and not ending.reason and (note := confinement_of(core, monitor).note()):
        notes.append(note)
    return notes


def end(core: Core, monitor: Monitor, ending: Ending, lines: int, *, last: bool = False) -> None:
    """One run of the command is over. With `--restart` the monitor goes on."""
    spec, record, now = monitor.spec, monitor.record, core.clock.now()
    state = "stopped" if ending.reason == "once" else ending.reason or "exited"
    again = spec.restart and state != "stopped" and not last
    record.survivors = ending.survivors
    record.exit_code, record.lines = ending.status, record.lines + lines
    record.last_output = ending.stdout[-RESULT_OUTPUT:], ending.stderr[-RESULT_OUTPUT:]
    if again:
        lasted = core.awake.now() - record.run_started_at >= _LONGEST_RESTART_PAUSE
        record.restart_pause = (
            1.0 if lasted else min(max(record.restart_pause * 2, 1.0), _LONGEST_RESTART_PAUSE)
        )
        record.restart_at = core.awake.now() + record.restart_pause
    else:
        monitor.state, record.ended_at, record.restart_at = state, now, None
        core.environments.forget(monitor.id)
    core.logs.emit(
        monitor.session_id,
        "monitor.ended",
        monitorId=monitor.id,
        state=state,
        exitCode=ending.status,
        signal=ending.signal,
        lines=record.lines,
        matches=record.matches,
        restartAt=iso_or_none(record.restart_at and core.awake.to_wall(record.restart_at)),
    )
    summary = ending.summary + (", and is being started again" if again else "")
    if spec.on_exit and state != "stopped":
        # A command that keeps being restarted must not cost a turn each time, so its ends are spaced out.
        notes = _notes_on_end(core, monitor, ending)
        _follow_up(
            core,
            monitor,
            lambda it: it.with_end(summary, ending.stdout, ending.stderr, notes),
            at_once=not again,
        )
    elif ending.reason != "stopped" and not again and (waiting := _waiting(core, monitor)):
        core.queue.update(waiting, run_at=min(waiting.run_at, now))
    if state in ("timeout", "lost") and not spec.on_exit:
        fix = " To watch for longer, give --timeout or --persistent." if state == "timeout" else ""
        text = f"The command of monitor {monitor.name} {summary}.{fix}"
        core.notices.add(monitor.session_id, f"monitor.{state}", text, monitorId=monitor.id)
    elif ending.swept and not spec.on_exit:
        text = f"The command of monitor {monitor.name} {summary}. {_swept(ending)}"
        core.notices.add(
            monitor.session_id, "monitor.swept", text, once=f"swept {monitor.id}", monitorId=monitor.id
        )
    elif ending.reason == "stopped" and core.jobs.closing and spec.triggers:
        text = f"`daemon stop --kill` ended monitor {monitor.name}, so it will not wake session {monitor.target_id}."
        core.notices.add(monitor.session_id, "monitor.killed", text, monitorId=monitor.id)
    for session_id in {monitor.session_id, monitor.target_id}:
        core.changed(session_id)
