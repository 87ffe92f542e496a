"""A note that a dream replaces keeps its extended attributes."""

import os

import pytest

from monitord.vault.undo import undo
from tests.vault.support import MERGE, NOW, Dreamer


def test_extended_attributes_outlast_a_dream_and_its_undo(tmp_path):
    dreamer = Dreamer(tmp_path)
    changed, removed = dreamer.vault / "Home.md", dreamer.vault / "Deploy.md"
    try:
        for path in (changed, removed):
            os.setxattr(path, "user.tags", b"red\0blue")
    except AttributeError, OSError:
        pytest.skip("the test cannot set extended attributes here")
    assert dreamer.run(MERGE).state == "applied" and "Releasing" in dreamer.text("Home.md")
    assert os.getxattr(changed, "user.tags") == b"red\0blue"
    undo(dreamer.state, str(dreamer.vault), None, False, NOW)
    assert [os.getxattr(path, "user.tags") for path in (changed, removed)] == [b"red\0blue"] * 2
