"""A disk that monitord's own logs would fill, and one that another program fills."""

import json
import os
import shutil

import pytest

from monitord import Refused
from tests.harness import until

MIB = 1 << 20
WAIT = "until [ -e {} ]; do sleep 0.02; done"


def told(disk, kind):
    """The notices of this kind that the `notify` command has been given."""
    notices = map(json.loads, disk.told.read_text().split("\n")[:-1])
    return [notice for notice in notices if notice["kind"] == kind]


def log_size(box, session):
    return sum(entry.stat().st_size for entry in os.scandir(box.state / "sessions" / session))


def wake_and_see_reply(box, text):
    count = len(box.events("agent", "turn.ended")) + 1
    box.client.wake("agent", text, delay="1ms")
    ended = box.turns("agent", count)[-1]
    assert (ended["status"], text in ended["reply"]) == ("done", True)
    assert any(text in event["line"] for event in box.events("agent", "turn.output"))


@pytest.mark.parametrize(
    ("size", "free", "floods"), [(800, 800, 1), (64, 64, 1), (400, 100, 4)], ids=["800", "64", "nearly full"]
)
def test_a_flood_is_trimmed_to_leave_the_disk_room(make_disk, size, free, floods):
    disk = make_disk(size * MIB)
    disk.fill(leave=free * MIB)
    box = disk.box
    box.client.new_session("agent", exec="cat")
    box.client.new_session("quiet")
    box.watch("quiet", "seq 20000")
    sessions = [box.client.new_session()["id"] for _ in range(floods)]
    monitors = [box.client.start_monitor(session, "yes")["id"] for session in sessions]
    least = [disk.free()]

    def wrote_more_than_fits():
        least.append(disk.free())
        return sum(box.client.show_monitor(it)["lines"] for it in monitors) * 120 > 1.2 * free * MIB

    until(wrote_more_than_fits)
    wake_and_see_reply(box, "wake up")
    assert {box.client.stop_monitor(it)["state"] for it in monitors} == {"stopped"}
    assert min(least) > free * MIB / 10
    assert len(box.lines("quiet")) == 20000
    notices = until(lambda: told(disk, "log.trimmed"))
    assert notices[0]["sessionId"] in sessions and "disk is short" in notices[0]["text"]
    assert not [notice for notice in box.client.notices() if notice["kind"] == "storage"]


@pytest.mark.parametrize(
    ("fill", "backend"),
    [("fill", "trio"), ("fill_and_keep_writing", "asyncio"), ("use_up_inodes", "asyncio")],
)
def test_what_matters_works_when_another_program_fills_the_disk(make_disk, fill, backend):
    disk = make_disk(96 * MIB, backend, inodes=2000)
    box = disk.box
    box.client.new_session("agent", exec="cat")
    for session, lines in (("history", 100_000), ("old", 10), ("s", 1)):
        box.client.new_session(session)
        box.watch(session, f"seq {lines}")
    history = log_size(box, "history")
    box.client.close_session("old")
    flood = box.client.start_monitor("s", f"{WAIT.format('go')}; yes")["id"]
    polite = box.client.start_monitor("s", "trap 'echo last words; exit' TERM; sleep 600 & wait")["id"]
    box.client.start_monitor("s", "sleep 600")
    box.client.start_monitor("agent", f"{WAIT.format('fail')}; echo ERROR seen; sleep 600", on_line="ERROR")
    getattr(disk, fill)()

    (box.cwd / "go").touch()
    assert "is full" in until(lambda: told(disk, "storage"))[0]["text"]
    for number in range(5):
        wake_and_see_reply(box, f"wake {number}")
    (box.cwd / "fail").touch()
    assert "ERROR seen" in box.turns("agent", 6)[-1]["reply"]
    for monitor in (flood, polite):
        box.cli("sessions", "monitor", "stop", monitor)
    assert box.lines("s", polite) == ["last words"]
    box.cli("sessions", "close", "s")
    until(lambda: box.client.show_session("s")["closedAt"])
    box.cli("daemon", "stop")
    wake_and_see_reply(box, "after a stop")
    box.kill_daemon()
    assert sorted(box.json("sessions", "prune")) == ["old", "s"]
    wake_and_see_reply(box, "after a crash")
    if fill != "use_up_inodes":  # There the flood has space, and goes on.
        assert log_size(box, "history") == history


def test_a_flood_waits_for_room_and_loses_nothing(make_disk):
    disk = make_disk(64 * MIB)
    box = disk.box
    box.client.new_session("s")
    monitor = box.client.start_monitor("s", f"{WAIT.format('go')}; seq 50000", on_line="000$")["id"]
    reserve = box.state / "reserve/space"
    whole = reserve.stat().st_size
    disk.fill()
    (box.cwd / "go").touch()
    until(lambda: told(disk, "storage"))
    assert box.client.show_monitor(monitor)["state"] == "running"
    assert whole > reserve.stat().st_size > whole * 0.7
    disk.filler.unlink()
    assert box.client.wait_monitor(monitor)["matches"] == 50
    assert box.lines("s") == [str(number) for number in range(1, 50001)]
    until(lambda: reserve.stat().st_size == whole)


def test_a_flood_that_times_out_on_a_full_disk_ends_and_says_what_was_dropped(make_disk):
    disk = make_disk(64 * MIB)
    disk.box.client.new_session("s")
    disk.fill()
    ended = disk.box.watch("s", "yes", timeout="500ms")
    assert ended["state"] == "timeout"
    assert [(it["monitorId"], it["stream"]) for it in disk.box.events("s", "log.dropped")] == [
        (ended["id"], "stdout")
    ]


def test_a_turn_can_write_its_own_files_on_a_full_disk(make_disk):
    disk = make_disk(64 * MIB)
    disk.box.client.new_session("agent", exec=f"seq 50000 > {disk.path}/transcript && cat")
    disk.fill()
    wake_and_see_reply(disk.box, "wake up")


def test_new_messages_are_refused_before_they_take_the_room_to_stop_and_tell(make_disk):
    disk = make_disk(32 * MIB)
    box = disk.box
    box.client.new_session("s")
    monitor = box.client.start_monitor("s", "sleep 600")["id"]
    box.client.new_session("failing", exec="exit 1")
    disk.fill_and_keep_writing()
    kept = []
    for size in (500_000, 5000):
        with pytest.raises(Refused, match="disk is full"):
            for _ in range(2000):
                kept.append(box.client.wake("s", "x" * size, delay="1h")["id"])
    with pytest.raises(Refused, match="disk is full"):
        for _ in range(100):
            box.client.trace("large", "x" * 100_000)
    until(lambda: told(disk, "storage"))
    assert box.client.stop_monitor(monitor)["state"] == "stopped"
    box.kill_daemon()
    assert [it["id"] for it in box.client.list_queue("s")] == kept
    box.client.close_session("failing")  # To close `s` would rewrite its whole queue, which may not fit now.
    assert box.client.prune() == ["failing"]
    box.cli("daemon", "stop")


def test_what_someone_deletes_is_made_again(one_box):
    box = one_box
    box.configure('[logs]\nsegment_size = "64 KiB"')
    box.client.new_session("s")
    command = f"seq 2000; {WAIT.format('go')}; seq 2001 4000; {WAIT.format('end')}; echo end"
    monitor = box.client.start_monitor("s", command)["id"]
    until(lambda: len(box.lines("s")) == 2000 and (box.state / "queues/s.json").exists())
    for name in ("sessions", "queues", "reserve"):
        shutil.rmtree(box.state / name)
    (box.cwd / "go").touch()
    box.client.wake("s", "later", delay="1h")
    until(lambda: len(box.lines("s")) == 2000)
    until(lambda: (box.state / "queues/s.json").exists())
    box.kill_daemon()
    (box.cwd / "end").touch()
    box.client.wait_monitor(monitor)
    assert box.lines("s") == [*map(str, range(2001, 4001)), "end"]
    assert not box.events("s", "log.trimmed")
    assert (box.state / "reserve/space").stat().st_blocks
