"""`config.toml`, and the reading of any TOML file into a typed value."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any

import msgspec

from monitord.errors import Invalid
from monitord.validation import explain

_LARGEST_FILE = 1 << 20
_SIZE_UNITS = {"": 1, "k": 1000, "m": 1000**2, "g": 1000**3, "t": 1000**4}
_SIZE_UNITS |= {"ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30, "ti": 1 << 40}


class Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A table in a TOML file."""


def _size(value: int | str, key: str) -> int:
    found = re.fullmatch(r"\s*([0-9]{1,18}(?:\.[0-9]+)?)\s*([kmgt]i?|)b?\s*", str(value).lower())
    if not found or (size := int(float(found[1]) * _SIZE_UNITS[found[2]])) < 1 << 16:
        raise ValueError(f"{key} = {value!r} is not a size of 64 KiB or more, such as '512 MiB'")
    return size


class LogLimits(Section, frozen=True, dict=True):
    segment_size: int | str = "64 MiB"
    session_size: int | str = "1 GiB"
    total_size: int | str = "10 GiB"

    def __post_init__(self) -> None:
        _ = self.segment_bytes

    @cached_property
    def total_bytes(self) -> int:
        return _size(self.total_size, "total_size")

    @cached_property
    def session_bytes(self) -> int:
        return min(_size(self.session_size, "session_size"), self.total_bytes)

    @cached_property
    def segment_bytes(self) -> int:
        """A trim drops a whole segment, so one may be only a part of what a session keeps."""
        return min(_size(self.segment_size, "segment_size"), self.session_bytes // 4)


class Config(Section, frozen=True):
    notify: str | None = None
    judge: str | None = None
    max_running_turns: Annotated[int, msgspec.Meta(ge=1)] = 128
    stored_variables: tuple[str, ...] = ()
    logs: LogLimits = LogLimits()
    profile: str = "full"
    # These belong to parts that may not be loaded. Each reads its own with `ConfigFile.section`.
    modules: dict[str, Any] = {}
    dream_mode: dict[str, Any] = {}
    vault: dict[str, Any] = {}
    fleet: dict[str, Any] = {}


def convert[T](value: object, kind: type[T], path: str, table: str = "") -> T:
    """Type a value from the TOML file `path`, where it stands in `table`."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        cause, fix = explain(error, kind, "key", table)
        raise Invalid(f"{path}: {cause}", fix) from None


def read_toml[T](path: str, kind: type[T]) -> T:
    import tomllib

    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_LARGEST_FILE + 1)
        if len(text) > _LARGEST_FILE:
            raise Invalid(f"{path} is larger than 1 MiB.")
        return convert(tomllib.loads(text), kind, path)
    except UnicodeDecodeError:
        raise Invalid(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise Invalid(
            f"{path} is not valid TOML: {error}.",
            "Write each setting as key = value, with text in straight quotes ('single' if it has backslashes).",
        ) from None
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise Invalid(f"Cannot read {path}: {error.strerror}.") from None


def signature(path: str) -> object:
    """Differs after each edit of the file."""
    with suppress(OSError):
        found = os.stat(path)
        return found.st_mtime_ns, found.st_size, found.st_ino
    return None


def _read(path: str) -> Config:
    return read_toml(path, Config) if os.path.exists(path) else Config()


class ConfigFile:
    """Follows edits to `config.toml`. A mistake stops a daemon from starting, but not one that runs."""

    def __init__(
        self,
        path: str,
        on_mistake: Callable[[Invalid], object] = lambda _: None,
        *,
        start_with: str | None = None,
    ) -> None:
        """`start_with` is another file, whose settings hold until this one is edited."""
        self.path = path
        self.on_mistake = on_mistake
        self._seen = signature(path)
        self.last = _read(start_with or path)

    def read(self) -> Config:
        """The file as it is now. Raises on a mistake."""
        return _read(self.path)

    @property
    def current(self) -> Config:
        """The file as it is now, or as it last was without a mistake."""
        if (seen := signature(self.path)) != self._seen:
            try:
                self.last = self.read()
            except Invalid as mistake:
                self.on_mistake(mistake)
            self._seen = seen
        return self.last

    def section[T](self, name: str, kind: type[T]) -> T:
        return convert(getattr(self.current, name), kind, self.path, name)
