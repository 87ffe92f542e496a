"""`monitord logs`. It reads the files itself, so it works with no daemon."""

import json
import os
import sys
import time
import zlib

from monitord.cli.command import Command, Context, arg, flag, note
from monitord.errors import Invalid
from monitord.paths import replace_file


class _Cursor:
    """`--cursor-file`: a position, with a checksum of the bytes before it to tell one log from another."""

    def __init__(self, path: str, session: str | None, folder: str) -> None:
        self._path, self._session, self._folder = os.path.realpath(path), session, folder
        self._saved: int | None = None
        if not os.access(os.path.dirname(self._path), os.W_OK):
            raise Invalid(f"--cursor-file {path}: its folder does not exist, or cannot be written to.")
        if os.path.exists(self._path) and not os.path.isfile(self._path):  # Saving would replace it.
            raise Invalid(f"--cursor-file {path} is not a regular file.", "Name a new file.")

    def _checksum(self, position: int) -> int | None:
        """None if those bytes have been trimmed."""
        from monitord.storage.segments import Snapshot

        with Snapshot(self._folder) as snapshot:
            if position <= snapshot.start:
                return None
            start = max(position - 64, snapshot.start)
            return zlib.crc32(next(snapshot.forward(start, 64), (0, b""))[1][: position - start])

    def load(self) -> int | None:
        if not os.path.exists(self._path) or not os.path.getsize(self._path):
            return None
        try:
            with open(self._path, encoding="utf-8-sig") as file:
                saved = json.loads(file.read(4096))
            session, position, checksum = saved["sessionId"], int(saved["position"]), saved["checksum"]
        except ValueError, KeyError, TypeError:
            raise Invalid(
                f"{self._path} is not a cursor file.", "Name a new file, or one that `logs` wrote."
            ) from None
        if session != self._session:
            raise Invalid(
                f"{self._path} is a cursor for session {session}.", "Use one file for each session."
            )
        if checksum is not None and self._checksum(position) not in (checksum, None):
            note("The log is not the one that the cursor was made for, so it is read from its start.")
            return 0
        return position

    def save(self, position: int) -> None:
        if position != self._saved:
            saved = {
                "version": 1,
                "sessionId": self._session,
                "position": position,
                "checksum": self._checksum(position),
            }
            replace_file(self._path, json.dumps(saved).encode() + b"\n")
            self._saved = position


def _session(context: Context) -> str | None:
    args = context.args
    if (args.session is None) != bool(args.daemon):
        raise Invalid("Name one log: a session's id, self, or --daemon.")
    if args.session != "self":
        return None if args.daemon else str(args.session)
    from monitord.client.connection import try_connect

    own = os.environ.get("MONITORD_SESSION_ID")
    if sock := try_connect(context.paths):
        sock.close()
    return own if own and not sock else str(context.call("sessions.show", session="self")["id"])


def report_gap(size: int) -> None:
    note(f"There is a gap: {size:,} bytes of events were trimmed from the log before they were read.")


def write_block(context: Context, block: bytes) -> None:
    if context.json:
        sys.stdout.buffer.write(block)
    elif block:
        from monitord.cli.events import as_text
        from monitord.storage.reader import parse

        sys.stdout.write(as_text(parse(block)))
    sys.stdout.flush()


def _logs(context: Context) -> None:
    from monitord.clock import parse_since
    from monitord.storage.filters import Filter
    from monitord.storage.reader import LogReader

    args, session = context.args, _session(context)
    if args.tail is not None and args.tail < 0:
        raise Invalid("--tail is negative.", "Give how many of the last events to show.")
    cursor = (
        _Cursor(args.cursor_file, session, context.paths.log_folder(session)) if args.cursor_file else None
    )
    reader = LogReader(
        context.paths,
        session,
        Filter(args.monitor, args.type or (), args.grep),
        tail=args.tail,
        since=None if args.since is None else parse_since(args.since, time.time()),
        position=cursor.load() if cursor else None,
        on_gap=report_gap,
    )
    shown = False
    for block in reader.follow() if args.follow else reader.read():
        write_block(context, block)
        shown = shown or bool(block)
        if cursor:
            cursor.save(reader.position)
    if cursor:
        cursor.save(reader.position)
    elif args.monitor and not shown:
        reader.look_for_end()  # It raises if the log has never had that monitor.


COMMANDS = [
    Command(
        "logs",
        "read or follow a session's events",
        "monitord logs self --type monitor.line --grep FAILED --tail 20",
        [
            arg("session", "a session's id, or self", "S", nargs="?"),
            flag("--daemon", "the daemon's own log instead"),
            flag("--follow", "go on until the session, or the --monitor, ends"),
            arg("--tail", "only the last N events that pass the filters", "N", type=int),
            arg("--since", "only from this long ago, or from this time", "D|TIME"),
            arg("--monitor", "only this monitor's events", "ID"),
            arg(
                "--type",
                "only this type, such as monitor.line or turn; repeat for several",
                "T",
                action="append",
            ),
            arg("--grep", "only events whose line or text matches", "REGEX"),
            arg("--cursor-file", "start where the last call with this file ended", "FILE"),
        ],
        run=_logs,
    )
]
