"""What the daemon may ask of the worker. This is all that the two share, so it imports no parser."""

import msgspec

from monitord.vault.receipts import Receipt


class _Task(msgspec.Struct, tag=True, kw_only=True):
    exclude: tuple[str, ...] = ()  # The folders and notes to keep from whoever gets the result.


class Save(_Task):
    vault: str
    title: str
    text: str
    folder: str
    tags: tuple[str, ...]
    session: str | None


class Search(_Task):
    vault: str
    query: str
    limit: int


class Read(_Task):
    vault: str
    note: str


class Check(_Task):
    vault: str
    limit: int | None  # Of each list.


class Prepare(_Task):
    receipt: Receipt


class Finish(_Task):
    receipt: Receipt


class ListReceipts(_Task):
    running: Receipt | None
    note: str | None
    limit: int


class ShowReceipt(_Task):
    id: str


class Undo(_Task):
    vault: str
    id: str | None
    keep_edits: bool


class Recover(_Task):
    pass


class AdoptCopy(_Task):
    vault: str


Task = (
    Save | Search | Read | Check | Prepare | Finish | ListReceipts | ShowReceipt | Undo | Recover | AdoptCopy
)


class Request(msgspec.Struct):
    state: str  # The module's folder.
    reply: str  # The file for the result. A failure goes to stdout instead.
    now: str
    task: Task


class Failure(msgspec.Struct):
    code: int
    cause: str
    fix: str | None
    transient: bool = False


class Finished(msgspec.Struct):
    state: str
    problem: str | None
