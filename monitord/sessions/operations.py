"""The one declaration of each socket method and MCP tool: its name, typed parameters and handler."""

import inspect
import re
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

import anyio
import msgspec

from monitord.errors import Invalid, NoSuchMethod
from monitord.validation import explain


class Params(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, rename="camel"):
    """The parameters of a socket method. On its own, of one that takes none."""


class ToolParams(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The arguments of an MCP tool, in snake_case."""


class ForSession(Params, frozen=True):
    session: str


class Named(Params, frozen=True):
    """For a command whose positional is a NAME. It may be sent as `id`, like other positionals."""

    name: str | None = None
    id: str | None = None

    @property
    def given_name(self) -> str:
        if (name := self.id if self.name is None else self.name) is None:
            raise Invalid("The parameter 'name' is missing.", "Add it.")
        return name


class Operation(NamedTuple):
    name: str
    params: type
    handler: Callable[..., Any]  # Takes the parameters and the Caller. Sync or async.
    owner: object
    is_async: bool
    waits: bool = False
    runs_commands: bool = False
    read_only: bool = False

    @property
    def description(self) -> str:
        return inspect.getdoc(self.handler) or ""

    def parse(self, params: object) -> Any:
        try:
            return msgspec.convert(params, self.params)
        except msgspec.ValidationError as error:
            cause, fix = explain(error, self.params, "parameter")
            raise Invalid(f"{self.name}: {cause}", fix) from None


def _mark[Handler: Callable[..., object]](
    table: str, name: str, **traits: bool
) -> Callable[[Handler], Handler]:
    def mark(handler: Handler) -> Handler:
        handler.__dict__.setdefault(table, []).append((name, traits))
        return handler

    return mark


def operation[Handler: Callable[..., object]](
    name: str, *, waits: bool = False
) -> Callable[[Handler], Handler]:
    """Declare a method `(self, params: SomeParams, caller: Caller)` as a socket method.

    One that `waits` is cancelled when its client goes away, and is sent again after a restart.
    Any other runs to its end.
    """
    return _mark("methods", name, waits=waits)


def tool[Handler: Callable[..., object]](
    name: str, *, runs_commands: bool = False, read_only: bool = False
) -> Callable[[Handler], Handler]:
    """Declare a method `(self, params: SomeToolParams, caller: Caller)` as an MCP tool.

    Its docstring is what the model reads. One that `runs_commands` must never be pre-allowed.
    """
    return _mark("tools", name, runs_commands=runs_commands, read_only=read_only)


class Operations:
    def __init__(self) -> None:
        self.methods: dict[str, Operation] = {}
        self.tools: dict[str, Operation] = {}
        self.next_change = anyio.Event()
        # By a method's first word: why there is none, and the fix.
        self.absent: dict[str, tuple[str, str]] = {}

    def tools_changed(self) -> None:
        """Have MCP servers look at their lists again. A part calls this when its `offers` would answer otherwise."""
        self.next_change.set()
        self.next_change = anyio.Event()

    def missing(self, method: str) -> NoSuchMethod:
        unknown = f"This daemon has no method {method[:80]!r}.", "docs/api.md lists the methods."
        return NoSuchMethod(*self.absent.get(method.partition(".")[0], unknown))

    def add(self, owner: object, *, methods: bool = True, tools: bool = True) -> None:
        """Offer what `owner` declares."""
        wanted = {"methods": self.methods if methods else {}, "tools": self.tools if tools else {}}
        for attribute, function in inspect.getmembers(type(owner), inspect.isfunction):
            for table, offered in wanted.items():
                for name, traits in function.__dict__.get(table, ()):
                    params = typing.get_type_hints(function)["params"]
                    handler, is_async = getattr(owner, attribute), inspect.iscoroutinefunction(function)
                    offered[name] = Operation(name, params, handler, owner, is_async, **traits)
        self.tools_changed()

    def remove(self, owner: object) -> None:
        for offered in (self.methods, self.tools):
            for name in [name for name, declared in offered.items() if declared.owner is owner]:
                del offered[name]
        self.tools_changed()


def check_text(value: str, name: str, limit: int) -> str:
    """Refuse text that is blank, or over `limit` bytes."""
    if not value.strip():
        raise Invalid(f"{name} is empty.")
    if len(value) > limit or len(value.encode()) > limit:
        raise Invalid(
            f"{name} is longer than the limit of {limit:,} bytes.", "Put long text in a file, and name that."
        )
    return value


def check_name(value: str, noun: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}", value):
        raise Invalid(
            f"{value[:140]!r} cannot be the name of a {noun}.",
            "Use up to 128 letters, digits, dots, dashes and underscores, starting with a letter or digit.",
        )
    return value


def check_command(value: str, name: str) -> str:
    """A shell command, as it will be run."""
    if "\0" in value:
        raise Invalid(f"{name} holds a NUL byte, which no shell can run.")
    return check_text(value, name, 1 << 20).replace("\r\n", "\n").removesuffix("\r")
