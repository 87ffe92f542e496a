"""The options of `monitor start`, and their rules."""

from collections.abc import Iterable

from monitord import patterns
from monitord.awake import AwakeClock
from monitord.clock import HOUR, MINUTE, parse_duration
from monitord.errors import Invalid
from monitord.masking import mask
from monitord.monitors import matcher
from monitord.monitors.model import Spec
from monitord.sessions.operations import ForSession, check_command, check_text
from monitord.text import one_line

DEFAULT_TIMEOUT, LONGEST_TIMEOUT = 5 * MINUTE, HOUR
MAX_PATTERNS = 64


class Start(ForSession, frozen=True):
    command: str
    description: str | None = None
    timeout_ms: int | None = None
    timeout: str | None = None
    persistent: bool = False
    restart: bool = False
    cwd: str | None = None
    on_line: list[str] | str = []  # noqa: RUF012
    match_stderr: bool = False
    once: bool = False
    on_exit: bool | None = None
    no_on_exit: bool = False
    on_silence: str | None = None
    message: str | None = None
    cooldown: str | None = None
    kill_after: str = "2s"
    no_line_buffer: bool = False
    deliver_to: str | None = None
    no_sandbox: bool = False


def _timeout(params: Start) -> float | None:
    if (params.timeout_ms is not None) + (params.timeout is not None) + params.persistent > 1:
        raise Invalid("Give only one of --timeout-ms, --timeout and --persistent.")
    if params.persistent:
        return None
    if params.restart:
        raise Invalid("--restart is for persistent monitors.", "Add --persistent.")
    seconds: float = DEFAULT_TIMEOUT
    if params.timeout is not None:
        seconds = parse_duration(params.timeout, "--timeout")
    elif params.timeout_ms is not None:
        seconds = params.timeout_ms / 1000
    if not 0 < seconds <= LONGEST_TIMEOUT:
        raise Invalid(
            "A monitor's timeout must be more than zero, and at most 1 hour (3600000 ms).",
            "For no timeout, give --persistent: it lasts as long as the session.",
        )
    return seconds


def to_spec(
    params: Start,
    cwd: str,
    now: float,
    awake: AwakeClock,
    conversation_id: str | None,
    secrets: Iterable[str],
) -> Spec:
    on_line = tuple(dict.fromkeys([params.on_line] if isinstance(params.on_line, str) else params.on_line))
    if len(on_line) > MAX_PATTERNS:
        raise Invalid(f"A monitor has at most {MAX_PATTERNS} --on-line patterns.", "Join some with |.")
    for source in on_line:
        matcher.pattern(source)
    if (params.once or params.match_stderr) and not on_line:
        raise Invalid(
            f"{'--once' if params.once else '--match-stderr'} needs a pattern.", "Add --on-line REGEX."
        )
    if params.on_exit and params.no_on_exit:
        raise Invalid("Give only one of --on-exit and --no-on-exit.")
    silence = None if params.on_silence is None else parse_duration(params.on_silence, "--on-silence")
    if silence == 0:
        raise Invalid("--on-silence must be more than zero.")
    if (kill_after := parse_duration(params.kill_after, "--kill-after")) > HOUR:
        raise Invalid("--kill-after is at most 1 hour.")
    command, timeout = check_command(params.command, "--command"), _timeout(params)
    description = params.description and check_text(params.description, "--description", 4096)
    return Spec(
        command=command,
        # Notices quote it, and may do so after a reboot, when the caller's secrets are no longer known.
        description=mask(description, secrets)
        if description
        else one_line(mask(command[:4096], secrets), 100),
        cwd=cwd,
        started_at=now,
        deadline=None if timeout is None else awake.now() + timeout,
        restart=params.restart,
        on_line=on_line,
        match_stderr=params.match_stderr,
        once=params.once,
        on_exit=not params.no_on_exit and (bool(on_line) if params.on_exit is None else params.on_exit),
        on_silence=silence,
        message=check_text(params.message, "--message", 65536) if params.message else None,
        cooldown=None if params.cooldown is None else parse_duration(params.cooldown, "--cooldown"),
        kill_after=kill_after,
        line_buffer=not params.no_line_buffer,
        conversation_id=conversation_id,
        no_sandbox=params.no_sandbox,
    )


def doubts(spec: Spec) -> list[str]:
    found = [doubt for source in spec.on_line for doubt in patterns.doubts(source, "--on-line")]
    if spec.message and not spec.triggers:
        found.append("--message will never be sent. Add --on-line, --on-exit or --on-silence.")
    return found
