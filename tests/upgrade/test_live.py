"""An upgrade from release 0.1.0 while its daemon runs a monitor, a turn and a check."""

import pytest

from monitord.version import VERSION
from tests.harness import alive, until
from tests.upgrade import release

# It prints as fast as a shell can with a short rest now and then, so that lines arrive during the handover.
COUNTER = """
i=0
until [ -e enough ]; do
    echo "line $((i += 1))"; [ $((i % 50)) = 0 ] && sleep 0.02
done
echo "last $i $WATCH_TOKEN"; exit 3
"""
TURN = """
echo "$MONITORD_MESSAGE_ID $TURN_TOKEN" >> turns; cat >> prompts
echo before; until [ -e go ]; do sleep 0.05; done; echo after
"""
CHECK = 'echo "$CHECK_TOKEN" >> checks; until [ -e go ]; do sleep 0.05; done; [ "$(wc -l < checks)" = 2 ] || exit 8'


@pytest.fixture
def installed(box):
    installed = release.Installation(box.root / "venv", box)
    assert installed.json("daemon", "start")["version"] == release.VERSION
    return installed


def written(box, name):
    path = box.cwd / name
    return path.read_text().splitlines() if path.exists() else []


def watch(installed, command, *options, env=None):
    return installed.json("sessions", "monitor", "start", "s", "--command", command, *options, env=env)


def test_a_new_cli_replaces_the_old_daemon_and_its_work_goes_on(box, installed):
    installed.json("sessions", "new", "--id", "s", "--exec", TURN, env={"TURN_TOKEN": "for-turns"})
    first = installed.json("sessions", "send", "s", "Start")
    counter = watch(installed, COUNTER, "--on-line", "^last", env={"WATCH_TOKEN": "for-the-monitor"})
    endless = watch(installed, "setsid sleep 1000 & echo $!; wait", "--persistent")
    installed.json("sessions", "new", "--id", "g", "--exec", "true")
    goal = ("sessions", "goal", "set", "g", "--condition", "c", "--check", CHECK)
    installed.json(*goal, env={"CHECK_TOKEN": "for-checks"})
    installed.json("sessions", "send", "g", "Start")
    until(lambda: box.events("s", "turn.output") and written(box, "checks") and box.lines("s", counter["id"]))
    (background,) = map(int, until(lambda: box.lines("s", endless["id"])))
    old = installed.json("daemon", "status")

    installed.upgrade()
    assert installed.json("sessions", "show", "s")["state"] == "running"
    new = installed.json("daemon", "status")
    assert (new["version"], new["backend"]) == (VERSION, box.backend)
    until(lambda: not alive(old["pid"]))

    logged = box.client.show_monitor(counter["id"])["lines"]
    until(lambda: box.client.show_monitor(counter["id"])["lines"] > logged)
    (box.cwd / "enough").touch()
    assert box.client.wait_monitor(counter["id"], timeout="60s")["exitCode"] == 3
    *numbered, last = box.lines("s", counter["id"])
    assert numbered == [f"line {number + 1}" for number in range(len(numbered))]
    assert last == f"last {len(numbered)} for-the-monitor"

    (box.cwd / "go").touch()
    box.client.wait_session("s", timeout="60s")
    turns = box.events("s", "turn.ended")
    assert (turns[0]["messageId"], turns[0]["reply"]) == (first["id"], "before\nafter")
    assert [turn["status"] for turn in turns] == ["done"] * len(box.events("s", "message.queued"))
    assert written(box, "turns") == [f"{turn['messageId']} for-turns" for turn in turns]
    assert f"| {last}" in written(box, "prompts")
    assert until(lambda: box.events("g", "goal.ended"))[0]["reason"] == "met"
    assert written(box, "checks") == ["for-checks"] * 2

    assert box.client.stop_monitor(endless["id"])["state"] == "stopped"
    assert not alive(background)
    until(lambda: not list(box.state.glob("jobs/*")))
    until(lambda: not [it for it in box.processes() if it.environ().get("MONITORD_JOB")])


def test_commands_that_end_between_a_stop_and_the_upgrade_keep_their_results(box, installed):
    installed.json("sessions", "new", "--id", "s", "--exec", TURN)
    installed.json("sessions", "send", "s", "Start")
    monitor = watch(installed, "echo 1; until [ -e go ]; do sleep 0.05; done; echo 2; exit 3", "--on-exit")
    until(lambda: box.lines("s") and box.events("s", "turn.output"))
    installed.json("daemon", "stop")
    (box.cwd / "go").touch()
    until(lambda: not alive(monitor["pid"]))

    installed.upgrade()
    assert installed.json("sessions", "monitor", "wait", monitor["id"])["exitCode"] == 3
    assert box.lines("s") == ["1", "2"]
    assert [(turn["status"], turn["reply"]) for turn in box.turns("s", 2)] == [("done", "before\nafter")] * 2
    assert len(written(box, "turns")) == 2
