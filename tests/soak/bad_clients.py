"""The faults that come through the socket."""

import json
import socket
from contextlib import ExitStack, contextmanager, suppress

from monitord.client.wire import MAX_REQUEST


def connect(rig):
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(0.3)
    with suppress(OSError):  # There may be no daemon just now.
        client.connect(rig.socket)
    return client


def _request(method, **params):
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode() + b"\n"


@contextmanager
def stalled_client(rig, work, chance):
    """It stays until the round has been audited, or goes without a word."""
    said = chance.choice(
        [
            b"",
            _request("sessions.list")[:-9],
            _request("daemon.status") * 3000,  # It never reads the replies.
            _request("sessions.next", session=work.pull) * 300,
            _request("sessions.wait", session=work.sessions[0]),
        ]
    )
    with ExitStack() as stack:
        client = (stack if chance.random() < 0.5 else work.lingering).enter_context(connect(rig))
        with suppress(OSError):
            client.sendall(said)
        yield


_METHODS = (
    "sessions.wake",
    "sessions.goal.set",
    "sessions.monitor.start",
    "schedule.add",
    "notices",
    "no.such",
)
_VALUES = (None, -1, 1e308, 1 << 70, "", "\0", "\ud800", "self", "x" * 70_000, [], [[]], {"a": None}, True)
_KEYS = (
    "session",
    "message",
    "delay",
    "runAt",
    "condition",
    "command",
    "timeout",
    "caller",
    "maxTurns",
    "after",
)


@contextmanager
def garbage(rig, work, chance):
    pieces = [
        chance.randbytes(chance.choice([10, 5000])),
        b"[" * 100_000 + b"\n",
        b'null\n[]\n"x"\n{}\n{"method":1}\n{"method":"daemon.status","id":{},"params":3}\n',
        b"x" * (MAX_REQUEST + 1) + b"\n",
        *(
            _request(
                chance.choice(_METHODS), **{key: chance.choice(_VALUES) for key in chance.sample(_KEYS, 2)}
            )
            for _ in range(12)
        ),
    ]
    with connect(rig) as client, suppress(OSError):
        client.sendall(b"".join(chance.sample(pieces, 6)))
        client.recv(chance.choice([1, 1 << 16]))
    yield
