"""A host that is alive but out of touch never runs a job beside the host that is given it."""

import signal
import time
from contextlib import closing, suppress

import psutil
import pytest

from monitord.process.tree import argv_of
from tests.fleet.proxy import Proxy
from tests.harness import alive, until

# The turn and a process that has left it, with no variables, each log their host's name until `go` is there.
# Both ignore SIGTERM, so that a polite stop would show as more lines.
WORK = """
loop='trap "" TERM; echo $$ >> pids; until [ -e go ]; do echo {name} >> {log}; sleep 0.02; done'
(env -i PATH="$PATH" setsid sh -c "$loop" >/dev/null 2>&1 &)
sh -c "$loop"
"""


class Scene:
    """Host `a` runs a job, behind a proxy. Host `b` has joined, and takes jobs once it is given the profile."""

    def __init__(self, fleet, timeout="3s", script=WORK):
        self.fleet, self.log = fleet, fleet.root / "log"
        self.a, self.b = fleet.host("a", timeout=timeout), fleet.host("b", timeout="2s")
        self.proxy = fleet.enter_context(closing(Proxy(fleet.dsn)))
        self.a.env["MONITORD_FLEET_DSN"] = self.proxy.dsn
        fleet.callback(self._end_loops)
        self.offer(self.a, script)
        for host in [self.a.start_worker(), self.b.start_worker()]:
            host.wait_for("joined")
        self.job = self.b.submit("work")
        pids = self.a.cwd / "pids"
        until(lambda: pids.exists() and len(pids.read_text().split()) == 2)
        self.pids = [int(pid) for pid in pids.read_text().split()]

    def _end_loops(self):
        """They have no variables, so a box does not know them for its own."""
        for host in (self.a, self.b):
            (host.cwd / "go").touch()
            with suppress(FileNotFoundError):
                for pid in map(int, (host.cwd / "pids").read_text().split()):
                    with suppress(psutil.Error):
                        if (loop := psutil.Process(pid)).cwd() == str(host.cwd.resolve()):
                            for process in (*loop.children(), loop):
                                process.kill()

    def offer(self, host, script=WORK):
        host.profiles(work=script.format(name=host.name, log=self.log))

    def lines(self):
        return self.log.read_text().split()

    def is_suspended(self):
        def is_still(process):
            # A shell that is in vfork cannot take a signal until its stopped child goes on.
            return psutil.STATUS_STOPPED in [it.status() for it in (process, *process.children())]

        try:
            return all(is_still(psutil.Process(pid)) for pid in self.pids)
        except psutil.NoSuchProcess:
            return False

    def wait_for_b(self):
        until(lambda: self.lines().count("b") > 20)

    def check_no_overlap(self):
        lines = self.lines()
        assert "a" not in lines[lines.index("b") :]

    def check_ended_on_a(self):
        until(lambda: not any(map(alive, self.pids)))
        assert self.job in self.a.notice("fleet.job.stopped")["text"]
        assert self.fleet.job(self.job) == ("running", "b", 2)


def daemon_of(host):
    return psutil.Process(host.client.status()["pid"])


def guards(host):
    return [it for it in host.processes() if "monitord.fleet.guard" in argv_of(it.pid)]


@pytest.mark.parametrize(
    "fault",
    ["cut", "black hole", "worker killed", "worker and daemon frozen", "daemon stopped", "guard killed"],
)
def test_a_job_is_suspended_before_it_is_given_away_and_ended_after(fleet, fault):
    scene = Scene(fleet)
    a, frozen = scene.a, []
    scene.offer(scene.b)
    match fault:
        case "cut" | "black hole":
            scene.proxy.state = fault
        case "worker killed":
            a.stop_worker(signal.SIGKILL)
        case "worker and daemon frozen":
            for process in (frozen := [psutil.Process(a.worker.pid), daemon_of(a)]):
                process.suspend()
        case "daemon stopped":
            a.cli("daemon", "stop")
        case "guard killed":
            (guard,) = until(lambda: guards(a))
            guard.kill()
            until(lambda: set(guards(a)) - {guard})
            scene.proxy.state = "cut"
    scene.wait_for_b()
    scene.check_no_overlap()
    assert all(map(alive, scene.pids))

    scene.proxy.state = "up"
    for process in frozen:
        process.resume()
    if fault == "daemon stopped":
        a.cli("daemon", "start")
    if not a.worker:
        a.join()
    scene.check_ended_on_a()
    scene.check_no_overlap()
    until(lambda: not guards(a))


@pytest.mark.parametrize("fault", ["cut", "black hole"])
def test_a_job_that_nobody_took_goes_on_where_it_was(fleet, fault):
    scene = Scene(fleet)
    scene.proxy.state = fault
    until(lambda: fleet.job(scene.job)[0] == "waiting")
    assert scene.is_suspended()
    assert scene.job in scene.a.notice("fleet.job.suspended")["text"]
    before = len(scene.lines())
    scene.proxy.state = "up"
    until(lambda: len(scene.lines()) > before + 10)
    (scene.a.cwd / "go").touch()
    until(lambda: fleet.job(scene.job) == ("done", "a", 1))
    until(lambda: not any(map(alive, scene.pids)))
    assert len(scene.a.events(scene.job, "turn.started")) == 1


def test_a_host_that_slept_suspends_its_job_with_no_word_from_the_database(fleet):
    scene = Scene(fleet)
    until(lambda: guards(scene.a))
    asleep = {*scene.a.processes(), *map(psutil.Process, scene.pids)}
    asleep = [it for it in asleep if "sleep" not in it.name()]
    for process in asleep:
        process.suspend()
    scene.proxy.state = "black hole"
    scene.offer(scene.b)
    scene.wait_for_b()
    for process in sorted(asleep, key=lambda it: it.pid not in scene.pids):
        process.resume()
    until(scene.is_suspended)
    scene.proxy.state = "up"
    scene.check_ended_on_a()


def test_the_sessions_that_a_job_made_are_suspended_and_ended_with_it(fleet):
    script = f"cat > helper.sh <<'END'\n{WORK}\nEND\n" + (
        "monitord sessions new --id helper --exec 'sh helper.sh'; monitord sessions send helper go; sleep 600"
    )
    scene = Scene(fleet, script=script)
    scene.offer(scene.b)
    scene.proxy.state = "cut"
    scene.wait_for_b()
    scene.proxy.state = "up"
    scene.check_ended_on_a()
    scene.check_no_overlap()
    assert scene.a.json("sessions", "show", "helper")["state"] == "closed"


@pytest.mark.parametrize("how", ["forget", "take over"])
def test_removing_a_host_gives_its_job_away_only_once_it_is_suspended(fleet, how):
    scene = Scene(fleet, timeout="9s")
    scene.offer(scene.b)
    if how == "forget":
        scene.a.stop_worker()
        scene.b.cli("fleet", "forget", "a")
    else:
        other = fleet.host("other")
        other.name, scene.proxy.state = "a", "cut"
        other.join("--take-over", "--slots", 0)
    scene.wait_for_b()
    scene.check_no_overlap()


def test_time_spent_suspended_does_not_count_against_the_turn(fleet):
    a = fleet.host("a", timeout="1s")
    a.profiles(work="touch started; until [ -e go ]; do sleep 0.02; done")
    a.configure((a.state / "config.toml").read_text() + 'turn_timeout = "6s"\n')
    job = a.join().submit("work")
    until((a.cwd / "started").exists)
    a.stop_worker(signal.SIGKILL)
    time.sleep(7)
    (a.cwd / "go").touch()
    a.join()
    until(lambda: fleet.job(job)[0] != "running")
    assert fleet.job(job) == ("done", "a", 1)
