"""A sandbox as bubblewrap's mounts and namespaces, and a seccomp filter."""

import errno
import os
import struct

from monitord import programs
from monitord.errors import Refused
from monitord.process.sandbox_paths import Access, Rules, access, upwards

# The kernel's audit number for the architecture, and its numbers for `socket` and `socketpair`.
_ARCHITECTURES = {
    "x86_64": (0xC000003E, 41, 53),
    "aarch64": (0xC00000B7, 198, 199),
    "riscv64": (0xC00000F3, 198, 199),
}


def plan(rules: Rules, *, network: bool, system_access: bool = False) -> dict[str, object]:
    """What `sandbox_main.py` needs to start bubblewrap."""
    if not (bwrap := programs.system("bwrap")):
        raise Refused("bubblewrap is not installed.", "Install it, as with `sudo apt install bubblewrap`.")
    # Without the last two, root would keep the right to undo the mounts.
    options = ["--unshare-pid", "--unshare-user", "--cap-drop", "ALL"]
    options += [] if network else ["--unshare-net"]
    options += ["--bind" if rules.get("/") == "write" else "--ro-bind", "/", "/"]
    options += ["--dev-bind", "/dev", "/dev"] if system_access else ["--dev", "/dev", "--unshare-ipc"]
    options += ["--proc", "/proc"]
    seccomp = None if system_access else _seccomp_filter()
    return {"bwrap": bwrap, "options": options, "mounts": mounts(rules), "seccomp": seccomp}


def mounts(rules: Rules) -> list[tuple[str, Access]]:
    """In the order of mounting. The read-only ones may not exist yet."""
    found: dict[str, Access] = {}
    for path, allowed in rules.items():
        if allowed == "read":
            found[_mount_point(rules, path)] = allowed
        elif os.path.exists(path) and not _is_private(path):
            found.setdefault(path, allowed)
    # A mount moves with the folder that it is in, and a new file could then take its old path. A folder that is a
    # mount point itself cannot be renamed.
    for path in [path for path, allowed in found.items() if allowed != "write"]:
        for folder in upwards(os.path.dirname(path)):
            if folder != "/" and access(found | {"/": rules.get("/", "read")}, folder) == "write":
                found.setdefault(folder, "write")
    # Inside a read-only mount nothing needs another, and none could be made for a missing path.
    outer = found | {"/": rules.get("/", "read")}
    return sorted(
        (path, allowed)
        for path, allowed in found.items()
        if allowed != "read"
        or access(outer, os.path.dirname(path)) == "write"
        or (os.path.exists(path) and access(outer, os.path.dirname(path)) == "read")
    )


def _is_private(path: str) -> bool:
    """The sandbox has its own of these."""
    return path == "/" or (f"{path}/".startswith(("/dev/", "/proc/")) and not path.startswith("/dev/shm"))


def _mount_point(rules: Rules, path: str) -> str:
    """What to make read-only, so that `path` is."""
    while not os.path.isdir(parent := os.path.dirname(path)):
        path = parent
    # A mount is lost when its file is replaced from outside, as git does to .git/config at each change. So a
    # folder of settings is protected whole.
    if not os.path.isdir(path) and os.path.basename(parent).startswith(".") and parent not in rules:
        return parent
    return path


def _seccomp_filter() -> bytes:
    """Classic BPF that allows only IP and netlink sockets, and pairs that cannot be pointed at another socket."""
    if (machine := os.uname().machine) not in _ARCHITECTURES:
        raise Refused(f"monitord has no sandbox for {machine}.", f"It has for {', '.join(_ARCHITECTURES)}.")
    architecture, socket, socketpair = _ARCHITECTURES[machine]
    load, mask, equals, at_least, answer = 0x20, 0x54, 0x15, 0x35, 0x06
    call, calling_convention, first_argument, second_argument = 0, 4, 16, 24  # Offsets in `seccomp_data`.
    fail_with, io_uring_setup, x32_calls = 0x50000, 425, 0x40000000
    # A label, or an operation, its operand, and the labels to jump to if it holds and if not.
    program: list[str | tuple[int, int, str, str]] = [
        (load, calling_convention, "", ""),
        (equals, architecture, "", "unknown"),
        (load, call, "", ""),
        (at_least, x32_calls, "unknown", ""),
        (equals, io_uring_setup, "unknown", ""),  # Its rings can open sockets, out of a filter's sight.
        (equals, socketpair, "pair", ""),
        (equals, socket, "", "allow"),
        (load, first_argument, "", ""),
        (equals, 2, "allow", ""),  # AF_INET
        (equals, 10, "allow", ""),  # AF_INET6
        (equals, 16, "allow", "deny"),  # AF_NETLINK
        "pair",
        (load, second_argument, "", ""),
        (mask, 0xF, "", ""),
        (equals, 1, "allow", ""),  # SOCK_STREAM
        (equals, 5, "allow", "deny"),  # SOCK_SEQPACKET
        "allow",
        (answer, 0x7FFF0000, "", ""),
        "deny",
        (answer, fail_with | errno.EPERM, "", ""),
        "unknown",
        (answer, fail_with | errno.ENOSYS, "", ""),
    ]
    steps: list[tuple[int, int, str, str]] = []
    places = {}
    for entry in program:
        if isinstance(entry, str):
            places[entry] = len(steps)
        else:
            steps.append(entry)
    return b"".join(
        struct.pack("HBBI", operation, *(places.get(label, after) - after for label in labels), operand)
        for after, (operation, operand, *labels) in enumerate(steps, 1)
    )
