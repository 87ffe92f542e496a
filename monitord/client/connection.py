"""One connection to the daemon, which it starts or replaces when it must."""

import _socket as socket  # The `socket` module adds nothing that is needed here, and takes 2 ms to import.
import json
import os
import sys
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress

from monitord import limits
from monitord.client import repeats
from monitord.client.wire import MAX_REQUEST, encode_env
from monitord.errors import BY_CODE, Invalid, MonitordError, Outdated, Restarting, TimedOut, Unreachable
from monitord.paths import Paths
from monitord.text import is_utf8
from monitord.version import VERSION

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


_SEND_TIMEOUT = socket.SOL_SOCKET, socket.SO_SNDTIMEO
_ATTEMPTS = 20
_SILENCE = 20.0  # After this long with no reply, the daemon is asked on another connection whether it lives.


class NotRunning(Unreachable):
    """No daemon listens."""


def _silent(paths: Paths, *, nothing_done: bool) -> Unreachable:
    return Unreachable(
        f"The daemon in {paths.home} does not answer{', so nothing was done' * nothing_done}.",
        "Is it stopped or swapped out?",
    )


def run_blocking[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine of a blocking connection, which never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise AssertionError("A connection that suspends needs an event loop.")


def try_connect(paths: Paths, timeout: float | None = None) -> socket.socket | None:
    """None if no daemon listens."""
    sock = None
    try:
        sock = socket.socket(socket.AF_UNIX)
        if (
            sys.platform == "linux"
        ):  # There `connect` waits for as long as a stopped daemon's backlog is full.
            seconds = int(timeout or _SILENCE) or 1
            sock.setsockopt(
                *_SEND_TIMEOUT, seconds.to_bytes(8, sys.byteorder) + bytes(8)
            )  # A struct timeval.
        sock.connect(paths.socket())
    except OSError as error:
        if sock:
            sock.close()
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            return None
        if isinstance(error, BlockingIOError):
            raise _silent(paths, nothing_done=False) from None
        if isinstance(error, PermissionError):
            raise Unreachable(
                f"Cannot reach the daemon in {paths.home}: access denied ({error.strerror}).",
                "In an agent's sandbox, use monitord's MCP tools (`monitord install claude|codex` adds them), or ask"
                " for approval to run this outside it. Otherwise check who owns that folder.",
            ) from None
        raise Unreachable(f"Cannot reach the daemon in {paths.home}: {error.strerror}.") from None
    return sock


def _here() -> str:
    with suppress(OSError):
        return cwd if is_utf8(cwd := os.getcwd()) else ""
    return ""


def _give_up(sock: socket.socket) -> bool:
    """Tell the daemon that the request is no longer wanted, and return whether that surely came in time.

    It did if the daemon has yet to read the request's end, as it looks for a hang-up before it carries one out.
    """
    import fcntl
    import termios

    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
        return sys.platform == "linux" and any(fcntl.ioctl(sock.fileno(), termios.TIOCOUTQ, bytes(4)))
    return False


class Connection:
    def __init__(
        self,
        paths: Paths,
        *,
        start: bool = True,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
    ) -> None:
        self._paths, self._start, self._timeout = paths, start, timeout
        self._env = os.environ if env is None else env
        self._cwd = cwd and os.path.abspath(cwd)
        self._said: object = None  # The environment and directory that the daemon has for this socket.
        self._socket: socket.socket | None = None
        self._pid = os.getpid()
        self._in_doubt = False  # The daemon may have carried out the request under way, and has not said so.

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None

    async def _ready(self, sock: socket.socket, *, to_write: bool) -> None:
        """Here the socket itself blocks, and raises TimeoutError."""

    async def _blocking[T](self, function: Callable[[], T]) -> T:
        return function()

    def call(self, method: str, params: Mapping[str, Any]) -> Any:
        return run_blocking(self.calling(method, params))

    async def calling(self, method: str, params: Mapping[str, Any]) -> Any:
        """Suspends only in `_ready` and `_blocking`, so that one text serves with and without an event loop."""
        params, key = repeats.with_key(method, params)
        self._in_doubt = False
        try:
            return await self._persist(method, params, repeatable=bool(key) or repeats.is_repeatable(method))
        except MonitordError as error:
            raise (repeats.in_doubt(error, method, key) if self._in_doubt else error) from None

    async def _persist(self, method: str, params: Mapping[str, Any], *, repeatable: bool) -> Any:
        """Send the request, and again for as long as that is safe and the daemon is only being replaced or dies."""
        began, again = time.monotonic(), params
        failures = tries = 0
        while True:
            sent = time.monotonic()
            try:
                return await self._exchange(method, again)
            except TimedOut as error:
                if again is params:
                    raise
                raise TimedOut(
                    error.cause.replace(again["timeout"], params["timeout"], 1), error.fix
                ) from None
            except Outdated:
                if not self._start:
                    raise
                if (failures := failures + 1) == _ATTEMPTS:
                    raise Unreachable(
                        "The daemon is older than its caller, and could not be replaced."
                    ) from None
                from monitord.client.starter import replace_daemon

                self.close()
                await self._blocking(lambda: replace_daemon(self._paths, self._env, only_if_older=True))
            except Restarting:  # No failure, however often: the daemon that says so is soon gone.
                failures = 0
            except (BrokenPipeError, ConnectionResetError, EOFError) as error:
                # A socket is reset only if its peer left the request unread. A plain end leaves that open.
                self._in_doubt |= isinstance(error, EOFError)
                failures = failures + 1 if time.monotonic() - sent < _SILENCE else 0
                if (self._in_doubt and not repeatable) or failures == _ATTEMPTS:
                    raise Unreachable("The daemon went away before it answered.", "Try again.") from None
            self.close()
            await self._blocking(lambda: time.sleep(min(0.01 * tries, 0.2)))  # noqa: B023
            again, tries = repeats.rest_of_wait(method, params, time.monotonic() - began), tries + 1

    def _connect(self) -> socket.socket:
        if sock := try_connect(self._paths, self._timeout):
            return sock
        if not self._start:
            raise NotRunning(
                f"No daemon runs in {self._paths.home}.", "Start one with `monitord daemon start`."
            )
        from monitord.client.starter import start_daemon

        return start_daemon(self._paths, self._env)

    def _encode(self, method: str, params: Mapping[str, Any], now: tuple[object, str]) -> bytes:
        if not self._socket or now != self._said:
            caller = {
                **encode_env(limits.attach(self._env)),
                "cwd": now[1],
                "pid": os.getpid(),
                "version": VERSION,
                "awaits": True,
            }
            params = {**params, "caller": caller}
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        try:
            line = json.dumps(request, ensure_ascii=False, allow_nan=False).encode() + b"\n"
        except UnicodeEncodeError:
            name = next(
                key for key, value in params.items() if not is_utf8(json.dumps(value, ensure_ascii=False))
            )
            raise Invalid(
                f"The value of `{name}` holds bytes that are not UTF-8.", "Convert it, as with iconv."
            ) from None
        except ValueError as error:
            raise Invalid(f"A value cannot be sent: {error}.") from None
        if len(line) > MAX_REQUEST:
            raise Invalid(f"The request is larger than the limit of {MAX_REQUEST >> 20} MiB.")
        return line

    async def _exchange(self, method: str, params: Mapping[str, Any]) -> Any:
        if self._pid != os.getpid():  # A fork's two sides would read each other's replies.
            self._pid = os.getpid()
            self.close()
        # os.environ's own dict copies in a fiftieth of the time that decoding it takes.
        now = dict(getattr(self._env, "_data", self._env)), self._cwd or _here()
        line = self._encode(method, params, now)
        if not self._socket:
            self._socket = await self._blocking(self._connect)
            self._socket.settimeout(self._timeout or _SILENCE)
        try:
            await self._send(self._socket, memoryview(line))
            reply = json.loads(await self._receive(self._socket))
            self._said = None if "error" in reply else now  # It may be what was refused.
        except TimeoutError:
            self._in_doubt |= not _give_up(self._socket)
            self.close()
            raise _silent(self._paths, nothing_done=not self._in_doubt) from None
        except BaseException:
            self.close()  # Or the next call would get this one's reply.
            raise
        if failure := reply.get("error"):
            raise BY_CODE.get(failure["code"], MonitordError)(failure["message"], failure["data"]["fix"])
        return reply["result"]

    async def _send(self, sock: socket.socket, data: memoryview) -> None:
        while data := data[sock.send(data) :]:  # The last request has been read, so there is room at first.
            await self._ready(sock, to_write=True)

    async def _receive(self, sock: socket.socket) -> bytes:
        chunks = [b""]
        while not chunks[-1].endswith(b"\n"):
            try:
                await self._ready(sock, to_write=False)
                chunks.append(sock.recv(1 << 17))
            except TimeoutError:
                if self._timeout or await self._is_stuck():
                    raise
                continue
            if not chunks[-1]:
                raise EOFError
        return b"".join(chunks)

    async def _is_stuck(self) -> bool:
        with type(self)(self._paths, start=False, timeout=_SILENCE, env={}) as probe:
            try:
                await probe.calling("daemon.status", {})
            except Unreachable as error:
                return not isinstance(error, NotRunning)
        return False
