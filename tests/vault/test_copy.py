"""A copy of the state folder names the same vault as the original, and must leave it alone."""

import os
import shutil
import signal
import subprocess

import pytest

from tests.harness import Box, until
from tests.vault.support import tree
from tests.vault.test_daemon import freeze_next_apply, held_dream, release, start


@pytest.fixture
def copy_of(one_box):
    boxes = []

    def make():
        (root := one_box.root / "copy").mkdir()
        subprocess.run(["cp", "-a", one_box.state, root / "state"], check=True)
        boxes.append(Box(root))
        return boxes[0]

    yield make
    for box in boxes:
        box.close()


def test_a_copy_does_not_apply_the_originals_dream(one_box, copy_of):
    vault = start(one_box, "merge; hold")
    original, dream = tree(vault), held_dream(one_box)
    copy = copy_of()
    assert copy.client.call("vault.wait", id=dream)["state"] == "failed"
    assert [it for it in copy.client.notices() if "`monitord vault init`" in it["text"]]
    for words in (["dream"], ["save", "Title", "text"], ["undo"]):
        assert "`monitord vault init`" in copy.cli("vault", *words, status=1).stderr
    assert copy.json("vault", "search", "canary") and copy.json("vault", "show")["nightly"] is None
    assert copy.json("schedule", "list") == [] and tree(vault) == original
    assert release(one_box, dream)["state"] == "applied"
    assert copy.json("vault", "init")["nightly"]
    copy.cli("vault", "save", "Title", "text")


@pytest.mark.parametrize("original", ["goes on", "is gone"])
def test_a_copy_takes_back_a_half_applied_dream_only_if_nobody_else_can(one_box, copy_of, original):
    box = one_box
    freeze_next_apply(box)
    vault = start(box, "merge")
    before, dream = tree(vault), box.json("vault", "dream", "--no-wait")["id"]
    until((box.home / "frozen").exists)
    halfway, copy = tree(vault), copy_of()
    copy.client.call("vault.wait", id=dream)
    copy.cli("vault", "check")
    assert tree(vault) == halfway
    if original == "goes on":
        os.kill(int(os.readlink(box.home / "frozen pid")), signal.SIGCONT)
        assert box.client.call("vault.wait", id=dream)["state"] == "applied"
        expected = tree(vault)
    else:
        box.reboot()
        shutil.rmtree(box.state / "vault")
        expected = before
    copy.cli("vault", "init")
    assert tree(vault) == expected
