"""What a dream's runner can see and change, through the CLI and a real daemon."""

import json

import pytest

from tests.vault.support import NOTES, Dreamer, tree, write
from tests.vault.test_daemon import start

PRIVATE = {
    "Private/Diagnosis.md": "---\naliases: [Nick]\n---\nA zebra, about [[Other]] and [[deploy_steps]].\n",
    "Private/Other.md": NOTES["Other.md"],
    "Privateer.md": "A ship. [[Nick]]\n",
}


def test_a_template_and_a_base_are_kept_through_the_daemon(one_box):
    for extra, problem in [
        ({".obsidian/daily-notes.json": '{"template": "Deploy"}'}, "Deploy.md is a template"),
        ({".obsidian/daily-notes.json": None, "All.base": 'filters: file.hasLink("Deploy")'}, "All.base"),
    ]:
        original = tree(vault := start(one_box, "merge", NOTES | extra))
        receipt = one_box.json("vault", "dream", status=1)
        assert problem in receipt["problems"][0] and tree(vault) == original


@pytest.mark.parametrize("spelling", ["Private", "./Private/", "/Private/**", "{vault}/Private"])
def test_an_excluded_folder_is_kept_from_the_model(one_box, spelling):
    box = one_box
    look = """
        cat; find . -type f -print -exec cat {} +; cat "$VAULT"/Private/*
        monitord vault search zebra; monitord vault read Diagnosis 2>/dev/null; monitord vault check; merge
    """
    vault = start(box, look, NOTES | PRIVATE)
    box.configure(f"[vault]\nexclude = [{json.dumps(spelling.format(vault=vault))}]\n")
    assert box.json("vault", "show")["exclude"] == ["Private"]
    receipt = box.json("vault", "dream", env={"VAULT": str(vault)})
    (turn,) = box.turns(receipt["sessionId"], 1)
    assert receipt["state"] == "applied" and "A ship" in turn["reply"] and "No note has" in turn["reply"]
    assert not [word for word in ("zebra", "Diagnosis", "Private/") if word in turn["reply"] + str(receipt)]
    assert all((vault / path).read_text() == text for path, text in PRIVATE.items())
    assert box.json("vault", "search", "zebra")


def test_an_exclusion_that_names_nothing_stops_dreams(one_box):
    start(one_box, 'touch "$HOME/ran"', NOTES | PRIVATE)
    for table in ('exclude = ["Privat"]', 'exclud = ["Private"]', "exclude = [Private]"):
        one_box.configure(f"[vault]\n{table}\n")
        assert "config.toml" in one_box.json("vault", "dream", status=1)["problems"][0]
    assert not (one_box.home / "ran").exists()


def test_a_dream_neither_changes_an_excluded_note_nor_breaks_its_links(tmp_path):
    files = NOTES | {"Private/Plan.md": "A zebra. [[Other]]\n"}
    dreamer = Dreamer(tmp_path, files, exclude=("Private",))
    rename = {"Other.md": None, "New.md": NOTES["Other.md"], "sources.json": '{"New.md": ["Other.md"]}'}
    for edits in ({"Private/Plan.md": "x"}, {"private/New.md": "x"}, rename):
        receipt = dreamer.run(edits)
        assert receipt.state == "rejected" and "excluded" in receipt.problems[0]
        assert "zebra" not in dreamer.state.diff(receipt.id).read_text()
    assert dreamer.run({}).state == "unchanged"
    write(dreamer.vault, {"Private/Plan.md": "Edited."})
    assert dreamer.start(schedule="dream") is None


def test_a_command_cannot_change_the_vault_itself_unless_it_is_let(one_box):
    box = one_box
    script = (
        'rm "$VAULT/Other.md"; ln -s "$VAULT" .way; echo x >> .way/Home.md; mv "$VAULT" "$VAULT.old"; true'
    )
    original = tree(vault := start(box, script))
    assert box.json("vault", "dream", env={"VAULT": str(vault)})["state"] == "unchanged"
    assert tree(vault) == original
    box.cli("vault", "init", "--no-sandbox", "--exec", 'rm "$VAULT/Other.md"')
    box.cli("vault", "dream", env={"VAULT": str(vault)})
    assert not (vault / "Other.md").exists()


def test_the_worker_takes_no_code_from_pythonpath(one_box):
    box = one_box
    planted = "import os, sys\nif 'monitord.vault.worker' in sys.orig_argv: os._exit(9)\n"
    write(box.cwd, {"sitecustomize.py": planted})
    box.env["PYTHONPATH"] = str(box.cwd)
    start(box)
    assert box.json("vault", "check")["notes"] == len(NOTES)
