"""The daemon mends what someone deletes, and ends the work that an error keeps from going on."""

import errno
import os
import shutil

import pytest

from monitord import Refused, open_host
from monitord.monitors import reports
from monitord.process.platform import LINUX
from monitord.sessions import prompts
from tests.harness import alive, eventually, read_events, until

WAIT = "until [ -e go ]; do sleep 0.05; done"


@pytest.mark.parametrize(
    "names", ["daemon.sock", "daemon.lock", "keeper.sock", "daemon.sock daemon.lock start.lock"]
)
def test_a_deleted_socket_or_lock_is_made_again(one_box, names):
    box = one_box
    box.cli("sessions", "new", "--id", "s", "--exec", "echo $TARGET", env={"TARGET": "staging"})
    monitor, pid = box.client.start_monitor("s", WAIT, on_exit=True), box.client.status()["pid"]
    for name in names.split():
        (box.state / name).unlink()
    box.cli("daemon", "run", status=1)
    assert box.json("daemon", "status")["pid"] == pid
    until(lambda: (box.state / "daemon.lock").exists() and (box.state / "keeper.sock").exists())
    assert alive(monitor["pid"])
    box.cli("daemon", "stop")
    (box.cwd / "go").touch()
    box.cli("daemon", "start")
    assert box.turns("s", 1)[0]["reply"] == "staging"


@pytest.mark.parametrize("daemon", ["runs", "is down"])
@pytest.mark.parametrize("command", ["sleep 300", "while echo line; do sleep 0.05; done"])
def test_deleting_the_jobs_ends_them_and_tells_whoever_waits(one_box, daemon, command):
    box = one_box
    box.client.new_session("s")
    box.client.new_session("t", exec="cat >> prompts; echo $$ >> pids; [ -e go ] || sleep 300")
    box.client.send("t", "work")
    monitor = box.client.start_monitor("s", command, on_exit=True)
    turn = int(until(lambda: (box.cwd / "pids").exists() and (box.cwd / "pids").read_text()))
    if daemon == "is down":
        box.kill_daemon()
    (box.cwd / "go").touch()
    (box.state / "jobs").rename(box.root / "deleted")
    shutil.rmtree(box.root / "deleted")
    assert "its files in the state folder were deleted" in box.client.next_message("s", timeout="60s")["text"]
    assert "were deleted" in box.turns("t", 1)[0]["error"]
    assert not alive(monitor["pid"]) and not alive(turn)
    box.client.wait_session("t", timeout="60s")
    again = (box.cwd / "prompts").read_text().split("[monitord")[2:]
    assert all("a second time" in prompt for prompt in again) and (again or box.client.notices())
    until(lambda: [process.pid for process in box.processes()] == [box.client.status()["pid"]])


@pytest.mark.parametrize("daemon", ["runs", "is down"])
def test_a_deleted_spool_leaves_no_silent_gap(one_box, daemon):
    box = one_box
    box.client.new_session("s")
    monitor = box.client.start_monitor("s", f"seq 5; {WAIT}; seq 6 20; sleep 300", on_exit=True)
    until(lambda: len(box.lines("s")) == 5)
    if daemon == "is down":
        box.kill_daemon()
    next(box.state.glob("jobs/*/stdout.0")).unlink()
    (box.cwd / "go").touch()
    assert "were deleted" in box.client.next_message("s", timeout="60s")["text"]
    assert box.lines("s") == list("12345") and box.events("s", "log.dropped")[0]["monitorId"] == monitor["id"]


def refuse(number):
    def call(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    return call


@pytest.mark.anyio
@pytest.mark.skipif(not LINUX, reason="only Linux splices")
async def test_where_splice_is_refused_output_is_read_and_written(state, monkeypatch):
    monkeypatch.setattr(os, "splice", refuse(errno.EINVAL))
    async with open_host(state) as host:
        await host.client.new_session("s")
        monitor = await host.client.start_monitor("s", "seq 50000")
        assert (await host.client.wait_monitor(monitor["id"], timeout="60s"))["lines"] == 50000
        assert await host.client.notices() == []


@pytest.mark.anyio
async def test_a_folder_without_fifos_is_refused_at_start(state, monkeypatch):
    monkeypatch.setattr(os, "mkfifo", refuse(errno.EPERM))
    with pytest.raises(Refused, match=r"has no FIFOs.*\n.*MONITORD_HOME"):
        async with open_host(state):
            pass


@pytest.fixture
def buggy(state, tmp_path):
    """A state folder that the box does not check for bugs."""
    return tmp_path / "buggy"


async def bugs(host):
    return [notice["text"] for notice in await host.client.notices() if notice["kind"] != "turn.failed"]


@pytest.mark.anyio
async def test_a_typo_in_sql_is_a_bug_that_ends_the_monitor_and_wakes_its_session(buggy, monkeypatch):
    monkeypatch.setattr(reports, "matches", lambda core, *_: core.ledger.execute("SELEKT 1"))
    async with open_host(buggy) as host:
        await host.client.new_session("s")
        monitor = await host.client.start_monitor(
            "s", "echo E; sleep 300", on_line="E", persistent=True, restart=True
        )
        assert "SELEKT" in (await host.client.next_message("s", timeout="60s"))["text"]
        assert (await host.client.show_monitor(monitor["id"]))["state"] == "lost"
        (text,) = await bugs(host)
        assert "hit a bug" in text and "SELEKT" in text
        await eventually(lambda: not alive(monitor["pid"]) and not host.core.jobs.leaving)


@pytest.mark.anyio
async def test_a_message_whose_turn_cannot_start_fails_and_the_next_goes(buggy, monkeypatch):
    compose = prompts.compose
    monkeypatch.setattr(
        prompts, "compose", lambda it, *rest: compose(it, *rest) if it.text == "fine" else 1 / 0
    )
    async with open_host(buggy, runners={"r": lambda request: request.text}) as host:
        await host.client.new_session("s", runner="r")
        for text in ("cursed", "fine"):
            await host.client.send("s", text)
        assert (await eventually(lambda: read_events(buggy, "s", "turn.ended")))[0]["reply"] == "fine"
        (failed,) = await host.client.list_queue("s")
        assert failed["state"] == "failed" and "ZeroDivisionError" in failed["error"]
        assert {notice["kind"] for notice in await host.client.notices()} == {"bug", "turn.failed"}
