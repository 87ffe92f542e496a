"""Callers that give up, cannot print or are killed, and daemons that stop or die while they answer."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import anyio
import psutil
import pytest

import monitord
from monitord.client import connection
from monitord.paths import Paths
from tests.core.test_daemon import connect, exchange, request
from tests.harness import alive, until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full, or SIOCOUTQ")

# The command, with less patience than the 40 s that it has for a daemon that does not answer.
IMPATIENT = (
    "import sys; from monitord.client import connection; connection._SILENCE = 0.5;"
    "from monitord.cli import main; sys.exit(main())"
)
LONG = "x" * 200_000  # More than a pipe holds.


def impatient(env, *args):
    return subprocess.Popen(
        [sys.executable, "-c", IMPATIENT, *args], env=env, stderr=subprocess.PIPE, text=True
    )


@contextmanager
def stopped_daemon(box):
    daemon = psutil.Process(box.client.status()["pid"])
    daemon.suspend()
    until(lambda: daemon.status() == psutil.STATUS_STOPPED)
    try:
        yield
    finally:
        daemon.resume()
    exchange(box, request("daemon.status"))  # A new connection is served after those that waited.


@contextmanager
def replies_lost(box, method, then):
    """Yields an environment whose calls pass through here. In place of the first reply to `method`, `then` runs."""
    (front := box.root / "front").mkdir()
    real = box.client.status()["socket"]
    lost = threading.Event()

    def relay(client):
        with client, socket.socket(socket.AF_UNIX) as daemon, suppress(OSError):
            while daemon.connect_ex(real):
                box.client.status()
            with client.makefile("rb") as requests, daemon.makefile("rb") as replies:
                for line in requests:
                    daemon.sendall(line)
                    reply = replies.readline()
                    if json.loads(line)["method"] == method and not lost.is_set():
                        lost.set()
                        return then()
                    client.sendall(reply)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=relay, args=[listener.accept()[0]], daemon=True).start()

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(Paths(front).socket())
        listener.listen()
        threading.Thread(target=accept, daemon=True).start()
        yield {**box.env, "MONITORD_HOME": str(front)}
        listener.shutdown(socket.SHUT_RDWR)
    assert lost.is_set()


@linux_only
def test_what_a_stopped_daemon_was_asked_is_not_done_when_it_goes_on(one_box):
    box = one_box
    box.client.new_session("s")
    commands = [
        "sessions send s hello",
        "sessions wake s hello --delay 1h",
        "sessions new --id t",
        "sessions monitor start s --command true",
        "sessions close s",
        "trace hello --session s",
    ]
    with stopped_daemon(box):
        for caller in [impatient(box.env, *command.split()) for command in commands]:
            said = caller.communicate()[1]
            assert (caller.returncode, "nothing was done" in said) == (3, True), said
    assert [(it["id"], it["state"]) for it in box.client.list_sessions()] == [("s", "idle")]
    assert [event["type"] for event in box.events("s")] == ["session.created"]


@linux_only
def test_nor_is_what_a_client_gave_up_on_or_cancelled(box, monkeypatch):
    async def cancelled():
        async with monitord.AsyncClient(box.state, env={**box.env, "MONITORD_SESSION_ID": "s"}) as client:
            with anyio.move_on_after(0.3):
                await client.call("tools.call", name="send_message", arguments={"message": "hello"})
            with pytest.raises(monitord.Unreachable, match="nothing was done"):
                await client.send("s", "hello")

    box.client.new_session("s")
    with stopped_daemon(box), monkeypatch.context() as patch:
        patch.setattr(connection, "_SILENCE", 0.4)
        anyio.run(cancelled, backend=box.backend)
        box.client.close()
        with pytest.raises(monitord.Unreachable, match="nothing was done"):
            box.client.send("s", "x" * 1_000_000)
    assert [event["type"] for event in box.events("s")] == ["session.created"]


def test_a_client_that_waits_for_no_reply_is_still_served(one_box):
    box = one_box
    box.client.new_session("s")
    with connect(box) as sock, stopped_daemon(box):
        sock.sendall(request("sessions.send", session="s", message="with an id"))
        sock.sendall(
            b'{"jsonrpc":"2.0","method":"sessions.send","params":{"session":"s","message":"without"}}\n'
        )
        sock.close()
    until(lambda: [it["text"] for it in box.client.list_queue("s")] == ["with an id", "without"])


def test_an_unknown_outcome_comes_with_the_key_that_makes_a_repeat_safe(one_box):
    box = one_box
    box.client.new_session("s")
    daemon = psutil.Process(box.client.status()["pid"])
    done = threading.Event()
    with replies_lost(box, "sessions.send", lambda: (daemon.suspend(), done.wait())) as env:
        caller = impatient(env, "sessions", "send", "s", "hello")
        said = caller.communicate()[1]
        done.set()
        daemon.resume()
        assert (caller.returncode, "outcome is unknown" in said) == (3, True), said
        box.cli("sessions", "send", "s", "hello", "--key", re.search(r"--key (\S+)", said)[1])
        assert len(box.client.list_queue("s")) == 1


def test_a_tools_wake_whose_reply_is_lost_is_queued_once(one_box):
    box = one_box
    box.client.new_session("s", exec="true")
    with (
        replies_lost(box, "tools.call", lambda: None) as env,
        monitord.Client(env["MONITORD_HOME"], env={**env, "MONITORD_SESSION_ID": "s"}) as client,
    ):
        wake = client.call("tools.call", name="schedule_event", arguments={"message": "x", "in_seconds": 999})
        assert [it["id"] for it in client.list_queue("s")] == [wake["id"]]


def shell(box, script):
    return subprocess.run(["sh", "-c", script], env=box.env, capture_output=True, text=True).returncode


@linux_only
def test_next_takes_nothing_that_it_could_not_print(box):
    box.client.new_session("s")
    sent = [box.client.send("s", text)["id"] for text in ("first", "second")]
    assert shell(box, "monitord sessions next s >/dev/full") == 1
    assert shell(box, "monitord sessions next s --json >/dev/full") == 1
    assert shell(box, "monitord sessions next s >&-") == 2
    unread, written = os.pipe()
    os.close(unread)
    box.cli("sessions", "next", "s", stdout=written, status=141, stderr=subprocess.PIPE)
    os.close(written)
    assert [it["id"] for it in box.client.list_queue("s")] == sent
    assert box.client.notices() == []
    first = box.json("sessions", "next", "s")
    assert (first["id"], first["state"], "second time" in first["prompt"]) == (sent[0], "done", False)
    assert [it["id"] for it in box.client.list_queue("s")] == sent[1:]


@pytest.mark.parametrize("how", ["closed", "killed", "killed with the daemon"])
def test_a_message_that_was_printed_in_part_comes_again_and_says_so(one_box, how):
    box = one_box
    box.client.new_session("s")
    sent = box.client.send("s", LONG)
    with box.popen("sessions", "next", "s") as taker:
        taker.stdout.readline()
        if "daemon" in how:
            box.kill_daemon()
        taker.stdout.close() if how == "closed" else taker.kill()
    again = box.client.next_message("s", timeout="20s")
    assert (again["id"], again["redelivered"], "second time" in again["prompt"]) == (sent["id"], True, True)


def test_a_message_that_is_being_printed_goes_to_nobody_else_even_after_a_crash(box):
    box.client.new_session("s")
    box.client.send("s", LONG)
    second = box.client.send("s", "second")
    with box.popen("sessions", "next", "s") as taker:
        taker.stdout.readline()
        box.kill_daemon()
        with pytest.raises(monitord.TimedOut):
            box.client.next_message("s", timeout="600ms")
        assert LONG in taker.stdout.read()
    assert taker.returncode == 0
    assert box.client.next_message("s", timeout="20s")["id"] == second["id"]
    assert box.client.list_queue("s") == []


@pytest.mark.parametrize(
    ("taker", "method"),
    [
        ("cli", "sessions.next"),
        ("python", "sessions.next"),
        ("cli", "sessions.confirm"),
        ("python", "sessions.confirm"),
    ],
)
def test_a_daemon_that_dies_as_it_replies_loses_and_repeats_no_message(one_box, taker, method):
    box = one_box
    box.client.new_session("s")
    sent = box.client.send("s", "hello")
    with replies_lost(box, method, box.kill_daemon) as env:
        if taker == "cli":
            taken = box.json("sessions", "next", "s", "--timeout", "20s", env=env)
        else:
            with monitord.Client(env["MONITORD_HOME"], env=env) as client:
                taken = client.next_message("s", timeout="20s")
    assert (taken["id"], "second time" in taken["prompt"]) == (sent["id"], False)
    assert (box.client.list_queue("s"), box.client.show_session("s")["state"]) == ([], "idle")


def test_a_plain_client_that_cannot_be_sent_the_reply_takes_nothing(one_box):
    box = one_box
    box.client.new_session("s")
    sent = box.client.send("s", "x" * 1_000_000)
    with connect(box) as sock:
        sock.sendall(request("sessions.next", session="s"))
        sock.recv(1)
    (reply,) = exchange(box, request("sessions.next", session="s", timeout="10s"))
    assert (reply["result"]["id"], reply["result"]["redelivered"]) == (sent["id"], False)
    assert box.client.show_session("s")["state"] == "idle"


@pytest.mark.anyio
async def test_a_cancelled_next_message_loses_nothing(state):
    async with monitord.open_host(state) as host:
        client, taken = host.client, []
        await client.new_session("s")
        for steps in range(24):  # Each is cancelled one step of the loop later than the last.
            await client.send("s", str(steps))

            async def take():
                taken.append(await client.next_message("s"))

            async with anyio.create_task_group() as tasks:
                tasks.start_soon(take)
                for _ in range(steps):
                    await anyio.sleep(0)
                tasks.cancel_scope.cancel()
            if len(taken) == steps:
                taken.append(await client.next_message("s", timeout="10s"))
    assert [(it["text"], "second time" in it["prompt"]) for it in taken] == [
        (str(n), False) for n in range(24)
    ]


def test_many_takers_get_each_message_once(box):
    box.client.new_session("s")
    with ThreadPoolExecutor(4) as pool:
        taken = [pool.submit(box.client.next_message, "s", timeout="60s") for _ in range(40)]
        sent = [box.client.send("s", str(number))["id"] for number in range(40)]
    assert sorted(it.result()["id"] for it in taken) == sorted(sent)


@linux_only
@pytest.mark.parametrize("option", ["", "--follow"])
def test_a_notice_is_read_only_once_it_has_been_printed(one_box, option):
    box = one_box
    box.client.new_session("s")
    box.watch("s", "sleep 9", timeout="1ms")
    assert shell(box, f"monitord notices {option} >/dev/full") == 1
    assert box.client.call("notices.unread") == 1
    box.cli("notices")
    assert box.client.call("notices.unread") == 0


@pytest.mark.parametrize("daemon", ["runs", "was restarted", "is down"])
def test_killing_run_ends_its_command_and_its_turns(box, daemon):
    turn = "echo $$; monitord sessions wake self again --delay 0s >/dev/null; echo queued; sleep 300"
    with box.popen(
        "run", "--on-line", "[0-9]", "--exec", turn, "--", "sh", "-c", "echo $$; sleep 300"
    ) as run:
        pids = [int(run.stdout.readline()), int(run.stdout.readline())]
        assert run.stdout.readline() == "queued\n"
        (session,) = box.client.list_sessions()
        if daemon == "was restarted":
            box.cli("daemon", "restart")
            assert box.client.show_session(session["id"])["state"] == "running"
        elif daemon == "is down":
            run.send_signal(signal.SIGSTOP)  # Or it would start another.
            box.cli("daemon", "stop")
            os.killpg(
                os.getpgid(pids[1]), signal.SIGKILL
            )  # So the next turn is due as soon as a daemon starts.
        run.kill()
    until(lambda: box.client.show_session(session["id"])["closedAt"], timeout=20)
    assert not any(map(alive, pids))
    assert len(box.events(session["id"], "turn.started")) == 1


@pytest.mark.parametrize("number", [2**64, -(2**63) - 1, 10**40])
def test_an_integer_over_64_bits_is_refused(one_box, number):
    box = one_box
    assert "64 bits" in box.cli("trace", "k", "--payload", f'{{"a": [{number}]}}', status=2).stderr
    with pytest.raises(monitord.Invalid, match="64 bits"):
        box.client.trace("k", number)
    (reply,) = exchange(box, request("trace", kind="k", payload=number))
    assert (reply["id"], reply["error"]["code"]) == (1, -32602)
    kept = [2**64 - 1, -(2**63), str(number), 1e40]
    assert box.client.trace("k", kept)["payload"] == kept
    assert [repr(it["payload"]) for it in box.events(None, "trace") if it["kind"] == "k"] == [repr(kept)]
