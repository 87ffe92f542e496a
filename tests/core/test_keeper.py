"""What outlives the daemon: the environments, and the daemon's own return."""

import os
import signal
import time

import psutil
import pytest

from monitord import Client, Unreachable
from monitord.client.starter import daemon_runs
from monitord.paths import Paths
from tests.harness import alive, until

DEPLOY = 'echo "${TARGET:-production}"'


@pytest.fixture
def box(one_box):
    return one_box


def running_pid(box):
    """The pid of the daemon, if one answers. This starts none."""
    try:
        with Client(box.state, start=False, env={}) as client:
            return client.status()["pid"]
    except Unreachable:
        return None


def stays_down(box):
    time.sleep(2.5)  # The keeper would have acted after 1 s.
    until(lambda: not daemon_runs(Paths(box.state)))
    return not running_pid(box)


def on_disk(box, secret):
    return [path for path in box.root.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


@pytest.mark.parametrize("how", ["kill", "stop", "restart", "kill twice", "stop, with the keeper stopped"])
def test_an_environment_outlasts_the_daemon_and_stays_off_the_disk(box, how):
    env = {"TARGET": "staging", "API_TOKEN": "never-on-disk", "RAW": os.fsdecode(b"\xff=\n")}
    box.cli(
        "sessions",
        "new",
        "--id",
        "s",
        "--exec",
        DEPLOY + ' ${#API_TOKEN} $(printf %s "$RAW" | wc -c)',
        env=env,
    )
    if how.startswith("kill"):
        for _ in how.split():
            box.kill_daemon()
    else:
        box.cli("daemon", how.split(",")[0])
    if "keeper" in how:
        (keeper,) = box.keepers()
        keeper.suspend()
    box.client.send("s", "deploy")
    assert box.turns("s", 1)[0]["reply"] == "staging 13 3"
    assert on_disk(box, "never-on-disk") == []
    until(lambda: len(box.keepers()) == 1)


DIES_AT_THE_COMMIT = """
import os
from monitord.sessions.environments import Environments
Environments.hold = lambda *_: os._exit(1)
"""


def test_an_environment_is_kept_by_the_time_that_its_session_is_stored(box):
    (box.root / "site").mkdir()
    (site := box.root / "site/sitecustomize.py").write_text(DIES_AT_THE_COMMIT)
    box.cli("daemon", "start", env={"PYTHONPATH": str(site.parent)})
    site.unlink()
    box.cli("sessions", "new", "--id", "s", "--exec", DEPLOY, env={"TARGET": "staging"}, status=3)
    box.client.send("s", "deploy")
    assert box.turns("s", 1)[0]["reply"] == "staging"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_daemon_comes_back_by_itself_and_wakes_whoever_waits(box, number):
    box.cli("sessions", "new", "--id", "s", "--exec", DEPLOY, env={"TARGET": "staging"})
    box.client.start_monitor("s", "until [ -e go ]; do sleep 0.05; done", on_exit=True)
    for _ in range(2):
        first = until(lambda: running_pid(box))
        assert psutil.Process(first).name() == "monitord"
        os.kill(first, number)
        until(lambda first=first: not alive(first))
    (box.cwd / "go").touch()
    assert box.turns("s", 1)[0]["reply"] == "staging"


def test_a_keeper_that_is_killed_or_stopped_still_brings_the_daemon_back(box):
    box.cli("sessions", "new", "--id", "s", "--exec", DEPLOY, env={"TARGET": "staging"})
    (first,) = box.keepers()
    first.kill()
    (second,) = until(lambda: [it for it in box.keepers() if it != first and it.name() == "monitord-keeper"])
    until(lambda: second.status() == psutil.STATUS_SLEEPING)
    pid = box.client.status()["pid"]
    second.suspend()
    os.kill(pid, signal.SIGKILL)
    until(lambda: running_pid(box) not in (None, pid))
    box.client.send("s", "deploy")
    assert box.turns("s", 1)[0]["reply"] == "staging"


@pytest.mark.parametrize("crashed", [False, True])
def test_stop_means_stop(box, crashed):
    box.client.new_session("s", exec="cat")
    box.client.wake("s", "later", delay="1h")
    if crashed:
        box.crash()
    box.cli("daemon", "stop")
    assert stays_down(box)


@pytest.mark.parametrize("stopped_first", [False, True])
def test_stop_with_kill_leaves_no_process(box, stopped_first):
    box.client.new_session("s", exec="cat")
    if stopped_first:
        box.cli("daemon", "stop")
        assert box.keepers()
    box.cli("daemon", "stop", "--kill")
    until(lambda: not box.keepers() and not box.processes())


def test_a_keeper_with_nothing_to_keep_leaves_with_the_daemon(box):
    box.cli("daemon", "start")
    box.cli("daemon", "stop")
    until(lambda: not box.keepers())


def test_a_keeper_leaves_once_the_state_is_deleted(box):
    box.client.new_session("s", exec="cat")
    box.cli("daemon", "stop")
    (box.state / "ledger.sqlite3").unlink()
    until(lambda: not box.keepers())


def test_a_signal_stops_a_daemon_in_the_foreground_for_good(box):
    with box.popen("daemon", "run") as daemon:
        until(lambda: running_pid(box))
        box.client.new_session("s", exec="cat")
        daemon.send_signal(signal.SIGINT)
        assert daemon.wait() == 0
    assert stays_down(box)


def test_a_mistake_in_the_config_does_not_keep_a_killed_daemon_down(box):
    box.configure(f"notify = 'cat >> {box.cwd}/told'")
    box.client.new_session("s", exec="cat")
    box.client.wake("s", "now", delay="3s")
    box.configure("notify = ")
    box.crash()
    assert box.turns("s", 1)[0]["status"] == "done"
    until(lambda: (box.cwd / "told").exists() and "not valid TOML" in (box.cwd / "told").read_text())
