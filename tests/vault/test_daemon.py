"""The vault through the CLI and a real daemon."""

import os
import signal
import subprocess
import sysconfig
import venv
from pathlib import Path

import psutil
import pytest

from tests.harness import until
from tests.vault.support import DEPLOY, MERGE, NOTES, tree, write


def start(box, script=None, files=NOTES):
    """A vault whose dreams run `script`, where `merge` makes the usual merge and `hold` waits for `go`."""
    vault = box.root / "my nötes"
    write(vault, files)
    write(box.root / "result", {path: text for path, text in MERGE.items() if text})
    helpers = f"""
        merge() {{ cp -R '{box.root}/result/.' . && rm Deploy.md 'inbox/Deploy steps.md'; }}
        hold() {{ echo >> '{box.root}/held'; until [ -e '{box.root}/go' ]; do sleep 0.05; done; }}
    """
    box.cli("vault", "init", vault, *(["--exec", f"{helpers}\n{script}"] if script else []))
    return vault


def held_dream(box):
    dream = box.json("vault", "dream", "--no-wait")
    until((box.root / "held").exists)
    return dream["id"]


def release(box, dream_id):
    (box.root / "go").touch()
    return box.client.call("vault.wait", id=dream_id)


def test_save_search_read_and_check(box):
    assert "vault init" in box.cli("vault", "check", status=1).stderr
    assert box.json("vault", "init")["dir"] == str(box.state / "notes")
    box.cli("vault", "save", "Flaky tests", "-", "--tag", "ci", input="Login \x1b[31mneeds a port. [[CI]]\n")
    (hit,) = box.json("vault", "search", "LOGIN", "port")
    assert hit["path"] == "Flaky tests.md"
    for command in (["search", "login"], ["read", "flaky tests"], ["read", "[[Flaky tests#Top|x]]"]):
        assert "Login needs a port" in box.cli("vault", *command).stdout
    report = box.json("vault", "check")
    assert [it["link"] for it in report["broken"]] == ["CI"] and report["orphans"] == ["Flaky tests.md"]
    assert "Flaky tests.md:5: CI (no such file)" in box.cli("vault", "check").stdout
    box.cli("vault", "read", "../config", status=1)
    loaded = [area.path for area in psutil.Process(box.client.status()["pid"]).memory_maps()]
    assert not [path for path in loaded if "yaml" in path]


def test_init_keeps_what_is_not_given_and_refuses_a_bad_folder(one_box):
    box = one_box
    vault = start(box, "true")
    assert tree(vault).keys() == {*NOTES, "inbox"}
    assert box.json("vault", "init", "../other")["runner"] == "exec"
    for folder in (vault / "Home.md", box.root, box.state / "vault/dreams", ""):
        box.cli("vault", "init", folder, status=2)
    (box.root / "other").rmdir()
    assert "is missing" in box.cli("vault", "search", "x", status=1).stderr
    assert "is missing" in box.json("vault", "dream", status=1)["problems"][0]


def test_a_dream_is_an_ordinary_session_and_can_be_undone(box):
    vault = start(box, 'cat > "$HOME/prompt"; echo "$TOKEN"; merge')
    original = tree(vault)
    preview = box.cli("vault", "dream", "--dry-run").stdout
    assert "+++ b/ops/Releasing.md" in preview and tree(vault) == original
    receipt = box.json("vault", "dream", env={"TOKEN": "from the caller"})
    assert receipt["state"] == "applied" and receipt["startedAt"] and receipt["endedAt"]
    assert '"inbox/Deploy steps.md"' in (box.home / "prompt").read_text()
    (turn,) = box.turns(receipt["sessionId"], 1)
    assert turn["reply"] == "from the caller"
    assert box.json("sessions", "show", receipt["sessionId"])["state"] == "closed"
    assert box.json("vault", "check")["broken"] == []
    assert [it["state"] for it in box.json("vault", "receipts", "--note", "deploy")] == [
        "applied",
        "previewed",
    ]
    assert box.json("vault", "receipts", "--note", "Other") == []
    assert "from Deploy.md, inbox/Deploy steps.md" in box.cli("vault", "receipts", receipt["id"]).stdout
    assert "ops/Releasing.md" in box.cli("vault", "undo").stdout
    assert tree(vault) == original and "undone" in box.cli("vault", "receipts").stdout
    box.cli("vault", "undo", status=1)


@pytest.mark.parametrize(
    ("script", "state", "problem"),
    [
        ("rm -rf ./*", "rejected", "removed without naming"),
        ('rm -rf "$PWD"', "rejected", "copy of the vault was removed"),
        ("merge; echo out of tokens >&2; exit 3", "failed", "out of tokens"),
        ("echo no login >&2; exit 75", "failed", "no login"),
        ("merge; kill -9 $$", "failed", "SIGKILL"),
        ("monitord vault save Direct text", "failed", "A dream cannot do this"),
    ],
)
def test_a_bad_child_loses_nothing_and_leaves_a_receipt(one_box, script, state, problem):
    vault = start(one_box, script)
    original = tree(vault)
    receipt = one_box.json("vault", "dream", status=1)
    assert (receipt["state"], tree(vault)) == (state, original) and problem in receipt["problems"][0]
    assert [it["sessionId"] for it in one_box.json("vault", "receipts")] == [receipt["sessionId"]]
    assert f"dream.{state}" in [notice["kind"] for notice in one_box.client.notices()]


def test_without_a_runner_a_dream_repairs_links(one_box):
    vault = start(one_box, files={"Set up.md": "x", "A.md": "[[set-up]]"})
    receipt = one_box.json("vault", "dream")
    assert (receipt["sessionId"], (vault / "A.md").read_text()) == (None, "[[Set up|set-up]]")
    one_box.cli("vault", "undo", "", status=1)  # An unset variable does not mean the latest.
    assert one_box.json("vault", "receipts", receipt["id"])["state"] == "applied"


def test_work_goes_on_during_a_dream_and_an_edit_is_left_alone(box):
    vault = start(box, "merge; hold")
    dream = held_dream(box)
    assert box.json("vault", "dream", "--no-wait")["id"] == dream
    box.cli("vault", "dream", "--dry-run", status=1)
    assert [it["state"] for it in box.json("vault", "receipts")] == ["running"]
    box.cli("vault", "save", "Deploy", "Never on Fridays.")
    edited = tree(vault)
    assert "Deploy.md" in release(box, dream)["leftAlone"]
    assert tree(vault) == edited and edited["Deploy.md"].decode() == f"{DEPLOY}\nNever on Fridays.\n"


def test_a_dream_outlives_the_daemon_and_so_does_the_wait_for_it(box):
    start(box, "merge; hold")
    with box.popen("vault", "dream") as waiting:
        until((box.root / "held").exists)
        box.kill_daemon()
        (box.root / "go").touch()
        assert "applied" in waiting.communicate(timeout=120)[0]
    assert (box.root / "held").read_text() == "\n" and len(box.json("vault", "receipts")) == 1


def test_closing_its_session_cancels_a_dream(one_box):
    vault = start(one_box, "merge; hold")
    original, dream = tree(vault), held_dream(one_box)
    one_box.cli("sessions", "close", one_box.json("vault", "receipts", dream)["sessionId"])
    receipt = one_box.client.call("vault.wait", id=dream)
    assert "cancelled" in receipt["problems"][0] and tree(vault) == original


# Loaded by the daemon's Python. It freezes the first worker that gets to its third swap.
FREEZE = """
import os, signal, sys

if "monitord.vault.worker" in sys.orig_argv and not os.path.exists(mark := os.environ["HOME"] + "/frozen"):
    from monitord.vault import journal

    def swap(vault, step, real=journal._swap):
        if step.spare.endswith("-2"):
            os.symlink(str(os.getpid()), mark + " pid")
            open(mark, "w").close()
            os.kill(os.getpid(), signal.SIGSTOP)
        real(vault, step)

    journal._swap = swap
"""


def freeze_next_apply(box):
    # The worker ignores PYTHONPATH, so the daemon gets a Python of its own.
    venv.create(box.root / "venv", symlinks=True)
    (site,) = box.root.glob("venv/lib/*/site-packages")
    ours = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    write(site, {"freeze.py": FREEZE, "freeze.pth": f"{ours}; import freeze"})
    subprocess.run(
        [box.root / "venv/bin/python", "-m", "monitord", "daemon", "start"], env=box.env, check=True
    )


@pytest.mark.parametrize("victim", ["worker", "everything"])
def test_a_kill_while_applying_is_recovered_without_help(one_box, victim):
    box = one_box
    freeze_next_apply(box)
    vault = start(box, "merge")
    original, dream = tree(vault), box.json("vault", "dream", "--no-wait")["id"]
    until((box.home / "frozen").exists)
    assert (vault / "ops/Releasing.md").exists() and (vault / "Deploy.md").exists()
    if victim == "worker":
        os.kill(int(os.readlink(box.home / "frozen pid")), signal.SIGKILL)
    else:
        box.reboot()
    receipt = box.client.call("vault.wait", id=dream)
    assert (receipt["state"], len(receipt["changes"])) == ("applied", 4)
    assert box.json("vault", "check")["broken"] == [] and not list(vault.rglob(".*"))
    box.cli("vault", "undo")
    assert tree(vault) == original


def test_a_dream_whose_receipt_cannot_be_written_ends_and_says_why(one_box):
    start(one_box)
    write(one_box.state / "vault", {"journal.json": "damaged"})
    assert "journal.json is damaged" in one_box.cli("vault", "dream", status=1).stderr
    (one_box.state / "vault/journal.json").unlink()
    assert one_box.json("vault", "dream")["state"] == "unchanged"


def test_every_third_prompt_has_the_reminder_once_a_vault_exists(one_box):
    box = one_box

    def reminded(session, count):
        box.cli("sessions", "new", "--id", session, "--exec", "cat")
        for number in range(count):
            box.client.call("sessions.send", session=session, message=str(number))
        return ["vault save" in turn["reply"] for turn in box.turns(session, count)]

    assert reminded("before", 3) == [False] * 3
    start(box)
    assert reminded("after", 6) == [False, False, True] * 2


def test_a_note_saved_from_a_turn_names_its_session(one_box):
    vault = start(one_box)
    one_box.cli("sessions", "new", "--id", "writer", "--exec", "monitord vault save Learned something")
    one_box.cli("sessions", "send", "writer", "go")
    one_box.turns("writer", 1)
    assert 'session: "writer"' in Path(vault, "Learned.md").read_text()
