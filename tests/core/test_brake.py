"""What a session makes shares its brake, and no automatic caller undoes what the operator has done."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monitord import Client, Refused, open_host
from monitord.sessions.model import Session
from monitord.sessions.store import DEFAULT_BRAKE, Setup, shared_limit
from tests.core.test_descent import braked, notify_with
from tests.harness import read_events, until


@pytest.fixture
def me(one_box):
    """A client that is the session `me`, whose brake is 5 turns an hour."""
    one_box.client.new_session("me", exec="true", max_turns_per_hour=5)
    with Client(one_box.state, env={**one_box.env, "MONITORD_SESSION_ID": "me"}, cwd=one_box.cwd) as client:
        yield client


def all_turns(box):
    return sum(len(box.events(it["id"], "turn.started")) for it in box.client.list_sessions())


@pytest.mark.parametrize("option", ["", "--max-turns-per-hour 0", "--max-turns-per-hour 999"])
def test_a_chain_of_new_sessions_shares_one_brake(one_box, option):
    box = one_box
    (box.cwd / "turn").write_text(
        f'monitord sessions send "$(monitord sessions new --exec "sh turn" {option})" go'
    )
    box.client.new_session("first", exec="sh turn", max_turns_per_hour=2)
    box.client.send("first", "go")
    until(lambda: all_turns(box) > 3 or braked(box, box.client.list_sessions()[-1]["id"]))
    assert all_turns(box) == 3
    assert {it["maxTurnsPerHour"] for it in box.client.list_sessions()} == {2}


def test_the_sessions_that_notify_makes_share_one_brake(one_box):
    box = one_box
    new = "monitord sessions new --exec 'exit 1' --max-turns-per-hour 2"
    notify_with(box, f'grep -q turn.failed || exit 0; monitord sessions send "$({new})" go')
    box.client.new_session("first", exec="exit 1")
    box.client.send("first", "go")
    until(lambda: all_turns(box) > 3 or braked(box, box.client.list_sessions()[-1]["id"]))
    assert all_turns(box) == 3


def test_a_persons_message_that_notify_retries_is_braked(one_box):
    box = one_box
    box.client.new_session("s", exec="exit 1", max_turns_per_hour=2)
    box.client.pause_session("s")
    message = box.client.send("s", "go")
    notify_with(box, f"monitord sessions queue retry s {message['id']} || true")
    box.client.resume_session("s")
    until(lambda: all_turns(box) > 3 or braked(box, "s"))
    assert [event["origin"] for event in box.events("s", "turn.started")] == ["user", "send", "send"]


def test_only_the_operator_ends_the_wait_for_a_retry(one_box, me):
    me.new_session("busy", exec="exit 75")
    message = me.send("busy", "go")
    one_box.turns("busy", 1)
    one_box.client.pause_session("busy")
    until(lambda: one_box.client.list_queue("busy"))
    with pytest.raises(Refused, match="tried again at"):
        me.retry_message("busy", message["id"])
    assert one_box.client.retry_message("busy", message["id"])["retryAt"] is None


@given(
    st.sampled_from(["exec", "pull"]),
    st.integers(0, 99),
    st.sampled_from(["exec", "pull"]),
    st.integers(0, 99),
    st.booleans(),
)
def test_no_session_gets_more_turns_than_its_maker_could_have(kind, most, runner, asked, default):
    maker = Session("m", kind, {}, "/", "open", None, 0, None, most, 1, "group")
    limit = shared_limit(Setup(runner, {}, "/", asked, default_brake=default), maker)
    if most or (kind, runner) == ("pull", "exec"):
        assert 0 < limit <= (most or DEFAULT_BRAKE)
    if asked and not default:
        assert 0 < limit <= asked


def test_a_session_is_told_that_it_cannot_lift_the_brake(me):
    assert "brake of 5" in me.new_session(exec="true", max_turns_per_hour=0)["warnings"][0]
    made = me.new_session(exec="true", max_turns_per_hour=3)
    assert (made["maxTurnsPerHour"], made["warnings"]) == (3, [])


def test_a_session_cannot_undo_the_operators_pause(one_box, me):
    operator = one_box.client
    me.pause_session("self")
    assert me.resume_session("self")["state"] == "idle"
    operator.pause_session("me")
    me.pause_session("self")
    for undo in (me.resume_session, me.close_session):
        with pytest.raises(Refused, match="operator has paused"):
            undo("self")
    made = me.new_session("made", exec="true")
    assert (made["state"], "operator resumes me" in made["warnings"][0]) == ("paused", True)
    me.send("made", "go on here")
    with pytest.raises(Refused, match="operator has paused"):
        me.resume_session("made")
    me.new_session("also", exec="true")
    operator.pause_session("also")
    assert not one_box.events("made", "turn.started")
    operator.resume_session("me")
    one_box.turns("made", 1)
    assert operator.show_session("also")["state"] == "paused"


def test_a_session_leaves_alone_what_it_did_not_make(one_box, me):
    one_box.client.new_session("other")
    theirs, mine = one_box.client.send("other", "theirs"), me.send("other", "mine")
    for forbidden in (
        lambda: me.close_session("other"),
        lambda: me.pause_session("other"),
        lambda: me.resume_session("other"),
        lambda: me.remove_message("other", theirs["id"]),
    ):
        with pytest.raises(Refused, match="did not make"):
            forbidden()
    assert me.remove_message("other", mine["id"])["state"] == "removed"
    assert me.close_session(me.new_session()["id"])["state"] == "closed"
    assert me.close_session("self")["state"] == "closed"


def test_a_job_with_no_session_is_not_the_operator(one_box):
    box = one_box
    steps = ["sessions resume held", "sessions close held", "notices", "run -- true", "sessions pause s"]
    script = "".join(f"monitord {step} >/dev/null; echo $? >> {box.cwd}/statuses; " for step in steps)
    notify_with(box, f"{script} touch {box.cwd}/done")
    box.client.new_session("held")
    box.client.pause_session("held")
    box.client.new_session("s", exec="exit 1")
    box.client.send("s", "go")
    until((box.cwd / "done").exists)
    assert (box.cwd / "statuses").read_text().split() == ["1", "1", "0", "0", "0"]
    assert box.client.show_session("held")["state"] == "paused"
    assert [notice["read"] for notice in box.client.notices()] == [False]


@pytest.mark.anyio
async def test_a_session_that_replaces_a_closed_one_is_still_braked(state):
    async with open_host(state) as host:
        client, sessions = host.client, host.core.sessions
        await client.new_session("first", max_turns_per_hour=1)
        await client.wake("first", "go", delay="0s")
        await client.next_message("first")
        await client.close_session("first")
        sessions.create(Setup("pull", {}, "/"), id="second", replaces=sessions.get("first"))
        await client.wake("second", "go", delay="0s")
        assert (await client.show_session("second"))["waitingOn"][0]["kind"] == "brake"


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["async", "in a thread"])
async def test_a_python_runner_that_sends_to_itself_is_braked(state, kind):
    async def again(turn):
        await host.client.send(turn.session_id, "again")

    def again_in_a_thread(turn):
        with Client(state) as client:
            client.send(turn.session_id, "again")

    async with open_host(state, runners={"r": again if kind == "async" else again_in_a_thread}) as host:
        await host.client.new_session("s", runner="r", max_turns_per_hour=3)
        await host.client.send("s", "go")
        assert (await host.client.notices(wait=True))[0]["kind"] == "brake"
        assert [it["origin"] for it in read_events(state, "s", "turn.started")] == ["user", *["send"] * 3]
