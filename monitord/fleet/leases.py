"""The daemon's record of its jobs' leases, and the guard that enforces them."""

import fcntl
import os
import subprocess
import threading
from collections.abc import Iterable, Mapping

import msgspec
from msgspec.structs import replace

from monitord.fleet.lease import GUARD_LOCK, LEASES_FILE, Lease, LeasedJob, LeasesFile, read_leases
from monitord.interpreter import python_argv
from monitord.paths import Paths, private, replace_file


class Leases:
    """A lease counts only once it is in the file, so the daemon never believes in more than the guard does."""

    def __init__(self, paths: Paths, sessions: Mapping[str, str]) -> None:
        """`sessions` has the session of each job that the host has, by the job's id."""
        self._paths = paths
        self._written = read_leases(paths.join(LEASES_FILE)) or LeasesFile()
        self.jobs = {
            job: self._written.jobs.get(job) or LeasedJob(sessions=frozenset([session]))
            for job, session in sessions.items()
        }

    def add(self, job_id: str, session_id: str, lease: Lease) -> None:
        self._store({**self.jobs, job_id: LeasedJob(lease=lease, sessions=frozenset([session_id]))})

    def renew(self, job_ids: Iterable[str], lease: Lease) -> None:
        known = {job_id: self.jobs[job_id] for job_id in job_ids if job_id in self.jobs}
        longer = {key: replace(job, lease=lease) for key, job in known.items() if lease.left > job.lease.left}
        self._store(self.jobs | longer)

    def include(self, session_id: str, parent: str) -> None:
        """A session that a job's session has made does the job's work too."""
        for job_id, job in self.jobs.items():
            if parent in job.sessions:
                self.jobs[job_id] = replace(job, sessions=job.sessions | {session_id})

    def drop(self, job_id: str) -> None:
        self.jobs.pop(job_id, None)

    def enforce(self) -> None:
        """Bring the file up to date, and see that a guard runs."""
        try:
            self._store(self.jobs)
        finally:
            if self.jobs:
                self._start_guard()

    def _store(self, jobs: dict[str, LeasedJob]) -> None:
        content, path = LeasesFile(daemon=os.getpid(), jobs=dict(jobs)), self._paths.join(LEASES_FILE)
        if content.jobs != self._written.jobs or (jobs and content != read_leases(path)):
            replace_file(path, msgspec.json.encode(content))
        self._written, self.jobs = content, jobs

    def _start_guard(self) -> None:
        """The guard inherits the lock as its stdin, and so holds it for just as long as it lives."""
        paths = self._paths
        env = {name: os.environ[name] for name in ("HOME", "MONITORD_PORTABLE") if name in os.environ}
        with open(paths.join(GUARD_LOCK), "ab", opener=private) as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            with open(paths.daemon_stderr, "ab", opener=private) as stderr:
                guard = subprocess.Popen(
                    python_argv("monitord.fleet.guard"),
                    stdin=lock,
                    stdout=subprocess.DEVNULL,
                    stderr=stderr,
                    cwd="/",
                    env={**env, "MONITORD_HOME": paths.home},
                    start_new_session=True,
                )
        threading.Thread(target=guard.wait, daemon=True).start()
