"""Makes what was written survive a power cut."""

import errno
import fcntl
import os

_UNSUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY)


def full_fsync(fd: int, *, data_only: bool = False) -> None:
    """Use this in place of `os.fsync`, which on macOS leaves the data in the drive's cache.

    `data_only` may skip what is not needed to read the file back, such as its times.
    """
    if (command := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        try:
            fcntl.fcntl(fd, command)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:  # Some network file systems lack it.
                raise
    getattr(os, "fdatasync" if data_only else "fsync", os.fsync)(fd)
