"""What travels between hosts. Whatever comes out of the database is checked against these types."""

import re
from typing import Annotated, Literal

import msgspec

from monitord.errors import Invalid

_NAME = "[a-z0-9][a-z0-9._-]{0,62}"
SESSION = "[A-Za-z0-9][A-Za-z0-9._-]{0,127}"

Name = Annotated[str, msgspec.Meta(pattern=rf"\A{_NAME}\Z")]  # Of a host, a pool or a profile.
Id = Annotated[str, msgspec.Meta(pattern=rf"\A{SESSION}\Z")]
MessageId = Annotated[str, msgspec.Meta(pattern=r"\Amsg_[0-9a-f]{16}\Z")]
Conversation = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
Instant = Annotated[float, msgspec.Meta(ge=-62_135_596_800, le=253_402_300_800)]  # The years 1 to 9999.
Origin = Literal["user", "send", "wake", "goal", "monitor", "schedule", "workflow"]

MAX_ATTEMPTS = 3


def check_name(text: str, what: str) -> str:
    """A host's, pool's or profile's name. As with DNS names, case does not count."""
    if not text.isascii() or not re.fullmatch(_NAME, text.lower()):
        raise Invalid(
            f"{text[:80]!r} cannot be the name of a {what}.",
            "Use up to 63 letters, digits, dots, dashes and underscores, starting with a letter or digit.",
        )
    return text.lower()


def digest(text: str) -> str:
    import hashlib

    return hashlib.sha256(text.encode()).hexdigest()[:16]


class Record(msgspec.Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    pass


class _Item(Record, frozen=True, tag_field="kind", tag=str.lower):
    key: Id  # An item that arrives twice has its effect once.


class Letter(_Item, frozen=True):
    """A message for a session. It has the same id on both hosts."""

    id: MessageId
    session: Id
    origin: Origin
    text: str
    run_at: Instant
    created_at: Instant
    conversation: Conversation
    source: Id | None = None
    own_key: str | None = None  # The sender's `--key`.


class Recall(_Item, frozen=True):
    """A wake that had been sent ahead of its time was removed."""

    id: MessageId
    session: Id


class Refusal(_Item, frozen=True):
    """The answer to a letter that could not be queued, or to a recall that came too late."""

    id: MessageId
    session: Id
    reason: str
    of_recall: bool = False


class Result(_Item, frozen=True):
    """How a job ended, for the host that submitted it."""

    job: Id
    submitter: Id | None = None
    session: Id | None = None
    error: str | None = None


class Submission(_Item, frozen=True):
    """A job for a pool. Its key is its id."""

    pool: Name
    profile: Name
    text: str
    conversation: Conversation
    host: Name | None = None  # None if the submitting machine has joined no fleet.
    submitter: Id | None = None  # The submitting session, if it was one.
    brake: Conversation | None = None  # The jobs of one group share a host's brake. None for a person's.


Mail = Letter | Recall | Refusal | Result


class Cover(Record, frozen=True):
    """As much of a letter as it takes to refuse one that cannot be read."""

    kind: Literal["letter"]
    id: MessageId
    session: Id


class Assignment(Record, frozen=True):
    """A job, as the host that has taken it knows it."""

    id: str
    session: str | None
    state: Literal["running", "held", "done", "failed"]
    error: str | None = None
