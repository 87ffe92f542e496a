"""Vaults for tests, in memory and on disk."""

import json
import os
from pathlib import Path

from monitord.vault import dream, parse
from monitord.vault.folder import Folder
from monitord.vault.graph import Graph
from monitord.vault.notes import holds_links
from monitord.vault.reading import Reader
from monitord.vault.receipts import Receipt, Store

NOW = "2030-01-01T00:00:00Z"

DEPLOY = "# Deploying\nRun make release from the main branch.\n"
STEPS = "# Rollback\nPromote the previous image when the canary fails. ^canary\n"
NOTES = {
    "Deploy.md": DEPLOY,
    "inbox/Deploy steps.md": STEPS,
    "Home.md": "\ufeffRead [[Deploy]], then [[Deploy steps#Rollback]].\r\n![[Deploy steps#^canary]]\r\n",
    "Other.md": "Nothing here is about releases.\n",
}
MERGE = {
    "ops/Releasing.md": DEPLOY + "\n" + STEPS,
    "Deploy.md": None,
    "inbox/Deploy steps.md": None,
    "sources.json": json.dumps({"ops/Releasing.md": ["Deploy.md", "inbox/Deploy steps.md"]}),
}


def as_bytes(text):
    return text.encode() if isinstance(text, str) else text


def graph(files):
    texts = {path: as_bytes(text) for path, text in files.items() if holds_links(path)}
    return Graph(texts, [path for path in files if path not in texts], {}, parse.parse_file)


def write(root, files):
    """Write files below `root`, and delete those given as None."""
    Path(root).mkdir(exist_ok=True)
    for name, text in files.items():
        path = Path(root, name)
        if text is None:
            path.unlink()
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(as_bytes(text))


def tree(root):
    """Everything below `root`, hidden files too: bytes, a link's target, or None for a folder."""
    return {
        str(path.relative_to(root)): os.readlink(path)
        if path.is_symlink()
        else None
        if path.is_dir()
        else path.read_bytes()
        for path in Path(root).rglob("*")
    }


class Dreamer:
    """Takes a vault through dreams, with the test in the place of the session."""

    def __init__(self, tmp_path, files=NOTES, exclude=()):
        self.exclude = exclude
        self.vault, self.state, self.count = tmp_path / "notes", Store(tmp_path / "state"), 0
        write(self.vault, files)
        self.original = tree(self.vault)

    def start(self, **fields):
        self.count += 1
        self.receipt = Receipt(
            f"drm_{self.count}", str(self.vault), f"2030-01-{self.count:02}T00:00:00Z", **fields
        )
        self.copy = self.state.copy(self.receipt.id)
        reader = Reader(self.state.cache, self.exclude)
        return dream.prepare(self.state, self.receipt, reader, reader.read(Folder(self.vault)))

    def finish(self):
        return dream.finish(self.state, self.receipt, NOW, self.exclude)

    def run(self, edits, meanwhile=None, **fields):
        self.start(**fields)
        write(self.copy, edits)
        write(self.vault, meanwhile or {})
        return self.finish()

    def text(self, path):
        return (self.vault / path).read_bytes().decode()
