"""JSON-RPC 2.0 on a Unix socket, one object a line, for the daemon's own user only."""

import inspect
import json
import os
import re
import select
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import anyio
import msgspec
import orjson
from anyio.abc import TaskGroup

from monitord.client.wire import MAX_REQUEST, decode_env, is_newer
from monitord.errors import Invalid, MonitordError, Outdated, Refused
from monitord.process.peer import peer_of
from monitord.sessions import descent
from monitord.sessions.caller import Caller, Reply
from monitord.sessions.core import Core
from monitord.storage.errors import describe, is_transient
from monitord.text import clip, printable
from monitord.version import VERSION

_PARSE_ERROR, _INVALID_REQUEST = -32700, -32600
_STALL = 60.0  # A client that reads no reply, or sends half a request, for this long is dropped.
_MOST_IN_FLIGHT = 256  # On one connection.
# These report what has happened already, so they count even if their client has given up.
_REPORTS = ("agents.hook", "sessions.confirm", "sessions.release")
_MANY_DIGITS = re.compile(rb"[0-9]{19}")


class _Hello(msgspec.Struct, rename="camel"):
    """The `caller` parameter, which any request may carry. It holds for the rest of the connection."""

    env: dict[str, str] | None = None
    raw_env: list[str] = []
    cwd: str | None = None
    pid: int | None = None
    version: str = VERSION
    awaits: bool = False  # It waits for each reply, so if it closes the connection first, it has given up.


def _check_integers(line: bytearray) -> None:
    """orjson, which reads requests and logs, would turn an integer of more than 64 bits into a float."""

    def check(digits: str) -> None:
        if len(digits) > 20 or not -(1 << 63) <= int(digits) < 1 << 64:
            raise Invalid(
                f"The integer {clip(digits, 60)} does not fit in 64 bits.",
                "Give a smaller one, or in a payload send it as a string.",
            )

    if _MANY_DIGITS.search(line):
        json.loads(line, parse_int=check)


def _failure(request_id: object, code: int, cause: str, fix: str | None = None) -> dict[str, object]:
    return {
        "jsonrpc": "2.0",
        "id": request_id,
        "error": {"code": code, "message": cause, "data": {"fix": fix}},
    }


class Server:
    def __init__(self, core: Core, path: str, *, replaceable: bool) -> None:
        self.core = core
        self.path = path
        self.replaceable = replaceable
        self.refusal: MonitordError | None = None  # Set once the daemon is on its way out.
        self.waits: set[anyio.CancelScope] = set()
        self.in_flight = self.last_heard = 0
        self._accepting = anyio.CancelScope()
        self._listeners: list[socket.socket] = []  # The last one is at `path`.
        self._listen()

    def _listen(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.path)  # No other daemon's, since this one holds the lock.
        with ExitStack() as undo:
            listener = undo.enter_context(socket.socket(socket.AF_UNIX))
            listener.setblocking(False)
            listener.bind(self.path)
            os.chmod(self.path, 0o600)
            listener.listen(1024)
            self._file = os.lstat(self.path)
            undo.pop_all()
        self._listeners.append(listener)

    def _is_at_path(self) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):
            return os.path.samestat(self._file, os.lstat(self.path))
        return False

    def mend(self) -> None:
        """Listen again if the socket has been deleted or replaced."""
        if not self._is_at_path():
            self.core.paths.socket()  # This makes its folder again, if that is outside the state folder.
            self._listen()
            self._accepting.cancel()

    def close(self) -> None:
        if self._is_at_path():
            os.unlink(self.path)
        for listener in self._listeners:
            listener.close()

    async def serve(self) -> None:
        while True:
            listener = self._listeners[0]
            if len(self._listeners) == 1:
                with anyio.CancelScope() as self._accepting:
                    await anyio.wait_readable(listener)
            try:
                self.core.tasks.start_soon(_Connection(self, listener.accept()[0]).serve)
            except BlockingIOError:
                if len(self._listeners) > 1:  # Nobody waits at the earlier socket any more.
                    self._listeners.pop(0).close()
            except ConnectionError:
                pass
            except OSError as error:  # Out of descriptors. The client waits in the backlog.
                self.core.report(error)
                await anyio.sleep(0.1)

    async def wind_down(self, refusal: MonitordError) -> None:
        """Turn away new requests and waiters, and let the other requests finish."""
        self.refusal = refusal
        for scope in self.waits:
            scope.cancel()
        with anyio.move_on_after(10):
            while self.in_flight:
                await anyio.sleep(0.002)


class _Connection:
    def __init__(self, server: Server, sock: socket.socket) -> None:
        self._server, self._socket = server, sock
        self._peer = peer_of(sock)
        # At once, as a client that waits for no reply is about to exit.
        self._lineage = descent.lineage(self._peer.pid) if self._peer.pid else []
        self._caller = Caller(
            pid=self._peer.pid,
            connected=self._connected,
            pid_is_local=bool(self._lineage),
            descent=descent.from_processes(self._lineage, server.core.paths.home),
            untraced=self._peer.visible and not self._lineage and bool(server.core.jobs.known),
        )
        self._outdated = self._awaits = self._gone = False
        self._sending = anyio.Lock()
        self._waits: set[anyio.CancelScope] = set()
        self._in_flight = 0

    def _connected(self) -> bool:
        """False once the client has closed its end. One that has only finished sending still gets its replies."""
        if self._gone:
            return False
        poll = select.poll()
        poll.register(self._socket, select.POLLOUT)
        return not any(events & (select.POLLHUP | select.POLLERR) for _, events in poll.poll(0))

    async def serve(self) -> None:
        try:
            await self._serve()
        finally:
            self._gone = True

    async def _serve(self) -> None:
        with self._socket:
            self._socket.setblocking(False)
            if self._peer.uid not in (None, os.geteuid()):
                await self._send(
                    _failure(None, Refused.code, "Access denied: this daemon serves another user.")
                )
                return
            async with anyio.create_task_group() as requests:
                with suppress(OSError):
                    await self._read(requests)
                pause = 0.001
                while self._in_flight and self._connected():
                    await anyio.sleep(pause := min(pause * 2, 1))
                self._gone = True
                for scope in self._waits:
                    scope.cancel()

    async def _read(self, requests: TaskGroup) -> None:
        buffer, too_long = bytearray(), False
        while True:
            if buffer or too_long:
                with anyio.fail_after(_STALL):
                    await anyio.wait_readable(self._socket)
            else:
                await anyio.wait_readable(self._socket)
            try:
                data = self._socket.recv(1 << 17)
            except BlockingIOError:
                continue
            *lines, rest = (data or b"\n").split(b"\n")
            for line in lines:
                request, buffer = buffer + line, bytearray()
                if request.strip() and not too_long:
                    await self._receive(request, requests)
                too_long = False
                if len(lines) > 1:
                    await anyio.sleep(0)
            if not data:
                return
            if not too_long:
                buffer += rest
            if len(buffer) > MAX_REQUEST:
                buffer, too_long = bytearray(), True
                await self._send(
                    _failure(None, Invalid.code, f"A request is at most {MAX_REQUEST >> 20} MiB.")
                )

    async def _receive(self, line: bytearray, requests: TaskGroup) -> None:
        """Answer a request in order of arrival, or hand it to a task if its handler waits."""
        try:
            request = orjson.loads(line)
        except orjson.JSONDecodeError as error:
            await self._send(_failure(None, _PARSE_ERROR, f"The request is not JSON in UTF-8: {error}."))
            return
        if (
            not isinstance(request, dict)
            or not isinstance(request.get("method"), str)
            or isinstance(request.get("id"), dict | list)
        ):
            request_id = request.get("id") if isinstance(request, dict) else None
            usable = None if isinstance(request_id, dict | list) else request_id
            await self._send(
                _failure(usable, _INVALID_REQUEST, "A request is one JSON object with a `method`.")
            )
            return
        while self._in_flight >= _MOST_IN_FLIGHT and self._connected():
            await anyio.sleep(0.01)
        declared = self._server.core.operations.methods.get(request["method"])
        self._in_flight += 1
        self._server.in_flight += 1
        if declared and declared.is_async:
            requests.start_soon(self._answer, request, *self._greet(request, line))
        else:
            await self._answer(request, *self._greet(request, line))

    def _greet(self, request: dict[str, Any], line: bytearray) -> tuple[Caller, MonitordError | None]:
        """Who makes the request, and why it must be refused unread."""
        try:
            _check_integers(line)
        except Invalid as error:
            return self._caller, error
        params = request.get("params")
        if isinstance(params, dict) and "caller" in params:
            try:
                hello = msgspec.convert(params.pop("caller"), _Hello)
                env = None if hello.env is None else decode_env(hello.env, hello.raw_env)
                self._outdated = self._server.replaceable and is_newer(hello.version, VERSION)
            except (msgspec.ValidationError, ValueError) as error:
                return self._caller, Invalid(f"The `caller` parameter is malformed: {error}.")
            caller = replace(self._caller, env=env, cwd=hello.cwd, pid=self._peer.pid or hello.pid)
            if env and not self._lineage and not caller.descent:
                caller.descent = descent.from_variables(env, self._server.core.paths.home)
            self._caller, self._awaits = caller, hello.awaits
        return self._caller, None

    async def _answer(self, request: dict[str, Any], caller: Caller, problem: MonitordError | None) -> None:
        request_id, then = request.get("id"), None
        try:
            try:
                if problem:
                    raise problem
                result = await self._call(request["method"], request.get("params") or {}, caller)
                if isinstance(result, Reply):
                    result, then = result
                reply: object = orjson.dumps({"jsonrpc": "2.0", "id": request_id, "result": result})
            except MonitordError as error:
                reply = _failure(
                    request_id, error.code, printable(error.cause), error.fix and printable(error.fix)
                )
            except Exception as error:
                reply = _failure(request_id, *self._explain(error))
            sent = "id" in request and await self._send(reply)
            if then:
                self._follow_up(partial(then, sent and isinstance(reply, bytes)))
        finally:
            self._in_flight -= 1
            self._server.in_flight -= 1

    def _explain(self, error: Exception) -> tuple[int, str, str]:
        """The code, the cause and the fix of an error that no handler raised on purpose."""
        cause = printable(describe(error))
        if is_transient(error) or isinstance(error, OSError):
            fix = "What was stored is intact. Mend that, and try again."
            return Refused.code, f"This could not be done: {cause}.", fix
        self._server.core.report(error)
        return (
            MonitordError.code,
            f"monitord hit a bug: {cause}.",
            "The traceback is in `monitord logs --daemon`.",
        )

    def _follow_up(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception:  # The timer reports it, and tries again.
            self._server.core.timer.set(work, 0, work)

    async def _call(self, method: str, params: object, caller: Caller) -> object:
        server = self._server
        if server.refusal:
            raise server.refusal.with_traceback(None)
        if self._awaits and method not in _REPORTS and not self._connected():
            raise Refused("The client has given up.")
        if self._outdated and not method.startswith("daemon."):
            raise Outdated(
                f"The daemon is version {VERSION}, older than its caller.", "Run `monitord daemon restart`."
            )
        if not (declared := server.core.operations.methods.get(method)):
            raise server.core.operations.missing(method)
        ledger = server.core.ledger
        # When clients take turns, the requests that have arrived together share one sync of the disk.
        ledger.grouping, server.last_heard = server.last_heard != id(self), id(self)
        try:
            result = declared.handler(declared.parse(params), caller)
        finally:
            ledger.grouping = False
        if not inspect.isawaitable(result):
            if ledger.owes_sync:
                await anyio.sleep(0)
                await server.core.persist(ledger.sync)
            return result
        if not declared.waits:
            return await result
        with anyio.CancelScope() as scope:
            try:
                self._waits.add(scope)
                server.waits.add(scope)
                if self._gone:  # It still does what it can without waiting.
                    scope.cancel()
                return await result
            finally:
                self._waits.discard(scope)
                server.waits.discard(scope)
        raise (server.refusal or Refused("The client has gone.")).with_traceback(None)

    async def _send(self, reply: object) -> bool:
        """Returns whether all of it was sent."""
        data = memoryview((reply if isinstance(reply, bytes) else orjson.dumps(reply)) + b"\n")
        try:  # With no checkpoint, so that a request read just as the daemon leaves is still turned back.
            self._sending.acquire_nowait()
        except anyio.WouldBlock:
            await self._sending.acquire()
        try:
            while data:
                try:
                    data = data[self._socket.send(data) :]
                except BlockingIOError:
                    with anyio.fail_after(_STALL):
                        await anyio.wait_writable(self._socket)
        except OSError:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        finally:
            self._sending.release()
        return not data
