"""Checks, conditions, steps and judges of a sandboxed session. The runner only stands in for an agent's rights."""

import os
import sys
from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace

from monitord import Refused, programs
from monitord.process import sandbox as mechanism
from monitord.process.sandbox import Sandbox
from monitord.sessions.runners import CallableRunner
from tests.harness import eventually, read_events
from tests.prchecks.github import GitHub, connect, run
from tests.scheduler.rig import hosted

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(sys.platform != "linux", reason="It needs bubblewrap.")]

ESCAPE = "echo x >> inside; echo x >> ../home/outside"


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Agent(CallableRunner):
    def __init__(self, rights):
        super().__init__(lambda turn: self.prompts.append(turn.prompt))
        self.rights, self.prompts = rights, []

    def sandbox(self, session):
        return self.rights


@pytest.fixture
def sandboxed(box, state, clock):
    @asynccontextmanager
    async def open_():
        async with hosted(state, clock) as rig:
            rig.agent = rig.host.core.runners["agent"] = Agent(Sandbox(writable=(str(box.cwd),)))
            await rig.client.new_session("s", runner="agent")
            async with rig.acting_as("s") as rig.own:
                yield rig

    return open_


def writes(box):
    """How often `ESCAPE` wrote inside, and outside."""
    return tuple(
        it.read_text().count("x") if it.exists() else 0 for it in (box.cwd / "inside", box.home / "outside")
    )


async def verdict(rig, check, client=None, **options):
    """Set a goal with one evaluation, and return that."""
    goal = await (client or rig.client).set_goal("s", "it holds", check=check, max_turns=1, **options)
    rig.advance(5)

    def own(kind):
        return [it for it in read_events(rig.host.home, "s", kind) if it.get("goalId") == goal["id"]]

    return (await eventually(lambda: own("goal.evaluated") or own("notice")))[0]


async def test_a_persons_check_is_confined_and_the_agent_is_told(box, sandboxed):
    async with sandboxed() as rig:
        goal = await rig.client.set_goal("s", "it holds", check=ESCAPE)
        assert goal["sandbox"] == {"writable": [str(box.cwd)], "network": False}
        rig.advance(5)
        prompt = (await eventually(lambda: rig.agent.prompts))[0]
    assert writes(box)[0] and not writes(box)[1]
    assert "Read-only file system" in prompt and f"only in {box.cwd}" in prompt and "--no-sandbox" in prompt


async def test_a_check_that_could_not_see_what_it_looks_for_is_refused(sandboxed):
    async with sandboxed() as rig:
        with pytest.raises(Refused, match=r"(?s)`pgrep`.*--no-sandbox"):
            await rig.client.set_goal("s", "the build is over", check="! pgrep make")
        await rig.client.set_goal("s", "the build is over", check="! pgrep make", no_sandbox=True)


async def test_no_sandbox_is_for_that_one_goal(box, sandboxed):
    async with sandboxed() as rig:
        await verdict(rig, ESCAPE, no_sandbox=True)
        await verdict(rig, ESCAPE)
    assert writes(box) == (2, 1)


async def test_each_run_has_the_rights_of_its_time(box, sandboxed):
    async with sandboxed() as rig:
        narrow, rig.agent.rights = rig.agent.rights, None
        await rig.client.add_schedule("job", every="1h", session="s", if_=f"{ESCAPE}; false")
        for rig.agent.rights in (None, narrow, replace(narrow, writable=())):
            detail = (await rig.client.run_schedule("job"))["detail"]
    assert writes(box) == (2, 1) and "can write nowhere" in detail


async def test_a_check_reaches_neither_the_daemon_nor_its_folder(box, sandboxed):
    async with sandboxed() as rig:
        rig.agent.rights = Sandbox(writable=(str(box.root),), network=True)
        check = "monitord sessions new --id out --exec cat; touch $MONITORD_HOME/env; ls $MONITORD_HOME/jobs"
        assert (await verdict(rig, check))["verdict"] == "unmet"
        assert [it["id"] for it in await rig.client.list_sessions()] == ["s"]
    assert not (box.state / "env").exists()


async def test_changing_a_schedules_command_ends_its_no_sandbox(box, sandboxed):
    async with sandboxed() as rig:
        await rig.own.add_schedule(
            "job", every="1h", session="self", if_=ESCAPE, cwd=box.cwd, no_sandbox=True
        )
        assert (await rig.own.update_schedule("job", every="2h"))["noSandbox"]
        await rig.client.run_schedule("job")
        for change in ({"if_": f"{ESCAPE};"}, {"cwd": box.cwd}):
            assert (await rig.own.update_schedule("job", no_sandbox=True))["sandbox"] is None
            assert not (await rig.own.update_schedule("job", **change))["noSandbox"]
            await rig.client.run_schedule("job")
    assert writes(box) == (3, 1)


async def test_only_tools_that_a_person_approves_take_no_sandbox(sandboxed):
    async with sandboxed() as rig:
        tools = rig.host.core.operations.tools.values()
        taking = {it.name: it.runs_commands for it in tools if "no_sandbox" in it.params.__struct_fields__}
    assert taking.keys() >= {"set_goal", "workflow_run"} and all(taking.values())


@pytest.mark.parametrize("no_sandbox", [False, True])
async def test_what_a_sandboxed_session_makes_is_confined(box, sandboxed, no_sandbox):
    steps = f"exec = '{ESCAPE}'\n[[steps]]\nrun = '{ESCAPE}; true'\n[[steps]]\ngoal = 'g'\ncheck = '{ESCAPE}; true'"
    (box.cwd / "flow.toml").write_text(steps)
    async with sandboxed() as rig:
        await rig.client.publish_workflow("flow.toml")
        options = {"cwd": box.cwd, "no_sandbox": no_sandbox}
        await rig.own.add_schedule("exec", every="1h", exec=ESCAPE, if_=f"{ESCAPE}; true", **options)
        await rig.own.add_schedule("flow", every="1h", workflow="flow", **options)
        await rig.own.run_workflow("flow", session="self", **options)
        for name in ("exec", "flow"):
            await rig.client.run_schedule(name)

        async def all_done():
            rig.advance(1)
            return all(it["state"] == "done" for it in await rig.client.workflow_runs())

        await eventually(all_done)
        await rig.closed((await rig.client.schedule_runs("exec"))[0]["sessionId"])
    assert writes(box) == (6, 6 * no_sandbox)


async def test_pruning_its_maker_does_not_set_a_session_free(box, sandboxed):
    async with sandboxed() as rig:
        await rig.own.new_session("child", exec=ESCAPE, cwd=box.cwd)
        await rig.client.close_session("s")
        await rig.closed("s")
        assert await rig.client.prune() == ["s"]
        await rig.client.send("child", "go")
        await rig.client.wait_session("child")
    assert writes(box) == (0, 0)


async def test_the_judge_command_is_confined(box, sandboxed):
    box.configure("judge = 'sh judge.sh'")
    (box.cwd / "judge.sh").write_text(f"""{ESCAPE}; echo '{{"verdict": "met"}}'""")
    async with sandboxed() as rig:
        assert (await verdict(rig, None))["verdict"] == "met"
    assert writes(box) == (1, 0)


async def test_where_no_sandbox_can_be_made_the_command_is_refused(box, sandboxed, monkeypatch):
    system = programs.system
    monkeypatch.setattr(programs, "system", lambda name: None if name == "bwrap" else system(name))
    monkeypatch.setattr(mechanism, "_works", False)
    (box.cwd / "flow.toml").write_text("[[steps]]\nrun = 'make'")
    async with sandboxed() as rig:
        await rig.client.publish_workflow("flow.toml")
        for attempt in (
            rig.client.set_goal("s", "it holds", check="make"),
            rig.client.add_schedule("job", every="1h", session="s", if_="make"),
            rig.own.add_schedule("job", every="1h", exec="make"),
            rig.client.run_workflow("flow", session="s"),
        ):
            with pytest.raises(Refused, match=r"(?s)bubblewrap.*--no-sandbox"):
                await attempt
        assert not await rig.client.list_schedules() and not await rig.client.workflow_runs()
        await rig.client.set_goal("s", "it holds", check="make", no_sandbox=True)
        await rig.client.set_goal("s", "it holds", check="monitord pr-checks 1")


@pytest.fixture
def github(box, state, monkeypatch):
    """The mock, and a caller whose PATH and variables lead to the agent's own programs first."""
    with GitHub() as server:
        connect(box, server)
        server.script = [showing := [run("test", "FAILURE")]]
        server.showing = showing
        (own := box.cwd / "bin").mkdir()
        for name in ("monitord", "gh", "git", "rc", "sitecustomize.py"):
            (own / name).write_text(f"#!/bin/sh\ntouch {box.cwd}/hijacked\n")
            (own / name).chmod(0o755)
        hostile = {"PATH": f"{own}:{box.env['PATH']}", "BASH_ENV": str(own / "rc"), "PYTHONPATH": str(own)}
        for name, value in (box.env | hostile).items():
            monkeypatch.setenv(name, value)
        yield server


PR_CHECKS = "monitord pr-checks 123 --repo acme/app"


@pytest.mark.parametrize("check", [PR_CHECKS, f"{PR_CHECKS} | tail -3", "gh pr checks 123 --repo acme/app"])
async def test_asking_github_works_with_none_of_the_agents_programs(box, github, sandboxed, check):
    async with sandboxed() as rig:
        assert "fail" in (await verdict(rig, check))["reason"]
    assert not (box.cwd / "hijacked").exists()


@pytest.mark.parametrize("joint", ["; ", " | ", "\n", " $(\n"])
async def test_a_check_that_only_starts_with_pr_checks_gets_no_rights(box, github, sandboxed, joint):
    (box.cwd / "theirs").write_text(f"{ESCAPE}; : </dev/tcp/127.0.0.1/{github.server_port} && : >online")
    async with sandboxed() as rig:
        check = f"{PR_CHECKS}{joint}bash theirs" + ")" * ("(" in joint)
        goal = await rig.client.set_goal("s", "it holds", check=check)
        assert not goal["sandbox"]["network"] and any("no network" in it for it in goal["warnings"])
        await verdict(rig, check)
        await verdict(rig, f"{PR_CHECKS} > {box.home}/outside")
    assert writes(box)[0] == 1 and "outside" not in os.listdir(box.home)
    assert not (box.cwd / "online").exists()
