"""Sessions that are open in a terminal get their messages there."""

import json
import re

import pytest

import monitord
from tests.agents.mock_model import Call, Fail, Hold, Say, Shell
from tests.agents.rig import AGENTS, needs_agents, until

pytestmark = needs_agents


def adopted(rig, agent, *args, install=True):
    """A terminal whose first turn has used `self`, and is over."""
    if install:
        rig.install(agent)
    rig.model.on("first words", Shell("monitord sessions show self"), Say("first answer"))
    terminal = rig.terminal(agent, *args)
    terminal.submit("first words")
    terminal.wait_for("first answer")
    assert rig.ended(1)[0]["reply"] == "first answer"
    return terminal, rig.session()


def sequence(rig, *markers):
    """The markers, in the order in which turns for them reached the model."""
    starts = {id(request): marker for marker in markers for request in rig.model.turns(marker)}
    return [starts[id(request)] for request in rig.model.requests if id(request) in starts]


@pytest.mark.parametrize("agent", AGENTS)
def test_idle_then_busy_then_closed(rig, agent):
    rig.install(agent)
    rig.model.on("remind me", Shell("monitord sessions wake self 'first bell' --delay 3s"), Say("I will"))
    rig.model.on("first bell", Shell("echo ring"), Say("heard the first"))
    terminal = rig.terminal(agent)
    terminal.submit("remind me")
    terminal.wait_for("heard the first")
    typed, woken = rig.ended(2)
    session = rig.session()
    assert (woken["status"], woken["route"], woken["reply"]) == ("done", "terminal", "heard the first")
    assert woken["usage"]["outputTokens"] == 20
    assert (typed["messageId"], typed["reply"]) == (None, "I will")
    assert len({event["conversationId"] for event in rig.events("turn.started")}) == 1

    hold = Hold(Say("long work done"))
    rig.model.on("long work", hold)
    rig.model.on("second bell", Say("heard the second"))
    terminal.submit("long work")
    assert hold.reached.wait(60)
    unwanted = rig.monitord("sessions", "send", session, "never mind")
    rig.monitord("sessions", "send", session, "second bell")
    until(lambda: len(rig.events("turn.started")) == 3, "the typed turn to be noticed")
    rig.monitord("sessions", "queue", "remove", session, unwanted["id"])
    hold.release.set()
    terminal.wait_for("heard the second")
    assert [turn["reply"] for turn in rig.ended(4)[2:]] == ["long work done", "heard the second"]

    terminal.close()
    rig.monitord("sessions", "send", session, "third bell")
    assert (rig.ended(5)[4]["status"], rig.ended(5)[4]["route"]) == ("done", "headless")
    answers = ["I will", "heard the first", "long work done", "heard the second"]
    assert rig.model.turns("third bell")[0].said("assistant") == answers
    markers = ["first bell", "long work", "second bell", "third bell"]
    assert sequence(rig, *markers, "never mind") == markers
    assert rig.monitord("notices") == []

    if agent == "codex":
        rig.run("codex", "app-server", "daemon", "stop")
    rig.headless(agent, "what happened", resume=session)
    assert rig.model.turns("what happened")[0].said("assistant") == [*answers, "ok"]


@pytest.mark.parametrize("agent", AGENTS)
def test_a_message_arrives_after_escape(rig, agent):
    terminal, session = adopted(rig, agent)
    hold = Hold(Say("too late"))
    rig.model.on("long work", Shell("monitord sessions show self"), hold)
    rig.model.on("the bell", Say("heard it"))
    terminal.submit("long work")
    assert hold.reached.wait(60)
    terminal.keys("Escape")
    if agent == "opencode":
        terminal.wait_for("again to interrupt")
        terminal.keys("Escape")
    assert rig.ended(2)[1]["error"] == "it was interrupted"
    rig.monitord("sessions", "send", session, "the bell")
    terminal.wait_for("heard it")
    assert rig.ended(3)[2]["status"] == "done"


@pytest.mark.parametrize("agent", AGENTS)
def test_a_session_that_is_opened_again_is_not_resumed_beside_it(rig, agent):
    rig.install(agent)
    rig.model.on("first words", Shell("monitord sessions show self"), Say("first answer"))
    rig.model.on("the bell", Say("heard it"))
    session = rig.headless(agent, "first words")
    rig.ended(1)
    terminal = rig.terminal(
        agent, {"claude": "--resume", "codex": "resume", "opencode": "-s"}[agent], session
    )
    terminal.wait_for("first answer")
    rig.monitord("sessions", "send", session, "the bell")
    terminal.wait_for("heard it")
    assert rig.ended(2)[1]["route"] == "terminal"


def test_a_terminal_turn_outlives_the_daemon(rig):
    _, session = adopted(rig, "claude")
    hold = Hold(Say("finished"))
    rig.model.on("the bell", Shell("echo once"), hold)
    message = rig.monitord("sessions", "send", session, "the bell")

    def logged():
        return [event["kind"] for event in rig.events("turn.output") if event["messageId"] == message["id"]]

    until(lambda: logged() == ["tool", "result"], "the tool's result")
    rig.crash_daemon()
    hold.release.set()
    assert rig.ended(2)[1]["reply"] == "finished"
    assert logged() == ["tool", "result", "text"]
    assert len(rig.model.turns("the bell")) == 1


def test_claude_without_permission_prompts_is_woken_through_its_hook(rig, anyio_backend):
    rig.env["MONITORD_BACKEND"] = anyio_backend
    rig.write(".claude/settings.json", json.dumps({"skipDangerousModePermissionPrompt": True}))
    terminal, session = adopted(rig, "claude", "--permission-mode", "bypassPermissions")
    for count, text in enumerate(("one bell", "two bells"), 2):
        rig.monitord("sessions", "send", session, text)
        assert rig.ended(count)[-1]["status"] == "done"
        rig.crash_daemon()
    terminal.close()
    until(lambda: not rig.processes("monitord hook"), "the hook to exit")


def test_clear_starts_another_session(rig):
    terminal, before = adopted(rig, "claude")
    terminal.submit("/clear")
    until(lambda: "first answer" not in terminal.screen(), "a clear screen")
    rig.monitord("sessions", "send", before, "old bell")
    assert rig.ended(2, before)[1]["route"] == "headless"
    rig.model.on("new words", Shell("monitord sessions wake self 'new bell' --delay 1s"))
    terminal.submit("new words")
    [request] = until(lambda: rig.model.turns("new bell"), "the wake")
    assert "first answer" not in request.said("assistant")
    assert len(rig.monitord("sessions", "list")) == 2


def test_a_hand_over_that_is_never_confirmed_ends_in_a_notice(rig):
    settings = {"permissions": {"defaultMode": "default"}, "crossSessionInbound": "refuse"}
    rig.write(".claude/settings.json", json.dumps(settings))
    _, session = adopted(rig, "claude")
    rig.monitord("sessions", "send", session, "the bell")
    [notice] = until(lambda: rig.monitord("notices"), "a notice", timeout=150)
    assert "never showed it" in notice["text"]
    assert [message["state"] for message in rig.monitord("sessions", "queue", "list", session)] == ["failed"]
    assert rig.model.turns("the bell") == []


def test_codex_is_woken_after_it_was_killed_in_mid_turn_and_opened_again(rig):
    terminal, session = adopted(rig, "codex")
    rig.model.on("long work", Shell("monitord sessions show self"), hold := Hold(Say("too late")))
    terminal.submit("long work")
    assert hold.reached.wait(60)
    rig.kill("bin/codex")
    assert rig.ended(2)[1]["error"] == "Codex was closed before it ended"
    rig.terminal("codex", "resume", session).wait_for("first answer")
    rig.monitord("sessions", "send", session, "the bell")
    assert (rig.ended(3)[2]["status"], rig.ended(3)[2]["route"]) == ("done", "terminal")


@pytest.mark.parametrize("agent", AGENTS)
def test_a_long_and_awkward_message_arrives_whole(rig, agent):
    rig.env["MONITORD_BACKEND"] = "trio"  # The other tests use asyncio.
    _, session = adopted(rig, agent)
    for count, lines in enumerate((1, 3000), 2):
        text = f"/bell{lines} " + "--help $(touch x) `y` 'a' \"b\" \\n é 😀 and so on\n" * lines + "the end"
        rig.run("monitord", "sessions", "send", session, "-", input=text)
        assert rig.ended(count)[-1]["status"] == "done"
        assert text in rig.model.turns(f"/bell{lines} ")[0].prompt


def test_opencode_stays_in_its_narrower_agent(rig):
    terminal, session = adopted(rig, "opencode", "--agent", "plan")
    rig.model.on("bell", Call("write", {"filePath": str(rig.project / "made"), "content": "x"}))
    rig.monitord("sessions", "send", session, "open bell")
    assert rig.ended(2)[1]["denied"]
    terminal.close()
    rig.monitord("sessions", "send", session, "closed bell")
    assert rig.ended(3)[2]["denied"]
    assert not (rig.project / "made").exists()


@pytest.mark.parametrize("agent", AGENTS)
def test_two_terminals_in_one_directory_each_get_their_own(rig, agent):
    rig.install(agent)
    terminals = {name: rig.terminal(agent) for name in ("ann", "bob")}
    for name, terminal in terminals.items():
        rig.model.on(f"I am {name}", Shell(f"monitord sessions wake self 'bell for {name}' --delay 2s"))
        rig.model.on(f"bell for {name}", Say(f"{name} heard it"))
        terminal.submit(f"I am {name}")
    for name, terminal in terminals.items():
        terminal.wait_for(f"{name} heard it")
        [request] = rig.model.turns(f"bell for {name}")
        assert re.findall("I am (ann|bob)", " ".join(request.said("user"))) == [name]


@pytest.mark.parametrize("agent", AGENTS)
def test_a_terminal_turn_that_was_refused_a_login_is_tried_again(rig, agent):
    _, session = adopted(rig, agent)
    rig.model.on(
        "the bell", Fail(403, {"type": "error", "error": {"type": "permission_error", "message": "no"}})
    )
    rig.monitord("sessions", "send", session, "the bell")
    assert rig.ended(2)[1]["status"] == "retry"
    rig.model.on("the bell", Say("heard it"))
    until(lambda: rig.events("turn.ended")[-1]["reply"] == "heard it", "the next try")


def test_a_long_queue_is_not_dropped_by_claudes_flood_limit(rig):
    _, session = adopted(rig, "claude")
    with monitord.Client(rig.state, env=rig.env) as client:
        for count in range(36):
            client.send(session, f"bell {count}")
    rig.ended(25)
    assert [turn["status"] for turn in rig.ended(37)] == ["done"] * 37
