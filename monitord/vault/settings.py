"""Where the vault is, who dreams in it, and when."""

import datetime
import os
import re
from pathlib import Path

import msgspec

from monitord.errors import Invalid
from monitord.sessions.store import Setup
from monitord.storage.config import ConfigFile, Section, convert


class Vault(msgspec.Struct, frozen=True):
    dir: str
    setup: Setup | None  # With no runner, a dream only repairs links.
    env: dict[str, str]  # The harmless variables of whoever chose the runner.
    no_sandbox: bool = False
    copied: bool = False  # The state folder is a copy, and no person has said since that this is its vault.

    @property
    def why_held(self) -> str:
        return f"This state folder is a copy, so it leaves the notes in {self.dir} as they are."


LIFT_HOLD = "To let it change them, run `monitord vault init`, or give that another folder."


class _VaultTable(Section, frozen=True):
    """`[vault]` in config.toml."""

    exclude: tuple[str, ...] | str = ()


class DreamMode(Section, frozen=True):
    """`[dream_mode]` in config.toml."""

    enabled: bool = True
    time: object = "3:00"  # Text, or TOML's own kind of time.
    timezone: str = "UTC"

    def __post_init__(self) -> None:
        _ = self.hour_and_minute

    @property
    def hour_and_minute(self) -> tuple[int, int]:
        text = f"{self.time:%H:%M}" if isinstance(self.time, datetime.time) else self.time
        spelling = r"\s*([0-9]{1,2})(?:[:.]([0-5][0-9])(?::00)?)?\s*(?:([ap])\.?m\.?)?\s*"
        if isinstance(text, str) and (found := re.fullmatch(spelling, text.lower())):
            hour, minute, half = int(found[1]), int(found[2] or 0), found[3]
            if half and 1 <= hour <= 12:
                return hour % 12 + 12 * (half == "p"), minute
            if not half and found[2] and hour < 24:
                return hour, minute
        raise ValueError(f'time = {self.time!r} is not a time of day, such as "3:00" or "23:30"')


def night_off(mistake: Invalid) -> str:
    return " ".join(
        filter(None, (mistake.cause, mistake.fix, "No dream runs at night until that is mended."))
    )


def excluded(config: ConfigFile, vault: str) -> tuple[str, ...]:
    """The paths under `exclude`, from the vault's root.

    Any mistake raises, even in another table, since going on with older settings could show a model too much.
    """
    entries = convert(config.read().vault, _VaultTable, config.path, "vault").exclude
    found = []
    for entry in [entries] if isinstance(entries, str) else entries:
        path = os.path.expanduser(re.sub(r"/\*+$", "", entry.strip().replace("\\", "/")))
        if os.path.isabs(path) and Path(real := os.path.realpath(path)).is_relative_to(vault):
            path = os.path.relpath(real, vault)
        path = os.path.normpath(path.strip("/"))
        if is_missing := not os.path.lexists(os.path.join(vault, path)):
            is_missing = not os.path.lexists(os.path.join(vault, path := f"{path}.md"))
        if is_missing or path == "." or ".." in path.split("/"):
            raise Invalid(
                f"{config.path}: vault.exclude has {entry!r}, which is no folder or note inside {vault}.",
                'Give its path from there as it is spelt, such as "Journal/Private", or take it out.',
            )
        found.append(path)
    return tuple(found)
