"""Nothing acknowledged is lost or repeated when the daemon is killed, or the disk is full."""

import operator
import os
import random
import re
import shutil
import signal
import sqlite3
import subprocess
import threading
import time
from collections import Counter
from contextlib import closing, suppress

import pytest

from monitord import Refused
from monitord.process import launch
from monitord.process.child import Child
from monitord.process.platform import LINUX
from tests.harness import Box, alive, until

PRINTER = """\
import os, random, sys, time
n, rng = 0, random.Random(sys.argv[1])
while not os.path.exists("stop"):
    count = rng.choice([1, 1, 5, 400] * 8 + [6000])  # The last is a flood, which a thread writes to the log.
    text = "".join(f"{i} {'HIT' if i % 7 == 0 else 'é' * (i % 90)}{chr(13) * (i % 2)}\\n" for i in range(n, n + count))
    n, data = n + count, text.encode()
    cut = rng.randrange(len(data))
    sys.stdout.buffer.write(data[:cut]); time.sleep(0.01); sys.stdout.buffer.write(data[cut:])
sys.stderr.write(str(n))
sys.exit(int(sys.argv[1]))
"""


@pytest.mark.skipif(not LINUX, reason="without splice, a kill can lose the block that is being read")
@pytest.mark.timeout(900)
def test_100_kills_at_random_moments(box):
    rng = random.Random(box.backend)
    box.configure('[logs]\nsegment_size = "1 MiB"')
    (box.cwd / "printer.py").write_text(PRINTER)
    box.client.new_session("s", exec='cat > "turn.$MONITORD_MESSAGE_ID.$$"', max_turns_per_hour=0)
    monitors = {
        code: box.client.start_monitor(
            "s", f"python printer.py {code}", on_line="HIT", cooldown="0s", persistent=True
        )["id"]
        for code in (11, 12, 13)
    }
    sent, done = [], threading.Event()

    def send():
        while not done.wait(0.05):
            sent.append(
                box.client.wake("s", "m", delay="50ms")["id"]
                if len(sent) % 2
                else box.client.send("s", "m")["id"]
            )

    sender = threading.Thread(target=send)
    sender.start()
    for _ in range(100):
        pid = box.client.status()["pid"]
        time.sleep(rng.random() * rng.choice([0.02, 0.2]))
        os.kill(pid, signal.SIGKILL)
        until(lambda pid=pid: not alive(pid))
    assert sender.is_alive()
    done.set()
    sender.join()
    (box.cwd / "stop").touch()
    box.client.wait_session("s", timeout="300s")

    events = box.events("s")
    prompts = [path.read_text() for path in box.cwd.glob("turn.*")]
    assert len(list((box.state / "sessions/s").iterdir())) > 3
    for code, monitor_id in monitors.items():
        monitor, own = (
            box.client.show_monitor(monitor_id),
            [it for it in events if it.get("monitorId") == monitor_id],
        )
        lines = [it for it in own if it["type"] == "monitor.line"]
        (total,) = [int(it["line"]) for it in lines if it["stream"] == "stderr"]
        expected = [f"{i} {'HIT' if i % 7 == 0 else 'é' * (i % 90)}" for i in range(total)]
        assert [it["line"] for it in lines if it["stream"] == "stdout"] == expected
        hits = len(range(0, total, 7))
        assert (monitor["exitCode"], monitor["lines"], monitor["matches"]) == (code, total + 1, hits)
        assert sum(it["count"] for it in own if it["type"] == "monitor.matched") == hits
        told = "".join(prompt for prompt in prompts if monitor_id in prompt)
        assert sum(map(int, re.findall(r"^(\d+) lines? matched", told, re.MULTILINE))) == hits
        assert told.count(f"exited with code {code}") == 1
    ran = Counter(path.name.split(".")[1] for path in box.cwd.glob("turn.*"))
    assert set(ran.values()) == {1}
    assert set(sent) == {
        it["messageId"] for it in events if it["type"] == "message.queued" and it["origin"] != "monitor"
    }
    for kind in ("message.queued", "turn.started", "turn.ended"):
        assert Counter(it["messageId"] for it in events if it["type"] == kind) == ran
    assert box.client.notices() == []


def test_a_command_that_ends_while_no_daemon_runs(box):
    box.client.new_session("s", exec="cat")
    monitor = box.client.start_monitor(
        "s", "until [ -e go ]; do sleep 0.02; done; echo FAILED; exit 4", on_line="FAILED"
    )
    box.kill_daemon()
    (box.cwd / "go").touch()
    until(lambda: not alive(monitor["pid"]))
    ended = box.client.wait_monitor(monitor["id"])
    assert (ended["state"], ended["exitCode"], ended["matches"], box.lines("s")) == (
        "exited",
        4,
        1,
        ["FAILED"],
    )
    assert "| FAILED" in box.turns("s", 1)[0]["reply"]
    assert len(box.events("s", "monitor.resumed")) == 1


def test_a_wake_fires_once_after_a_kill_and_is_marked_late(box):
    box.client.new_session("s", exec="cat")
    box.client.wake("s", "x", delay="1s")
    box.kill_daemon()
    time.sleep(1.1)
    for _ in range(2):
        box.client.wait_session("s")
        box.kill_daemon()
    (ended,) = box.events("s", "turn.ended")
    assert "It is late" in ended["reply"]


def test_a_turn_outlives_the_daemon(box):
    box.client.new_session("s", exec="echo 1; until [ -e go ]; do sleep 0.02; done; echo 2")
    box.client.send("s", "x")
    until(lambda: box.events("s", "turn.output"))
    box.kill_daemon()
    (box.cwd / "go").touch()
    box.client.wait_session("s")
    assert [event["reply"] for event in box.events("s", "turn.ended")] == ["1\n2"]
    assert [event["line"] for event in box.events("s", "turn.output")] == ["1", "2"]


def test_a_turn_cut_short_by_a_reboot_is_delivered_once_more(box):
    box.client.new_session("s", exec="grep -q 'second time' && echo again || { echo up; sleep 300; }")
    box.client.send("s", "x")
    until(lambda: box.events("s", "turn.output"))
    box.reboot()
    box.client.wait_session("s")
    ends = [(event["status"], event["reply"]) for event in box.events("s", "turn.ended")]
    assert ends == [("interrupted", "up"), ("done", "again")]


def test_a_turn_whose_traces_a_power_cut_wiped_is_not_repeated_in_silence(box):
    box.client.new_session("s", exec="grep -q 'second time' || { echo up; sleep 300; }")
    box.client.send("s", "x")
    until(lambda: box.events("s", "turn.output"))
    box.reboot()
    shutil.rmtree(box.state / "jobs")
    with closing(sqlite3.connect(box.state / "ledger.sqlite3")) as db, db:
        db.execute(
            "UPDATE jobs SET plan = CAST(json_set(CAST(plan AS TEXT), '$.boot', 'an earlier one') AS BLOB)"
        )
    box.client.wait_session("s", timeout="60s")
    assert [event["status"] for event in box.events("s", "turn.ended")] == ["interrupted", "done"]


@pytest.mark.parametrize("steps", range(7))
def test_a_kill_while_a_jobs_folder_is_deleted_leaves_one_that_can_be_cleared(tmp_path, monkeypatch, steps):
    folder, unlink, budget = str(tmp_path / "job_1"), os.unlink, iter(range(steps))
    launch.prepare(folder, launch.Command("true", "/", {}), operator.call)

    def unlink_until_killed(*args, **options):
        if next(budget, None) is None:
            raise KeyboardInterrupt
        unlink(*args, **options)

    with monkeypatch.context() as patched, suppress(KeyboardInterrupt):
        patched.setattr(os, "unlink", unlink_until_killed)
        Child.attach(folder)
    assert Child.attach(folder) is None
    assert not os.path.exists(folder)


@pytest.fixture
def small_disk(tmp_path, anyio_backend):
    disk = tmp_path / "disk"
    disk.mkdir()
    if (
        not LINUX
        or subprocess.run(
            ["mount", "-t", "tmpfs", "-o", "size=16m", "none", disk], capture_output=True
        ).returncode
    ):
        pytest.skip("mounting a small file system needs root on Linux")
    box = Box(tmp_path, anyio_backend, disk / "state")
    try:
        yield box
    finally:
        try:
            box.close()
        finally:
            subprocess.run(["umount", "-l", disk], check=True)


@pytest.mark.parametrize("room", [1_500_000, 2_100_000, 3_000_000])
def test_a_disk_that_fills_in_a_flood_loses_no_line(small_disk, room):
    box, filler = small_disk, small_disk.state.parent / "filler"
    lines = [f"{number} {'x' * 100}" for number in range(25_000)]
    (box.cwd / "flood").write_text("\n".join(lines))
    box.client.new_session("s")
    monitor = box.client.start_monitor("s", "until [ -e go ]; do sleep 0.02; done; cat flood", on_line="000 ")
    subprocess.run(["dd", "if=/dev/zero", f"of={filler}", "bs=4k"], capture_output=True)
    os.truncate(filler, filler.stat().st_size - room)
    (box.cwd / "go").touch()
    until(lambda: box.lines("s"))
    time.sleep(0.3)
    assert len(box.lines("s")) < len(lines)
    filler.unlink()
    assert box.client.wait_monitor(monitor["id"])["matches"] == 24
    assert box.lines("s") == lines


@pytest.mark.parametrize("kill", [False, True])
def test_a_full_disk_refuses_commands_pauses_monitors_and_loses_nothing(small_disk, kill):
    box, filler = small_disk, small_disk.state.parent / "filler"
    box.client.new_session("s")
    monitor = box.client.start_monitor("s", "until [ -e go ]; do sleep 0.02; done; seq 30000", on_line="000$")
    kept = [box.client.wake("s", "before", delay="1h")["id"]]
    subprocess.run(["dd", "if=/dev/zero", f"of={filler}", "bs=4k"], capture_output=True)
    os.truncate(filler, filler.stat().st_size - 200_000)
    (box.cwd / "go").touch()
    until(lambda: box.lines("s"))
    with pytest.raises(Refused, match="disk"):
        for _ in range(100):
            kept.append(box.client.wake("s", "x" * 200_000, delay="1h")["id"])
    assert box.client.show_monitor(monitor["id"])["state"] == "running"
    if kill:
        box.kill_daemon()
    filler.unlink()
    assert box.client.wait_monitor(monitor["id"])["matches"] == 30
    assert box.lines("s") == [str(number) for number in range(1, 30001)]
    assert [it["id"] for it in box.client.list_queue("s") if it["origin"] == "wake"] == kept
    assert kill or until(lambda: [it["kind"] for it in box.client.notices()]) == ["storage"]
