"""A copy of a host's state folder is not that host."""

import shutil
import subprocess

from tests.fleet.test_jobs import GATED, started
from tests.harness import alive, until


def test_a_copy_takes_neither_the_name_nor_the_jobs_of_the_original(fleet):
    a, copy = fleet.host("a"), fleet.host("copy")
    a.profiles(work=GATED)
    job = a.join().submit("work")
    pid = started(a)
    shutil.rmtree(copy.state)
    subprocess.run(["cp", "-a", a.state, copy.state], check=True)

    assert "--take-over" in copy.cli("fleet", "join", "--name", "a", status=1).stderr
    assert [it for it in copy.client.notices() if "fleet join --name a --take-over" in it["text"]]
    copy.join()
    assert alive(pid) and a.worker.poll() is None and fleet.job(job) == ("running", "a", 1)
    (a.cwd / "go").touch()
    until(lambda: fleet.job(job) == ("done", "a", 1))
    assert len(copy.events(job, "turn.started")) == 1
