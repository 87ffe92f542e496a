"""The wrapper keeps a command's output and exit code, and the command behaves as it does outside."""

import fcntl
import operator
import os
import re
import resource
import shutil
import subprocess
import sys
import termios
import textwrap
from pathlib import Path
from types import SimpleNamespace

import anyio
import psutil
import pytest

from monitord import AsyncClient, Refused, open_host, programs
from monitord.process import child, launch, tree, unattended
from monitord.process.platform import LINUX
from monitord.process.spawner import Spawner
from tests.harness import BIN, alive, eventually, until

WAIT = "until [ -e go ]; do sleep 0.05; done"
as_root = pytest.mark.skipif(
    os.geteuid() or not shutil.which("setpriv"), reason="needs root, to give up a right"
)


@pytest.fixture
def s(one_box):
    return one_box.client.new_session("s")["id"]


def helpers(box, word):
    return [process for process in box.processes() if word in process.cmdline()]


def follow_up(box):
    return box.client.next_message("s", timeout="60s")["text"]


def test_ending_processes_by_a_word_spares_monitord(one_box, tmp_path_factory):
    """In a pid namespace of its own, where pkill can find nothing else."""
    namespace = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if not shutil.which("pkill") or subprocess.run([*namespace, "true"], capture_output=True).returncode:
        pytest.skip("needs pkill and a pid namespace")
    story = """
        monitord sessions new --id s >/dev/null
        mkfifo go
        id=$(monitord sessions monitor start s --command 'read -r x <go; exit 7' | grep -o 'mon_[0-9a-f]*' | head -1)
        for word in sleep wait script; do pkill -9 -f $word && echo "matched $word"; done
        pkill -f python
        echo >go
        monitord sessions monitor wait $id | grep -E '^(state|exit code)'
    """
    env = {**one_box.env, "MONITORD_HOME": str(tmp_path_factory.mktemp("plain"))}
    done = subprocess.run(
        [*namespace, "sh"], input=story, env=env, cwd=one_box.cwd, capture_output=True, text=True
    )
    assert done.stdout.split() == ["state:", "exited", "exit", "code:", "7"], done


@pytest.mark.parametrize("name", ["TERM", "HUP", "INT", "QUIT", "USR1", "ALRM", "STOP"])
def test_a_command_that_signals_its_parent_keeps_its_exit_code(one_box, s, name):
    monitor = one_box.watch(s, f"kill -{name} $PPID; sleep 0.1; echo after; exit 7")
    assert (monitor["state"], monitor["exitCode"], one_box.lines(s)) == ("exited", 7, ["after"])


def test_a_killed_wrapper_ends_its_monitor_with_the_cause(one_box, s):
    monitor = one_box.watch(s, "sleep 0.2; kill -9 $PPID; sleep 300", on_exit=True)
    assert monitor["state"] == "lost" and not alive(monitor["pid"])
    assert "the shell that watched it was killed" in follow_up(one_box)


def test_a_command_starts_although_its_daemon_has_just_died(one_box):
    """The spawner gets to the request only once the daemon, and so the bell's reader, has gone."""
    folder, spawner = str(one_box.root / "jobs/job_1"), Spawner(str(one_box.root))
    command = launch.Command("echo ran > ran", str(one_box.cwd), one_box.env)
    child.Child.start(folder, command, spawner, operator.call, lambda: None).close()
    until(lambda: len(Path(folder, "status").read_text().split()) == 3)
    found = child.Child.attach(folder)
    found.close()
    found.remove()
    spawner.close()
    assert found.status == 0 and (one_box.cwd / "ran").exists()


def test_output_that_a_reboot_took_unread_is_reported(one_box, s):
    monitor = one_box.client.start_monitor(s, f"{WAIT}; echo FAILED; exit 3", on_line="FAILED")
    (wrapper,) = helpers(one_box, tree.WRAPPER_NAME)
    one_box.kill_daemon()
    (one_box.cwd / "go").touch()
    until(lambda: next(one_box.state.glob("jobs/*/status")).read_text().endswith("\n3\n"))
    wrapper.kill()
    until(lambda: not alive(wrapper.pid))
    assert "exited with code 3, and its last output may be missing" in follow_up(one_box)
    assert {event["monitorId"] for event in one_box.events(s, "log.dropped")} == {monitor["id"]}
    assert [notice["kind"] for notice in one_box.client.notices()] == ["log.dropped"]


def test_a_stopped_spawner_still_starts_commands(one_box, s):
    one_box.client.start_monitor(s, "sleep 300")
    helpers(one_box, "monitord-spawner")[0].suspend()
    assert one_box.watch(s, "exit 3")["exitCode"] == 3


def test_the_environment_arrives_whole(one_box, s):
    env = {"BASH_FUNC_greet%%": "() { echo hi; }", "a.b": "dotted", "pid": "mine"}
    for given, command in (
        (env, "greet; printenv a.b pid"),
        ({"pid": "too"}, "printenv pid MONITORD_WRAPPER"),
    ):
        monitor = one_box.json("sessions", "monitor", "start", s, "--command", command, env=given)
        one_box.client.wait_monitor(monitor["id"])
    assert one_box.lines(s) == ["hi", "dotted", "mine", "too"]


@pytest.mark.parametrize("count", [1, 300])
def test_output_that_is_still_on_its_way_arrives(one_box, s, count):
    stamp = 'exec > >(while read l; do echo "$(date +at) $l"; done) 2>&1'
    monitor = one_box.watch(s, f"{stamp}; seq {count}; echo FAILED; exit 1", on_line="FAILED")
    assert (monitor["exitCode"], monitor["matches"], len(one_box.lines(s))) == (1, 1, count + 1)
    assert "background" not in follow_up(one_box)


def test_a_turn_keeps_a_reply_that_is_still_on_its_way(one_box):
    one_box.client.new_session("s", exec="exec > >(sleep 0.3; cat); echo late")
    one_box.client.send("s", "go")
    assert one_box.turns("s", 1)[0]["reply"] == "late"


@pytest.mark.parametrize("redirect", ["", ">/dev/null 2>&1"])
def test_the_prompt_says_what_was_ended_and_how_to_keep_it(one_box, s, redirect):
    one_box.watch(s, f"sleep 314 {redirect} & echo started; sleep 0.2", on_exit=True)
    text = follow_up(one_box)
    assert re.search(r"monitord ended them:\n.*\n\| sleep 314 \(pid \d+\)", text) and "--persistent" in text


def test_without_a_follow_up_a_notice_says_what_was_ended(one_box, s):
    one_box.watch(s, "sleep 314 & sleep 0.2")
    (notice,) = one_box.client.notices()
    assert notice["kind"] == "monitor.swept" and "sleep 314" in notice["text"]


@pytest.mark.skipif(not LINUX, reason="needs a subreaper")
def test_a_wrapper_stays_for_as_long_as_what_its_turn_has_left(one_box):
    one_box.client.new_session("s", exec=f"({WAIT}) >/dev/null 2>&1 & echo $!")
    one_box.client.send("s", "go")
    left = psutil.Process(int(one_box.turns("s", 1)[0]["reply"]))
    until(lambda: not os.listdir(one_box.state / "jobs"))
    wrapper = left.parent()
    assert wrapper.cmdline()[-2] == tree.WRAPPER_NAME
    (one_box.cwd / "go").touch()
    until(lambda: not alive(wrapper.pid))


@as_root
@pytest.mark.skipif(not shutil.which("sudo") or not LINUX, reason="needs sudo")
def test_what_cannot_be_ended_is_named(one_box):
    """Without the right to signal other users, root stands to `nobody` as a user stands to root."""
    box = one_box
    start = ["setpriv", "--bounding-set=-kill", BIN / "monitord", "sessions", "new", "--id", "s"]
    subprocess.run(start, env=box.env, check=True, capture_output=True)
    command = "cd /; sudo -u nobody sh -c 'tail -F /no/x | grep y'"
    monitor = box.client.start_monitor("s", command, kill_after="200ms")
    root = psutil.Process(monitor["pid"])
    until(lambda: {"tail", "grep"} <= {process.name() for process in root.children(recursive=True)})
    started = root.children(recursive=True)
    try:
        reply = box.cli("sessions", "monitor", "stop", monitor["id"]).stdout
        (notice,) = box.client.notices()
        for text in (reply, notice["text"]):
            assert re.search(r"tail -F /no/x \(pid \d+\)", text) and re.search(r"grep y \(pid \d+\)", text)
    finally:
        tree.send([process.pid for process in started], 9)


def limits_seen(box, daemon_under, caller_under=""):
    script = f"""
        ({daemon_under} monitord daemon start) >/dev/null
        {caller_under} monitord run --json -- sh -c 'echo $(ulimit -Sn) $(ulimit -Ss) $(nice)' | tail -n 20
    """
    shown = subprocess.run(
        ["bash", "-c", script], env=box.env, capture_output=True, text=True, check=True
    ).stdout
    return re.search(r'"line":"([^"]*)"', shown)[1]


def test_a_command_gets_its_callers_limits(one_box):
    seen = limits_seen(
        one_box, "ulimit -Sn 256; ulimit -Ss 2000;", "ulimit -Sn 700; ulimit -Ss 4000; nice -n 3"
    )
    assert seen == f"700 4000 {os.nice(0) + 3}"
    assert one_box.client.notices() == []


def test_a_notice_says_where_it_cannot(one_box):
    unprivileged = "" if os.geteuid() else "setpriv --bounding-set=-sys_nice,-sys_resource"
    if resource.getrlimit(resource.RLIMIT_NICE)[0]:
        pytest.skip("this user may raise a priority")
    seen = limits_seen(one_box, f"ulimit -n 256; nice -n 5 {unprivileged}", "ulimit -Sn 700;")
    assert seen.split()[::2] == ["256", str(os.nice(0) + 5)]
    (notice,) = one_box.client.notices()
    assert f"nice={os.nice(0)} NOFILE=700" in notice["text"] and "monitord daemon restart" in notice["text"]


@pytest.mark.parametrize("options", ["", "ASAN_OPTIONS=detect_leaks=0 "])
def test_a_sanitized_program_runs_and_is_line_buffered(one_box, s, options):
    source = '#include <stdio.h>\n#include <unistd.h>\nint main() { puts("up"); while (access("go", 0)) usleep(9999); }'
    build = ["cc", "-fsanitize=address", "-x", "c", "-o", one_box.cwd / "a.out", "-"]
    if not shutil.which("cc") or subprocess.run(build, input=source.encode(), capture_output=True).returncode:
        pytest.skip("needs a compiler with AddressSanitizer")
    monitor = one_box.client.start_monitor(s, f"{options}./a.out")
    assert until(lambda: one_box.events(s, "monitor.line"))[0]["line"] == "up"
    (one_box.cwd / "go").touch()
    assert one_box.client.wait_monitor(monitor["id"])["exitCode"] == 0


@pytest.mark.parametrize(
    ("env", "code"),
    [
        ({}, 1),
        ({"EDITOR": "vim"}, 1),
        ({"GIT_EDITOR": "/usr/bin/code --wait"}, 1),
        ({"EDITOR": "echo fix >"}, 0),
    ],
)
def test_git_never_waits_in_an_editor(one_box, s, env, code):
    git = "git -c user.name=t -c user.email=t@example.com"
    configured = "" if code == 0 else "-c core.editor='sleep 300 #'"
    command = f"git init -q . && {git} {configured} commit --allow-empty"
    monitor = one_box.json(
        "sessions", "monitor", "start", s, "--command", command, env={"TERM": "xterm", **env}
    )
    assert one_box.client.wait_monitor(monitor["id"], timeout="60s")["exitCode"] == code


def test_dyld_variables_pass_a_shell_that_strips_them(tmp_path, monkeypatch):
    """As on macOS, where stdbuf sets them and the system's own programs never see them."""
    stdbuf = tmp_path / "stdbuf"
    stdbuf.write_text(
        textwrap.dedent(f"""\
        #!/bin/sh
        shift; export _STDBUF_O=L
        [ "$1" = {sys.executable} ] && export DYLD_INSERT_LIBRARIES=/libstdbuf.so
        exec "$@"
        """)
    )
    stdbuf.chmod(0o755)
    monkeypatch.setattr(programs, "system", lambda name: str(stdbuf))
    monkeypatch.setattr(unattended, "_stdbuf_variables", unattended._stdbuf_variables.__wrapped__)
    env = unattended.line_buffered({"DYLD_LIBRARY_PATH": "/my libs"}, str(tmp_path))
    script, env = unattended.past_protected_shells('echo "$DYLD_INSERT_LIBRARIES,$DYLD_LIBRARY_PATH"', env)
    stripped = {name: value for name, value in env.items() if not name.startswith("DYLD_")}
    assert subprocess.check_output(["/bin/sh", "-c", script], env=stripped) == b"/libstdbuf.so,/my libs\n"


@pytest.mark.anyio
async def test_a_dead_wrapper_is_noticed_where_a_closed_fifo_wakes_nobody(state, monkeypatch):
    """As with macOS's kqueue."""

    async def only_for_data(fd):
        while not int.from_bytes(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)), sys.byteorder):
            await anyio.sleep(0.01)

    monkeypatch.setattr(
        child, "anyio", SimpleNamespace(wait_readable=only_for_data, move_on_after=anyio.move_on_after)
    )
    async with open_host(state) as host:
        await host.client.new_session("s")
        with pytest.raises(Refused, match="could not be started"):
            too_large = AsyncClient(state, env={"LARGE": "x" * 200_000})
            async with too_large:
                await too_large.start_monitor("s", "true")
        monitor = await host.client.start_monitor("s", "sleep 0.2; kill -9 $PPID; sleep 300")
        assert (await host.client.wait_monitor(monitor["id"], timeout="60s"))["state"] == "lost"
        await eventually(lambda: not alive(monitor["pid"]))
