"""A real `systemd --user` of the test's own, in namespaces from which the machine's manager cannot be seen."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.harness import until

# systemd wants a /run that says it booted the machine, and a control group that it may write to.
_BOOT = """
mount -t tmpfs tmpfs /run && mkdir -p /run/systemd/system
mount -t cgroup2 cgroup2 /sys/fs/cgroup
exec "$0" --user
"""


def _new_group():
    """An empty control group below this process's own."""
    mounts = [part.mountpoint for part in psutil.disk_partitions(all=True) if part.fstype == "cgroup2"]
    own = [line[3:] for line in Path("/proc/self/cgroup").read_text().splitlines() if line.startswith("0::")]
    try:
        return Path(tempfile.mkdtemp(prefix="monitord-test-", dir=mounts[0] + own[0]))
    except IndexError, OSError:
        pytest.skip("no control group can be made here")


class Manager:
    def __init__(self, box):
        self._program = shutil.which("systemd", path="/usr/lib/systemd:/lib/systemd")
        if not self._program or not shutil.which("unshare"):
            pytest.skip("systemd is not installed")
        self._box, self._group, self._process = box, _new_group(), None
        self._runtime = Path(tempfile.mkdtemp())  # Short enough for a socket's path.
        box.env |= {"XDG_RUNTIME_DIR": str(self._runtime), "PATH": f"{self._runtime}:{box.env['PATH']}"}

    def start(self):
        # Only these units and the test's, so that none of the machine's user services starts.
        units = self._runtime / "units"
        units.mkdir(exist_ok=True)
        for name in ("default", "basic"):
            (units / f"{name}.target").write_text("[Unit]\nDescription=test\n")
        env = {name: self._box.env[name] for name in ("PATH", "HOME", "XDG_RUNTIME_DIR")}
        env["SYSTEMD_UNIT_PATH"] = f"{self._box.home}/.config/systemd/user:{units}"
        env["SYSTEMD_GENERATOR_PATH"] = env["SYSTEMD_ENVIRONMENT_GENERATOR_PATH"] = str(units / "none")
        unshare = ["unshare", "--map-root-user", "--mount", "--cgroup", "sh", "-ec", _BOOT, self._program]
        enter = ["sh", "-ec", 'echo $$ > "$0/cgroup.procs"; exec "$@"', self._group]
        self._process = subprocess.Popen([*enter, *unshare], env=env, stderr=subprocess.PIPE, text=True)
        # Outside those namespaces systemctl may think that systemd is not running, and edit links by itself.
        inside = f"nsenter --target {self._process.pid} --user --mount --preserve-credentials"
        (self._runtime / "systemctl").write_text(
            f'#!/bin/sh\nexec {inside} {shutil.which("systemctl")} "$@"\n'
        )
        (self._runtime / "systemctl").chmod(0o755)
        until(lambda: self._process.poll() is not None or self.ctl("is-active", "default.target") == "active")
        if self._process.poll() is not None:
            pytest.skip(f"systemd --user cannot run here: {self._process.stderr.read()}")

    def ctl(self, *args):
        command = ["systemctl", "--user", *args]
        return subprocess.run(command, env=self._box.env, capture_output=True, text=True).stdout.strip()

    def main_pid(self):
        return int(self.ctl("show", "--property=MainPID", "--value", "monitord.service"))

    def power_off(self):
        (self._group / "cgroup.kill").write_text("1")
        until(lambda: "populated 0" in (self._group / "cgroup.events").read_text())
        if self._process:
            self._process.communicate()
        shutil.rmtree(self._runtime / "systemd", ignore_errors=True)

    def close(self):
        self.power_off()
        for folder, _, _ in os.walk(self._group, topdown=False):
            os.rmdir(folder)
        shutil.rmtree(self._runtime, ignore_errors=True)
