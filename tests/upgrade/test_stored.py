"""Today's code opens a state folder of release 0.1.0, shows all that is in it, and goes on with its work."""

import json
import os
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.harness import Box, until
from tests.upgrade.make_state import ANSWERS, FIFOS, PLACE, STATE


def moved(content, root):
    return content.replace(bytes(PLACE), bytes(root))


def restore(root):
    """Put the stored folder at `root/state`, with what git leaves out of it."""
    state = shutil.copytree(STATE, root / "state")
    for path in state.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
        if path.is_file():
            path.write_bytes(moved(path.read_bytes(), root))
    for job in state.glob("jobs/*"):
        for name in FIFOS:
            os.mkfifo(job / name, 0o600)
        if not (job / "stdin").exists():
            (job / "stdin").symlink_to(os.devnull)


@pytest.fixture
def box():
    root = Path(tempfile.mkdtemp(prefix=PLACE.name.rstrip("X"), dir=PLACE.parent))
    assert len(bytes(root)) == len(bytes(PLACE))
    restore(root)
    box = Box(root)
    (box.cwd / "go").touch()
    try:
        yield box
    finally:
        box.close()
        shutil.rmtree(root)


def differences(old, new, where=""):
    """Where `new` lacks or has changed something of `old`. It may have more keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old.keys() - {"why", "warnings"}:  # These are prose about the present.
            yield from differences(old[key], new.get(key, "(missing)"), f"{where}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{where}[{index}]")
    elif old != new:
        yield f"{where}: {old!r} became {new!r}"


def text(box, name):
    path = box.cwd / name
    return path.read_text() if path.exists() else ""


def test_the_folder_has_a_row_in_every_table(box):
    with closing(sqlite3.connect(box.state / "ledger.sqlite3")) as ledger:
        tables = [name for (name,) in ledger.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")]
        assert len(tables) == 29
        assert [name for name in tables if not ledger.execute(f"SELECT 1 FROM {name}").fetchone()] == []
        assert ledger.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert not any("XXXXXXXX" in statement for statement in ledger.iterdump())


def test_what_was_at_rest_reads_as_the_release_showed_it(box):
    logs = {path: path.read_bytes() for path in box.state.glob("sessions/*/events.jsonl")}
    for entry in json.loads(moved(ANSWERS.read_bytes(), box.root)):
        command = entry["command"]
        assert list(differences(entry["answer"], box.json(*command), " ".join(command))) == []

    assert {path.parent.name for path in logs} <= {it["id"] for it in box.json("sessions", "list")}
    assert [path for path, before in logs.items() if not path.read_bytes().startswith(before)] == []
    shown = box.cli("logs", "past", "--json").stdout.splitlines()
    assert [json.loads(line) for line in shown] == box.events("past")
    assert {"turn.failed", "goal.ended"} <= {it["kind"] for it in box.client.notices("past")}
    # The text forms read other fields than the JSON does.
    for command in (
        "sessions list",
        "sessions monitor list --all",
        "schedule list",
        "workflow runs",
        "notices",
    ):
        assert box.cli(*command.split()).stdout
    assert box.client.call("overview")


def test_keys_still_prevent_a_repeat(box):
    client = box.client
    assert client.send("past", "Again", key="greeting")["text"] == "Say héllo"
    assert client.run_workflow("notes", key="first")["state"] == "done"
    client.run_schedule("report", key="once")
    assert len(client.schedule_runs("report")) == 1
    letter = {"kind": "letter", "key": "itm_1", "id": f"msg_{'2' * 16}", "session": "inbox", "origin": "user"}
    rest = {"runAt": 0, "createdAt": 0, "text": "Again", "conversation": "c"}
    client.call("fleet.mail.receive", host="there", items=[letter | rest])
    assert [it["text"] for it in client.list_queue("inbox")] == ["Pull me", "Mail"]


def test_stored_work_goes_on(box):
    client = box.client
    client.remove_schedule("poke")  # Its next slot is far off.
    client.resume_session("paused")
    client.wait_session("paused", timeout="60s")
    for sent in ("From a person", "From a session", "From a wake", "From a schedule", "| ERROR two"):
        assert sent in text(box, "paused.txt")
    assert text(box, "paused.txt").count("[monitord msg_") == 5
    assert [it["reason"] for it in box.events("paused", "goal.ended")] == ["met"]
    assert "Pull me" in client.next_message("inbox", timeout="60s")["prompt"]

    until(lambda: all(it in text(box, "sleeper.txt") for it in ("A wake that came due", "An hourly slot")))
    assert [it["origin"] for it in box.events("sleeper", "message.queued")] == ["wake", "schedule"]

    until(lambda: "A turn under way" in text(box, "busy.txt"))
    assert [it["status"] for it in box.turns("busy", 2)] == ["interrupted", "done"]

    until(lambda: "again" in box.lines("watching") and "was lost" in text(box, "watching.txt"))
    monitors = {it["description"]: it for it in client.list_monitors("watching", all=True)}
    assert box.lines("watching", monitors["lost"]["id"]) == ["lost 1", "lost 2"]
    assert box.lines("watching", monitors["restarted"]["id"]) == ["restarted 1", "restarted 2"] * 2 + [
        "again"
    ]

    assert until(lambda: box.events("checking", "goal.ended"))[0]["reason"] == "met"
    assert client.wait_workflow(client.workflow_runs("slow")[0]["id"], timeout="60s")["state"] == "done"
    assert text(box, "workflow.txt") == "two\n"
    until(lambda: text(box, "guarded.txt"))

    (dream,) = (folder.parent.name for folder in STATE.glob("vault/dreams/*/copy"))
    assert client.wait_dream(dream)["state"] == "unchanged"
    client.undo_dream()
    assert "[[set-up]]" in client.read_note("Index")["text"]

    assert client.call("fleet.host.show")["name"] == "here"
    assert [(it["id"], it["state"]) for it in client.call("fleet.slots.list")["jobs"]] == [("job_1", "done")]
    outgoing = client.call("fleet.mail.take", wait=True)
    assert "A submitted job" in [it["item"]["text"] for it in outgoing]
    assert [it["text"] for it in client.list_queue("there/fixer")] == ["A remote wake"]
