"""How a command is declared, parsed and carried out."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from functools import cached_property

from monitord.client.connection import Connection
from monitord.errors import Invalid, MonitordError
from monitord.paths import Paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_MOST_STDIN = (1 << 20) + 2

Argument = tuple[tuple[str, ...], "dict[str, Any]"]


def arg(name: str, help: str, metavar: str | None = None, **options: Any) -> Argument:
    """An argument, in argparse's terms. Its name in camelCase is the socket method's parameter."""
    return (name,), {"help": help, **({"metavar": metavar} if metavar else {}), **options}


def flag(name: str, help: str) -> Argument:
    return arg(name, help, action="store_true", default=None)


SESSION = arg("session", "a session's id, or self", "S")


class Command:
    """Unless it has its own `run`, it calls the socket method of its name and passes the result to `show`."""

    def __init__(
        self,
        name: str,
        about: str,
        example: str,
        arguments: Sequence[Argument] = (),
        *,
        show: Callable[[Any], str] | None = None,
        run: Callable[[Context], int | None] | None = None,
    ) -> None:
        self.name, self.about, self.example, self.arguments = name, about, example, arguments
        self.show, self.run = show, run


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Invalid(f"{message}.", f"See `{self.prog} --help`.")


def build_parser(command: Command) -> argparse.ArgumentParser:
    vars(argparse)["_"] = lambda text: text  # Python ships no translations, and looking for them takes 2 ms.
    parser = _Parser(
        prog=f"monitord {command.name}",
        description=f"{command.about[:1].upper()}{command.about[1:]}.",
        epilog=f"example:\n  {command.example}",
        # A fixed width, as asking the terminal for it imports shutil on every call.
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(
            prog, max_help_position=30, width=100
        ),
        allow_abbrev=False,
    )
    for names, options in (*command.arguments, flag("--json", "print JSON")):
        parser.add_argument(*names, **options)
    return parser


def parse(command: Command, argv: list[str]) -> argparse.Namespace:
    """As with getopt, the word after an option is its value even if it starts with a dash: `--agent-arg --bare`."""
    valued = {
        names[0]
        for names, options in command.arguments
        if options.get("action") != "store_true" and "nargs" not in options
    }
    has_rest = any(options.get("nargs") == argparse.REMAINDER for _, options in command.arguments)
    words, rest = [], iter(argv)
    for word in rest:
        if word == "--" or (has_rest and not word.startswith("-")):
            words += [word, *rest]
        elif word in valued and word.startswith("--") and (value := next(rest, None)) is not None:
            words += [word, value] if value == "--" else [f"{word}={value}"]
        else:
            words.append(word)
    return build_parser(command).parse_args(words)


class Context:
    """One call of a command."""

    def __init__(self, command: Command, args: argparse.Namespace) -> None:
        self.command, self.args = command, args
        self.json = bool(args.json)

    @cached_property
    def paths(self) -> Paths:
        return Paths()

    @cached_property
    def connection(self) -> Connection:
        return Connection(self.paths)

    @cached_property
    def params(self) -> dict[str, Any]:
        """The arguments that were given, as the socket takes them."""
        params = {}
        for name, value in vars(self.args).items():
            first, *rest = name.split("_")
            if name == "message" and value == "-":
                value = _read_stdin()
            if value is not None and name != "json":
                params[first + "".join(map(str.capitalize, rest))] = value
        return params

    def call(self, method: str, /, **params: Any) -> Any:
        return self.connection.call(method, params)

    def call_and_show(self) -> None:
        self.show(self.call(self.command.name.replace(" ", "."), **self.params))

    def show(self, result: Any) -> None:
        """Print a result: as JSON, or through the command's `show`, with its warnings on stderr."""
        if self.json or not self.command.show:
            print_json(result)
            return
        if text := self.command.show(result):
            print(text, flush=True)
        if isinstance(result, dict):
            for warning in (*result.get("hints", ()), *result.get("warnings", ())):
                note(warning)

    def mention_notices(self) -> None:
        if os.isatty(2) and self.command.name not in ("daemon stop", "daemon run", "hook", "mcp"):
            try:
                unread = Connection(self.paths, start=False, timeout=1, env={}).call("notices.unread", {})
            except MonitordError:
                return
            if unread:
                note(f"{unread} unread notice{'s' * (unread > 1)}. Read with `monitord notices`.")


def check_stdout() -> None:
    """For a command that uses up what it prints. `print` says nothing when stdout is closed."""
    if not sys.stdout:
        raise Invalid("Standard output is closed, so there is nowhere to print.", "Redirect it to a file.")


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def note(text: str) -> None:
    from monitord.text import harmless

    print(f"note: {harmless(text)}", file=sys.stderr, flush=True)


def _read_stdin() -> str:
    data = sys.stdin.buffer.read(_MOST_STDIN + 1) if sys.stdin else b""
    if len(data) > _MOST_STDIN:
        raise Invalid(
            "MESSAGE is longer than the limit of 1,048,576 bytes.", "Put long text in a file, and name that."
        )
    text = data.decode("utf-8-sig", "surrogateescape")
    return text[:-2] if text.endswith("\r\n") else text.removesuffix("\n")
