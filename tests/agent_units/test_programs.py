"""Which file monitord picks for a program's name."""

import os
import random

import pytest

from monitord import programs


def program(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("#!/bin/sh\n")
    path.chmod(0o755)
    return str(path)


def test_what_the_session_could_write_or_redirect_is_skipped(tmp_path, monkeypatch):
    project, outside = tmp_path / "project", tmp_path / "outside"
    real = program(outside / "real/gh")
    for planted in ("gh", "bin/gh"):
        program(project / planted)
    (outside / "folder-link").symlink_to(project / "bin")
    (outside / "file-link").mkdir()
    (outside / "file-link/gh").symlink_to("../../project/bin/gh")
    (project / "way-out").symlink_to(outside / "real")
    (outside / "through").symlink_to(project / "way-out")
    (outside / "loop").symlink_to("loop")
    (tmp_path / "alias").symlink_to(project)
    monkeypatch.chdir(project)
    links = [outside / name for name in ("folder-link", "file-link", "through", "loop")]
    path = ":".join(map(str, ["", ".", "bin", project / "bin", *links]))
    for root in (project, tmp_path / "alias"):
        assert programs.find("gh", f"{path}:{outside}/real", [str(root)]) == real
        assert programs.find("gh", path, [str(root)]) is None


def test_a_path_with_nothing_left_does_not_mean_the_current_directory(tmp_path):
    assert programs.trusted_path(f".:{tmp_path}/not/yet", [str(tmp_path)]) == programs.system_path() != ""


def test_a_project_is_its_directory_and_repositories_but_never_home(tmp_path):
    home = tmp_path.resolve() / "home"
    for repository in (home, home / "outer", home / "outer/a/inner"):
        (repository / ".git").mkdir(parents=True)
    found = programs.project_folders(str(home / "outer/a/inner/src"), str(home))
    assert found == [str(home / name) for name in ("outer/a/inner/src", "outer/a/inner", "outer")]
    assert programs.project_folders(str(home), str(home)) == programs.project_folders("/", str(home)) == []


def test_a_system_tool_ignores_the_path(tmp_path, monkeypatch):
    planted = program(tmp_path / "sh")
    monkeypatch.setenv("PATH", f"{tmp_path}:/nix/store/../..{tmp_path}")
    assert programs.system("sh") not in (None, planted)
    assert str(tmp_path) not in programs.system_path()


@pytest.mark.parametrize("seed", range(20))
def test_a_path_is_exposed_exactly_if_it_needs_the_writable_folder(tmp_path, seed):
    chance = random.Random(seed)
    folders = [tmp_path / name for name in ("writable", "writable/sub", "writable-not", "other")]
    paths = [program(folder / "tool") for folder in folders]
    for number in range(12):
        link, target = chance.choice(folders) / f"link{number}", chance.choice(paths)
        to_folder = chance.random() < 0.5
        leads_to = os.path.dirname(target) if to_folder else target
        link.symlink_to(chance.choice([leads_to, os.path.relpath(leads_to, link.parent)]))
        paths.append(f"{link}/{os.path.basename(target)}" if to_folder else str(link))
    exposed = [programs.is_exposed(path, [str(folders[0])]) for path in paths]
    folders[0].rename(tmp_path / "gone")
    assert exposed == [not os.path.exists(path) for path in paths]
