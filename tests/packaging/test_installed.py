"""The README's install commands give a monitord that works outside the checkout, with only what it declares."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from datetime import datetime

import psutil
import pytest

from tests.harness import BIN, ROOT

PYTHON = (ROOT / ".python-version").read_text().strip()


def readme_command(installer):
    """Without its last word, which is what to install."""
    return shlex.split(re.search(rf"\b({installer} [\w .-]+) \.[ `]", (ROOT / "README.md").read_text())[1])


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True, capture_output=True)
    return str(next(folder.glob("*.whl")))


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


def checkout(folder):
    return str(ROOT)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("installer", "source"),
    [("pipx install", wheel), ("pipx install", git_url), ("uv tool install", checkout)],
)
def test_the_main_job_from_an_installed_copy(one_box, installer, source):
    box = one_box
    tools, commands = box.root / "tools", box.root / "bin"
    program, *arguments = readme_command(installer)
    places = {"PIPX_HOME": tools, "UV_TOOL_DIR": tools, "PIPX_BIN_DIR": commands, "UV_TOOL_BIN_DIR": commands}
    # The installer keeps the settings that tell it where packages come from, but not the tests' own Python.
    path = os.pathsep.join(folder for folder in os.get_exec_path() if folder != str(BIN))
    subprocess.run(
        [shutil.which(program, path=BIN) or program, *arguments, source(box.root / "dist")],
        env={**os.environ, **places, "PATH": path + os.pathsep + os.path.dirname(sys._base_executable)},
        cwd=box.cwd,
        check=True,
    )
    (box.cwd / "test_sum.py").write_text("def test_sum():\n    assert 1 + 1 == 3\n")

    def monitord(*args):
        env = {**box.env, "PATH": f"{commands}:/usr/bin:/bin"}
        return subprocess.run(["monitord", *args], env=env, cwd=box.cwd, capture_output=True, text=True)

    result = monitord("run", "--on-line", "FAILED", "--exec", "cat", "--", str(BIN / "pytest"))
    assert result.returncode == 1, result.stderr
    (session,) = box.client.list_sessions()
    matched, ended = (
        datetime.fromisoformat(box.events(session["id"], kind)[0]["ts"])
        for kind in ("monitor.matched", "monitor.ended")
    )
    _, turn, *later = result.stdout.split("[monitord msg_")
    assert "| FAILED test_sum.py::test_sum" in turn
    # A match waits a second for more news. On a busy machine pytest takes longer to exit, which is then told apart.
    assert not later or (len(later) == 1 and (ended - matched).total_seconds() > 0.9)
    lines = box.lines(session["id"])
    assert "test session starts" in lines[0]
    assert "1 failed" in lines[-1]

    (installed,) = tools.glob(f"**/lib/python{PYTHON}/site-packages/monitord")
    if sys.platform == "linux":  # The daemon has loaded its libraries from there.
        maps = psutil.Process(box.client.status()["pid"]).memory_maps()
        assert any(it.path.startswith(str(installed.parent.resolve())) for it in maps)
    tracked = subprocess.check_output(["git", "ls-files"], cwd=ROOT / "monitord", text=True).split()
    assert [name for name in tracked if not (installed / name).exists()] == []
    without_extra = monitord("fleet", "status")
    assert (without_extra.returncode, "monitord[fleet]" in without_extra.stderr) == (1, True)
