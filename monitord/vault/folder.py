"""Reads and writes below one folder that no symbolic link can lead elsewhere.

Every step of a path is opened from its parent's descriptor with O_NOFOLLOW, so a link that appears between
a check and its use is refused as well.
"""

import ctypes
import errno
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from monitord.errors import NotFound
from monitord.storage.fsync import full_fsync
from monitord.vault import xattrs

MAX_NOTE_BYTES = 32 * 2**20
DRAFT = ".monitord-draft"
SYMLINK = "a symbolic link"

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY
_LIBC = ctypes.CDLL(None, use_errno=True)
_RENAME = getattr(_LIBC, "renameatx_np" if sys.platform == "darwin" else "renameat2", None)
_EXCHANGE = 2
_NO_REPLACE = 4 if sys.platform == "darwin" else 1


@dataclass
class Listing:
    files: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # The reason, by path.


class Attributes(NamedTuple):
    mode: int
    uid: int
    gid: int
    modified_ns: int | None
    extended: tuple[tuple[bytes, bytes], ...] = ()


class Folder:
    """Paths are relative, with "/" between their parts."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def require(self) -> None:
        if not self.root.is_dir():
            raise NotFound(
                f"The folder {self.root} is missing.", "Bring it back, or run `monitord vault init DIR`."
            )

    def list(self) -> Listing:
        """Every file that Obsidian would show: names that start with a dot are left out."""
        self.require()
        listing, waiting = Listing(), [""]
        while waiting:
            prefix = waiting.pop()
            try:
                with self._parent(prefix) as (fd, _), os.scandir(fd) as entries:
                    for entry in entries:
                        _sort_entry(entry, prefix + entry.name, listing, waiting)
            except OSError as error:
                if not prefix:
                    raise
                listing.skipped[prefix[:-1]] = str(error.strerror)
        listing.files.sort()
        return listing

    def read(self, path: str) -> bytes | None:
        """The file's bytes, or None if there is no such file."""
        try:
            fd = self._open(path, os.O_RDONLY)
        except FileNotFoundError:
            return None
        with open(fd, "rb", buffering=0) as file:
            if os.fstat(fd).st_size > MAX_NOTE_BYTES:
                raise OSError(errno.EFBIG, f"larger than {MAX_NOTE_BYTES >> 20} MiB", path)
            return file.readall()

    def attributes(self, path: str) -> Attributes | None:
        with suppress(FileNotFoundError), self._parent(path) as (fd, name):
            found = os.stat(name, dir_fd=fd, follow_symlinks=False)
            return Attributes(stat.S_IMODE(found.st_mode), found.st_uid, found.st_gid, found.st_mtime_ns)
        return None

    def all_attributes(self, path: str) -> Attributes | None:
        """With the extended ones, for a file that is to be replaced."""
        if found := self.attributes(path):
            with suppress(OSError), open(self._open(path, os.O_RDONLY), "rb") as file:
                return found._replace(extended=xattrs.read(file.fileno()))
        return found

    def create(self, path: str, data: bytes, like: Attributes | None = None, *, sync: bool = True) -> None:
        """Write a new file, and the folders above it."""
        with self._parent(path, make=True) as (parent, name):
            fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
            # A new note is as open as its folder, whatever the umask of the daemon.
            mode = like.mode if like else os.fstat(parent).st_mode & 0o666
        with open(fd, "wb") as file:
            file.write(data)
            file.flush()
            xattrs.write(fd, like.extended if like else ())
            with suppress(PermissionError):  # Some file systems have neither modes nor owners.
                os.fchmod(fd, mode)
                if like and like.modified_ns is not None:
                    os.utime(fd, ns=(like.modified_ns, like.modified_ns))
                if like:
                    os.fchown(fd, like.uid, like.gid)
            if sync:
                full_fsync(fd)

    def place(self, path: str, data: bytes, like: Attributes | None = None) -> None:
        """Like `create`, but the file appears whole or not at all."""
        draft = f"{path[: path.rfind('/') + 1]}{DRAFT}"
        self.remove(draft)  # Writers take turns, so this one is left from a crash.
        try:
            self.create(draft, data, like)
            self.rename(draft, path)
        except OSError:
            self.remove(draft)
            raise

    def append(self, path: str, data: bytes) -> None:
        """All of it or, as on a full disk, none."""
        with open(self._open(path, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file:
            size, written = os.fstat(file.fileno()).st_size, 0
            try:
                while written < len(data):
                    written += file.write(data[written:])
                full_fsync(file.fileno())
            except OSError:
                if os.fstat(file.fileno()).st_size == size + written:  # Nobody else has added to it.
                    file.truncate(size)
                raise

    def rename(self, path: str, to: str) -> None:
        """Rename within one folder. Raises FileExistsError rather than replace a file."""
        with self._parent(path) as (fd, name):
            new = to.rpartition("/")[2]
            if not _rename_with(_NO_REPLACE, fd, name, new):
                if self.attributes(to):
                    raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), to)
                os.rename(name, new, src_dir_fd=fd, dst_dir_fd=fd)

    def exchange(self, path: str, other: str) -> None:
        """Swap two files of one folder in one step. Where the file system cannot, `path` replaces `other`."""
        with self._parent(path) as (fd, name):
            new = other.rpartition("/")[2]
            if not _rename_with(_EXCHANGE, fd, name, new):
                os.rename(name, new, src_dir_fd=fd, dst_dir_fd=fd)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError), self._parent(path) as (fd, name):
            os.unlink(name, dir_fd=fd)

    def remove_if_empty(self, folder: str) -> None:
        with suppress(OSError), self._parent(folder) as (fd, name):
            os.rmdir(name, dir_fd=fd)

    def sync(self, folder: str) -> None:
        """Make the names in a folder durable."""
        with suppress(FileNotFoundError), self._parent(f"{folder}/" if folder else "") as (fd, _):
            full_fsync(fd)

    def _open(self, path: str, flags: int) -> int:
        with self._parent(path) as (parent, name):
            # Without O_NONBLOCK, opening a FIFO named like a note would hang.
            fd = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            os.close(fd)
            raise OSError(errno.EINVAL, "not a regular file", path)
        return fd

    @contextmanager
    def _parent(self, path: str, *, make: bool = False) -> Iterator[tuple[int, str]]:
        *folders, name = parts = path.split("/")
        if ".." in parts or "" in folders:
            raise OSError(errno.EINVAL, "not a path inside the folder", path)
        fd = os.open(self.root, _DIRECTORY)
        try:
            for folder in folders:
                if make:
                    with suppress(FileExistsError):
                        os.mkdir(folder, 0o700, dir_fd=fd)
                        with suppress(PermissionError):
                            os.chmod(folder, stat.S_IMODE(os.fstat(fd).st_mode), dir_fd=fd)
                fd, outer = os.open(folder, _DIRECTORY | os.O_NOFOLLOW, dir_fd=fd), fd
                os.close(outer)
            yield fd, name
        finally:
            os.close(fd)


def folders_above(path: str) -> list[str]:
    """The folders that hold a path, from the root ("") inwards."""
    parts = path.split("/")
    return ["/".join(parts[:depth]) for depth in range(len(parts))]


def _sort_entry(entry: os.DirEntry[str], path: str, listing: Listing, folders: list[str]) -> None:
    if entry.name.startswith("."):
        return
    if (readable := os.fsencode(path).decode(errors="replace")) != path:
        listing.skipped[readable] = "its name is not UTF-8"
    elif entry.is_symlink():
        listing.skipped[path] = SYMLINK
    elif entry.is_dir(follow_symlinks=False):
        folders.append(path + "/")
    elif entry.is_file(follow_symlinks=False):
        listing.files.append(path)
    else:
        listing.skipped[path] = "not a regular file"


def _rename_with(flag: int, fd: int, name: str, new: str) -> bool:
    """Whether the system and the file system offer this kind of rename, and so did it."""
    if _RENAME is None:
        return False
    if _RENAME(fd, os.fsencode(name), fd, os.fsencode(new), flag) == 0:
        return True
    code = ctypes.get_errno()
    if code in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        return False
    raise OSError(code, os.strerror(code), new)
