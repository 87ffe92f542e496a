"""`make` finds the Python that .python-version names, or says how to get it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import ROOT

VERSION = (ROOT / ".python-version").read_text().strip()
REAL = Path(sys._base_executable).resolve()


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def machine(tmp_path):
    """A checkout, and a PATH on which python3 is a later one and the wanted one is a shim that fails."""
    (checkout := tmp_path / "a checkout").mkdir()
    for name in ("Makefile", "pyproject.toml", ".python-version"):
        shutil.copy(ROOT / name, checkout)
    shutil.copytree(ROOT / "scripts", checkout / "scripts")
    later = "import sys; sys.version_info = (3, 99, 0); sys.argv.pop(1); exec(sys.argv.pop(1))"
    program(tmp_path / "bin/python3", f'shift; exec {REAL} -c "{later}" "$@"')
    program(tmp_path / f"bin/python{VERSION}", "echo 'pyenv: version is not installed' >&2; exit 127")
    for name in ("make", "cat", "dirname", "grep"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    return tmp_path


def make(machine, *args, checkout="a checkout"):
    env = {"PATH": f"{machine}/bin{os.pathsep}{machine}/later bin", "HOME": str(machine)}
    return subprocess.run(["make", *args], cwd=machine / checkout, env=env, capture_output=True, text=True)


def install_python(machine, place):
    program(machine / place, f'exec {REAL} "$@"')


def test_without_it_one_line_says_how_to_get_it(machine):
    done = make(machine, "demo")
    (line,) = (done.stdout + done.stderr).splitlines()
    assert (done.returncode, f"uv python install {VERSION}" in line) == (2, True)


@pytest.mark.parametrize(
    "place",
    [
        f"later bin/python{VERSION}",
        "later bin/python3",
        f".pyenv/versions/{VERSION}.2/bin/python3",
        f".local/share/uv/python/cpython-{VERSION}.2-linux-x86_64-gnu/bin/python3",
    ],
)
def test_it_is_found(machine, place):
    install_python(machine, place)
    assert make(machine, "--dry-run", "demo").stdout.startswith(f'"{REAL}" -m venv')


def test_only_a_stale_venv_is_made_anew(machine):
    def is_made_anew(**options):
        return "-m venv --clear" in make(machine, "--dry-run", ".venv/pyvenv.cfg", **options).stdout

    install_python(machine, "later bin/python3")
    assert make(machine, ".venv/pyvenv.cfg").returncode == 0
    assert not is_made_anew()

    shutil.copytree(machine / "a checkout", machine / "moved", symlinks=True)
    assert is_made_anew(checkout="moved")

    (python := machine / "a checkout/.venv/bin/python").unlink()
    assert is_made_anew()
    program(python, "echo Python 3.11.7")
    assert is_made_anew()
