"""Timeouts, silence and pacing count awake time. Wakes keep the wall clock."""

import anyio
import pytest

from monitord import open_host
from monitord.clock import HOUR, MINUTE
from tests.harness import eventually, read_events

pytestmark = pytest.mark.anyio

WAIT = "until [ -e go ]; do sleep 0.02; done"


async def settled(host):
    for _ in range(3):
        await host.client.status()
        await anyio.sleep(0.02)


async def start_work(host, state):
    await host.client.new_session("s", exec=WAIT, turn_timeout="30m")
    await host.client.send("s", "work")
    await eventually(lambda: read_events(state, "s", "turn.started"))
    await host.client.new_session("w")
    return (await host.client.start_monitor("w", WAIT, timeout="30m", on_silence="20m", on_exit=True))["id"]


@pytest.mark.parametrize("restart", [False, True])
async def test_a_sleep_times_nothing_out_and_brings_wakes_due(state, clock, box, restart):
    async def check(host):
        assert (await host.client.next_message("w", timeout="1m"))["text"] == "morning"
        await settled(host)
        assert await host.client.list_queue("w") == []
        (box.cwd / "go").touch()
        assert (await host.client.wait_monitor(monitor))["state"] == "exited"
        assert (await eventually(lambda: read_events(state, "s", "turn.ended")))[0]["status"] == "done"

    async with open_host(state, clock=clock) as host:
        monitor = await start_work(host, state)
        await host.client.wake("w", "morning", delay="7h")
        clock.jump(host, 8 * HOUR)
        if not restart:
            return await check(host)
    async with open_host(state, clock=clock) as host:
        await check(host)


@pytest.mark.parametrize("jump", [-HOUR, 8 * HOUR])
async def test_timeouts_and_silence_come_after_their_awake_time(state, clock, jump):
    async with open_host(state, clock=clock) as host:
        monitor = await start_work(host, state)
        clock.advance(host, 10 * MINUTE)
        clock.jump(host, jump)
        clock.advance(host, 9 * MINUTE)
        assert await host.client.list_queue("w") == []
        clock.advance(host, 2 * MINUTE)
        assert "silent" in (await host.client.next_message("w"))["text"]
        assert (await host.client.show_monitor(monitor))["state"] == "running"
        clock.advance(host, 10 * MINUTE)
        assert (await host.client.wait_monitor(monitor))["state"] == "timeout"
        assert (await eventually(lambda: read_events(state, "s", "turn.ended")))[0]["reason"] == "timeout"


@pytest.mark.parametrize("jump", [-HOUR, 8 * HOUR])
async def test_a_follow_up_keeps_its_pace_and_a_wake_its_time(state, clock, box, jump):
    async with open_host(state, clock=clock) as host:
        client = host.client
        await client.new_session("s", exec="cat")
        await client.start_monitor(
            "s", f"echo E; {WAIT}; echo E; sleep 300", on_line="E", cooldown="5m", timeout="1h"
        )
        await eventually(lambda: client.list_queue("s"))
        clock.advance(host, 2)
        await eventually(lambda: read_events(state, "s", "turn.ended"))
        wake = await client.wake("s", "tomorrow", delay="1d")
        (box.cwd / "go").touch()
        await eventually(lambda: len(read_events(state, "s", "monitor.matched")) == 2)
        clock.jump(host, jump)
        clock.advance(host, 4 * MINUTE)
        await settled(host)
        assert len(read_events(state, "s", "turn.started")) == 1
        clock.advance(host, MINUTE)
        await eventually(lambda: len(read_events(state, "s", "turn.ended")) == 2)
        assert [message["runAt"] for message in await client.list_queue("s")] == [wake["runAt"]]


async def test_messages_keep_their_order_when_the_clock_goes_back(state, clock):
    async with open_host(state, clock=clock) as host:
        await host.client.new_session("s")
        await host.client.send("s", "first")
        clock.advance(host, 1)
        clock.time, clock.jumped = clock.time - HOUR, -HOUR  # The timer has not seen it yet.
        await host.client.send("s", "second")
        assert [(await host.client.next_message("s"))["text"] for _ in range(2)] == ["first", "second"]


async def test_a_wake_that_was_due_stays_due_when_the_clock_goes_back(state, clock):
    async with open_host(state, clock=clock) as host:
        await host.client.new_session("s")
        await host.client.wake("s", "due", delay="1m")
        clock.advance(host, 2 * MINUTE)
        clock.jump(host, -HOUR)
        await host.client.wake("s", "later", delay="30m")
        assert (await host.client.next_message("s", timeout="0s"))["text"] == "due"


@pytest.mark.parametrize("jump", [-HOUR, 8 * HOUR])
async def test_the_brake_holds_for_an_hour_of_awake_time(state, clock, jump):
    async with open_host(state, clock=clock, runners={"r": lambda request: "ok"}) as host:
        await host.client.new_session("s", runner="r", max_turns_per_hour=1)
        for _ in range(2):
            await host.client.wake("s", "again", run_at="2020-01-01T00:00:00Z")
        await eventually(lambda: read_events(state, "s", "notice"))
        clock.jump(host, jump)
        clock.advance(host, 59 * MINUTE)
        await settled(host)
        assert len(read_events(state, "s", "turn.started")) == 1
        clock.advance(host, 2 * MINUTE)
        await eventually(lambda: len(read_events(state, "s", "turn.ended")) == 2)


async def test_a_retry_is_not_stalled_when_the_clock_goes_back(state, clock):
    async with open_host(state, clock=clock) as host:
        await host.client.new_session("s", exec="[ -e tried ] || { touch tried; exit 75; }")
        await host.client.send("s", "go")
        await eventually(lambda: read_events(state, "s", "turn.ended"))
        clock.jump(host, -HOUR)
        clock.advance(host, 3)
        await eventually(
            lambda: [it["status"] for it in read_events(state, "s", "turn.ended")] == ["retry", "done"]
        )
