"""`monitord run`: one command under a monitor, in a session of its own."""

import argparse
import os
import shlex
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from monitord.cli.command import Command, Context, arg, note
from monitord.cli.logs import report_gap, write_block
from monitord.cli.monitors import MONITOR_ARGUMENTS
from monitord.cli.render import paint
from monitord.cli.sessions import RUNNER_ARGUMENTS, waiting_line
from monitord.client.connection import Connection
from monitord.errors import Invalid, MonitordError, TimedOut, Unreachable
from monitord.text import harmless, one_line, plural

_FOR_THE_SESSION = ("agent", "exec", "cwd", "model", "agentArg", "maxTurnsPerHour", "turnTimeout")


class _Signalled(BaseException):
    pass


def _raise_signalled(number: int, _: object) -> None:
    raise _Signalled(number)


def _remark(event: dict[str, Any], pull: bool) -> str | None:
    """What monitord has to say about an event, between the lines of the command and its turns."""
    match event["type"]:
        case "message.queued":
            return f"{'follow-up' if event['origin'] == 'monitor' else event['origin']} {event['messageId']} queued"
        case "monitor.ended":
            how = event["signal"] or ("" if event["exitCode"] is None else f"status {event['exitCode']}")
            facts = (how, plural(event["lines"], "line"), f"{event['matches']:,} matched")
            return f"command {event['state']}: {', '.join(filter(None, facts))}"
        case "turn.started" if not pull:
            return f"turn started for {event['messageId']}"
        case "turn.ended" if not pull:
            return f"turn {event['status']}" + (f": {event['error']}" if event["error"] else "")
        case "notice":
            return f"notice: {event['text']}"
        case "goal.evaluated" | "goal.ended":
            return " ".join(str(event[key]) for key in ("type", "verdict", "reason") if key in event)
    return None


def _show(events: list[dict[str, Any]], pull: bool) -> None:
    for event in events:
        stream, text, end = sys.stdout, None, "\n"
        if event["type"] in ("monitor.line", "turn.output"):
            stream = sys.stderr if event.get("stream") == "stderr" else sys.stdout
            text, end = event.get("line", event.get("text")), "" if event.get("partial") else "\n"
            text = text if text is None else harmless(str(text))
        elif event["type"] == "turn.started" and pull:
            text, end = harmless(event["prompt"]), ""
        elif remark := _remark(event, pull):
            stream, text = sys.stderr, paint(f"monitord: {one_line(remark, 1000)}", "cyan", 2)
        if text is not None:
            if stream is sys.stderr:
                sys.stdout.flush()
            stream.write(text + end)
    sys.stdout.flush()


class _Run:
    """Waits in a thread for the monitor and its turns, then closes the session, which ends the log."""

    def __init__(self, context: Context, session: str, monitor: str, pull: bool) -> None:
        self._context, self._session, self._id, self._pull = context, session, monitor, pull
        self.monitor: dict[str, Any] = {}
        self.failure: MonitordError | None = None

    def _call(self, connection: Connection, method: str, **params: object) -> Any:
        """The command goes on if the daemon is stopped or killed, so this does too."""
        for _ in range(3):
            try:
                return connection.call(method, params)
            except Unreachable:
                time.sleep(1)
        return connection.call(method, params)

    def wait(self) -> None:
        with Connection(self._context.paths) as connection:
            try:
                self.monitor = self._call(connection, "sessions.monitor.wait", id=self._id)
                try:
                    self._call(connection, "sessions.wait", session=self._session, timeout="3s")
                except TimedOut:
                    for wait in self._call(connection, "sessions.show", session=self._session)["waitingOn"]:
                        note(f"Waiting on {waiting_line(wait)}")
                    self._call(connection, "sessions.wait", session=self._session)
                self._call(connection, "sessions.close", session=self._session)
            except MonitordError as error:
                self.failure = error

    def take_messages(self) -> None:
        """With no runner, taking a follow-up is its turn. Its prompt is then in the log, and is shown."""
        with Connection(self._context.paths) as connection:
            try:
                while True:
                    self._call(connection, "sessions.next", session=self._session)
            except MonitordError:  # The session has been closed.
                pass

    def watch(self) -> int:
        from monitord.storage.reader import LogReader, parse

        waiter = threading.Thread(target=self.wait, daemon=True)
        waiter.start()
        if self._pull:
            threading.Thread(target=self.take_messages, daemon=True).start()
        for block in LogReader(self._context.paths, self._session, position=0, on_gap=report_gap).follow():
            if self._context.json:
                write_block(self._context, block)
            elif block:
                _show(parse(block), self._pull)
            if self.failure and not block:
                raise self.failure
        waiter.join()
        if self.failure:
            raise self.failure
        return _exit_status(self.monitor)


def _exit_status(monitor: dict[str, Any]) -> int:
    if monitor["state"] == "timeout":
        return TimedOut.status
    if monitor["state"] == "stopped" and monitor["once"] and monitor["matches"] and monitor["signal"]:
        return 0  # The line that was waited for came, and monitord then ended the command.
    return 1 if monitor["exitCode"] is None else int(monitor["exitCode"])


def _run(context: Context) -> int:
    params = dict(context.params)
    argv = params.pop("argv")
    if not (argv := argv[1:] if argv[:1] == ["--"] else argv):
        raise Invalid(
            "`monitord run` needs a command.",
            "For example: monitord run --on-line FAILED --exec cat -- pytest",
        )
    setup = {name: params.pop(name) for name in _FOR_THE_SESSION if name in params}
    if params.get("noSandbox"):  # It is for --exec as well as for --restart.
        setup["noSandbox"] = True
    if "timeout" not in params and "timeoutMs" not in params:
        params["persistent"] = True
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number == signal.SIGINT or signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _raise_signalled)
    session_id = f"run_{os.urandom(6).hex()}"
    try:
        session = context.call("sessions.new", id=session_id, attended=True, **setup)
        command = shlex.join(argv).replace("\r\n", "\r''\n")  # In shell text a CRLF is read as an LF.
        monitor = context.call(
            "sessions.monitor.start", session=session_id, command=command, cwd=session["cwd"], **params
        )
        for hint in (*session["warnings"], *monitor["hints"]):
            note(hint)
        return _Run(context, session_id, monitor["id"], session["runner"] == "pull").watch()
    except BaseException as error:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C leaves at once.
        with (
            suppress(MonitordError),
            Connection(context.paths, start=not isinstance(error, Unreachable)) as connection,
        ):
            connection.call("sessions.close", {"session": session_id, "kill": True})
        if isinstance(error, _Signalled):
            return 128 + int(error.args[0])
        raise


COMMANDS = [
    Command(
        "run",
        "watch one command, show its lines and the turns that they cause, and exit with its status",
        "monitord run --on-line FAILED --agent claude --message 'Fix this test.' -- pytest -x",
        [
            *RUNNER_ARGUMENTS,
            *MONITOR_ARGUMENTS,
            arg("argv", "the command and its arguments, after --", "COMMAND", nargs=argparse.REMAINDER),
        ],
        run=_run,
    )
]
