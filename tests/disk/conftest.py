"""A small disk, in a mount namespace that lasts for one test."""

import os
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest

from tests.harness import Box, until

# It never gives up, and takes each block within microseconds of its becoming free.
_HOG = """
import os, sys
fd, size = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND), 65536
while os.getppid() == int(sys.argv[2]):
    try:
        os.write(fd, bytes(size))
        size = 65536
    except OSError:
        size = 1024
"""


class SmallDisk:
    """The box's state folder is on it. Its home and its working directory are not."""

    def __init__(self, root, backend, stack, size, inodes=0):
        self.path, self._stack = root / "disk", stack
        self.path.mkdir()
        options = f"size={size},nr_inodes={inodes or 1 << 20}"
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "small", self.path], check=True)
        stack.callback(subprocess.run, ["umount", "-l", self.path], check=True)
        self.box, self.filler = Box(root, backend, self.path / "state"), self.path / "filler"
        stack.callback(self.box.close)
        self.told = root / "told"
        self.told.touch()
        self.box.configure(f"notify = 'cat >> {self.told}'")

    def free(self):
        found = os.statvfs(self.path)
        return found.f_bavail * found.f_frsize

    def fill(self, leave=0):
        with open(self.filler, "ab", buffering=0) as file:
            until(lambda: self._grow(file.fileno(), leave))

    def _grow(self, fd, leave):
        try:
            if (size := self.free() - leave) > 0:
                os.posix_fallocate(fd, os.fstat(fd).st_size, size)
        except OSError:  # The daemon has just written something.
            return False
        return True

    def fill_and_keep_writing(self):
        self.fill()
        hog = subprocess.Popen([sys.executable, "-c", _HOG, self.filler, str(os.getpid())])
        self._stack.callback(hog.wait)
        self._stack.callback(hog.kill)

    def use_up_inodes(self):
        self.filler.mkdir()
        while left := os.statvfs(self.path).f_favail:
            for _ in range(left):
                with suppress(OSError):
                    (self.filler / os.urandom(8).hex()).touch()


@pytest.fixture
def make_disk(tmp_path):
    with ExitStack() as stack:
        try:
            outer = stack.enter_context(open("/proc/thread-self/ns/mnt"))
            os.unshare(os.CLONE_NEWNS)
        except OSError:
            pytest.skip("a mount namespace needs root on Linux")
        stack.callback(os.chdir, os.getcwd())
        stack.callback(os.setns, outer, os.CLONE_NEWNS)
        stack.callback(os.unshare, os.CLONE_FS)  # From any thread that the test has started.
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        yield lambda size, backend="asyncio", **options: SmallDisk(tmp_path, backend, stack, size, **options)
