"""Starting, replacing and stopping the daemon; its socket; and whose environment a command gets."""

import errno
import fcntl
import json
import os
import resource
import shutil
import signal
import socket
import sqlite3
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import monitord
from monitord.client import connection
from monitord.version import VERSION
from tests.harness import ROOT, Box, alive, until


def connect(box):
    sock = socket.socket(socket.AF_UNIX)
    sock.settimeout(60)
    sock.connect(box.client.status()["socket"])
    return sock


def exchange(box, data):
    with connect(box) as sock:
        sock.sendall(data)
        sock.shutdown(socket.SHUT_WR)
        with sock.makefile("rb") as replies:
            return [json.loads(line) for line in replies]


def request(method, request_id=1, **params):
    return (
        json.dumps({"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}).encode() + b"\n"
    )


def test_status_and_stop_never_start_a_daemon(box):
    assert "monitord daemon start" in box.cli("daemon", "status", status=3).stderr
    box.cli("daemon", "stop")
    box.cli("daemon", "stop", "--kill")
    assert not box.processes()
    status = box.json("daemon", "start")
    assert (status["version"], status["backend"]) == (VERSION, box.backend)
    assert box.json("daemon", "status")["pid"] == status["pid"]
    assert "already runs" in box.cli("daemon", "run", status=1).stderr


def test_ten_first_commands_at_once_start_one_daemon(box):
    callers = [box.popen("sessions", "new") for _ in range(10)]
    ids = {caller.communicate()[0].strip() for caller in callers}
    assert {session["id"] for session in box.client.list_sessions()} == ids
    assert len(ids) == 10
    assert len(box.processes()) == 1


def test_stop_leaves_commands_running_and_kill_ends_them(box):
    box.client.new_session("s", exec="echo up; sleep 300")
    monitor = box.client.start_monitor("s", "sleep 300", on_exit=True)
    box.client.send("s", "x")
    until(lambda: box.events("s", "turn.output"))
    assert "1 monitor and 1 turn left running" in box.cli("daemon", "stop").stdout
    box.cli("daemon", "status", status=3)
    assert alive(monitor["pid"])
    box.cli("daemon", "stop", "--kill")
    until(lambda: not box.processes())
    assert box.client.show_monitor(monitor["id"])["state"] == "stopped"
    assert sorted(notice["kind"] for notice in box.client.notices()) == ["monitor.killed", "turn.failed"]


def test_a_command_gets_its_callers_environment(box):
    box.cli("daemon", "start", env={"X": "a", "ONLY_FIRST": "1"})
    box.client.new_session("s")
    command = 'echo "$X,$ONLY_FIRST,$MONITORD_SESSION_ID,$MONITORD_HOME,$MONITORD_MESSAGE_ID"'
    monitor = box.json(
        "sessions", "monitor", "start", "s", "--command", command, env={"X": "b", "MONITORD_MESSAGE_ID": "m"}
    )
    box.client.wait_monitor(monitor["id"])
    assert box.lines("s") == [f"b,,s,{box.state},"]
    assert "X" not in psutil.Process(box.client.status()["pid"]).environ()


def test_a_token_survives_a_restart_in_memory_only(box):
    def reply():
        box.client.send("s", "x")
        box.client.wait_session("s")
        return box.events("s", "turn.ended")[-1]["reply"]

    box.cli(
        "sessions",
        "new",
        "--id",
        "s",
        "--exec",
        'echo "${#TOKEN},$EXTRA,$LANG"',
        env={"TOKEN": "secret-one", "LANG": "C"},
    )
    old = box.client.status()["pid"]
    assert box.json("daemon", "restart")["pid"] != old
    assert reply() == "10,,C"
    box.reboot()
    (box.state / "env").write_bytes(b'\xef\xbb\xbf# mine\r\nexport EXTRA="a b"\r\nTOKEN=\r\n')
    assert reply() == "0,a b,C"
    box.cli("sessions", "show", "self", env={"TOKEN": "secret-second", "MONITORD_SESSION_ID": "s"})
    assert reply() == "13,,C.UTF-8"
    assert not [path for path in box.state.rglob("*") if path.is_file() and b"secret-" in path.read_bytes()]


def test_an_older_daemon_is_replaced_with_no_monitor_interrupted(box):
    shutil.copytree(ROOT / "monitord", box.root / "old/monitord")
    (box.root / "old/monitord/version.py").write_text('VERSION = "0.0.1"')
    old = {"PYTHONPATH": str(box.root / "old")}
    box.cli("sessions", "new", "--id", "s", "--exec", "echo $TOKEN", env={**old, "TOKEN": "kept"})
    command = "echo 1; until [ -e go ]; do sleep 0.02; done; echo 2"
    monitor = box.json("sessions", "monitor", "start", "s", "--command", command, "--on-exit", env=old)
    waiter = box.popen("sessions", "monitor", "wait", monitor["id"], "--json", env=old)
    assert box.json("daemon", "status")["version"] == "0.0.1"
    assert box.json("sessions", "monitor", "list", "s")[0]["pid"] == monitor["pid"]
    assert box.json("daemon", "status", env=old)["version"] == VERSION
    (box.cwd / "go").touch()
    assert json.loads(waiter.communicate()[0])["exitCode"] == 0
    assert (box.lines("s"), box.turns("s", 1)[0]["reply"]) == (["1", "2"], "kept")


def test_a_daemon_on_standby_takes_over_after_a_crash(box):
    box.client.status()
    with box.popen("daemon", "run", "--standby") as standby:
        assert box.json("daemon", "restart")["pid"] != standby.pid
        os.kill(box.client.status()["pid"], 9)
        until(lambda: f'"pid": {standby.pid}' in box.cli("daemon", "status", "--json", status=None).stdout)
        standby.terminate()
        assert standby.wait() == 0


def test_a_stop_right_after_a_restart_holds_while_a_daemon_stands_by(box):
    with box.popen("daemon", "run", "--standby") as standby:
        until(lambda: box.cli("daemon", "status", status=None).returncode == 0)
        box.cli("daemon", "restart")
        box.cli("daemon", "stop")
        time.sleep(2.5)  # It looks once a second.
        box.cli("daemon", "status", status=3)
        assert (
            standby.poll() is None
        )  # One that a service manager started anew would take the stop for an old one.
        standby.terminate()


def test_a_daemon_on_standby_through_an_upgrade_leaves_the_takeover_to_a_fresh_one(one_box):
    box, installed = one_box, one_box.root / "installed"
    shutil.copytree(ROOT / "monitord", installed / "monitord")
    with box.popen("daemon", "run", "--standby", env={"PYTHONPATH": str(installed)}) as standby:
        until(lambda: box.cli("daemon", "status", status=None).returncode == 0)
        (installed / "monitord/version.py").write_text('VERSION = "99.0.0"')
        os.kill(box.json("daemon", "restart")["pid"], 9)
        assert standby.wait() == os.EX_TEMPFAIL


def test_a_long_state_path_with_spaces_and_accents(tmp_path):
    box = Box(tmp_path, state=tmp_path / ("café $HOME 'x' " * 10) / "state")
    try:
        assert box.cli("run", "--on-line", "hi", "--exec", "wc -l", "--", "echo", "hi").stdout.startswith(
            "hi\n"
        )
        assert exchange(box, request("sessions.list"))[0]["result"][0]["state"] == "closed"
        box.cli("daemon", "stop")
    finally:
        box.close()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_command_gets_its_callers_umask_and_a_turn_keeps_it_after_a_crash(box):
    box.cli("daemon", "start", umask=0)
    assert (
        box.cli("run", "--", "sh", "-c", "umask; env | grep -c UMASK || :", umask=0o077).stdout == "0077\n0\n"
    )
    box.cli("sessions", "new", "--id", "s", "--exec", "umask", umask=0o027)
    box.kill_daemon()
    box.client.send("s", "x")
    assert until(lambda: box.events("s", "turn.ended"))[0]["reply"].strip() == "0027"


def test_state_is_private_and_commands_keep_their_umask(box):
    box.client.new_session("s", exec="true")
    box.client.send("s", "x")
    box.client.start_monitor("s", "umask; sleep 300")
    until(lambda: box.lines("s") and (box.state / "queues/s.json").exists() and box.events("s", "turn.ended"))
    for path in (box.state, *box.state.rglob("*")):
        if not path.is_symlink() and path.exists():
            assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path
    assert box.lines("s") == [subprocess.check_output(["sh", "-c", "umask"], text=True).strip()]
    assert not psutil.Process(box.client.status()["pid"]).net_connections("inet")


def test_the_daemon_raises_its_file_limit_and_children_get_their_callers(box):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    box.cli(
        "sessions",
        "new",
        "--id",
        "s",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard)),
    )
    for _ in range(30):
        box.client.start_monitor("s", "ulimit -Sn; sleep 300")
    until(lambda: box.lines("s") == [str(resource.getrlimit(resource.RLIMIT_NOFILE)[0])] * 30)


def test_a_sandbox_that_denies_the_socket(one_box, monkeypatch):
    class Denied(socket.socket):
        def connect(self, _):
            raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(connection, "socket", SimpleNamespace(socket=Denied, AF_UNIX=socket.AF_UNIX))
    with pytest.raises(monitord.Unreachable, match=r"(?s)access denied.*monitord install"):
        one_box.client.list_sessions()
    assert not one_box.processes()


@pytest.mark.skipif(sys.platform == "darwin", reason="its file systems refuse such names")
def test_a_byte_0xff_is_handled_or_refused(box):
    box.cli("sessions", "new", "--id", "s", "--exec", 'printf %s "$V" | od -An -tx1', env={"V": "\udcff"})
    assert "UTF-8" in box.cli("sessions", "send", "s", b"a\xffb", status=2).stderr
    assert (
        "UTF-8"
        in box.cli("sessions", "send", "s", "-", input="\udcff", errors="surrogateescape", status=2).stderr
    )
    odd = box.cwd / "\udcff"
    odd.mkdir()
    assert "UTF-8" in box.cli("sessions", "new", cwd=odd, status=2).stderr
    box.cli("daemon", "restart")
    box.cli("sessions", "send", "s", "x", cwd=odd, env={"PATH": box.env["PATH"] + ":/\udcff"})
    assert box.turns("s", 1)[0]["reply"].strip() == "ff"


def test_plain_json_rpc(box):
    replies = exchange(
        box,
        request("sessions.new", 1, id="s")
        + request("sessions.next", "waits", session="s")
        + b'{"jsonrpc":"2.0","method":"trace","params":{"kind":"no reply"}}\r\n\n'
        + request("sessions.wake", 3, session="s", message="m", delay="100ms")
        + request("no.such", 4)
        + request("sessions.wake", 5, session="s", message=5)
        + b"[]\n{nonsense\n\xff\n"
        + request("sessions.show", 6, session="unknown").strip(),
    )
    assert [reply["id"] for reply in replies if reply["id"] != "waits"] == [1, 3, 4, 5, None, None, None, 6]
    assert [reply["error"]["code"] for reply in replies if "error" in reply] == [
        -32601,
        -32602,
        -32600,
        -32700,
        -32700,
        -32002,
    ]
    assert next(reply for reply in replies if reply["id"] == "waits")["result"]["text"] == "m"


def test_stalled_and_oversized_clients_hold_up_nobody(box):
    box.client.new_session("s")
    box.client.send("s", "x" * 1_000_000)
    with connect(box) as half, connect(box) as deaf:
        half.sendall(b'{"method":')
        deaf.sendall(request("sessions.queue.list", session="s") * 50)
        refused, answered = exchange(box, b"x" * (17 << 20) + b"\n" + request("sessions.list"))
    assert "16 MiB" in refused["error"]["message"]
    assert len(answered["result"]) == 1


def test_any_request_gets_a_reply_and_no_bug(one_box):
    """`close` fails the test if the daemon has recorded a bug."""
    one_box.client.new_session("s")
    scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
    values = (
        scalars | st.sampled_from(["s", "self", "", "1s", "a/b", "\0", "2030-01-01"]) | st.text(max_size=5)
    )
    values |= st.lists(values, max_size=2)
    methods = {
        "sessions.new": "id cwd maxTurnsPerHour turnTimeout runner model",
        "sessions.send": "session message key from conversation",
        "sessions.wake": "session message delay runAt",
        "sessions.queue.list": "session limit caller",
        "sessions.queue.remove": "session id",
        "sessions.monitor.start": "session timeoutMs onLine cwd onSilence cooldown description deliverTo",
        "sessions.prune": "olderThan",
        "notices": "session after limit",
        "trace": "kind payload session",
    }
    usual = {"session": "s", "message": "m", "kind": "k", "delay": "1s"}

    @given(st.data(), st.sampled_from(list(methods)))
    @settings(max_examples=400, suppress_health_check=list(HealthCheck))
    def check(data, method):
        names = methods[method].split()
        params = {name: usual[name] for name in names if name in usual} | (
            {"command": "true"} if "onLine" in names else {}
        )
        params |= data.draw(st.dictionaries(st.sampled_from(names), values, max_size=2))
        (reply,) = exchange(one_box, request(method, **params))
        assert "result" in reply or reply["error"]["code"] != -32603, reply

    check()


def test_a_newer_or_damaged_ledger_is_refused_and_left_alone(one_box):
    box, path = one_box, one_box.state / "ledger.sqlite3"
    box.cli("sessions", "new")
    box.cli("daemon", "stop")
    with sqlite3.connect(path) as db:
        db.execute("UPDATE schemas SET version = 99 WHERE component = 'sessions'")
    db.close()
    assert "Upgrade monitord" in box.cli("sessions", "list", status=3).stderr
    path.write_bytes(b"not a database" * 100)
    assert "damaged" in box.cli("sessions", "list", status=3).stderr
    assert path.read_bytes() == b"not a database" * 100


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("notfy = 'x'", "Did you mean notify?"),
        ("notify = 5", "notify is a whole number"),
        ("[logs]\nsession_size = 'big'", "session_size"),
        ("[logs]\nsession = 1", "logs.session"),
        ("notify = echo", "line 1"),
    ],
)
def test_a_mistake_in_the_config_names_the_file_and_the_key(one_box, text, said):
    one_box.configure(text)
    stderr = one_box.cli("sessions", "list", status=2).stderr
    assert "config.toml" in stderr
    assert said in stderr


def test_a_mistake_made_later_leaves_the_daemon_running(one_box):
    box = one_box
    box.client.new_session("s")
    pid = box.client.status()["pid"]
    box.configure("oops")
    assert "config.toml" in box.cli("daemon", "restart", status=2).stderr
    box.watch("s", "sleep 9", timeout="1ms")
    until(lambda: "config" in [notice["kind"] for notice in box.client.notices()])
    assert box.client.status()["pid"] == pid


def test_a_wait_ends_when_the_daemon_is_stopped(box):
    box.client.new_session("s")
    daemon = psutil.Process(box.client.status()["pid"])
    before = daemon.num_fds()
    waiter = box.popen("sessions", "next", "s")
    until(lambda: daemon.num_fds() > before)
    time.sleep(0.5)
    box.cli("daemon", "stop")
    assert "was stopped" in waiter.communicate()[1]
    assert waiter.returncode == 3


def test_a_shared_folder_is_not_made_private(one_box):
    one_box.state.mkdir()
    one_box.state.chmod(0o1777)
    assert "shared" in one_box.cli("sessions", "list", status=1).stderr
    assert stat.S_IMODE(one_box.state.stat().st_mode) == 0o1777


@pytest.mark.parametrize("method", ["trace", "sessions.monitor.start"])
def test_a_restart_answers_or_turns_back_every_call(box, method):
    """These are never sent again blindly, so a request that was read and then dropped would raise."""
    box.client.new_session("s")
    done = threading.Event()
    params, event = (
        ({"kind": "tick"}, "trace") if method == "trace" else ({"command": ":"}, "monitor.started")
    )

    def keep_calling():
        calls = 0
        while not done.is_set():
            with monitord.Client(box.state, env=box.env, cwd=box.cwd) as client:
                client.call(method, session="s", **params)
            calls += 1
        return calls

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(keep_calling) for _ in range(4)]
        try:
            for _ in range(6):
                box.cli("daemon", "restart")
        finally:
            done.set()
    assert sum(caller.result() for caller in callers) == len(box.events("s", event))


def test_a_wait_lasts_through_any_number_of_restarts(one_box, monkeypatch):
    monkeypatch.setattr(connection, "_ATTEMPTS", 3)
    one_box.client.new_session("s")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(one_box.client.next_message, "s", timeout="60s")
        for _ in range(5):
            one_box.cli("daemon", "restart")
        one_box.client.send("s", "at last")
        assert waiting.result()["text"] == "at last"


def test_restarts_do_not_start_a_timeout_over(one_box):
    one_box.client.new_session("s")
    with one_box.popen("sessions", "next", "s", "--timeout", "4s") as waiting:
        try:
            until(lambda: one_box.cli("daemon", "restart") and waiting.poll() is not None)
        finally:
            waiting.kill()
        assert (waiting.returncode, "after 4s waiting" in waiting.stderr.read()) == (124, True)


@contextmanager
def slow_restart(box):
    """A client that does not read its reply keeps the old daemon from leaving."""
    box.client.new_session("s")
    box.client.send("s", "x" * 1_000_000)
    path = box.client.status()["socket"]

    def refuses():
        with socket.socket(socket.AF_UNIX) as sock:
            sock.connect(path)
            sock.sendall(b'{"id":1,"method":"daemon.status"}\n')
            return b"being replaced" in sock.recv(4096)

    with socket.socket(socket.AF_UNIX) as stalled:
        stalled.connect(path)
        stalled.sendall(b'{"id":1,"method":"sessions.queue.list","params":{"session":"s"}}\n')
        stalled.recv(1)
        with box.popen("daemon", "restart"):
            until(refuses)
            threading.Timer(3, stalled.shutdown, [socket.SHUT_RDWR]).start()
            yield


def test_a_call_waits_out_a_slow_restart(one_box):
    with slow_restart(one_box):
        assert one_box.client.new_session("t")["id"] == "t"


def test_a_forked_process_does_not_get_its_parents_replies(one_box):
    script = """if True:
        import os, signal, monitord
        client = monitord.Client()
        client.new_session("parent"), client.new_session("child")
        own = "parent" if os.fork() else "child"
        signal.alarm(60)
        os.write(1, b"%d " % sum(client.show_session(own)["id"] == own for _ in range(1000)))
    """
    done = subprocess.run([sys.executable, "-c", script], env=one_box.env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("1000 1000 ", "")


def test_an_environment_that_was_refused_is_refused_again(one_box):
    one_box.client.new_session("s")
    with monitord.Client(one_box.state, env={**one_box.env, "A=B": "1"}) as client:
        for _ in range(2):
            with pytest.raises(monitord.Invalid, match="malformed"):
                client.start_monitor("s", "true")


def test_a_stop_in_the_middle_of_a_restart_stops_the_new_daemon(one_box):
    one_box.client.status()
    with open(one_box.state / "start.lock") as lock:  # As `restart` holds it between the two daemons.
        one_box.cli("daemon", "stop")
        fcntl.flock(lock, fcntl.LOCK_EX)
        stopping = one_box.popen("daemon", "stop", "--json")
        time.sleep(1)
        daemon = one_box.popen("daemon", "run")
        until((one_box.state / "daemon.sock").exists)
    with stopping, daemon:
        try:
            assert json.loads(stopping.stdout.read()).get("pid") == daemon.pid
        finally:
            daemon.kill()


def test_the_daemon_honours_nohup_but_not_a_blocked_sigterm(box):
    def inherit():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    with box.popen("daemon", "run", preexec_fn=inherit) as daemon:
        try:
            until(lambda: box.cli("daemon", "status", status=None).returncode == 0)
            daemon.send_signal(signal.SIGHUP)
            assert box.json("daemon", "status")["pid"] == daemon.pid
            daemon.terminate()
            assert daemon.wait(60) == 0
        finally:
            daemon.kill()


def test_a_chain_of_turns_refreshes_its_environment_without_growing_it(one_box):
    script = """
        export PATH=/opt/tool/bin:$PATH FLAGS="$FLAGS -O2" COUNT=$((COUNT + 1))
        echo "$SHLVL $PATH $FLAGS" >> seen
        [ $COUNT = 4 ] || monitord sessions wake self again --delay 0s
    """
    one_box.client.new_session("s", exec=script)
    one_box.client.send("s", "go")
    one_box.client.wait_session("s", timeout="60s")
    _, *later = (one_box.cwd / "seen").read_text().splitlines()
    assert later == [later[0]] * 3
