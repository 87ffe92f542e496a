"""A monitor's command: how it runs, and that ending it leaves nothing behind."""

import os
import shutil
import signal
import subprocess
import sys
import uuid

import psutil
import pytest

from monitord import Client, Invalid, Refused
from monitord.process.platform import LINUX
from tests.harness import ROOT, Box, alive, until


@pytest.fixture
def s(box):
    return box.client.new_session("s")["id"]


def named(box, name):
    return [process for process in box.processes() if process.name() == name]


def only_the_daemon_runs(box):
    return [process.pid for process in box.processes()] == [box.client.status()["pid"]]


@pytest.mark.parametrize(
    ("command", "sleeps"),
    [
        ("sleep 300 | cat", 1),
        ("trap '' TERM; sleep 300", 1),
        ('(python -c \'import os; os.setsid(); os.execvp("sleep", ["sleep", "300"])\' &); sleep 300', 2),
        ("sleep 300 & kill -STOP $! $$", 0),
    ],
)
def test_stop_leaves_nothing_running(box, s, command, sleeps):
    monitor = box.client.start_monitor(s, command, kill_after="200ms", on_exit=True)
    until(lambda: len(named(box, "sleep")) >= sleeps)
    assert box.client.stop_monitor(monitor["id"])["state"] == "stopped"
    assert not named(box, "sleep")
    until(lambda: only_the_daemon_runs(box))
    assert box.client.list_queue(s) == []
    assert os.listdir(box.state / "jobs") == []
    until(lambda: psutil.Process(box.client.status()["pid"]).children() == box.keepers())


@pytest.mark.skipif(not LINUX, reason="needs a subreaper")
def test_stop_finds_an_orphan_that_dropped_its_environment(box, s):
    monitor = box.client.start_monitor(s, "(env -i setsid sleep 300 & echo $!); sleep 300")
    orphan = int(until(lambda: box.lines(s))[0])
    box.client.stop_monitor(monitor["id"])
    assert not alive(orphan)


def test_its_own_exit_ends_what_it_left_behind(box, s):
    monitor = box.watch(s, "sleep 300 & echo hi")
    assert (monitor["state"], monitor["exitCode"], box.lines(s)) == ("exited", 0, ["hi"])
    assert not named(box, "sleep")


def test_parting_output_is_logged_and_wakes_nobody(box, s):
    monitor = box.client.start_monitor(
        s, "trap 'echo bye; exit' TERM; echo up; sleep 300 & wait", on_line="bye"
    )
    until(lambda: box.lines(s))
    box.client.stop_monitor(monitor["id"])
    assert box.lines(s) == ["up", "bye"]
    assert box.client.list_queue(s) == []


def test_the_command_is_in_no_argv(box, s):
    assert box.watch(s, f"until ! pgrep -f no-such-{uuid.uuid4()}; do sleep 1; done")["exitCode"] == 0


def test_it_runs_under_bash_in_its_own_group_with_no_stdin(box, s):
    monitor = box.watch(s, "[[ -n $BASH_VERSION ]] && cat && python -c 'import os; print(os.getpgid(0))'")
    assert box.lines(s) == [str(monitor["pid"])]


@pytest.mark.skipif(not LINUX, reason="reads /proc")
def test_it_inherits_no_descriptor_or_ignored_signal(box):
    def as_in_a_background_job():
        signal.signal(signal.SIGQUIT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

    box.cli("sessions", "new", "--id", "s", preexec_fn=as_in_a_background_job)
    box.watch("s", "ls /proc/self/fd; awk '/Sig(Ign|Blk)/ { print $2 }' /proc/self/status")
    *descriptors, blocked, ignored = box.lines("s")
    assert descriptors == ["0", "1", "2", "3"]
    assert (int(blocked, 16) | int(ignored, 16)) & 0x7FFFFFFF == 0  # The next two are the C library's own.


def spawner_of(box):
    (spawner,) = set(psutil.Process(box.client.status()["pid"]).children()) - set(box.keepers())
    return spawner


def test_a_killed_spawner_takes_no_command_with_it_and_is_replaced(box, s):
    first = box.client.start_monitor(s, "until [ -e go ]; do sleep 0.05; done; echo first; exit 3")
    (spawner := spawner_of(box)).kill()
    until(lambda: not alive(spawner.pid))
    assert box.watch(s, "echo second")["exitCode"] == 0
    (box.cwd / "go").touch()
    assert box.client.wait_monitor(first["id"])["exitCode"] == 3
    assert box.lines(s) == ["second", "first"]
    until(lambda: only_the_daemon_runs(box))


LEAVES_IT_STOPPED = """
from monitord.process.helper import Helper
Helper.wake = lambda self: self._process.poll() is None
"""


@pytest.fixture
def s_with_a_slow_spawner(box):
    """Its daemon does not continue a spawner that the test stops."""
    (box.root / "site").mkdir()
    (box.root / "site/sitecustomize.py").write_text(LEAVES_IT_STOPPED)
    box.cli("sessions", "new", "--id", "s", env={"PYTHONPATH": str(box.root / "site")})
    box.client.start_monitor("s", "sleep 300")
    return "s"


def test_a_turn_still_on_its_way_to_the_spawner_at_a_crash_runs_once(box, s_with_a_slow_spawner):
    (spawner := spawner_of(box)).suspend()
    box.client.new_session("t", exec="echo ran >> runs")
    box.client.send("t", "go")
    until(lambda: len(os.listdir(box.state / "jobs")) == 2)
    box.client.status()  # The loop has come round, so the request has been sent.
    assert not (box.cwd / "runs").exists()
    box.kill_daemon()  # The kernel then ends the stopped spawner, and the request with it.
    box.client.wait_session("t", timeout="60s")
    assert (box.events("t", "turn.ended")[-1]["status"], (box.cwd / "runs").read_text()) == ("done", "ran\n")
    until(lambda: not alive(spawner.pid))


def test_a_start_that_is_refused_has_run_nothing_and_stores_nothing(box, s):
    client = Client(box.state, env={**box.env, "TOO_LARGE": "x" * (4 << 20)}, cwd=box.cwd)
    with client, pytest.raises(Refused, match="too long"):
        client.start_monitor(s, "touch ran", on_exit=True)
    assert box.client.list_monitors(s, all=True) == box.client.list_queue(s) == []
    assert os.listdir(box.state / "jobs") == os.listdir(box.cwd) == []


@pytest.mark.parametrize(
    ("command", "code", "name"), [("kill 0", 143, "SIGTERM"), ("kill -9 0", 137, "SIGKILL")]
)
def test_the_end_is_known_after_a_kill_of_its_whole_group(box, s, command, code, name):
    monitor = box.watch(s, f"echo first; {command}")
    assert (monitor["state"], monitor["exitCode"], monitor["signal"]) == ("exited", code, name)
    assert box.lines(s) == ["first"]


def test_a_killed_child_gives_one_end_and_one_follow_up(box, s):
    monitor = box.client.start_monitor(s, "sleep 300", on_line="never")
    os.kill(monitor["pid"], signal.SIGKILL)
    box.client.wait_monitor(monitor["id"])
    assert [event["signal"] for event in box.events(s, "monitor.ended")] == ["SIGKILL"]
    (message,) = box.client.list_queue(s)
    assert "SIGKILL" in message["text"]


def test_a_killed_wrapper_is_a_loss_and_leaves_nothing(box, s):
    monitor = box.client.start_monitor(s, "echo up; sleep 300")
    until(lambda: named(box, "sleep"))
    psutil.Process(monitor["pid"]).parent().kill()
    assert box.client.wait_monitor(monitor["id"])["state"] == "lost"
    until(lambda: only_the_daemon_runs(box))
    assert [notice["kind"] for notice in box.client.notices()] == ["monitor.lost"]


def test_a_reused_pid_is_never_signalled(box, s):
    monitor = box.client.start_monitor(s, "sleep 300")
    box.reboot()
    with subprocess.Popen(["sleep", "300"], start_new_session=True) as bystander:
        (job,) = (box.state / "jobs").iterdir()
        (job / "status").write_text(f"{bystander.pid}\n{bystander.pid}\n")
        assert box.client.wait_monitor(monitor["id"])["state"] == "lost"
        assert bystander.poll() is None
        bystander.kill()


def test_a_daemon_that_a_command_started_is_spared(box, s, tmp_path):
    (tmp_path / "other").mkdir()
    other = Box(tmp_path / "other")
    try:
        start = "monitord sessions new --id t && monitord sessions monitor start t --command 'sleep 300'"
        assert box.watch(s, f"export MONITORD_HOME={other.state}; {start}")["exitCode"] == 0
        (monitor,) = other.json("sessions", "monitor", "list", "t")
        assert alive(monitor["pid"])
        assert not other.events("t", "monitor.resumed")
    finally:
        other.close()


def test_yes_stays_within_the_limits(box):
    box.configure('[logs]\nsession_size = "4 MiB"\n')
    box.client.new_session("s")
    daemon = psutil.Process(box.client.status()["pid"])
    before = daemon.memory_info().rss
    monitor = box.client.start_monitor("s", "yes", on_line="y")
    until(lambda: box.client.list_monitors("s")[0]["matches"] > 1_200_000)
    assert daemon.memory_info().rss - before < 30 << 20
    ended = box.client.stop_monitor(monitor["id"])
    assert sum(path.stat().st_size for path in (box.state / "sessions/s").iterdir()) < 5 << 20
    assert box.events("s", "log.trimmed")
    assert [notice["kind"] for notice in box.client.notices()] == ["log.trimmed"]
    (message,) = box.client.list_queue("s")
    assert f"{ended['matches']} lines matched" in message["text"]
    assert len(message["text"].encode()) < 16 << 10


def test_a_timeout_kills_and_raises_a_notice_unless_a_follow_up_reports_it(box, s):
    assert box.watch(s, "sleep 300", timeout_ms=100)["state"] == "timeout"
    assert box.watch(s, "sleep 300", timeout="100ms", on_exit=True)["state"] == "timeout"
    assert [notice["kind"] for notice in box.client.notices()] == ["monitor.timeout"]
    (message,) = box.client.list_queue(s)
    assert "timeout" in message["text"]


def test_restart_runs_the_command_again_until_it_is_stopped(box, s):
    monitor = box.client.start_monitor(s, "echo run; exit 3", persistent=True, restart=True, on_exit=True)
    until(lambda: len(box.events(s, "monitor.ended")) == 2)
    ended = box.client.stop_monitor(monitor["id"])
    assert (ended["state"], ended["lines"]) == ("stopped", len(box.lines(s)))
    (message,) = box.client.list_queue(s)
    assert "code 3, and is being started again" in message["text"]


def test_only_restart_runs_a_command_again_after_a_reboot(box, s):
    once = box.client.start_monitor(s, "echo once; sleep 300", persistent=True)
    again = box.client.start_monitor(s, "echo again; sleep 300", persistent=True, restart=True)
    until(lambda: len(box.lines(s)) == 2)
    box.reboot()
    assert box.client.wait_monitor(once["id"])["state"] == "lost"
    until(lambda: box.lines(s, again["id"]) == ["again", "again"])
    assert box.lines(s, once["id"]) == ["once"]


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"timeout_ms": 3_600_001}, "--persistent"),
        ({"timeout": "2h"}, "--persistent"),
        ({"timeout_ms": 0}, "more than zero"),
        ({"timeout_ms": 10**18}, "imeout"),
        ({"timeout": "1m", "persistent": True}, "only one"),
        ({"restart": True}, "--persistent"),
        ({"once": True}, "--on-line"),
        ({"on_line": "("}, "not a valid pattern"),
        ({"cwd": "missing"}, "not a directory"),
    ],
)
def test_bad_options_are_refused_before_the_command_starts(one_box, options, fix):
    one_box.client.new_session("s")
    with pytest.raises(Invalid, match=fix):
        one_box.client.start_monitor("s", "touch ran", **options)
    assert one_box.client.list_monitors("s", all=True) == []
    assert not (one_box.cwd / "ran").exists()


def test_a_stop_in_the_commands_first_instant_leaves_nothing(box, s):
    monitors = [box.client.start_monitor(s, "sleep 300", timeout_ms=1) for _ in range(30)]
    assert {box.client.wait_monitor(monitor["id"])["state"] for monitor in monitors} == {"timeout"}
    until(lambda: only_the_daemon_runs(box))


def test_a_restart_on_its_way_to_the_spawner_is_not_lost_with_the_daemon(box, s_with_a_slow_spawner):
    s = s_with_a_slow_spawner
    command = "echo run; [ -e go ] && exec sleep 300; until [ -e go ]; do sleep 0.02; done"
    monitor = box.client.start_monitor(s, command, persistent=True, restart=True)
    until(lambda: box.lines(s))
    spawner_of(box).suspend()
    (box.cwd / "go").touch()
    until(lambda: box.client.show_monitor(monitor["id"])["restarts"])
    box.cli("daemon", "restart")
    until(lambda: box.lines(s) == ["run", "run"])
    assert [event["state"] for event in box.events(s, "monitor.ended")] == ["exited"]
    assert (box.client.show_monitor(monitor["id"])["restarts"], box.client.notices()) == (1, [])


def test_commands_start_after_the_daemons_installation_has_gone(one_box, tmp_path):
    old = tmp_path / "old"
    shutil.copytree(ROOT / "monitord", old / "monitord")
    (old / "python").symlink_to(os.path.realpath(sys.executable))
    env = {**one_box.env, "PYTHONPATH": os.pathsep.join([str(old), *sys.path])}
    argv = [old / "python", "-m", "monitord", "sessions", "new", "--id", "s"]
    subprocess.run(argv, env=env, cwd=one_box.cwd, check=True)
    shutil.rmtree(old)
    assert one_box.watch("s", "exit 3")["exitCode"] == 3
