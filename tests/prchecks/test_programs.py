"""pr-checks runs nothing that an agent could have put in the project."""

import time

import pytest

from tests.prchecks.github import BRANCH, git, make_clone
from tests.prchecks.test_command import GREEN


def plant(box, name):
    path = box.cwd / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho $0 >>{box.root}/ran\nexit 1\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("name", ["gh", "git"])
def test_gh_and_git_do_not_come_from_the_project(one_box, github, name):
    make_clone(one_box)
    github.script, github.pr["headRefOid"] = [GREEN], git(one_box, "rev-parse", "HEAD")
    folder = plant(one_box, f".venv/bin/{name}").parent
    path = f"{folder}:{one_box.env['PATH']}"
    done = one_box.cli("pr-checks", env={"PATH": path}, cwd=folder.parent, status=None)
    assert not (one_box.root / "ran").exists()
    assert "RESULT pass" in done.stdout


def test_the_repositorys_config_starts_no_program(one_box, github):
    """In a partial clone, git fetches a commit that it lacks, by whatever command the config names."""
    make_clone(one_box)
    github.script = [GREEN]
    helper = str(plant(one_box, "helper"))
    settings = {
        "remote.lazy.url": "/nowhere",
        "remote.lazy.promisor": "true",
        "remote.lazy.uploadpack": helper,
    }
    for key, value in {**settings, "core.fsmonitor": helper, "core.pager": helper}.items():
        git(one_box, "config", key, value)
    ref, missing = f"refs/remotes/origin/{BRANCH}", "1" * 40
    (one_box.cwd / ".git" / ref).write_text(missing + "\n")
    entry = f"{'0' * 40} {missing} t <t@example.invalid> {int(time.time())} +0000\tupdate by push\n"
    (one_box.cwd / ".git/logs" / ref).write_text(entry)
    done = one_box.cli("pr-checks", "123", status=None)
    assert not (one_box.root / "ran").exists()
    assert "RESULT" in done.stdout
