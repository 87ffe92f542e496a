"""A ledger that something else deletes, replaces or damages while the daemon runs."""

import json
import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from monitord import Refused
from tests.harness import alive, until


@pytest.fixture
def box(one_box):
    one_box.configure(f"notify = 'cat >> {one_box.root}/told'")
    (one_box.root / "told").touch()
    one_box.client.new_session("s")
    return one_box


def told(box):
    notices = map(json.loads, (box.root / "told").read_text().split("\n")[:-1])
    return [notice["text"] for notice in notices if notice["kind"] == "ledger"]


def texts(box):
    return [message["text"] for message in box.client.list_queue("s")]


@pytest.mark.parametrize("suffixes", [[""], ["-wal"], ["", "-wal", "-shm"]], ids=" ".join)
def test_a_deleted_ledger_is_put_back_and_nothing_is_lost(box, suffixes):
    monitor = box.client.start_monitor("s", "until [ -e go ]; do sleep 0.02; done; echo done")["id"]
    box.client.wake("s", "before", delay="1h")
    for suffix in suffixes:
        (box.state / f"ledger.sqlite3{suffix}").unlink()
    box.client.wake("s", "after", delay="2h")
    assert "put it back" in until(lambda: told(box))[0]
    box.kill_daemon()
    assert texts(box) == ["before", "after"]
    assert box.client.show_session("s")["state"] != "paused"
    (box.cwd / "go").touch()
    assert box.client.wait_monitor(monitor)["exitCode"] == 0


def test_an_idle_daemon_puts_the_ledger_back_too(box):
    (box.state / "ledger.sqlite3").unlink()
    until(lambda: told(box))
    assert (box.state / "ledger.sqlite3").exists()


def test_a_start_without_the_ledger_says_what_is_gone(box):
    box.cli("daemon", "stop")
    (box.state / "ledger.sqlite3").unlink()
    assert box.client.list_sessions() == []
    assert "started anew" in until(lambda: told(box))[0]


def test_a_replaced_ledger_ends_the_daemon_and_both_stay_whole(box):
    ledger, backup = box.state / "ledger.sqlite3", box.root / "backup"
    box.client.wake("s", "old", delay="1h")
    box.cli("daemon", "stop")
    shutil.copy(ledger, backup)
    box.client.wake("s", "new", delay="2h")
    pid = box.client.status()["pid"]
    os.replace(backup, ledger)
    with pytest.raises(Refused, match="was replaced"):
        box.client.wake("s", "refused", delay="3h")
    until(lambda: not alive(pid))
    assert "ledger.sqlite3.rescued" in told(box)[0]
    assert texts(box) == ["old"]
    with closing(sqlite3.connect(f"{ledger}.rescued")) as rescued:
        assert rescued.execute("SELECT text FROM messages").fetchall() == [("old",), ("new",)]


@pytest.mark.parametrize("harm", ["start", "cut", "middle"])
def test_a_damaged_ledger_is_a_clear_error_for_callers_waiters_and_the_next_start(box, harm):
    ledger = box.state / "ledger.sqlite3"
    first = box.client.wake("s", "first", delay="1h")["id"]
    for _ in range(8):  # More than SQLite keeps in memory.
        box.client.wake("s", "x" * 600_000, delay="1h")
    box.cli("daemon", "stop")
    pid = box.client.status()["pid"]
    waiter = box.popen("sessions", "wait", "s")
    with open(ledger, "r+b") as file:
        if harm == "cut":
            file.truncate(8192)
        else:
            file.seek(0 if harm == "start" else 8192)
            file.write(b"\xff" * (ledger.stat().st_size - file.tell()))
    with pytest.raises(Refused, match=r"ledger\.sqlite3 is damaged"):
        box.client.call("sessions.queue.remove", session="s", id=first)
        box.client.call("sessions.queue.clear", session="s")
    assert "is damaged" in waiter.communicate()[1]
    until(lambda: not alive(pid))
    assert "is damaged" in told(box)[0]
    assert "move it away" in box.cli("sessions", "list", status=3).stderr
    ledger.rename(box.root / "damaged")
    assert box.client.list_sessions() == []
