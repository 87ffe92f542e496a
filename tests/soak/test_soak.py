"""The short form of `make soak`, and single faults that it hits only now and then."""

import errno
import os
import signal
import subprocess
import sys

import pytest

from monitord import open_host
from monitord.process import tree, wrapper
from monitord.process.platform import LISTS_CHILDREN
from tests.harness import ROOT, alive, scrubbed, until
from tests.soak import leaks
from tests.soak.__main__ import namespace_command
from tests.soak.costs import Excuses
from tests.soak.rig import Broken, Usage

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the faults are made with Linux calls")


@pytest.mark.timeout(600)
def test_a_short_soak(tmp_path):
    """One round on each back end."""
    if not namespace_command():
        pytest.skip("no pid and mount namespace can be made here")
    command = [sys.executable, "-m", "tests.soak", "--faults=44", "--jobs=2", "--seed=7"]
    done = subprocess.run(command, cwd=ROOT, env=scrubbed(tmp_path), capture_output=True, text=True)
    assert "\nPASSED 44 faults" in done.stdout, done.stdout + done.stderr


def test_a_harmed_job_excuses_one_failure_and_only_its_own():
    excuses = Excuses(harmed={"job_a", "job_unknown"}, begun={"job_a", "job_b"})
    assert [excuses.use(job) for job in ("job_b", "job_a", "job_a", None, None)] == [
        False,
        True,
        False,
        True,
        False,
    ]


def test_the_memory_check_tells_a_leak_from_noise():
    leaks.check_memory([Usage(1, [], 130_000 + number % 3 * 2000, 40 << 20) for number in range(16)])
    with pytest.raises(Broken, match="memory"):
        leaks.check_memory([Usage(1, [], 130_000 + number * 300, 40 << 20) for number in range(16)])


@pytest.mark.parametrize("kind", ["check", "turn"])
def test_a_crash_between_term_and_kill_leaves_nothing_running(one_box, kind):
    box, pids = one_box, one_box.cwd / "pids"
    command = "(trap '' TERM; echo $$ $BASHPID > pids; exec sleep 300) & sleep 300"
    box.client.new_session("s", exec=command if kind == "turn" else "true")
    box.client.set_goal("s", "c", check=command if kind == "check" else "true")
    box.client.send("s", "go")
    leader, stubborn = map(int, until(lambda: pids.exists() and pids.read_text().split()))
    with box.popen("sessions", "close", "s", "--kill"):
        until(lambda: not alive(leader))
        os.kill(box.client.status()["pid"], signal.SIGKILL)
    box.client.status()
    until(lambda: not alive(stubborn), 20)


@pytest.mark.anyio
@pytest.mark.skipif(not LISTS_CHILDREN, reason="processes are found another way")
async def test_a_process_is_not_taken_for_ended_when_no_descriptor_is_left_to_look_with(
    box, state, monkeypatch
):
    failures = [OSError(errno.EMFILE, "Too many open files")] * 2

    def scarce_open(path, *args, **kwargs):
        if failures and path.endswith("/children"):
            raise failures.pop()
        return open(path, *args, **kwargs)

    async with open_host(state) as host:
        await host.client.new_session("s")
        monitor = await host.client.start_monitor("s", "sleep 300")
        monkeypatch.setattr(tree, "open", scarce_open, raising=False)
        await host.client.stop_monitor(monitor["id"])
    assert (failures, alive(monitor["pid"])) == ([], False)


@pytest.mark.anyio
async def test_a_turn_whose_wrapper_could_not_write_its_pid_still_runs_once(box, state, monkeypatch):
    assert "echo $$ ||" in wrapper._SCRIPT
    full_once = "([ -e tried ] || ! : > tried) && echo $$ ||"
    monkeypatch.setattr(wrapper, "_SCRIPT", wrapper._SCRIPT.replace("echo $$ ||", full_once))
    async with open_host(state) as host:
        await host.client.new_session("s", exec="echo ran >> runs")
        await host.client.send("s", "go")
        await host.client.wait_session("s", timeout="60s")
    turn = box.events("s", "turn.ended")[-1]
    assert (turn["status"], (box.cwd / "runs").read_text(), (box.cwd / "tried").exists()) == (
        "done",
        "ran\n",
        True,
    )
