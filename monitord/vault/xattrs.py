"""A file's extended attributes, such as Finder's tags and Linux's access lists. `os` has them only on Linux.

macOS's calls take more arguments than Linux's. They are all zero here, and Linux does not look at them.
"""

import ctypes
from collections.abc import Callable, Iterable

_LIBC = ctypes.CDLL(None)
_LARGEST = 1 << 16


def _fetch(call: Callable[..., int], *arguments: object) -> bytes | None:
    buffer = ctypes.create_string_buffer(_LARGEST)
    size = call(*arguments, buffer, ctypes.c_size_t(_LARGEST), 0, 0)
    return None if size < 0 else buffer.raw[:size]


def read(fd: int) -> tuple[tuple[bytes, bytes], ...]:
    names = (_fetch(_LIBC.flistxattr, fd) or b"").split(b"\0")[:-1]
    values = ((name, _fetch(_LIBC.fgetxattr, fd, name)) for name in names)
    return tuple((name, value) for name, value in values if value is not None)


def write(fd: int, attributes: Iterable[tuple[bytes, bytes]]) -> None:
    """One that only the system may set, such as a security label, is left to it."""
    for name, value in attributes:
        _LIBC.fsetxattr(fd, name, value, ctypes.c_size_t(len(value)), 0, 0)
