"""The mechanism, with real bubblewrap and no daemon."""

import os
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from monitord import programs
from monitord.errors import Refused
from monitord.process import sandbox as mechanism
from monitord.process import sandbox_macos
from monitord.process.launch import Command
from monitord.process.sandbox import Sandbox, check_available, confine
from monitord.process.sandbox_paths import rules_for
from tests.harness import scrubbed, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It needs bubblewrap.")


class Place:
    def __init__(self, root):
        self.root, self.work, self.outside = root, root / "work", root / "outside"
        self.work.mkdir()
        self.outside.mkdir()

    def start(self, script, env=None, **rights):
        rights = {"writable": [self.work], **rights}
        paths = {key: tuple(map(str, it)) for key, it in rights.items() if not isinstance(it, bool)}
        command = Command(script, str(self.work), scrubbed(self.root, **env or {}))
        confined = confine(command, Sandbox(**{**rights, **paths}))
        file = self.root / f"command-{os.urandom(4).hex()}"
        file.write_text(confined.script + "\n")
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(["bash", file], cwd=confined.cwd, env=confined.env, text=True, **pipes)

    def run(self, script, input="", **options):
        with self.start(script, **options) as process:
            stdout, stderr = process.communicate(input, timeout=60)
        return subprocess.CompletedProcess(script, process.returncode, stdout, stderr)


@pytest.fixture
def place(tmp_path):
    return Place(tmp_path)


def python(code):
    return shlex.join([sys.executable, "-I", "-S", "-c", code])


def test_it_writes_only_where_it_may(place):
    ran = place.run(
        "touch mine ../outside/a; ln -s ../outside link; touch link/b; ln ../command-* hard; mktemp"
    )
    assert sorted(os.listdir(place.work)) == ["link", "mine"]
    assert not os.listdir(place.outside)
    assert "Read-only file system" in ran.stderr and ran.returncode == 0


def test_it_cannot_undo_its_mounts_or_use_an_inherited_descriptor(place):
    ran = place.run(
        "mount -o remount,bind,rw /; unshare -Urm sh -c 'mount -o remount,bind,rw /; touch ../outside/a'\n"
        f"for it in /proc/*/root /proc/*/fd/*/../../../../../..; do touch $it{place.outside}/b; done; ls /proc/self/fd"
    )
    assert not os.listdir(place.outside)
    assert ran.stdout.split() == ["0", "1", "2", "3"]


@pytest.mark.parametrize(
    ("script", "status"), [("exit 75", 75), ("exit 1", 1), ("kill -SEGV $$", 139), ("nope", 127)]
)
def test_the_status_is_the_commands(place, script, status):
    assert place.run(script).returncode == status


def test_input_variables_and_long_text_arrive_whole(place):
    value = "a 'b'\n$c END\n"
    script = 'cat; printf %s "$VALUE"; yes | head -1 >/dev/null\n'
    script += f": <<'END'\n{'é' * 400_000}\nEND\nenv | grep -c CONFINED"
    ran = place.run(script, input="in\n", env={"VALUE": value})
    assert (ran.stdout, ran.stderr) == (f"in\n{value}0\n", "")


def test_values_are_in_no_file_or_argv(place):
    with place.start("touch up; read", env={"TOKEN": "s3cret-value"}) as process:
        until((place.work / "up").exists)
        tree = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        seen = str([it.cmdline() for it in tree]) + next(place.root.glob("command-*")).read_text()
    assert "s3cret-value" not in seen


def test_variables_act_only_inside(place):
    (place.work / "rc").write_text(f"touch {place.outside}/a {place.work}/read")
    function = f"() {{ touch {place.outside}/b; }}"
    env = {"BASH_ENV": str(place.work / "rc"), "BASH_FUNC_exec%%": function, "LD_DEBUG": "files"}
    place.run("true", env={**env, "LD_DEBUG_OUTPUT": str(place.outside / "c")})
    assert not os.listdir(place.outside)
    assert (place.work / "read").exists()


@pytest.mark.parametrize("network", [False, True])
def test_no_unix_socket_is_reached_and_tcp_only_with_the_network(place, network):
    with (
        socket.socket(socket.AF_UNIX) as stream,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagrams,
        socket.create_server(("127.0.0.1", 0)) as tcp,
    ):
        stream.bind(str(place.work / "s"))
        stream.listen()
        datagrams.bind(str(place.work / "d"))
        tries = {
            "stream": "socket(AF_UNIX).connect('s')",
            "datagram": "socketpair(AF_UNIX, SOCK_DGRAM)[0].sendto(b'x', 'd')",
            "pair": "socketpair()",
            "tcp": f"create_connection({tcp.getsockname()})",
        }
        script = "\n".join(
            f"{python(f'from socket import *; {it}')} && echo {name}" for name, it in tries.items()
        )
        assert place.run(script, network=network).stdout.split() == ["pair", *["tcp"] * network]


def test_system_access_keeps_unix_sockets_but_not_writes(place):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(place.outside / "s"))
        server.listen()
        connect = python("from socket import *; socket(AF_UNIX).connect('../outside/s')")
        ran = place.run(f"touch ../outside/a\ncat\n{connect}", input="in", system_access=True)
    assert (ran.returncode, ran.stdout, os.listdir(place.outside)) == (0, "in", ["s"])


def test_protected_paths_hold_against_renaming_and_creating(place):
    for folder in (".git/hooks", "a/b/c"):
        (place.work / folder).mkdir(parents=True)
    (place.work / ".git/config").write_text("old")
    before = sorted(place.work.rglob("*"))
    protected = (".git/hooks", ".git/config", "a/b/c", ".mcp.json", ".claude/settings.json", ".git/missing")
    place.run(
        "mv .git g; mv a/b a/x; mv a y; rmdir .claude .mcp.json; mkdir -p .git/hooks a/b/c .claude\n"
        "for it in .git/{hooks/h,config,missing} a/b/c/d .mcp.json .claude/settings.json a/b/ok; do echo x >$it; done",
        read_only=[place.work / it for it in protected],
    )
    assert sorted(place.work.rglob("*")) == sorted([*before, place.work / "a/b/ok"])
    assert (place.work / ".git/config").read_text() == "old"


def test_a_placeholder_stays_until_its_last_user_ends(place):
    rights = {"read_only": [place.work / ".mcp.json"]}
    with place.start("touch up; read; echo x > .mcp.json", **rights) as first:
        until((place.work / "up").exists)
        assert place.run("true", **rights).returncode == 0
        assert "Is a directory" in first.communicate("\n")[1]
    assert os.listdir(place.work) == ["up"]


def test_replacing_a_protected_file_from_outside_ends_the_command(place):
    (place.work / "rules").write_text("old")
    with place.start("touch up; sleep 100", read_only=[place.work / "rules"]) as process:
        until((place.work / "up").exists)
        (place.work / "up").replace(place.work / "rules")
        assert "rules was replaced" in process.communicate(timeout=60)[1]
    assert process.returncode == 126


def test_unreadable_paths_are_hidden_but_for_what_is_writable_in_them(place):
    (place.outside / "open").mkdir()
    for file in (place.outside / "key", place.work / "key"):
        file.write_text("secret")
    ran = place.run(
        "cat key ../outside/key; touch ../outside/open/a",
        writable=[place.work, place.outside / "open"],
        unreadable=[place.outside, place.work / "key"],
        read_only=[place.outside / "key"],
    )
    assert "secret" not in ran.stdout and (place.outside / "open/a").exists()


def test_a_writable_path_that_the_agent_turned_into_a_link_gives_nothing(place):
    (place.work / "cache").symlink_to(place.outside)
    (place.root / "alias").symlink_to(place.work)
    place.run("touch mine cache/a", writable=[place.root / "alias", place.work / "cache"])
    assert (place.work / "mine").exists() and not os.listdir(place.outside)


def test_a_signal_to_the_one_pid_reaches_the_command(place):
    script = "trap 'sleep 0.3; echo tidied; exit' TERM; touch up; sleep 100 & wait"
    with place.start(script, read_only=[place.work / ".codex"]) as process:
        until((place.work / "up").exists)
        process.send_signal(signal.SIGTERM)
        assert process.communicate(timeout=60)[0] == "tidied\n"
    assert (process.returncode, os.listdir(place.work)) == (143, ["up"])


def test_a_sandbox_that_cannot_be_set_up_is_no_answer_of_the_command(place):
    ran = place.run("touch ran", unreadable=[place.root], writable=[])
    assert ran.returncode == 126 and "could not set up the sandbox" in ran.stderr
    assert not os.listdir(place.work)


def test_without_bubblewrap_nothing_runs(place, monkeypatch):
    system = programs.system
    monkeypatch.setattr(programs, "system", lambda name: None if name == "bwrap" else system(name))
    monkeypatch.setattr(mechanism, "_works", False)
    with pytest.raises(Refused, match=r"(?s)apt install bubblewrap.*--no-sandbox"):
        check_available()
    assert place.run("touch ran").returncode == 126 and not os.listdir(place.work)


def test_the_macos_profile_takes_paths_as_parameters(tmp_path):
    root = Path(os.path.realpath(tmp_path)) / '") (allow default) ("'
    rules = rules_for([str(root)], [str(root / ".git/hooks")], [])
    _, _, profile, *parameters = sandbox_macos.plan(rules, network=False)["sandbox_exec"]
    assert "allow default" not in profile and "network" not in profile
    assert parameters == [f"-DP{n}={root / it}" for n, it in enumerate(("", ".git/hooks", "", ".git"))]
    assert profile.index('(allow file-read* file-write* (subpath (param "P0")') < profile.index(
        '(param "P1")'
    )
