"""The rules of trimming, of the reserve and of commits on a full disk, each without a daemon."""

import errno
import os
import random
from contextlib import closing, suppress
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

import monitord
from monitord.storage import eventlog, logs
from monitord.storage.disk import Disk, Priority
from monitord.storage.ledger import Ledger
from monitord.storage.trimming import Trimming, segment_size
from tests.harness import eventually, read_events

MIB = 1 << 20


@dataclass(eq=False)
class Log:
    kept: int


def settle(trimming, logs, room):
    """Trim as `Logs` does, on a disk that has `room` for the logs. Returns what is then free."""

    def total():
        return sum(log.kept for log in logs)

    trimming.look(total(), max(room - total(), 0))
    while log := trimming.choose(logs, total(), free := max(room - total(), 0)):
        log.kept -= (size := min(segment_size(free), log.kept - MIB // 2))
        trimming.trimmed(size)
    return room - total()


SIZES = st.lists(st.integers(0, 400 * MIB), max_size=5)


@given(SIZES, st.integers(48 * MIB, 4000 * MIB), st.integers(1, 4))
def test_floods_leave_room_and_cost_no_other_log_anything(sizes, free, count):
    quiet, floods, trimming = [*map(Log, sizes)], [Log(0) for _ in range(count)], Trimming()
    room, left = sum(sizes) + free, free
    for step in range(300):
        flood, size = floods[step % count], segment_size(left) // 2
        flood.kept += size
        trimming.grew(flood, size)
        left = settle(trimming, quiet + floods, room)
        assert left > min(free / 4, 800 * MIB)
    assert [log.kept for log in quiet] == sizes


@given(SIZES)
def test_no_history_is_given_up_to_another_program(sizes):
    logs, trimming = [Log(0), *map(Log, sizes)], Trimming()
    for free in (2000, 900, 100, 1, 0, 0, 0):
        trimming.grew(logs[0], 100_000)
        settle(trimming, logs, sum(sizes) + free * MIB)
    assert [log.kept for log in logs[1:]] == sizes


def test_many_small_logs_are_paid_for_by_the_largest():
    logs, trimming = [Log(60 * MIB)], Trimming()
    for _ in range(100):
        logs.append(Log(MIB // 2))
        trimming.grew(logs[-1], MIB // 2)
        assert settle(trimming, logs, 100 * MIB) > 20 * MIB


@pytest.mark.parametrize("seed", range(3))
def test_a_transaction_that_found_the_disk_full_is_stored_once_and_whole(make_disk, seed):
    rng, disk, wanted = random.Random(seed), make_disk(64 * MIB), {}
    path = str(disk.path / "ledger")
    with closing(Ledger(path, pytest.fail)) as ledger:
        ledger.migrate("test", ["CREATE TABLE things (id INTEGER PRIMARY KEY, count, text)"])
        ledger.disk.refill()
        for _ in range(40):
            disk.fill()
            with ledger.transaction(sync=False):
                text = "x" * rng.choice([10, 5000, 300_000])
                wanted[ledger.execute("INSERT INTO things VALUES (NULL, 0, ?)", text).lastrowid] = [
                    0,
                    len(text),
                ]
                with suppress(KeyError), ledger.transaction():
                    ledger.execute("DELETE FROM things")
                    raise KeyError
                some = rng.choices([*wanted], k=3)
                ledger.execute_many(
                    "UPDATE things SET count = count + 1 WHERE id = ?", ((it,) for it in some)
                )
            for it in some:
                wanted[it][0] += 1
        assert ledger.disk.spent
    disk.fill()
    with closing(Ledger(path, pytest.fail)) as ledger:
        assert {id: rest for id, *rest in ledger.all("SELECT id, count, length(text) FROM things")} == wanted
        assert ledger.value("PRAGMA integrity_check") == "ok"


def test_each_priority_leaves_room_for_the_next(make_disk):
    small = make_disk(64 * MIB)
    disk = Disk(str(small.path))
    disk.refill()
    small.fill()
    with open(small.filler, "ab", buffering=0) as file:
        for priority in Priority:
            disk.insist(file.write, b"x" * 4096, priority=priority)
            with pytest.raises(OSError, match="No space"):
                while True:
                    disk.insist(file.write, bytes(65536), priority=priority)
            assert disk.held == 16 * MIB * priority.value
    assert not disk.refill()
    small.filler.unlink()
    assert disk.refill() and disk.held == 16 * MIB


def test_the_reserve_holds_space_without_fallocate(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "posix_fallocate", raising=False)
    Disk(str(tmp_path)).refill()
    assert (tmp_path / "reserve/space").stat().st_blocks * 512 >= 16 * MIB


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_logs_yield_to_a_quota(state, monkeypatch):
    """A quota needs a kernel that has them, so this stands in for one on the logs. `statvfs` does not show it."""
    quota, used, write_records = 40 * MIB, [], eventlog.write_records

    def write_within_quota(fd, data):
        with suppress(FileNotFoundError):
            used.append(sum(path.stat().st_size for path in state.glob("sessions/s/*")) + len(data))
        if used[-1] > quota:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        return write_records(fd, data)

    monkeypatch.setattr(logs, "write_records", write_within_quota)
    monkeypatch.setattr("monitord.storage.backlog.write_records", write_within_quota)
    async with monitord.open_host(state) as host:
        await host.client.new_session("s")
        monitor = await host.client.start_monitor("s", "yes $(printf %01000d 0) | head -n 100000; echo end")
        assert (await host.client.wait_monitor(monitor["id"]))["lines"] == 100_001
        await eventually(lambda: read_events(state, None, "notice"))
    assert "quota" in read_events(state, None, "notice")[0]["text"]
    assert max(used[-50:]) < quota * 0.8
