"""What the kernel says about the process at the other end of a Unix socket."""

import socket
import struct
import sys
from contextlib import suppress
from typing import NamedTuple

_SOL_LOCAL, _LOCAL_PEERPID = 0, 2  # From macOS's <sys/un.h>.


class Peer(NamedTuple):
    pid: int | None
    uid: int | None  # Where it is None, the state folder's mode is the only guard.
    visible: bool = True  # False for a process outside the daemon's pid namespace, which no job of it can be.


def peer_of(sock: socket.socket) -> Peer:
    if sys.platform == "linux":
        pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return Peer(pid or None, uid, visible=bool(pid))
    with suppress(OSError):  # There is no answer once the client has closed its end.
        return Peer(sock.getsockopt(_SOL_LOCAL, _LOCAL_PEERPID), None)
    return Peer(None, None)
