"""python -m tests.soak [--faults N] [--jobs N] [--seed S] [--backend asyncio|trio]"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

from tests.harness import ROOT, scrubbed
from tests.soak.rig import Broken, Rig, processes
from tests.soak.rounds import soak

DISK = "64m"
BACKENDS = ("asyncio", "trio")


def namespace_command():
    """What to put before a command so that its processes and mounts are its own, or None if that cannot be."""
    unshare = ["unshare", "--pid", "--mount-proc", "--kill-child", *["--map-root-user"] * bool(os.geteuid())]
    if sys.platform != "linux" or not shutil.which("unshare"):
        return None
    trial = subprocess.run(
        [*unshare, "mount", "-t", "tmpfs", "soak", tempfile.gettempdir()], capture_output=True
    )
    # The shell stays as process 1, to reap orphans.
    return None if trial.returncode else [*unshare, "sh", "-c", '"$@"; exit', "sh"]


def run_one(root, faults, seed, backend):
    """In a namespace. All that still runs in it ends when this returns."""
    assert os.getppid() == 1 and not processes(), "the soak signals whatever it sees, so it must be alone"
    say = partial(print, f"seed {seed}:", flush=True)
    (disk := root / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK}", "soak", disk], check=True)
    rig = Rig(root, backend, disk)
    try:
        (root / "counts.json").write_text(json.dumps(soak(rig, faults, seed, say)))
    except Exception as error:
        for process in processes():
            rig.note("at the failure:", process)
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGSTOP)  # So that the copy is of one moment.
        subprocess.run(["cp", "-a", rig.box.state, root / "state"])
        say(f"FAILED on {backend}. The state, faults.log and the commands' records are in {root}.")
        if not isinstance(error, Broken):
            raise
        say(error)
        sys.exit(1)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak")
    parser.add_argument("--faults", type=int, default=1000, help="in all")
    parser.add_argument("--jobs", type=int, default=1, help="soaks side by side, each with the next seed")
    parser.add_argument("--seed", type=int, default=1, help="fixes the choices, though not their timing")
    parser.add_argument("--backend", choices=BACKENDS, help="by default the jobs take turns")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        return run_one(args.inside, args.faults, args.seed, args.backend)
    if not (unshare := namespace_command()):
        sys.exit("The soak needs Linux, and `unshare` with the right to make pid and mount namespaces.")

    began, jobs = time.monotonic(), {}
    for number in range(args.jobs):
        root = Path(tempfile.mkdtemp(prefix="soak-"))
        share, backend = len(range(number, args.faults, args.jobs)), args.backend or BACKENDS[number % 2]
        options = [
            f"--faults={share}",
            f"--seed={args.seed + number}",
            f"--backend={backend}",
            f"--inside={root}",
        ]
        command = [*unshare, sys.executable, "-m", "tests.soak", *options]
        jobs[root] = subprocess.Popen(command, cwd=ROOT, env=scrubbed(root))
    counts = Counter()
    for root, job in jobs.items():
        if job.wait() == 0:
            counts.update(json.loads((root / "counts.json").read_text()))
            shutil.rmtree(root)
    if failed := sum(job.returncode != 0 for job in jobs.values()):
        sys.exit(f"FAILED in {failed} of {args.jobs} jobs")
    print(*(f"{count:>12,}  {name}" for name, count in sorted(counts.items())), sep="\n")
    print(f"PASSED {args.faults} faults in {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
