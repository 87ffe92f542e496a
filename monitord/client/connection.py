"""One connection to the daemon, which it starts or replaces when it must."""

import _socket as socket  # The `socket` module adds nothing that is needed here, and takes 2 ms to import.
import json
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from monitord.client.wire import MAX_REQUEST, encode_env
from monitord.errors import BY_CODE, Invalid, MonitordError, Outdated, Restarting, TimedOut, Unreachable
from monitord.paths import Paths
from monitord.text import is_utf8
from monitord.version import VERSION

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


_ATTEMPTS = 20
_SILENCE = 20.0  # After this long with no reply, the daemon is asked on another connection whether it lives.

# Carrying these out twice is the same as once, so they are sent again if the daemon dies before it replies.
_REPEATABLE = frozenset(
    """list show wait status notices unread next close stop
    check search read receipts runs verdicts preview preflight overview""".split()  # noqa: SIM905
)
_KEYED = ("sessions.send", "sessions.wake", "fleet.submit")


class NotRunning(Unreachable):
    """No daemon listens."""


def try_connect(paths: Paths) -> socket.socket | None:
    """None if no daemon listens."""
    sock = None
    try:
        sock = socket.socket(socket.AF_UNIX)
        sock.connect(paths.socket())
    except OSError as error:
        if sock:
            sock.close()
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            return None
        if isinstance(error, PermissionError):
            raise Unreachable(
                f"Cannot reach the daemon in {paths.home}: access denied ({error.strerror}).",
                "In an agent's sandbox, allow monitord with `monitord install claude|codex`, or use its MCP tools."
                " Otherwise check who owns that folder.",
            ) from None
        raise Unreachable(f"Cannot reach the daemon in {paths.home}: {error.strerror}.") from None
    return sock


def _here() -> str:
    with suppress(OSError):
        return cwd if is_utf8(cwd := os.getcwd()) else ""
    return ""


def _with_umask(env: Mapping[str, str]) -> Mapping[str, str]:
    """The umask travels with the environment. `os.umask` could read it only by changing it for every thread."""
    with suppress(OSError, IndexError), open("/proc/self/status", "rb", buffering=0) as status:
        return env and {**env, "MONITORD_UMASK": status.read(512).split(b"\nUmask:")[1].split()[0].decode()}
    return env


def _rest_of_wait(method: str, params: Mapping[str, Any], waited: float) -> Mapping[str, Any]:
    """The parameters for sending a request again. A wait's timeout does not start over."""
    if method.split(".")[-1] in ("wait", "next") and isinstance(timeout := params.get("timeout"), str):
        from monitord.clock import parse_duration

        return {**params, "timeout": f"{max(parse_duration(timeout, '--timeout') - waited, 0):.3f}s"}
    return params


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
        try:
            self.calling(method, params).send(None)
        except StopIteration as done:
            return done.value
        raise AssertionError("A connection that suspends needs an event loop.")

    async def calling(self, method: str, params: Mapping[str, Any]) -> Any:
        """Suspends only in `_ready` and `_blocking`, so that one text serves with and without an event loop."""
        if method in _KEYED and params.get("key") is None:
            params = {**params, "key": f"auto-{os.urandom(12).hex()}"}
        began, again = time.time(), params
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
                unknown = isinstance(error, EOFError)
                repeatable = method in _KEYED or method.split(".")[-1] in _REPEATABLE
                failures = failures + 1 if time.monotonic() - sent < _SILENCE else 0
                if (unknown and not repeatable) or failures == _ATTEMPTS:
                    raise Unreachable(
                        "The daemon went away before it answered, so the request may or may not have been"
                        " carried out.",
                        "Check with a `list` or `show` command before you repeat it.",
                    ) from None
            self.close()
            await self._blocking(lambda: time.sleep(min(0.01 * tries, 0.2)))  # noqa: B023
            again, tries = _rest_of_wait(method, params, time.time() - began), tries + 1

    def _connect(self) -> socket.socket:
        if sock := try_connect(self._paths):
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
                **encode_env(_with_umask(self._env)),
                "cwd": now[1],
                "pid": os.getpid(),
                "version": VERSION,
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
        except BaseException as error:
            self.close()  # Or the next call would get this one's reply.
            if isinstance(error, TimeoutError):
                raise Unreachable(
                    f"The daemon in {self._paths.home} does not answer.", "Is it stopped or swapped out?"
                ) from None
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
                if self._timeout:
                    raise
                with (
                    type(self)(self._paths, start=False, timeout=_SILENCE, env={}) as probe,
                    suppress(NotRunning),
                ):
                    await probe.calling("daemon.status", {})
                continue
            if not chunks[-1]:
                raise EOFError
        return b"".join(chunks)
