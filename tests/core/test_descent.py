"""Whatever descends from a job is automatic, whatever it does to its variables."""

import json
import shlex
import signal
import sys

import psutil
import pytest

from monitord.process.platform import LINUX
from tests.harness import BIN, Box, alive, until

RAW_CLIENT = """
import json, socket, sys
with socket.socket(socket.AF_UNIX) as daemon:
    daemon.connect(sys.argv[1])
    params = {"session": "inbox", "message": sys.argv[2]}
    daemon.sendall(json.dumps({"id": 1, "method": "sessions.send", "params": params}).encode() + b"\\n")
    if sys.argv[2] != "no reply":
        daemon.recv(9999)
"""
# Runs a command as an orphan in a process session of its own, and returns once that has ended.
DETACH = """
import os, sys
ended, held = os.pipe()
if os.fork():
    os.close(held)
    sys.exit(len(os.read(ended, 1)))
os.setsid()
parent = os.getpid()
if os.fork():
    os._exit(0)
while os.getppid() == parent:
    pass
os.set_inheritable(held, True)
os.execvp(sys.argv[1], sys.argv[1:])
"""


def python(program, *args):
    return shlex.join([sys.executable, "-IS", "-c", program, *args])


def disguises(box, portable=False):
    """Shell commands by name, each of which sends its name to the session `inbox`."""
    bare = f"env -i MONITORD_HOME={box.state}"
    send = f"{BIN}/monitord sessions send inbox"
    commands = {
        "plain": f"{send} plain",
        "bare": f"{bare} {send} bare",
        "forged": f"MONITORD_SESSION_ID=inbox MONITORD_JOB=job_turn_0 {send} forged",
        "raw": f"env -i {python(RAW_CLIENT, box.client.status()['socket'], 'raw')}",
        "detached": f"{python(DETACH)} env -u MONITORD_SESSION_ID sh -c '{send} detached; :'",
    }
    if portable:  # With no subreaper, an orphan needs either its process session or its variables.
        commands["detached"] = f"{python(DETACH)} sh -c '{bare} {send} detached; :'"
    elif sys.platform == "linux":
        commands["both"] = f"{python(DETACH)} {bare} {send} both"
    return commands


def notify_with(box, script):
    """A daemon's PATH has nothing in the project that it was started from, such as these tests' monitord."""
    box.configure(f"notify = {json.dumps(f'PATH={BIN}:$PATH; {script}')}")


def senders(box, count):
    queue = until(lambda: len(found := box.client.list_queue("inbox")) >= count and found)
    return {it["text"]: (it["origin"], it["source"]) for it in queue}


def run_as(box, job, script):
    """Have monitord run `script`, and return the session that it runs for."""
    client = box.client
    client.new_session("s", exec=script if job == "turn" else "exit 1")
    if job == "notify":
        notify_with(box, script)
    if job in ("turn", "notify"):
        client.send("s", "go")
    elif job == "monitor":
        client.start_monitor("s", script)
    elif job == "check":
        client.set_goal("s", "it holds", check=script)
    elif job == "if":
        box.cli("modules", "enable", "scheduler")
        client.add_schedule("gated", every="1h", session="s", message="go", if_=f"{script}; exit 1")
        client.run_schedule("gated")
    elif job == "step":
        box.cli("modules", "enable", "workflows")
        (box.cwd / "flow.toml").write_text(f'name = "flow"\n[[steps]]\nrun = {json.dumps(script)}\n')
        client.publish_workflow(box.cwd / "flow.toml")
        client.run_workflow("flow", session="s")
    return None if job in ("notify", "if") else "s"


@pytest.mark.parametrize("job", ["turn", "monitor", "check", "notify", "if", "step", "portable monitor"])
def test_what_descends_from_a_job_is_automatic_in_any_disguise(one_box, job):
    box, portable = one_box, "portable" in job or "MONITORD_PORTABLE" in one_box.env
    if portable:
        box.env["MONITORD_PORTABLE"] = "1"
    box.client.new_session("inbox")
    commands = disguises(box, portable or sys.platform != "linux")
    session = run_as(box, job.split()[-1], "; ".join(commands.values()))
    assert senders(box, len(commands)) == dict.fromkeys(commands, ("send", session))


def test_the_same_commands_are_the_operators_outside_a_job_of_this_state_folder(one_box, tmp_path):
    (tmp_path / "other").mkdir()
    box, other = one_box, Box(tmp_path / "other")
    box.client.new_session("inbox")
    commands = disguises(box)
    del commands["forged"]
    try:
        other.client.new_session("outer")
        other.watch("outer", f"export MONITORD_HOME={box.state}; {'; '.join(commands.values())}")
    finally:
        other.close()
    expected = dict.fromkeys(commands, ("user", None))
    if (
        not LINUX
    ):  # With no subreaper, only its variables tell of an orphan, and they name a job and this folder.
        expected["detached"] = ("send", None)
    assert senders(box, len(commands)) == expected


def test_a_failing_triage_that_notify_feeds_is_braked(one_box):
    box = one_box
    notify_with(box, "monitord sessions send triage -")
    box.client.new_session("triage", exec="exit 1", max_turns_per_hour=2)
    box.client.send("triage", "go")
    until(lambda: box.events("triage", "turn.started")[3:] or braked(box, "triage"))
    assert [event["origin"] for event in box.events("triage", "turn.started")] == ["user", "send", "send"]
    assert "automatic message, not a person's approval" in box.events("triage", "turn.started")[-1]["prompt"]


def braked(box, session):
    shown = box.client.show_session(session)
    return shown["state"] == "idle" and any(wait["kind"] == "brake" for wait in shown["waitingOn"])


def test_a_jobs_client_that_exits_before_it_is_heard_is_automatic(one_box):
    box = one_box
    box.client.new_session("inbox")
    status = box.client.status()
    send = python(RAW_CLIENT, status["socket"], "no reply")
    box.client.start_monitor("inbox", f"until [ -e go ]; do sleep 0.02; done; {send}; touch sent")
    daemon = psutil.Process(status["pid"])
    daemon.send_signal(signal.SIGSTOP)
    (box.cwd / "go").touch()
    until((box.cwd / "sent").exists)
    daemon.send_signal(signal.SIGCONT)
    assert senders(box, 1) == {"no reply": ("send", None)}


def test_only_a_turn_refreshes_its_sessions_environment(one_box):
    box = one_box
    refresh = "env -u MONITORD_JOB -u MONITORD_SESSION_ID X={} monitord sessions show self >/dev/null"
    box.cli(
        "sessions", "new", "--id", "s", "--exec", f"echo $X; {refresh.format('turn')}", env={"X": "first"}
    )
    monitor = box.watch("s", refresh.format("monitor"))
    assert (monitor["exitCode"], alive(monitor["pid"])) == (0, False)
    box.client.send("s", "1")
    box.client.send("s", "2")
    assert [event["reply"] for event in box.turns("s", 2)] == ["first", "turn"]
