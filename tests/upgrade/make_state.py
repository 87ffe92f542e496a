"""Makes `state-0.1.0/` and `answers-0.1.0.json` with that release's code: python -m tests.upgrade.make_state

The folder is what a power cut leaves of a busy daemon, with a row in every table. Work that was under way waits for
the file `go`, which only the test makes. The answers are what the release's own CLI printed about the rest.
This needs Linux and `unshare`.
"""

import json
import os
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from tests.harness import Box, until
from tests.upgrade.release import VERSION, Installation

STATE = Path(__file__).parent / f"state-{VERSION}"
ANSWERS = Path(__file__).parent / f"answers-{VERSION}.json"

# A test swaps this for a folder with a name of the same length, which keeps the logs' positions valid.
PLACE = Path("/tmp/monitord-release-XXXXXXXX")
FIFOS = ("bell", "stdout", "stderr")  # Of each job. git cannot hold them.
FAR = "2100-01-01T00:00:00Z"
HELD = f"[ -e {PLACE}/work/go ] || sleep 1000"

# The clock is put back a year, so that the tests find every deadline long past from their first day on.
_A_YEAR_AGO = "import time; time.time = lambda ns=time.time_ns: ns() / 1e9 - 365 * 86400\n"
_IN_A_NAMESPACE = """
boot=$(mktemp); echo 00000000-0000-4000-8000-000000000000 > "$boot"
mount --bind "$boot" /proc/sys/kernel/random/boot_id; rm "$boot"
"$@" --inside; exit
"""


def finished_work(old, box):
    """History, and work that waits for a distant time. Returns the commands that show it."""
    run = old.json
    run("sessions", "new", "--id", "past", "--exec", "! grep -q 'Fail now' && echo Done.")
    run("sessions", "send", "past", "Say héllo", "--key", "greeting")
    run("sessions", "send", "past", "Fail now")
    box.turns("past", 2)
    command = "echo 3 passed; echo FAILED test_sum; echo warning >&2; exit 3"
    monitor = run("sessions", "monitor", "start", "past", "--command", command, "--on-line", "FAILED")
    run("sessions", "monitor", "wait", monitor["id"])
    run("sessions", "wait", "past")
    run("sessions", "goal", "set", "past", "--condition", "It builds", "--check", "echo built")
    run("sessions", "send", "past", "Build it")
    until(lambda: box.events("past", "goal.ended"))
    run("sessions", "wake", "past", "A distant wake", "--run-at", FAR)
    old.call("trace", kind="test/note", payload={"n": 1}, session="past")

    run("sessions", "new", "--id", "closed", "--exec", "cat")
    run("sessions", "close", "closed")

    (box.cwd / "notes.toml").write_text(
        'exec = "cat"\n[[steps]]\nrun = "echo v1"\n[[steps]]\nprompt = "Sum up"\n'
    )
    run("workflow", "publish", "notes.toml")
    workflow_run = run("workflow", "run", "notes", "--key", "first", "--wait")

    run("schedule", "add", "report", "--cron", "30 2 * * *", "--timezone", "Europe/Rome", "--exec", "cat")
    run("schedule", "pause", "report")
    run("schedule", "run", "report", "--key", "once")
    run("schedule", "add", "distant", "--at", FAR, "--workflow", "notes@1", "--if", "true")

    run("vault", "init", "--exec", f"[ ! -e {box.cwd}/hold-dream ] || {HELD}")
    run("vault", "save", "Set up", "Run make.", "--tag", "build")
    run("vault", "save", "Index", "See [[set-up]].")
    dream = run("vault", "dream")
    run("modules", "disable", "workflows", "--pause-schedules")
    run("modules", "enable", "workflows", "--resume-schedules")
    return [
        ["sessions", "show", "past"],
        ["sessions", "show", "closed"],
        ["sessions", "queue", "list", "past"],
        ["sessions", "monitor", "show", monitor["id"]],
        ["sessions", "goal", "verdicts", "past"],
        ["workflow", "show", "notes@1"],
        ["workflow", "runs", workflow_run["id"]],
        ["schedule", "show", "distant"],
        ["schedule", "runs", "report"],
        ["vault", "receipts", dream["id"]],
        ["vault", "read", "Set up"],
        ["modules", "list"],
    ]


def paused_work(old, box):
    """Messages of each origin and a goal, which go on at `sessions resume`."""
    run = old.json
    run("sessions", "new", "--id", "paused", "--exec", "cat >> paused.txt")
    run("sessions", "wake", "paused", "From a wake", "--delay", "1h")  # It holds back the goal's next turn.
    check = "echo Not yet; [ -e go ]"
    run(
        "sessions",
        "goal",
        "set",
        "paused",
        "--condition",
        "go is there",
        "--check",
        check,
        "--expires-at",
        FAR,
    )
    run("sessions", "send", "paused", "Start")
    until(lambda: box.events("paused", "goal.evaluated"))
    run("sessions", "pause", "paused")
    run("sessions", "send", "paused", "From a person")
    run("sessions", "send", "paused", "From a session", "--from", "past")
    command = "echo ERROR one; echo ERROR two; exit 1"
    monitor = run("sessions", "monitor", "start", "paused", "--command", command, "--on-line", "ERROR")
    run("sessions", "monitor", "wait", monitor["id"])
    run("schedule", "add", "poke", "--at", FAR, "--session", "paused", "--message", "From a schedule")
    run("schedule", "run", "poke")

    run("sessions", "new", "--id", "inbox")
    run("sessions", "send", "inbox", "Pull me")
    return [["sessions", "queue", "list", "inbox"], ["sessions", "queue", "list", "paused"]]


def fleet_work(old):
    """What a worker would have told the daemon, so that no database is needed."""
    old.call("fleet.host.name", name="here")
    old.json("sessions", "wake", "there/fixer", "A remote wake", "--run-at", FAR)
    old.call("fleet.submit", message="A submitted job", profile="work")
    letter = {"kind": "letter", "key": "itm_1", "id": f"msg_{'1' * 16}", "session": "inbox", "origin": "user"}
    times = {"runAt": 4e9, "createdAt": 4e9}
    old.call(
        "fleet.mail.receive", host="there", items=[letter | times | {"text": "Mail", "conversation": "c"}]
    )
    job = {"kind": "submission", "key": "job_1", "pool": "default", "profile": "work", "conversation": "c"}
    old.call("fleet.slots.start", job=job | {"text": "A taken job"}, attempt=1)
    old.call("fleet.slots.wait")


def work_under_way(old, box):
    run = old.json

    def started(name):
        return f"echo >> {name}.started; {HELD}"

    run("sessions", "new", "--id", "busy", "--exec", f"echo Working; {started('turn')}; cat >> busy.txt")
    run("sessions", "send", "busy", "A turn under way")

    run("sessions", "new", "--id", "watching", "--exec", "cat >> watching.txt")
    for name, flags in {"lost": ["--on-exit"], "restarted": ["--restart", "--on-line", "again"]}.items():
        command = f"echo {name} 1; echo {name} 2; {started(name)}; echo again; sleep 1000"
        options = ["--command", command, "--description", name, "--persistent", *flags]
        run("sessions", "monitor", "start", "watching", *options)
    until(lambda: len(box.lines("watching")) == 4)

    run("sessions", "new", "--id", "checking", "--exec", "true")
    run(
        "sessions",
        "goal",
        "set",
        "checking",
        "--condition",
        "c",
        "--check",
        started("check"),
        "--expires-at",
        FAR,
    )
    run("sessions", "send", "checking", "Go")

    steps = '[[steps]]\nprompt = "One"\n[[steps]]\nrun = "echo two > workflow.txt"\n'
    (box.cwd / "slow.toml").write_text(f"exec = '{started('step')}'\n{steps}")
    run("workflow", "publish", "slow.toml")
    run("workflow", "run", "slow")

    run("sessions", "new", "--id", "sleeper", "--exec", "cat >> sleeper.txt")
    run("schedule", "add", "hourly", "--every", "1h", "--session", "sleeper", "--message", "An hourly slot")
    run("schedule", "add", "guarded", "--at", FAR, "--exec", "cat > guarded.txt", "--if", started("if"))
    run("schedule", "run", "guarded")

    (box.cwd / "hold-dream").touch()
    run("vault", "save", "Later", "Another note.")
    run("vault", "dream", "--no-wait")
    until(lambda: len(list(box.cwd.glob("*.started"))) == 6)
    until(lambda: len(list(box.state.glob("jobs/*"))) == 7)
    until(lambda: sum(process.name() == "sleep" for process in box.processes()) == 7)
    run("sessions", "wake", "sleeper", "A wake that came due", "--delay", "1h")


def cut_the_power(box, pid):
    os.kill(pid, 9)
    box.close()
    # The last event is in the ledger's outbox. Without it the log is as if the cut had come just before its append.
    log = box.state / "sessions/sleeper/events.jsonl"
    log.write_bytes(b"".join(log.read_bytes().splitlines(keepends=True)[:-1]))
    with closing(sqlite3.connect(box.state / "ledger.sqlite3")) as ledger:
        for (table,) in ledger.execute("SELECT name FROM sqlite_schema WHERE type = 'table'").fetchall():
            assert ledger.execute(f"SELECT 1 FROM {table}").fetchone(), f"{table} is empty"


def keep(state):
    def not_for_git(folder, names):
        paths = (Path(folder, name) for name in names)
        return [path.name for path in paths if path.is_symlink() or not (path.is_file() or path.is_dir())]

    shutil.rmtree(STATE, ignore_errors=True)
    shutil.copytree(state, STATE, ignore=not_for_git)


def main():
    if "--inside" not in sys.argv:
        unshare = ["unshare", "--map-root-user", "--pid", "--mount-proc", "--kill-child"]
        os.execvp(
            "unshare", [*unshare, "sh", "-ec", _IN_A_NAMESPACE, "sh", sys.executable, *sys.orig_argv[1:]]
        )
    PLACE.mkdir()
    try:
        box = Box(PLACE)
        box.env["PATH"] = "/usr/bin:/bin"
        box.configure(
            f'notify = "cat >> {box.cwd}/notified"\n[fleet.profiles.work]\nexec = "cat"\ncwd = "~/"\n'
        )
        old = Installation(PLACE / "venv", box)
        (old.packages / "clock.pth").write_text(_A_YEAR_AGO)
        commands = finished_work(old, box)
        commands += paused_work(old, box)
        fleet_work(old)
        answers = [{"command": command, "answer": old.json(*command)} for command in commands]
        work_under_way(old, box)
        cut_the_power(box, old.json("daemon", "status")["pid"])
        keep(box.state)
        ANSWERS.write_text(json.dumps(answers, indent=1, ensure_ascii=False) + "\n")
    finally:
        shutil.rmtree(PLACE)


if __name__ == "__main__":
    main()
