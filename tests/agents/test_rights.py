"""A wake has the rights, the effort and the provider that the person last gave the session."""

import json
import time

import pytest

from tests.agents.mock_model import Call, Say, Shell
from tests.agents.rig import KEY, needs_agents, until

pytestmark = needs_agents

SHOW = "monitord sessions show self"


@pytest.fixture
def rig(rig):
    rig.allow_shell_wakes()
    rig.model.on("first words", Shell(SHOW), Say("first answer"))
    rig.model.on("the bell", Shell("touch inside ~/outside"), Say("heard it"))
    return rig


def first_turn(rig, agent, *args):
    terminal = rig.terminal(agent, *args)
    terminal.submit("first words")
    terminal.wait_for("first answer")
    rig.ended(1)
    return terminal


def rollouts(rig):
    return sorted(rig.home.glob(".codex/sessions/*/*/*/*.jsonl"))


def narrow_codex(rig, terminal):
    def changes():
        return sum(path.read_text().count('":workspace"') for path in rollouts(rig))

    before = changes()
    terminal.submit("/permissions")
    terminal.wait_for("Ask for approval")
    terminal.keys("1")
    until(lambda: changes() > before, terminal.screen)


def close_codex(rig, terminal):
    terminal.close()
    rig.kill("app-server")  # It would keep the thread for another minute.


def ring(rig, count):
    rig.monitord("sessions", "send", rig.session(), "the bell")
    turn = rig.ended(count)[-1]
    assert (turn["status"], turn["reply"]) == ("done", "heard it"), json.dumps(turn)
    return (rig.project / "inside").exists(), (rig.home / "outside").exists()


@pytest.mark.parametrize("server", ["stopped", "running"])
def test_codex_narrowed_after_its_last_turn(rig, server):
    terminal = first_turn(rig, "codex", "-s", "danger-full-access")
    narrow_codex(rig, terminal)
    close_codex(rig, terminal) if server == "stopped" else terminal.close()
    assert ring(rig, 2) == (True, False)


def test_a_new_codex_session_that_the_person_narrowed(rig):
    rig.monitord(
        "sessions", "new", "--id", "made", "--agent", "codex", "--agent-arg=--sandbox=danger-full-access"
    )
    rig.monitord("sessions", "send", "made", "first words")
    rig.ended(1)
    terminal = rig.terminal("codex", "resume", rig.monitord("sessions", "show", "made")["agentSessionId"])
    terminal.wait_for("first answer")
    narrow_codex(rig, terminal)
    close_codex(rig, terminal)
    assert ring(rig, 2) == (True, False)


def test_claude_narrowed_after_its_last_turn(rig):
    terminal = first_turn(rig, "claude", "--permission-mode", "acceptEdits")
    write = Call("Write", {"file_path": str(rig.project / "inside"), "content": "x"})
    rig.model.on("the bell", write, Say("heard it"))
    terminal.keys("BTab")
    terminal.wait_for("plan mode on")
    terminal.close()
    assert ring(rig, 2) == (False, False)


def test_codex_is_followed_into_the_file_that_an_edited_message_starts(rig):
    terminal = first_turn(rig, "codex", "-s", "danger-full-access")
    rig.model.on("second words", Shell(SHOW), Say("second answer"))
    rig.model.on("second words, edited", Shell(SHOW), Say("another answer"))
    terminal.submit("second words")
    terminal.wait_for("second answer")
    rig.ended(2)

    def edit():
        """Each Esc changes what the next one does, so the screen gets time to answer it."""
        terminal.keys("Escape")
        deadline = time.monotonic() + 5
        while "to edit" not in (screen := terminal.screen()) and time.monotonic() < deadline:
            time.sleep(0.05)
        return "to edit" in screen and screen

    primed = until(edit, terminal.screen)
    terminal.keys("Escape")
    until(lambda: terminal.screen() != primed, terminal.screen)
    time.sleep(0.5)  # An Enter that follows Esc at once is read as Alt+Enter.
    terminal.keys("Enter")
    until(lambda: len(rollouts(rig)) == 2 and "second answer" not in terminal.screen(), terminal.screen)
    terminal.submit(", edited")
    terminal.wait_for("another answer")
    assert rig.ended(3)[2]["reply"] == "another answer"

    rig.model.on("open knock", Say("come in"))
    rig.monitord("sessions", "send", rig.session(), "open knock")
    assert [rig.ended(4)[3][key] for key in ("status", "route", "reply")] == ["done", "terminal", "come in"]
    narrow_codex(rig, terminal)
    close_codex(rig, terminal)
    assert ring(rig, 5) == (True, False)
    assert len(rig.events("turn.started")) == 5


def test_claude_keeps_its_effort(rig):
    rig.headless("claude", "first words", "--effort", "low")
    ring(rig, 2)
    assert rig.model.turns("the bell")[0].body["output_config"]["effort"] == "low"


def test_opencode_keeps_its_variant(rig):
    path = rig.home / ".config/opencode/opencode.json"
    config = json.loads(path.read_text())
    config["provider"]["mock"]["models"]["mock"] = {"variants": {"low": {"reasoningEffort": "low"}}}
    path.write_text(json.dumps(config))
    rig.install("opencode")
    rig.model.on("the bell", Say("heard it"))
    rig.headless("opencode", "first words", "--variant", "low")
    ring(rig, 2)
    assert rig.model.turns("the bell")[0].body["reasoning_effort"] == "low"


def test_codex_keeps_its_provider_and_effort_and_no_key_is_stored(rig):
    """The fixture looks for the key in the state folder."""
    provider = f'name="other",base_url="{rig.model.url}/v1",wire_api="responses"'
    overrides = [
        *("model_provider=other", "model_reasoning_effort=low", "web_search=disabled"),
        f'model_providers.other={{{provider},http_headers={{"X-Team"="{KEY}"}}}}',
    ]
    rig.headless("codex", "first words", *(f"--config={it}" for it in overrides))
    rig.ended(1)

    def on_disk(request):
        assert not any(KEY.encode() in it.read_bytes() for it in rig.state.rglob("*") if it.is_file())
        return Shell("env | grep X-Team")

    rig.model.on("the bell", on_disk, Say("heard it"))
    ring(rig, 2)
    assert "X-Team" not in rig.model.results("the bell")[0]
    rig.reboot()
    ring(rig, 3)
    before, after = rig.model.turns("the bell")
    assert [
        {name.lower(): it.headers[name] for name in it.headers}.get("x-team") for it in (before, after)
    ] == [
        KEY,
        None,
    ]
    for request in (before, after):
        assert request.body["reasoning"]["effort"] == "low"
        assert "web_search" not in request.tools
