"""The socket itself: errors that no handler meant, a full backlog, and the timeouts of waits."""

import socket
import sys
from contextlib import ExitStack

import anyio
import pytest

import monitord
from monitord.client.connection import Connection
from monitord.paths import Paths
from monitord.sessions.caller import Caller
from monitord.sessions.operations import Params, operation
from monitord.sessions.session_api import wait_at_most
from tests.harness import eventually


@pytest.mark.anyio
async def test_a_typo_in_sql_is_a_bug_and_not_a_storage_error(tmp_path):
    class Mistaken:
        @operation("typo")
        def typo(self, params: Params, caller: Caller) -> None:
            host.core.ledger.value("SELECT nmae FROM sessions")

    async with monitord.open_host(tmp_path) as host:
        host.core.operations.add(Mistaken())
        with pytest.raises(monitord.MonitordError, match=r"hit a bug.*nmae"):
            await host.client.call("typo")
        assert [notice["kind"] for notice in await eventually(host.client.notices)] == ["bug"]


@pytest.mark.anyio
@pytest.mark.parametrize("jump", [8 * 3600, -3600])
async def test_a_waits_timeout_counts_awake_time(state, clock, jump):
    async with monitord.open_host(state, clock=clock) as host:
        reached = []
        with pytest.raises(monitord.TimedOut), wait_at_most(host.core, "1m", "something"):
            clock.jump(host, jump)
            for seconds in (59, 2):
                clock.advance(host, seconds)
                await anyio.sleep(0)
                reached.append(seconds)
        assert reached == [59]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a full backlog refuses at once")
def test_a_full_backlog_does_not_hold_a_client_for_ever(tmp_path):
    paths = Paths(tmp_path)
    with ExitStack() as stack:
        listener, waiting = (stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(2))
        listener.bind(paths.socket())
        listener.listen(0)
        waiting.connect(paths.socket())
        with pytest.raises(monitord.Unreachable, match="does not answer"):
            Connection(paths, start=False, timeout=1).call("sessions.list", {})
