"""A workflow file: what it may say, and reading it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from monitord.clock import HOUR, parse_duration
from monitord.errors import Invalid
from monitord.goals.part import MAX_CONDITION
from monitord.sessions.operations import check_command, check_name, check_text
from monitord.sessions.store import AGENTS, RunnerParams
from monitord.storage.config import Section, convert, read_toml
from monitord.text import one_line

MAX_STEPS = 200
MAX_TEXT = 256 << 10

# Each kind of step, with the other keys that go with it.
_KINDS = {"prompt": (), "run": ("timeout",), "goal": ("check", "max_turns", "timeout")}


class Step(Section, frozen=True, omit_defaults=True):
    name: str | None = None
    prompt: str | None = None
    run: str | None = None
    goal: str | None = None
    check: str | None = None
    max_turns: Annotated[int, msgspec.Meta(ge=1, le=10**6)] | None = None
    timeout: str | None = None

    @property
    def kind(self) -> str:
        return next(kind for kind in _KINDS if getattr(self, kind) is not None)

    @property
    def text(self) -> str:
        return str(getattr(self, self.kind))

    @property
    def title(self) -> str:
        return self.name or f"{self.kind}: {one_line(self.text, 60)}"

    @property
    def seconds(self) -> float | None:
        """Its time limit. With none, a goal or a turn has its own."""
        if self.timeout is None:
            return HOUR if self.run else None
        return parse_duration(self.timeout, "timeout")


class Definition(Section, frozen=True, omit_defaults=True):
    name: str = ""
    description: str | None = None
    agent: str | None = None
    exec: str | None = None
    runner: str | None = None
    model: str | None = None
    agent_args: tuple[str, ...] = ()
    cwd: str | None = None
    max_turns_per_hour: Annotated[int, msgspec.Meta(ge=0, le=10**9)] | None = None
    turn_timeout: str | None = None
    steps: tuple[Step, ...] = ()

    @property
    def has_runner(self) -> bool:
        return bool(self.agent or self.exec or self.runner)

    @property
    def takes_turns(self) -> bool:
        return any(step.kind != "run" for step in self.steps)

    @property
    def scripts(self) -> list[str]:
        """The shell text of its steps."""
        return [script for step in self.steps if (script := step.run or step.check)]

    @property
    def runner_params(self) -> RunnerParams:
        shared = ("agent", "exec", "runner", "model", "cwd", "max_turns_per_hour", "turn_timeout")
        return RunnerParams(agent_arg=self.agent_args, **{key: getattr(self, key) for key in shared})


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except Invalid as error:
        raise Invalid(f"{place}: {error.cause}", error.fix) from None


def _check_duration(text: str | None, key: str) -> None:
    if text is not None and not parse_duration(text, key):
        raise Invalid(f"{key} is zero.", "Give a longer time, or leave the key out.")


def _check_step(step: Step) -> None:
    kinds = [kind for kind in _KINDS if getattr(step, kind) is not None]
    if len(kinds) != 1:
        raise Invalid(
            f"it has {' and '.join(kinds) or 'no prompt, run or goal'}.",
            "Give each step its own [[steps]] line, and exactly one of prompt, run and goal.",
        )
    for key in _KINDS["goal"]:
        if getattr(step, key) is not None and key not in _KINDS[step.kind]:
            fix = "For turns, set turn_timeout above the steps." if key == "timeout" else "It goes with goal."
            raise Invalid(f"a {step.kind} step has no key {key!r}.", fix)
    check_text(step.text, step.kind, MAX_CONDITION if step.goal else MAX_TEXT)
    for key in ("run", "check"):
        if (command := getattr(step, key)) is not None:
            check_command(command, key)
    if step.name is not None:
        check_text(step.name, "name", 200)
    _check_duration(step.timeout, "timeout")


def _step(table: object, place: str) -> Step:
    shared = set(Definition.__struct_fields__) - set(Step.__struct_fields__)
    # TOML gives every key below a [[steps]] line to that step.
    if isinstance(table, dict) and (misplaced := shared & table.keys()):
        raise Invalid(f"{place}: unknown key {min(misplaced)!r}.", "Move it above the first [[steps]].")
    step = convert(table, Step, place)
    with _within(place):
        _check_step(step)
    return step


def _check_runner(definition: Definition) -> None:
    runners = [key for key in ("agent", "exec", "runner") if getattr(definition, key) is not None]
    if len(runners) > 1:
        raise Invalid(f"it has {' and '.join(runners)}.", "A session has one runner: keep one of them.")
    if definition.agent not in (None, *AGENTS):
        raise Invalid(f"agent {definition.agent!r:.40} is not known.", f"Give one of: {', '.join(AGENTS)}.")
    if (definition.model or definition.agent_args) and not definition.agent:
        raise Invalid("model and agent_args go with agent.", 'Add agent = "claude", "codex" or "opencode".')
    if definition.exec is not None:
        check_command(definition.exec, "exec")
    _check_duration(definition.turn_timeout, "turn_timeout")


def read(path: str, home: str | None) -> Definition:
    """Read and check the file. `name` defaults to the file's, and `cwd` is made absolute from its folder."""
    if "\0" in path or (os.path.exists(path) and not os.path.isfile(path)):  # A pipe would block the daemon.
        raise Invalid(f"{path[:300]!r} is not a regular file.", "Save the workflow in a file, and name that.")
    settings = read_toml(path, dict[str, Any])
    steps = settings.pop("steps", [])
    definition = convert(settings, Definition, path)
    if not isinstance(steps, list):
        raise Invalid(f"{path}: steps is not a list of tables.", "Start each step with the line [[steps]].")
    name, cwd = definition.name or os.path.splitext(os.path.basename(path))[0], definition.cwd
    with _within(f"{path}: name" if definition.name else f'{path} has no name = "…"'):
        check_name(name, "workflow")
    with _within(path):
        _check_runner(definition)
        if not steps:
            raise Invalid("it has no steps.", 'Add a line [[steps]], and under it prompt = "…" or run = "…".')
        if len(steps) > MAX_STEPS:
            raise Invalid(f"it has more steps than the limit of {MAX_STEPS}.", "Join some, or use a script.")
        if cwd is not None:
            cwd = home + cwd[1:] if home and f"{cwd}/".startswith("~/") else cwd
            cwd = os.path.normpath(os.path.join(os.path.dirname(path), cwd))
            if not os.path.isdir(cwd):
                raise Invalid(f"cwd {cwd[:300]!r} is not a directory.", "It counts from the file's folder.")
    checked = tuple(_step(table, f"{path}: step {number}") for number, table in enumerate(steps, 1))
    return replace(definition, name=name, cwd=cwd, steps=checked)
