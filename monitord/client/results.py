"""What the clients return: the same JSON that `--json` prints. Times are RFC 3339 text in UTC."""

from typing import Any, Literal, NotRequired, TypedDict

Json = dict[str, Any]


class Wait(TypedDict):
    kind: str
    id: str | None
    why: str
    at: str | None


class Sandbox(TypedDict):
    writable: list[str]
    network: bool


class Session(TypedDict):
    id: str
    runner: str
    state: Literal["idle", "running", "paused", "closed"]
    waitingOn: list[Wait]
    queued: int
    turn: Json | None
    cwd: str
    createdAt: str
    createdBy: str | None
    closedAt: str | None
    maxTurnsPerHour: int
    turnTimeout: str
    log: str
    warnings: NotRequired[list[str]]


class Message(TypedDict):
    id: str
    sessionId: str
    origin: Literal["user", "send", "wake", "goal", "monitor", "schedule", "workflow"]
    text: str
    runAt: str
    createdAt: str
    state: Literal["queued", "running", "done", "failed", "removed"]
    conversationId: str
    source: str | None
    retryAt: str | None
    error: str | None
    warnings: NotRequired[list[str]]


class Delivery(Message):
    prompt: str
    late: bool
    redelivered: bool
    turnId: str


class Monitor(TypedDict):
    id: str
    sessionId: str
    description: str
    command: str
    state: Literal["running", "exited", "timeout", "stopped", "lost"]
    pid: int | None
    exitCode: int | None
    signal: str | None
    lines: int
    matches: int
    startedAt: str
    deadline: str | None
    endedAt: str | None
    cwd: str
    persistent: bool
    onLine: list[str]
    once: bool
    switchedOff: list[str]
    wakesWhen: list[str]
    deliverTo: str
    restarts: int
    restartAt: str | None
    survivors: list[str]
    noSandbox: bool
    sandbox: NotRequired[Sandbox | None]
    hints: NotRequired[list[str]]
    warnings: NotRequired[list[str]]


class Goal(TypedDict):
    id: str
    sessionId: str
    condition: str
    check: str | None
    evaluator: str | None
    maxTurns: int
    turnsEvaluated: int
    expiresAt: str
    lastVerdict: Literal["met", "unmet", "pending"] | None
    lastReason: str | None
    error: str | None
    createdAt: str
    noSandbox: bool
    sandbox: NotRequired[Sandbox | None]
    next: NotRequired[str]
    nextAt: NotRequired[str | None]
    replaced: NotRequired[str | None]
    warnings: NotRequired[list[str]]


class Notice(TypedDict):
    id: str
    seq: int
    sessionId: str | None
    kind: str
    text: str
    createdAt: str
    conversationId: str | None
    read: bool


class Status(TypedDict):
    pid: int
    socket: str
    version: str
    backend: str
    home: str
    startedAt: str
    embedded: bool
    monitors: int
    turns: int
