"""A copy of the state folder leaves the original alone, and starts nothing until a person resumes it."""

import shutil
import subprocess
import time

import pytest

from tests.harness import Box, alive, until

WAIT = "until [ -e go ]; do sleep 0.05; done"


@pytest.fixture
def copy(one_box, tmp_path):
    copy = Box(tmp_path, state=tmp_path / "copy")
    yield copy
    copy.close()


def kinds(box):
    return [notice["kind"] for notice in box.client.notices(peek=True)]


def test_a_copy_of_a_busy_folder(one_box, copy):
    box, ran = one_box, one_box.cwd / "ran"
    box.configure(f"notify = 'echo notify >> {ran}'")
    box.client.new_session("s", exec=f"echo turn >> ran; {WAIT}")
    box.client.new_session("idle", exec="echo wake >> woken")
    monitor = box.client.start_monitor("s", f"echo monitor >> ran; {WAIT}", persistent=True, restart=True)
    until(ran.exists)
    box.client.send("s", "work")
    until(lambda: ran.read_text() == "monitor\nturn\n")
    box.client.pause_session("idle")
    box.client.send("idle", "waits")
    subprocess.run(["cp", "-a", box.state, copy.state], check=True)

    assert {session["state"] for session in copy.json("sessions", "list")} == {"paused"}
    until(lambda: copy.events("s", "monitor.ended") and copy.events("s", "turn.ended"))
    time.sleep(1.5)  # A restart would have come after 1 s.
    assert "copied" in kinds(copy) and ran.read_text() == "monitor\nturn\n"
    copy.cli("daemon", "stop", "--kill")
    assert alive(monitor["pid"]) and box.client.show_session("s")["state"] == "running"

    copy.client.resume_session("idle")
    assert copy.turns("idle", 1)[0]["status"] == "done"
    assert not box.events("idle", "turn.started") and kinds(copy).count("copied") == 1
    (box.cwd / "go").touch()
    assert box.turns("s", 1)[0]["status"] == "done"


def test_a_restored_backup_waits_for_a_person_who_is_told(one_box):
    box = one_box
    box.configure(f"notify = 'cat >> {box.cwd}/told'")
    box.client.new_session("s", exec="cat")
    box.cli("daemon", "stop", "--kill")
    (backup := box.root / "backup").parent.mkdir(exist_ok=True)
    subprocess.run(["cp", "-a", box.state, backup], check=True)
    shutil.rmtree(box.state)
    backup.rename(box.state)
    assert box.client.show_session("s")["state"] == "paused"
    until(lambda: (box.cwd / "told").exists() and "restored" in (box.cwd / "told").read_text())


def test_a_folder_that_was_moved_goes_on(one_box, copy):
    one_box.client.new_session("s", exec="cat")
    one_box.cli("daemon", "stop", "--kill")
    one_box.state.rename(copy.state)
    copy.client.send("s", "go")
    assert copy.turns("s", 1)[0]["status"] == "done" and kinds(copy) == []
