"""`doctor` on a machine where the daemon cannot do its work. No agent is on PATH."""

import json
import os
import signal
import sqlite3
import subprocess
from contextlib import closing

import pytest

from monitord.install import notify
from monitord.paths import Paths
from tests.harness import BIN, until


@pytest.fixture
def box(one_box):
    one_box.env["PATH"] = f"{BIN}:{os.defpath}"
    return one_box


def problems_in(done):
    found = {each["check"]: each["detail"] for each in json.loads(done.stdout) if each["status"] == "problem"}
    assert done.returncode == bool(found)
    return found


def problems(box):
    return problems_in(box.cli("doctor", "--json", status=None))


def files(box):
    return {path: path.read_bytes() for path in box.root.rglob("*") if path.is_file()}


def in_namespace(box, script, *flags):
    """Runs a script with mounts and processes of its own."""
    unshare = ["unshare", *flags, "--mount", "--pid", "--kill-child"]
    if subprocess.run(["sh", "-c", '"$@" true', "sh", *unshare], capture_output=True).returncode:
        pytest.skip("no namespace can be made here")
    return subprocess.run([*unshare, "sh", "-ec", script], env=box.env, cwd=box.cwd, capture_output=True)


def test_a_sound_machine_passes_and_is_left_as_it_was(box):
    assert problems(box) == {} and not box.state.exists()
    box.configure(f"notify = 'cat >> {box.home}/told'")
    box.client.new_session("s", exec="cat")
    assert problems(box) == {}
    box.cli("daemon", "stop")
    until(lambda: not box.processes())
    before = files(box)
    assert problems(box) == {}
    assert files(box) == before and not (box.home / "told").exists()


@pytest.mark.parametrize(
    ("options", "fill", "expected"),
    [
        ("size=8m", "cat /dev/zero > big || true", "is full"),
        ("size=64m,nr_inodes=64", "touch $(seq 99) || true", "inodes"),
        ("size=64m,ro", "true", "Read-only"),
    ],
)
def test_a_disk_with_no_room(box, options, fill, expected):
    box.state.mkdir()
    mount = f'mount -t tmpfs -o {options} tmpfs "$MONITORD_HOME"; (cd "$MONITORD_HOME"; {fill})'
    done = in_namespace(box, f"{mount}; monitord doctor --json", "--map-root-user")
    assert expected in problems_in(done)["disk"]


def page_of(ledger, name):
    """Where the first page of a table or index lies."""
    with closing(sqlite3.connect(ledger)) as db:
        [(page,)] = db.execute("SELECT rootpage FROM sqlite_schema WHERE name = ?", [name])
        [(size,)] = db.execute("PRAGMA page_size")
    return slice((page - 1) * size, page * size)


def test_a_damaged_ledger(box):
    box.client.new_session("precious", exec="cat")
    box.cli("daemon", "stop")
    until(lambda: not box.processes())
    ledger = box.state / "ledger.sqlite3"
    page, sound = page_of(ledger, "sessions"), ledger.read_bytes()
    before, inside, after = sound[: page.start], sound[page], sound[page.stop :]
    damaged = {
        "header": b"x" * 100 + sound[100:],
        "page": before + bytes(len(inside)) + after,
        "row that its index does not know": before + inside.replace(b"precious", b"precioux") + after,
        "cut short": sound[: len(sound) // 2],
        "emptied": b"",
    }
    for how, content in damaged.items():
        ledger.write_bytes(content)
        assert str(ledger) in problems(box).get("ledger", ""), how
        assert ledger.read_bytes() == content


def test_a_daemon_that_is_stopped(box):
    os.kill(box.client.status()["pid"], signal.SIGSTOP)
    assert "does not answer" in problems(box)["daemon"]


def test_a_daemon_whose_socket_is_gone(box):
    os.kill(box.client.status()["pid"], signal.SIGSTOP)  # Or it would make another.
    os.unlink(box.client.paths.socket())
    assert "nothing listens" in problems(box)["daemon"]


def test_a_socket_that_is_denied(box):
    box.client.status()
    os.chmod(box.client.paths.socket(), 0)
    done = in_namespace(box, "monitord doctor --json", "--map-user=1000")  # Root is denied nothing.
    assert "access denied" in problems_in(done)["daemon"]


def test_a_config_that_keeps_the_daemon_from_starting(box):
    box.configure("notfy = 'cat'")
    assert "notfy" in problems(box)["config"]


def test_notify_is_judged_by_the_daemons_path(box):
    box.client.status()
    (box.home / "page-me").touch(0o755)
    box.configure("notify = 'page-me'")
    box.env["PATH"] += f":{box.home}"
    assert "`page-me` is not on the daemon's PATH" in problems(box)["notify"]


def test_a_notify_that_failed_is_reported_until_it_works(box):
    box.configure(f"notify = 'cat {box.home}/token'")
    box.client.new_session("s", exec="cat")

    def tell():
        with type(box.client)(box.state, env={**box.env, "MONITORD_SESSION_ID": "s"}) as client:
            client.call("tools.call", name="send_message", arguments={"message": "hello"})

    tell()
    assert "No such file" in until(lambda: problems(box).get("notify"))
    (box.home / "token").touch()
    tell()
    until(lambda: not problems(box))


@pytest.mark.parametrize(
    ("script", "fault"),
    [
        ("no-such-program --type x", "`no-such-program` is not on"),
        ("cat | A=1 env B=2 no-such-program", "`no-such-program` is not on"),
        ("cd ~/ && cat 2>&1;\n (exec 'no such' x)", "`no such` is not on"),
        ("~/gone.sh", "gone.sh does not exist"),
        ('"$HOME/plain"', "plain is not executable"),
        ("~/crlf", "needs the interpreter '/bin/sh\\r'"),
        ("~/exotic", "needs the interpreter 'no-such-language'"),
        ("sh ~/gone.sh", "gone.sh does not exist"),
        ("cat >> ~/gone/notices", "notices cannot be written"),
        ("cat 'unclosed", "unexpected"),
        ("cat >> ~/notices 2>/dev/null # no-such-program", None),
        ('read -r line; echo "a | b $(no-such-program) $line" >&2', None),
        ("""sed 's/a;b/$x|c/' | grep -e "x\\" y" \\\n -e z""", None),
        ("no-such-program || cat", None),
        ("command -v no-such-program && no-such-program", None),
        ("say() { cat; }; say", None),
        ("mkdir -p ~/gone && cat > ~/gone/notices", None),
        ("PATH=/elsewhere no-such-program", None),
        ("cat <<END\nno-such-program\nEND", None),
        ("x=cat; $x > $(mktemp)", None),
        ("cd ~/ && sh plain", None),
        ("env -u A cat", None),
    ],
)
def test_what_keeps_notify_from_running(box, state, script, fault):
    for name, text in {
        "plain": "",
        "crlf": "#!/bin/sh\r\n",
        "exotic": "#!/usr/bin/env no-such-language\n",
    }.items():
        (box.home / name).write_text(text)
        (box.home / name).chmod(0o755 if text else 0o644)
    found = notify.finding(script, Paths(state), None)
    assert fault in found.detail if fault else not found.fix, found
