"""Turns what a caller asks for into a checked `Spec`. `add` is an update of nothing."""

from math import floor
from typing import Literal

import msgspec
from msgspec.structs import replace

from monitord.clock import iso, parse_duration, span
from monitord.environment import harmless_part
from monitord.errors import Invalid, Refused
from monitord.scheduler.model import NEW_SESSION, SESSION, Aim, Spec, When
from monitord.scheduler.timing import in_full
from monitord.sessions.caller import Caller
from monitord.sessions.core import Core
from monitord.sessions.model import Session
from monitord.sessions.operations import Named, check_command, check_text
from monitord.sessions.store import RunnerParams

MAX_MESSAGE = 256 << 10
SHORTEST_INTERVAL = 0.1
_RUNNERS = ("agent", "exec", "runner")
_RUNNER_OPTIONS = ("model", "agent_arg", "max_turns_per_hour", "turn_timeout")


class Change(RunnerParams, frozen=True):
    """The parameters of `schedule.add` and `schedule.update`. What is absent stays as it is."""

    name: str | None = None
    id: str | None = None
    cron: str | None = None
    timezone: str | None = None
    every: str | None = None
    at: str | None = None
    session: str | None = None
    workflow: str | None = None
    message: str | None = None
    condition: str | None = msgspec.field(name="if", default=None)
    missed: Literal["once", "skip"] | None = None
    overlap: Literal["fold", "skip"] | None = None

    @property
    def named(self) -> Named:
        return Named(name=self.name, id=self.id)


def _given(params: Change, *names: str) -> dict[str, object]:
    return {name: value for name in names if (value := getattr(params, name)) not in (None, ())}


def cron_when(expression: str, zone: str, now: float) -> When:
    from monitord.scheduler.cron import parse_cron

    cron = parse_cron(expression, zone)
    if cron.next_after(now) is None:
        raise Invalid(
            f"The cron expression {expression!r} never fires in {cron.zone.key}.", "Check its days."
        )
    return When(f"{cron.meaning()} ({cron.zone.key})", " ".join(expression.split()), cron.zone.key)


def _when(params: Change, old: When | None, caller: Caller, now: float) -> When:
    given = _given(params, "cron", "every", "at")
    if len(given) > 1 or not (given or old):
        raise Invalid("A schedule needs exactly one of --cron, --every and --at.", "For example: --every 1h")
    cron = params.cron if given or not old else old.cron
    if cron is not None:
        zone = params.timezone if params.timezone is not None else old.timezone if old else "UTC"
        return cron_when(cron, zone, now)
    if params.timezone is not None:
        raise Invalid("--timezone goes with --cron.", "Give --at an offset, as in 2027-03-01T09:30+01:00.")
    if params.at is not None:
        at = caller.instant(params.at, "--at")
        return When(f"Once, at {iso(at)}", at=at)
    if params.every is not None:
        every = parse_duration(params.every, "--every")
        if every < SHORTEST_INTERVAL:
            raise Invalid(f"--every {params.every!r} is shorter than the limit of {span(SHORTEST_INTERVAL)}.")
        if not old or old.every != every:
            return When(f"Every {in_full(every)}", every=every, at=floor(now * 1000) / 1000)
    assert old
    return old


def _aim(core: Core, params: Change, old: Spec | None, caller: Caller, env: dict[str, str]) -> Aim:
    given, options = _given(params, "session", "workflow", *_RUNNERS), _given(params, *_RUNNER_OPTIONS)
    if len(given) > 1 or not (given or old):
        raise Invalid(
            "A schedule needs exactly one of --session, --agent, --exec and --workflow.",
            "--session continues a session; --agent and --exec start a new one for each firing.",
        )
    kept = old.aim.options if old else None
    changes_kept = kept and (options or params.cwd is not None or params.no_sandbox != kept.no_sandbox)
    if given.keys() & _RUNNERS or (changes_kept and not given):
        base = kept or RunnerParams()
        if given:
            base = replace(base, agent=None, exec=None, runner=None)
        if given and kept and kept.agent != params.agent:  # These two mean nothing to another runner.
            base = replace(base, model=None, agent_arg=())
        cwd = caller.directory(old.cwd if old and params.cwd is None else params.cwd, "/")
        wanted = replace(base, **given, **options, cwd=cwd, no_sandbox=params.no_sandbox)
        # The runner is checked with the environment that a firing will have.
        setup = core.sessions.setup(wanted, Caller(core.environments.unattended(env), cwd))
        if setup.runner == "pull":
            raise Invalid("Nothing would start a turn in a new pull session.", "Give --agent or --exec.")
        return Aim(NEW_SESSION, setup=setup, options=wanted)
    if options:
        flag = "--" + min(options).replace("_", "-")
        raise Invalid(f"{flag} goes with --agent or --exec.", "A session or a workflow has its own runner.")
    if params.session is not None:
        session = core.sessions.controlled(params.session, caller, remote=True)
        return Aim(SESSION, core.sessions.check_open(session).id)
    if params.workflow is not None:
        if not (target := core.targets.get("workflow")):
            raise Refused("The workflows module is not enabled.", "Run `monitord modules enable workflows`.")
        return Aim("workflow", target.resolve(params.workflow))
    assert old
    return old.aim


def _kept_of(caller: Caller) -> dict[str, str]:
    return {name: value for name, value in harmless_part(caller.env or {}).items() if value.isprintable()}


def adopted(spec: Spec, operator: Caller) -> Spec:
    return replace(spec, owner=None, owner_since=None, by_job=False, env=_kept_of(operator))


def names_commands(params: Change) -> bool:
    return bool(_given(params, "workflow", "condition", *_RUNNERS))


def specify(core: Core, params: Change, old: Spec | None, caller: Caller, own: Session | None) -> Spec:
    now, env = core.clock.now(), old.env if old else {}
    if not own and (not old or names_commands(params)):
        env = _kept_of(caller)  # A command that the operator names is found on the operator's PATH.
    # An approval to run outside the sandbox is for those commands, in that directory and for that session.
    if old and old.no_sandbox and not (names_commands(params) or _given(params, "cwd", "session")):
        params = replace(params, no_sandbox=True)
    when, aim = _when(params, old.when if old else None, caller, now), _aim(core, params, old, caller, env)
    first = Spec(when, aim, now, *((own.id, own.created_at) if own else ()))
    spec = replace(old or first, when=when, aim=aim, env=env, no_sandbox=params.no_sandbox)
    if not own and core.sessions.is_automatic(caller):
        spec = replace(spec, by_job=True)
    spec = replace(spec, **_given(params, "missed", "overlap"))
    # An update clears these two with an empty value.
    if params.message is not None:
        message = check_text(params.message, "--message", MAX_MESSAGE) if params.message or not old else None
        spec = replace(spec, message=message)
    if params.condition is not None:
        condition = check_command(params.condition, "--if") if params.condition or not old else None
        spec = replace(spec, condition=condition)
    if aim.setup:
        return replace(spec, cwd=aim.setup.cwd)
    if params.cwd is not None or not old:
        default = core.sessions.get(aim.ref).cwd if aim.kind == SESSION else "/"
        return replace(spec, cwd=caller.directory(params.cwd, default))
    return spec
