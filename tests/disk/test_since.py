"""`since`, in a log during which the clock was set back."""

import random
import time

import pytest

import monitord
from monitord.clock import DAY, HOUR, iso, stamp
from monitord.paths import Paths
from monitord.storage.reader import LogReader, parse
from tests.harness import eventually, read_events

pytestmark = pytest.mark.anyio


class SettableClock(monitord.Clock):
    """The machine's clocks, with a wall clock that can be set."""

    def __init__(self, offset=0.0):
        self.offset = offset

    def now(self):
        return time.time() + self.offset

    def monotonic(self):
        return time.monotonic()


@pytest.fixture
def anyio_backend():
    return "asyncio"


def numbers(state, since, session="s"):
    reader = LogReader(Paths(state), session, since=since)
    return [it["payload"][0] for block in reader.read() for it in parse(block) if it["type"] == "trace"]


@pytest.mark.parametrize("seed", range(3))
async def test_since_starts_where_the_clock_first_showed_that_time(state, box, seed):
    rng, clock, number = random.Random(seed), SettableClock(-DAY / 2), 0
    box.configure('[logs]\nsegment_size = "512 KiB"')
    for _ in range(4):
        async with monitord.open_host(state, clock=clock) as host:
            if not number:
                await host.client.new_session("s")
            for _ in range(10):
                with host.core.ledger.transaction():
                    for _ in range(50):
                        clock.offset += -HOUR if rng.random() < 0.003 else rng.random() * 20
                        host.core.logs.emit("s", "trace", kind="test", payload=[number, "x" * 3000])
                        number += 1
        clock.offset -= rng.choice([0, HOUR])
    stamps = [event["ts"] for event in read_events(state, "s", "trace")]
    assert stamps != sorted(stamps)
    for _ in range(40):
        since = time.time() - DAY / 2 + rng.uniform(-5, 3) * HOUR
        first = next((at for at, ts in enumerate(stamps) if ts >= stamp(since)), number)
        found = numbers(state, since)
        assert found == list(range(number - len(found), number))
        if (start := number - len(found)) != first:  # Only a step that followed that time may come earlier.
            assert start < first and stamps[start] < stamps[start - 1]


async def test_output_from_after_the_clock_went_back_is_found_by_every_reader(state, box):
    clock = SettableClock(HOUR)
    async with monitord.open_host(state, clock=clock) as host:
        client = host.client

        async def run(command):
            await client.wait_monitor((await client.start_monitor("s", command))["id"])

        await client.new_session("s")
        await run("seq 100")
        since = iso(clock.now() + 0.002)
        await eventually(lambda: iso(clock.now()) > since)
        await run("echo before")
        clock.offset = 0
        await run("seq 30000")
        wanted = ["before", *map(str, range(1, 30001))]
        assert [it["line"] async for it in client.events("s", since=since) if "line" in it] == wanted
    assert (
        box.cli("logs", "s", "--since", since, "--type", "monitor.line", "--json").stdout.count("\n") == 30001
    )


async def test_a_log_that_was_quiet_while_the_clock_went_back_misses_nothing(state):
    clock = SettableClock(-5 * HOUR)
    async with monitord.open_host(state, clock=clock) as host:
        await host.client.new_session("s")
        await host.client.trace("test", [0], session="s")
        clock.offset += 3 * HOUR
        await host.client.trace("elsewhere")
        since = clock.now()
        clock.offset -= HOUR
        await host.client.trace("test", [1], session="s")
    assert numbers(state, since) == [1]


async def test_a_clock_that_was_once_years_ahead_does_not_spoil_later_searches(state):
    clock = SettableClock(3650 * DAY)
    async with monitord.open_host(state, clock=clock) as host:
        await host.client.new_session("s")
        for number, offset in enumerate([3650 * DAY, -5 * DAY, -2 * DAY, 0]):
            clock.offset = offset
            await host.client.trace("test", [number], session="s")
    assert numbers(state, time.time() - HOUR) == [3]
