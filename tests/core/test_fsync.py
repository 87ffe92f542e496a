"""Syncs on macOS, with a stand-in for the `fcntl` command that only it has."""

import errno
import fcntl
import os

import pytest

from monitord.storage.fsync import full_fsync
from monitord.storage.ledger import Ledger

F_FULLFSYNC = 51


@pytest.fixture
def macos(monkeypatch):
    """Records each sync with its file's inode. `refusal` is the errno that F_FULLFSYNC gives."""

    class Kernel(list):
        refusal = None

        def fcntl(self, fd, command):
            assert command == F_FULLFSYNC
            if self.refusal:
                raise OSError(self.refusal, os.strerror(self.refusal))
            self.append(("full", os.fstat(fd).st_ino))

    kernel = Kernel()
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", kernel.fcntl)
    monkeypatch.setattr(os, "fsync", lambda fd: kernel.append(("plain", os.fstat(fd).st_ino)))
    monkeypatch.delattr(os, "fdatasync", raising=False)
    return kernel


def test_the_ledger_flushes_the_drives_cache_on_macos(tmp_path, macos):
    ledger = Ledger(str(tmp_path / "ledger"), print)
    assert ledger.value("PRAGMA fullfsync") == 1
    ledger.grouping = True
    ledger.migrate("test", ["CREATE TABLE things (name)"])
    ledger.sync()
    assert macos == [("full", (tmp_path / "ledger-wal").stat().st_ino)]
    ledger.close()


def test_only_a_file_system_without_full_syncs_gets_a_plain_one(tmp_path, macos):
    with open(tmp_path / "file", "wb") as file:
        macos.refusal = errno.ENOTSUP
        full_fsync(file.fileno(), data_only=True)
        macos.refusal = errno.EIO
        with pytest.raises(OSError, match="Input/output"):
            full_fsync(file.fileno())
    assert macos == [("plain", (tmp_path / "file").stat().st_ino)]
