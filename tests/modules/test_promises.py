"""Goals, schedules and workflows through sleeps, reboots, copies, loops and errors that cannot pass."""

import shutil

import pytest

import monitord
from monitord.clock import DAY, HOUR, iso
from tests.harness import BIN, Box, eventually, read_events, until
from tests.scheduler.rig import hosted

DEPLOY = "echo ${TARGET:-production} >> deployed"
STAGING = {"TARGET": "staging"}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def lines(box, name):
    return (box.cwd / name).read_text().split() if (box.cwd / name).exists() else []


def notices(box, kind):
    return [it["text"] for it in box.client.notices(peek=True) if it["kind"] == kind]


def publish(box, text):
    (box.cwd / "flow.toml").write_text(text)
    box.client.publish_workflow("flow.toml")


def ending(state):
    return [it["reason"] for it in read_events(state, "s", "goal.ended")]


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("check", "reason"),
    [
        ("touch began; until test -e go; do sleep 0.02; done; echo >> ran; test $(wc -l < ran) = 1", "met"),
        ("touch began; test -e go || exit 75", "met"),
        ("touch began; exit 75", "expired"),
        ("touch began; exec sleep 1000", "expired"),
    ],
)
async def test_a_check_that_passes_while_no_daemon_runs_beats_the_expiry(box, state, clock, check, reason):
    async with hosted(state, clock) as rig:
        await rig.client.new_session("s", exec="cat")
        await rig.client.set_goal("s", "it holds", check=check, expires_at=iso(clock.now() + HOUR))
        rig.advance(5)
        await eventually((box.cwd / "began").exists)
    (box.cwd / "go").touch()
    await eventually(lambda: "ran" not in check or (box.cwd / "ran").exists())
    clock.time += DAY
    async with hosted(state, clock) as rig:
        rig.advance(30 * ("sleep 1000" in check))
        assert await eventually(lambda: ending(state)) == [reason]


JUMPS = pytest.mark.parametrize("jump", [8 * HOUR, -HOUR])


@pytest.mark.anyio
@JUMPS
async def test_pauses_between_checks_count_awake_time(box, state, clock, jump):
    async with hosted(state, clock) as rig:
        await rig.client.new_session("s", exec="cat")
        goal = await rig.client.set_goal("s", "it holds", check="echo x >> polls; exit 75")
        await rig.client.add_schedule("job", every="1d", session="s", if_="echo x >> ifs; exit 127")
        rig.advance(5)
        await eventually(lambda: read_events(state, "s", "goal.evaluated"))
        await rig.client.run_schedule("job")
        clock.jump(rig.host, jump)
        shown = await rig.client.show_goal("s")
        assert (shown["nextAt"], shown["expiresAt"]) == (iso(clock.now() + 2), goal["expiresAt"])
        assert not rig.host.core.jobs.known
        rig.advance(5)
        await eventually(lambda: len(lines(box, "polls")) == len(lines(box, "ifs")) == 2)


@pytest.mark.anyio
async def test_expires_at_keeps_the_wall_clock(state, clock):
    async with hosted(state, clock) as rig:
        await rig.client.new_session("s", exec="cat")
        await rig.client.set_goal("s", "it holds", check="exit 75", expires_at=iso(clock.now() + HOUR))
        clock.jump(rig.host, 8 * HOUR)
        assert await eventually(lambda: ending(state)) == ["expired"]


@pytest.mark.anyio
@JUMPS
@pytest.mark.parametrize("step", ["run = 'CMD'", "goal = 'it holds'\ncheck = 'CMD'"])
async def test_a_steps_timeout_counts_awake_time(box, state, clock, jump, step):
    step = step.replace("CMD", "touch began; exec sleep 1000")
    (box.cwd / "flow.toml").write_text(f"exec = 'cat'\n[[steps]]\n{step}\ntimeout = '5m'")
    async with hosted(state, clock) as rig:
        await rig.client.publish_workflow("flow.toml")
        run = await rig.client.run_workflow("flow")
        rig.advance(5 * ("goal" in step))
        await eventually((box.cwd / "began").exists)
        clock.jump(rig.host, jump)
        rig.advance(290)
        with pytest.raises(monitord.TimedOut):
            await rig.client.wait_workflow(run["id"], timeout="0s")
        assert not any(job.progress.reason for job in rig.host.core.jobs.known.values())
        rig.advance(10)
        assert (await rig.client.wait_workflow(run["id"]))["state"] == "failed"


@pytest.mark.parametrize("by", ["check", "judge"])
def test_a_goal_whose_command_lost_its_variable_gives_no_verdict(box, by):
    script = f"""{DEPLOY}; test -z "$TARGET" || sleep 1000; echo '{{"verdict": "met"}}'"""
    box.configure(f"judge = '''{script} '''")
    box.cli("sessions", "new", "--id", "s", "--exec", "cat", env=STAGING)
    box.cli(
        "sessions",
        "goal",
        "set",
        "s",
        "--condition",
        "x",
        *["--check", script] * (by == "check"),
        env=STAGING,
    )
    box.client.send("s", "go")
    until(lambda: lines(box, "deployed"))
    box.reboot()
    until(lambda: notices(box, "held") or ending(box.state))
    assert not box.events("s", "goal.evaluated") and "TARGET" in box.client.show_goal("s")["next"]
    box.cli("sessions", "resume", "s", env=STAGING)
    until(lambda: lines(box, "deployed") == ["staging"] * 2)


@pytest.mark.parametrize(
    "options",
    [("--exec", DEPLOY), ("--exec", "cat", "--if", DEPLOY), ("--workflow", "flow")],
    ids=lambda it: it[-2],
)
def test_a_schedule_keeps_its_makers_variables_or_is_held(box, options):
    def fire():
        record = box.client.run_schedule("job")
        box.client.wait_session(record["sessionId"])

    publish(box, f"[[steps]]\nrun = '{DEPLOY}'")
    box.cli("schedule", "add", "job", "--every", "1d", *options, env=STAGING)
    fire()
    box.kill_daemon()
    fire()
    assert lines(box, "deployed") == ["staging"] * 2
    assert not [it for it in box.state.rglob("*") if it.is_file() and b"staging" in it.read_bytes()]
    box.reboot()
    assert "TARGET" in box.client.run_schedule("job")["heldBy"] and "TARGET" in notices(box, "held")[0]
    box.cli("schedule", "resume", "job", env=STAGING)
    until(lambda: lines(box, "deployed") == ["staging"] * 3)


def test_a_sessions_schedule_keeps_only_the_variables_that_it_names(box):
    box.client.new_session("s")
    env = {**STAGING, "OTHER": "unnamed", "MONITORD_SESSION_ID": "s"}
    box.cli("schedule", "add", "job", "--every", "1d", "--exec", f"{DEPLOY}; env > seen", env=env)
    box.client.wait_session(box.client.run_schedule("job")["sessionId"])
    assert lines(box, "deployed") == ["staging"] and "OTHER=unnamed" not in lines(box, "seen")


@pytest.mark.parametrize(
    "step", [f"run = '{DEPLOY}'", f"goal = 'it holds'\ncheck = '{DEPLOY}'"], ids=["run", "goal"]
)
def test_a_step_that_lost_its_variable_is_held(box, step):
    publish(box, f"[[steps]]\n{step}")
    box.client.new_session("s", exec="cat")
    box.client.pause_session("s")
    run = box.json("workflow", "run", "flow", "--session", "s", env=STAGING)
    box.reboot()
    box.client.resume_session("s")
    box.client.send("s", "go")
    until(lambda: notices(box, "held") or lines(box, "deployed"))
    assert not lines(box, "deployed") and "TARGET" in box.cli("sessions", "show", "s").stdout
    (box.state / "env").write_text("TARGET=staging\n")
    assert box.client.wait_workflow(run["id"], timeout="60s")["state"] == "done"
    assert lines(box, "deployed") == ["staging"]


def test_a_copy_starts_nothing_until_a_person_resumes_it(box, tmp_path):
    def mark(name):
        return f"echo $MONITORD_HOME >> {name}"

    publish(box, f"[[steps]]\nrun = '{mark('step')}; exec sleep 1000'")
    box.client.new_session("s", exec="cat")
    box.client.set_goal("s", "it holds", check=f"{mark('check')}; exec sleep 1000")
    box.client.send("s", "go")
    box.client.add_schedule("job", every="0.2s", exec="cat", if_=f"{mark('if')}; false")
    run = box.client.run_workflow("flow")
    until(lambda: all(lines(box, name) for name in ("step", "check", "if")))
    box.cli("daemon", "stop")
    skip = lambda folder, names: [it for it in names if it in ("jobs", "daemon.sock") or it.endswith(".sock")]  # noqa: E731
    shutil.copytree(box.state, tmp_path / "copy", ignore=skip)
    copy = Box(tmp_path, state=tmp_path / "copy")
    try:
        assert copy.client.show_schedule("job")["pausedReason"] == "copied"
        assert "copy" in copy.client.show_goal("s")["next"]
        copy.client.new_session("fresh", exec="cat")
        copy.client.send("fresh", "go")
        copy.client.wait_session("fresh")
        assert copy.client.workflow_runs(run["id"])[0]["state"] == "running"
        assert not [name for name in ("step", "check", "if") if str(copy.state) in lines(box, name)]
        copy.cli("schedule", "resume", "job", env={"MONITORD_SESSION_ID": "s"}, status=1)
        copy.client.resume_schedule("job")
        copy.client.resume_session("s")
        until(lambda: str(copy.state) in lines(box, "check") and str(copy.state) in lines(box, "if"))
        copy.kill_daemon()
        assert copy.client.show_schedule("job")["state"] == "active"
    finally:
        copy.close()


NOW = "--at 2020-01-01T00:00Z"
MONITORD = BIN / "monitord"
LOOPS = {
    "one-shot schedules": f"{MONITORD} schedule add n$$ {NOW} --exec 'sh loop' --max-turns-per-hour 0",
    "workflows with a prompt": "monitord workflow run flow --exec 'sh loop' --max-turns-per-hour 0",
    "workflows with no turn": "monitord workflow run flow",
    "conditions": f"{MONITORD} schedule add n$$ {NOW} --exec cat --if 'sh loop; false'",
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_shares_its_makers_brake(box, loop):
    publish(box, "[[steps]]\n" + ("run = 'sh loop'" if "no turn" in loop else "prompt = 'go'"))
    # It lingers, since the schedule of a session that has closed does not fire.
    (box.cwd / "loop").write_text(f"echo x >> rounds; {LOOPS[loop]}; sleep 0.2")
    box.client.new_session("s", exec="sh loop", max_turns_per_hour=3)
    box.client.send("s", "go")
    until(lambda: notices(box, "brake") or len(lines(box, "rounds")) > 4)
    assert len(lines(box, "rounds")) == 4


def test_a_schedule_that_notify_makes_has_the_brake_of_all_such_jobs(box):
    box.configure(f'notify = "{MONITORD} schedule add n$$ {NOW} --exec true --max-turns-per-hour 0"')
    box.client.new_session("s", exec="false")
    box.client.send("s", "go")
    [made] = until(lambda: [it for it in box.client.list_sessions() if it["id"] != "s"])
    assert (made["createdBy"], made["maxTurnsPerHour"]) == ("(job)", 60)


@pytest.mark.parametrize("by", ["session", "job"])
def test_nothing_automatic_undoes_the_operators_pause(box, by):
    tries = "for it in pause resume 'resume --adopt' run; do monitord schedule $it job; done 2> said"
    box.client.new_session("s", exec=tries)
    box.cli("schedule", "add", "job", "--every", "1d", "--exec", "cat", env={"MONITORD_SESSION_ID": "s"})
    box.client.pause_schedule("job")
    if by == "session":
        box.client.send("s", "go")
    else:
        box.client.add_schedule(
            "other",
            at="2020-01-01T00:00Z",
            exec="cat",
            if_=f'env -i PATH=$PATH MONITORD_HOME=$MONITORD_HOME sh -c "{tries.replace("$it", "\\$it")}"',
        )
    until(lambda: lines(box, "said").count("Only") == 3)
    assert box.client.show_schedule("job")["pausedReason"] == "operator" and not box.client.schedule_runs(
        "job"
    )


def test_a_command_that_can_never_start_ends_its_work(box):
    """No program can be given a variable this long."""
    publish(box, "[[steps]]\nrun = 'true'")
    box.client.new_session("s", exec="cat")
    with monitord.Client(box.state, env={**box.env, "HUGE": "x" * (3 << 20)}, cwd=box.cwd) as client:
        client.set_goal("s", "it holds", check="true")
        client.add_schedule("job", at="2020-01-01T00:00Z", exec="cat", if_="true")
        run = client.run_workflow("flow")
    box.client.send("s", "go")
    assert "too long" in box.client.wait_workflow(run["id"], timeout="60s")["error"]
    box.client.wait_session("s", timeout="60s")
    assert ending(box.state) == ["error"] and "too long" in notices(box, "goal.ended")[0]
    assert "too long" in until(lambda: notices(box, "schedule.paused"))[0]


@pytest.mark.anyio
async def test_a_key_that_the_client_made_up_keeps_no_old_record(state, clock, monkeypatch):
    monkeypatch.setattr("monitord.scheduler.store.RUNS_KEPT", 2)
    async with hosted(state, clock) as rig:
        await rig.client.new_session("s")
        await rig.client.add_schedule("job", every="1d", session="s")
        for key in ("mine", "auto-1", None, None):
            await rig.client.run_schedule("job", key=key)
        assert [it["number"] for it in await rig.client.schedule_runs("job")] == [1, 3, 4]
