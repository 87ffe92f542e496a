"""One round's sessions, and the requests that are made of them while faults come and go.

Every command writes down that it ran, with its job and a variable of its caller, in a folder that no fault touches.
"""

import itertools
import shlex
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from monitord import Client, MonitordError, Unreachable
from tests.harness import PATIENCE
from tests.soak.costs import Costs
from tests.soak.rig import require

FLOOD_BYTES = 70 << 20  # More than the disk holds.
HIT_EVERY = 7


@dataclass
class Request:
    kind: str
    session: str
    tag: str  # In its text, so that it can be found whatever became of the reply.
    facts: dict = field(default_factory=dict)
    fate: str = "unknown"  # Or `acknowledged`, or `refused`.
    reply: dict | None = None
    removal: Request | None = None
    times: tuple[float, float] = (0, 0)  # When it was made, and answered.
    error: str | None = None


class Work:
    def __init__(self, rig, number, chance):
        self.rig, self.chance, self.costs = rig, chance, Costs()
        self.name = f"r{number}"
        self.token = (
            f"token-of-{self.name}"  # It is stored nowhere, so only the keeper can carry it past a kill.
        )
        self.client = Client(
            rig.box.state, env={**rig.box.env, "SOAK_TOKEN": self.token}, cwd="/", start=False
        )
        self.folder = rig.box.cwd / self.name
        self.doomed = self.folder / "doomed"  # The directory that gets deleted.
        self.doomed.mkdir(parents=True)
        self.lingering = ExitStack()
        self.lingering.callback(self.client.close)
        self.requests = []
        self.failure = self._latest = None
        self._tags = (f"{self.name}-{count}" for count in itertools.count())
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

        self.sessions = [f"{self.name}-{role}" for role in ("plain", "doomed", "goal", "goal2")]
        for session in self.sessions:
            journal = self._path(f"{session}.journal")
            turn = (
                f'm=$MONITORD_MESSAGE_ID; echo "start $m $MONITORD_JOB" >> {journal}; {self._begin("turns")}\n'
                f'cat > {self._path("")}/$m; sleep 0.$((RANDOM % 8 ? 0 : 2))$((RANDOM % 6)); echo "$m"\n'
                f'echo "end $m $MONITORD_JOB" >> {journal}'
            )
            cwd = self.doomed if session.endswith("doomed") else self.folder
            self.client.new_session(session, exec=turn, cwd=cwd, max_turns_per_hour=0)
        self.pull = self.client.new_session(f"{self.name}-pull")["id"]
        self.flooded = self.client.new_session(f"{self.name}-flood")["id"]

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, error, *_):
        self._over.set()
        if error:
            return
        self._thread.join(PATIENCE)
        require(not self._thread.is_alive(), "a request was never answered", self._latest)
        if self.failure:
            raise self.failure

    def _path(self, name):
        return shlex.quote(str(self.folder / name))

    def _begin(self, name):
        return f'echo "$MONITORD_JOB $SOAK_TOKEN" >> {self._path(name + ".runs")}'

    def harm(self, job):
        self.rig.note("harm", job)
        self.costs.harmed.add(job)

    def _run(self):
        actions = {self.message: 8, self.remove: 2, self.counter: 3, self.endless: 1, self.stop: 1}
        actions |= {self.goal: 2, self.schedule: 0.5}
        try:
            while not self._over.wait(self.chance.choice([0, 0.02, 0.15])):
                self.chance.choices(list(actions), list(actions.values()))[0](next(self._tags))
        except Exception as error:
            self.failure = error

    def _ask(self, request, method, *args, **options):
        asked_at, self._latest = time.monotonic(), request
        try:
            request.reply, request.fate = method(*args, **options), "acknowledged"
        except MonitordError as error:
            request.fate, request.error = (
                "unknown" if isinstance(error, Unreachable) else "refused",
                error.cause,
            )
        request.times = asked_at, time.monotonic()
        self.requests.append(request)
        return request

    def of_kind(self, *kinds):
        return [request for request in self.requests if request.kind in kinds]

    def _pick(self, kind):
        live = [it for it in self.of_kind(kind)[-5:] if it.reply and not it.removal]
        return self.chance.choice(live) if live else None

    def message(self, tag):
        request = Request("message", self.chance.choice(self.sessions[:2]), tag)
        if delay := self.chance.choice([None, "0s", "200ms", "2s", "5m"]):
            self._ask(request, self.client.wake, request.session, tag, delay=delay)
        else:
            self._ask(request, self.client.send, request.session, tag)

    def remove(self, tag):
        if it := self._pick("message"):
            removal = Request("removal", it.session, tag)
            it.removal = self._ask(removal, self.client.remove_message, it.session, it.reply["id"])

    def _watch(self, request, command, **options):
        command = f"{self._begin(request.tag)}\n{command}"
        cwd = self.chance.choice([self.folder, self.folder, self.doomed])
        return self._ask(
            request,
            self.client.start_monitor,
            request.session,
            command,
            description=request.tag,
            cwd=cwd,
            **options,
        )

    def counter(self, tag):
        """Numbered lines on both streams, in bursts, then an exit code or a signal."""
        lines, status = self.chance.choice([1, 20, 150]), self.chance.choice([0, 3, 137])
        request = Request(
            "counter", self.chance.choice(self.sessions[:3]), tag, {"lines": lines, "status": status}
        )
        command = (
            f"i=0; while [ $((i += 1)) -le {lines} ]; do\n"
            f'  if [ $((i % {HIT_EVERY})) = 0 ]; then echo "$i hit"; else printf "$i"; echo " é"; fi; echo $i >&2\n'
            f"  [ $((i % 15)) = 0 ] && sleep 0.{self.chance.randint(0, 2)}5\n"
            f"done; {'kill -9 $$' if status == 137 else f'exit {status}'}"
        )
        persistent = self.chance.random() < 0.5
        self._watch(request, command, on_line="hit$", on_silence="30m", cooldown="1s", persistent=persistent)

    def endless(self, tag):
        """Children that try to get away. A stop, the timeout or the session's close has to end them."""
        command = "(setsid sleep 3000 &); (trap '' TERM; sleep 3000) & sleep 3000 | cat"
        self._watch(Request("endless", self.sessions[0], tag), command, kill_after="100ms")

    def stop(self, tag):
        if it := self._pick("endless"):
            it.removal = self._ask(Request("stop", it.session, tag), self.client.stop_monitor, it.reply["id"])

    def flood(self, chance):
        """Returns whether one has started. A round has one at most."""
        if any(it.fate != "refused" for it in self.of_kind("flood")):
            return False
        width = chance.choice([500, 5000])
        request = Request("flood", self.flooded, f"{self.name}-flood", {"lines": FLOOD_BYTES // width})
        command = f"seq -f '%.0f {'x' * width}' {request.facts['lines']}"
        return self._watch(request, command, persistent=True, no_line_buffer=True).reply

    def goal(self, tag):
        """Its check answers from a list, by how often it has run, and prints that number."""
        session = self.chance.choice(self.sessions[2:])
        try:
            if self.client.show_goal(session) and self.chance.random() < 0.85:
                return
        except MonitordError:
            return
        answers = " ".join(self.chance.choices(["1", "1", "1", "8"], k=self.chance.randint(1, 6)))
        runs = self._path(f"{tag}.runs")
        check = (
            f"{self._begin(tag)}; n=$(wc -l < {runs}); echo $n; sleep 0.05; set -- {answers}; exit ${{!n:-0}}"
        )
        request = Request("goal", session, tag, {"answers": answers.split()})
        self._ask(request, self.client.set_goal, session, tag, check=check, max_turns=4, cwd=self.folder)
        self._ask(Request("message", session, f"{tag}m"), self.client.send, session, f"{tag}m")

    def schedule(self, tag):
        if len(self.of_kind("schedule")) < 3:
            request = Request("schedule", self.chance.choice(self.sessions[:2]), tag)
            options = {
                "overlap": self.chance.choice(["fold", "skip"]),
                "missed": self.chance.choice(["once", "skip"]),
            }
            if self.chance.random() < 0.3:
                options |= {
                    "if": f"echo $MONITORD_JOB >> {self._path('conditions')}; [ $((RANDOM % 3)) != 0 ]",
                    "cwd": self.folder,
                }
            self._ask(
                request,
                self.client.call,
                "schedule.add",
                name=tag,
                every="1m",
                session=request.session,
                **options,
            )
