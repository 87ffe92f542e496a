"""An installation of release 0.1.0 that a test can upgrade in place, as pip and pipx do."""

import io
import json
import shutil
import subprocess
import tarfile

from tests.harness import PATIENCE, ROOT
from tests.venvs import borrowing_venv

COMMIT = "e110c00"
VERSION = "0.1.0"


class Installation:
    """A virtual environment with the release's code."""

    def __init__(self, folder, box):
        self._box = box
        self._python, self.packages = borrowing_venv(folder)
        archive = subprocess.run(["git", "archive", COMMIT, "monitord"], cwd=ROOT, capture_output=True)
        assert archive.returncode == 0, f"This needs a clone that has commit {COMMIT}: git fetch --unshallow"
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(self.packages, filter="data")

    def upgrade(self):
        """Put the checkout's code in the release's place. What runs is not told."""
        shutil.rmtree(self.packages / "monitord")
        shutil.copytree(ROOT / "monitord", self.packages / "monitord")

    def python(self, *args, env=None):
        box = self._box
        done = subprocess.run(
            [self._python, *map(str, args)],
            env={**box.env, **(env or {})},
            cwd=box.cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=2 * PATIENCE,
        )
        assert done.returncode == 0, f"{args} exited with {done.returncode}: {done.stdout}{done.stderr}"
        return done.stdout

    def json(self, *args, env=None):
        """Run a command of the installed CLI."""
        return json.loads(self.python("-m", "monitord", *args, "--json", env=env))

    def call(self, method, /, **params):
        """Call a socket method with the installed client."""
        program = (
            "import json, sys, monitord\n"
            "print(json.dumps(monitord.Client().call(sys.argv[1], **json.loads(sys.argv[2]))))"
        )
        return json.loads(self.python("-c", program, method, json.dumps(params)))
