"""`monitord schedule`, with a real daemon and the real clock."""

import random
import time
from datetime import datetime

import pytest

from monitord import Invalid, NotFound, Refused
from tests.harness import until


def test_sigkill_never_fires_a_slot_twice(box):
    rng, client = random.Random(5), box.client
    command = 'echo "$MONITORD_MESSAGE_ID" >> delivered'
    client.new_session("s", exec=command, max_turns_per_hour=0)
    client.add_schedule("old", every="100ms", session="s")
    client.add_schedule("new", every="100ms", exec=command, max_turns_per_hour=0)
    client.add_schedule("checked", every="100ms", session="s", if_="true")
    for _ in range(8):
        client.status()
        time.sleep(rng.uniform(0, 0.4))
        box.kill_daemon()
    names = ("old", "new", "checked")
    until(lambda: all(client.schedule_runs(name) for name in names))
    fired = []
    for name in names:
        added = datetime.fromisoformat(client.pause_schedule(name)["createdAt"]).timestamp()
        runs = client.schedule_runs(name)
        numbers = []
        for run in runs:
            first, last = (datetime.fromisoformat(run[key]).timestamp() for key in ("firstSlot", "slot"))
            numbers += range(round((first - added) * 10), round((last - added) * 10) + 1)
        assert numbers == list(range(1, 1 + sum(run["count"] for run in runs)))
        fired += [run["messageId"] for run in runs if run["outcome"] == "fired"]
    sessions = [it["id"] for it in client.list_sessions()]
    for session in sessions:
        client.wait_session(session, timeout="60s")
    assert sorted((box.cwd / "delivered").read_text().split()) == sorted(fired)
    logged = [it["messageId"] for session in sessions for it in box.events(session, "schedule.fired")]
    assert sorted(logged) == sorted(fired)


def test_the_life_of_a_schedule(one_box):
    box = one_box
    added = box.cli(
        *("schedule", "add", "night", "--cron", "30 2 * * *", "--timezone", "europe/rome"),
        *("--exec", "cat; echo $TMPDIR $TOKEN", "--message", "-"),
        input="Tidy \x1b[31mup.\r\n",
        env={"TMPDIR": "/tmp/.", "TOKEN": "secret"},
    ).stdout
    assert "At 02:30 every day (Europe/Rome)" in added and added.count(", here ") == 3 and "\x1b" not in added
    session = box.json("schedule", "run", "night")["sessionId"]
    reply = box.turns(session, 1)[0]["reply"]
    assert "Tidy \x1b[31mup." in reply and reply.endswith("/tmp/. secret")
    assert session in box.cli("schedule", "runs", "night").stdout
    changed = box.json("schedule", "update", "night", "--timezone", "UTC", "--turn-timeout", "5m")
    assert changed["cron"] == "30 2 * * *" and changed["nextAt"].endswith("T02:30:00Z")
    assert changed["target"] == {
        "kind": "newSession",
        "exec": "cat; echo $TMPDIR $TOKEN",
        "turnTimeout": "5m",
    }
    box.cli("schedule", "pause", "night")
    assert "the operator paused it" in box.cli("schedule", "list").stdout
    assert "fired at" in box.cli("schedule", "show", "night").stdout
    assert "active" in box.cli("schedule", "resume", "night").stdout
    box.cli("schedule", "remove", "night")
    assert "no schedule 'night'" in box.cli("schedule", "show", "night", status=1).stderr


def test_preview(one_box):
    asked = ("schedule", "preview", "--cron", "30 2 * * *", "--timezone", "Europe/Rome", "--count", "2")
    times = one_box.json(*asked, "--after", "2027-10-31T01:10Z")
    assert times == ["2027-11-01T01:30:00Z", "2027-11-02T01:30:00Z"]
    text = one_box.cli(*asked, "--after", "2027-03-28T09:00", env={"TZ": "Asia/Tokyo"}).stdout
    assert text.startswith("Sun 2027-03-28 03:00 CEST, here")
    assert one_box.client.preview_schedule("@yearly", after="9996-06-01T00:00Z") == [
        "9997-01-01T00:00:00Z",
        "9998-01-01T00:00:00Z",
    ]


def test_add_says_when_nothing_would_start_the_turn(one_box):
    one_box.client.new_session("inbox")
    assert (
        "sessions next inbox"
        in one_box.cli("schedule", "add", "a", "--every", "1h", "--session", "inbox").stderr
    )


def test_mistakes_are_named_and_store_nothing(one_box):
    client = one_box.client
    client.new_session("s")
    client.add_schedule("taken", every="1h", session="s")
    good = {"name": "job", "every": "1h", "session": "s"}
    for change, kind, said in [
        ({"name": "a b"}, Invalid, "cannot be the name"),
        ({"name": "taken"}, Refused, "already exists"),
        ({"every": None}, Invalid, "exactly one of --cron"),
        ({"cron": "@daily"}, Invalid, "exactly one of --cron"),
        ({"every": "0s"}, Invalid, "shorter than"),
        ({"every": "5"}, Invalid, "no unit"),
        ({"every": None, "cron": ""}, Invalid, "0 fields"),
        ({"every": None, "cron": "0 0 */31 2 MON#5"}, Invalid, "never fires"),
        ({"every": None, "at": "tomorrow"}, Invalid, "ISO 8601"),
        ({"timezone": "UTC"}, Invalid, "goes with --cron"),
        ({"session": None}, Invalid, "exactly one of --session"),
        ({"exec": "true"}, Invalid, "exactly one of --session"),
        ({"session": "nobody"}, NotFound, "no session"),
        ({"session": None, "workflow": "none@1"}, NotFound, "no workflow"),
        ({"model": "m"}, Invalid, "--model goes with"),
        ({"message": " "}, Invalid, "empty"),
        ({"if_": ""}, Invalid, "empty"),
        ({"cwd": "nowhere"}, Invalid, "not a directory"),
        ({"missed": "all"}, Invalid, "missed"),
    ]:
        with pytest.raises(kind, match=said):
            client.call("schedule.add", **good | change)
    with pytest.raises(Invalid, match="nothing to change"):
        client.update_schedule("taken")
    assert [it["name"] for it in client.list_schedules()] == ["taken"]


def test_add_checks_an_agent_with_the_environment_of_a_firing(one_box):
    box = one_box
    (program := box.cwd / "claude").write_text("#!/bin/sh\nexit 1\n")  # It is only looked for, never run.
    program.chmod(0o700)
    box.client.new_session("s")
    env = {"PATH": str(box.cwd), "ANTHROPIC_API_KEY": "dummy"}
    add = ("schedule", "add", "job", "--cron", "@yearly", "--agent", "claude")
    assert "lack ANTHROPIC_API_KEY" in box.cli(*add, env=env).stderr
    (box.state / "env").write_text("ANTHROPIC_API_KEY=dummy\n")
    assert "lack" not in box.cli("schedule", "show", "job", env=env).stderr
    box.cli("schedule", "remove", "job")
    (box.state / "env").write_text(f"PATH={box.home}\n")
    assert "not on PATH" in box.cli(*add, env={**env, "MONITORD_SESSION_ID": "s"}, status=1).stderr


def test_an_if_lost_in_a_reboot_is_run_again_and_not_called_broken(one_box):
    box = one_box
    check = "test -e began || { touch began; sleep 300; }"
    box.client.add_schedule("job", at="2020-01-01T00:00Z", exec="true", if_=check)
    until((box.cwd / "began").exists)
    box.reboot()
    assert until(lambda: box.client.schedule_runs("job"))[0]["outcome"] == "fired"
    assert box.client.notices() == []


def test_add_checks_the_agent_of_a_workflow_too(one_box):
    box = one_box
    (box.cwd / "flow.toml").write_text("agent = 'claude'\n[[steps]]\nprompt = 'Look.'")
    box.cli("workflow", "publish", "flow.toml")
    env = {"PATH": str(box.cwd), "ANTHROPIC_API_KEY": "dummy"}
    add = ("schedule", "add", "job", "--cron", "@yearly", "--workflow", "flow")
    assert "not on PATH" in box.cli(*add, env=env, status=1).stderr
    (program := box.cwd / "claude").write_text("#!/bin/sh\nexit 1\n")  # It is only looked for, never run.
    program.chmod(0o700)
    assert "lack ANTHROPIC_API_KEY" in box.cli(*add, env=env).stderr
    program.unlink()
    assert "will pause" in box.cli("schedule", "show", "job").stderr


def test_an_empty_owner_does_not_mean_everyone(one_box):
    assert "no session" in one_box.cli("schedule", "list", "--owner", "", status=1).stderr
