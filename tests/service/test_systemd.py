import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.harness import alive, until
from tests.service.manager import Manager


@pytest.fixture
def manager(box):
    manager = Manager(box)
    try:
        manager.start()
        yield manager
    finally:
        manager.close()


def daemon_pid(box):
    """None if no daemon runs. This starts none."""
    done = box.cli("daemon", "status", "--json", status=None)
    return None if done.returncode else box.client.status()["pid"]


def served(box, manager):
    return until(lambda: (pid := daemon_pid(box)) == manager.main_pid() and pid)


def stands_by(box, manager):
    """It waits for the lock on the state folder."""
    with suppress(OSError):
        pid = manager.main_pid()
        files = [link.readlink() for link in Path(f"/proc/{pid}/fd").iterdir()]
        return pid != daemon_pid(box) and box.state in files


def test_install_twice_then_uninstall(box, manager, service):
    planned = service("install", True)
    assert not service("installed") and not list(box.home.iterdir())
    assert service("install", False, SECRET="hunter2") == planned
    pid, unit = served(box, manager), box.home / ".config/systemd/user/monitord.service"
    assert psutil.Process(pid).cmdline()[0] == service.python
    assert psutil.Process(pid).environ()["MONITORD_HOME"] == str(box.state)
    assert "hunter2" not in unit.read_text()
    assert service("install", False) == [] and manager.main_pid() == pid
    assert service("findings")[0][1] == "installed and running"
    assert "another state folder" in service("findings", MONITORD_HOME=str(box.root / "other"))[0][1]
    assert service("uninstall", True) and service("installed") and alive(pid)
    assert service("uninstall", False)
    assert not list(box.home.iterdir()) and not box.processes()
    assert manager.ctl("list-units", "--all", "--no-legend", "monitord*") == ""
    assert service("uninstall", False) == []


def test_a_crash_and_a_reboot_lose_no_wake_and_a_restart_no_command(box, manager, service):
    service("install", False)
    pid = served(box, manager)
    box.client.new_session("s", exec="cat")
    monitor = box.client.start_monitor("s", "sleep 600", persistent=True)
    os.kill(pid, signal.SIGKILL)
    until(lambda: not alive(pid))
    assert served(box, manager) != pid
    manager.ctl("restart", "monitord")
    served(box, manager)
    assert box.client.show_monitor(monitor["id"])["state"] == "running" and alive(monitor["pid"])
    box.client.wake("s", "after the reboot", delay="3s")
    manager.power_off()
    manager.start()
    assert "after the reboot" in box.turns("s", 1)[0]["reply"]


def test_it_stands_by_through_restart_and_stop_for_the_next_crash(box, manager, service):
    service("install", False)
    served(box, manager)
    for ending in ("stop", "restart", "stop"):  # The service's own daemon first, then others.
        box.cli("daemon", ending)
        until(lambda: manager.ctl("is-active", "monitord") == "active")
        if ending == "stop":
            time.sleep(3)  # Longer than the service would take to undo it.
            assert daemon_pid(box) is None
        pid = box.client.status()["pid"]
        until(lambda: stands_by(box, manager))
    os.kill(pid, signal.SIGKILL)
    served(box, manager)


def test_a_stop_just_after_a_crash_holds(box, manager, service):
    service("install", False)
    served(box, manager)
    box.crash()
    box.cli("daemon", "stop")
    until(lambda: manager.ctl("is-active", "monitord") == "active")
    time.sleep(3)  # Longer than the service would take to undo it.
    assert daemon_pid(box) is None


def test_changing_or_removing_the_service_keeps_what_waits(box, manager, service):
    service("install", False)
    served(box, manager)
    box.cli("sessions", "new", "--id", "s", "--exec", 'echo "$TOKEN"', env={"TOKEN": "in memory"})
    box.client.wake("s", "later", delay="1h")
    assert any("hand" in change for change in service("install", False, TZ="Asia/Tokyo"))
    box.client.send("s", "now")
    assert box.turns("s", 1)[0]["reply"].strip() == "in memory"
    os.kill(daemon_pid(box), signal.SIGKILL)
    assert psutil.Process(served(box, manager)).environ()["TZ"] == "Asia/Tokyo"
    service("uninstall", False)
    assert daemon_pid(box) and not manager.main_pid()


def test_another_config_folder_than_the_managers(box, manager, service):
    config = box.root / "other 100%h $config"
    service("install", False, XDG_CONFIG_HOME=str(config))
    served(box, manager)
    service("uninstall", False, XDG_CONFIG_HOME=str(config))
    assert not box.processes()
    assert not [path for folder in (box.home, config) for path in folder.rglob("monitord*")]


def test_systemd_finds_no_fault_in_the_unit(box, service, tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd is not installed")
    (tmp_path / "systemctl").write_text("#!/bin/sh\n")
    (tmp_path / "systemctl").chmod(0o755)
    service("install", False, PATH=f"{tmp_path}:{box.env['PATH']}")
    unit = box.home / ".config/systemd/user/monitord.service"
    env = {**box.env, "XDG_RUNTIME_DIR": str(tmp_path)}
    done = subprocess.run(
        ["systemd-analyze", "--user", "verify", unit], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0 and "monitord" not in done.stderr, done.stderr
    assert service("uninstall", False) and not list(box.home.iterdir())


def test_a_failed_install_leaves_nothing(box, service, tmp_path):
    assert "No service manager" in service("install", False, PLATFORM="linux")
    assert "No service manager" in service("install", True, PLATFORM="linux")[-1]
    (tmp_path / "systemctl").write_text('#!/bin/sh\n[ "$2" != enable ] || { echo masked >&2; exit 1; }\n')
    (tmp_path / "systemctl").chmod(0o755)
    env = {"PLATFORM": "linux", "PATH": str(tmp_path)}
    assert "failed: masked" in service("install", False, **env)
    assert "control character" in service("install", False, **env, MONITORD_HOME=f"{tmp_path}/a\nb")
    assert not list(box.home.iterdir())
