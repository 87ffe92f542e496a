"""What a session's commands get, and what happens once a reboot has taken a variable."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monitord.environment import pack, unpack, used_in
from tests.harness import until

DEPLOY = 'echo "${TARGET:-production}"'


@pytest.fixture
def box(one_box):
    return one_box


def held(box):
    return until(lambda: [it["text"] for it in box.client.notices(peek=True) if it["kind"] == "held"])


def test_a_call_adds_to_the_environment_and_removes_nothing(box):
    agent = (
        'echo "$API_KEY,$ADDED,$CHANGED"; env -u API_KEY ADDED=1 CHANGED=new monitord sessions show self >&2'
    )
    box.cli("sessions", "new", "--id", "s", "--exec", agent, env={"API_KEY": "key", "CHANGED": "old"})
    for _ in range(2):
        box.client.send("s", "go")
    assert [turn["reply"] for turn in box.turns("s", 2)] == ["key,,old", "key,1,new"]


@pytest.mark.parametrize("mend", ["resume", "env file"])
def test_after_a_reboot_a_turn_that_uses_a_lost_variable_is_held(box, mend):
    box.cli("sessions", "new", "--id", "s", "--exec", DEPLOY, env={"TARGET": "staging"})
    box.reboot()
    box.client.send("s", "deploy")
    (text,) = held(box)
    assert "TARGET" in text and "`monitord sessions resume s`" in text
    assert text in box.client.show_session("s")["warnings"]
    box.cli("sessions", "resume", "s")  # This shell lacks it too.
    assert box.client.show_session("s")["queued"] == 1 and not box.events("s", "turn.started")
    if mend == "resume":
        box.cli("sessions", "resume", "s", env={"TARGET": "staging"})
    else:
        (box.state / "env").write_text("TARGET=staging\n")
    assert box.turns("s", 1)[0]["reply"] == "staging"
    assert len(held(box)) == 1


@pytest.mark.parametrize(
    ("command", "files", "is_held"),
    [
        ("./deploy", {"deploy": f"#!/bin/sh\n{DEPLOY}"}, True),
        ("make deploy", {"Makefile": "deploy:\n\techo $(TARGET)"}, True),
        ("npm run deploy", {"package.json": '{"scripts": {"deploy": "sh ci.sh"}}', "ci.sh": DEPLOY}, True),
        ("cat app.log", {"app.log": DEPLOY}, False),
    ],
)
def test_a_script_that_the_command_names_counts_too(box, command, files, is_held):
    for name, text in files.items():
        (box.cwd / name).write_text(text)
    box.cli("sessions", "new", "--id", "s", "--exec", command, env={"TARGET": "staging"})
    box.reboot()
    box.client.send("s", "deploy")
    assert held(box) if is_held else box.turns("s", 1)
    assert bool(box.events("s", "turn.started")) != is_held


def test_after_a_reboot_a_restarted_command_that_uses_a_lost_variable_is_held(box):
    box.client.new_session("s")
    start = ("sessions", "monitor", "start", "s", "--persistent", "--restart", "--command")
    box.cli(*start, DEPLOY + "; sleep 300", env={"TARGET": "staging"})
    until(lambda: box.lines("s"))
    box.reboot()
    assert "TARGET" in held(box)[0]
    box.cli("sessions", "resume", "s", env={"TARGET": "staging"})
    until(lambda: len(box.lines("s")) > 1)
    assert box.lines("s") == ["staging", "staging"]


def test_after_a_reboot_the_prompt_lists_what_was_lost_and_selectors_are_back(box):
    box.configure('stored_variables = ["STAGE"]')
    env = {
        "AWS_PROFILE": "dev",
        "KUBECONFIG": "/k",
        "STAGE": "blue",
        "DB_PASSWORD": "hunter22",
        "TERM": "xterm",
    }
    box.cli("sessions", "new", "--id", "s", "--exec", 'echo "$AWS_PROFILE $KUBECONFIG $STAGE"; cat', env=env)
    box.client.new_session("other", exec='echo "[$AWS_PROFILE]"')
    box.client.send("s", "before")
    assert "lost" not in box.turns("s", 1)[0]["reply"]
    box.reboot()
    box.cli("sessions", "send", "s", "after", env={"AWS_PROFILE": "of whoever starts the daemon"})
    reply = box.turns("s", 2)[1]["reply"]
    assert reply.startswith("dev /k blue\n") and "are not set now: DB_PASSWORD. " in reply
    box.client.send("other", "go")
    assert box.turns("other", 1)[0]["reply"] == "[]"


@pytest.mark.parametrize(
    "script",
    [
        *("deploy $TARGET", 'deploy "${TARGET:-production}"', "echo ${#TARGET}", "echo $((1 + TARGET))"),
        *("[[ -v TARGET ]]", "printenv HOME TARGET", """python -c 'import os; os.environ.get("TARGET")'"""),
        *(
            "node -e 'process.env.TARGET'",
            "awk 'BEGIN { print ENVIRON[\"TARGET\"] }'",
            "perl -e '$ENV{TARGET}'",
        ),
        *(
            "ruby -e \"ENV['TARGET']\"",
            'python -c "os.getenv(\\"TARGET\\")"',
            "make X=$TARGET.1",
            "jq -n env.TARGET",
        ),
    ],
)
def test_a_script_that_reads_a_variable_uses_it(script):
    assert used_in(script, ["TARGET", "OTHER"]) == ["TARGET"]


@pytest.mark.parametrize(
    "script",
    ["grep TARGET app.log", "echo $TARGETS $MY_TARGET", "TARGET=x ./deploy", "env TARGET=x ./deploy"],
)
def test_a_script_that_only_names_a_variable_does_not(script):
    assert used_in(script, ["TARGET"]) == []


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"))


@given(st.dictionaries(TEXT.filter(lambda name: name and "=" not in name), TEXT))
def test_a_packed_environment_comes_back_whole(env):
    assert unpack(pack(env)) == env
