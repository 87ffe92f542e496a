"""Rules for starting an agent that are too many to try with the real ones."""

import subprocess
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monitord.agents import codex_config, codex_sandbox
from monitord.agents.agent import Conversation
from monitord.agents.codex import Codex
from monitord.agents.launch import Launcher
from monitord.agents.sandboxes import SandboxRules

TEXT = st.text(st.characters(exclude_categories=["Cs"]), max_size=6)
VALUES = st.recursive(
    TEXT | st.booleans() | st.integers(-9, 9) | st.lists(TEXT, max_size=2),
    lambda inner: st.dictionaries(TEXT | st.sampled_from("abc"), inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(st.sampled_from(["a", "b_c"]), VALUES))
def test_overrides_mean_the_same_when_they_are_written_again(table):
    assert codex_config.overrides_in(["codex", *codex_config.as_options(table)]) == table


@pytest.mark.parametrize(
    "override",
    [
        "model_providers.x.experimental_bearer_token=SECRET",
        'model_providers.x={name="x",http_headers={name="SECRET"},query_params={key="SECRET"}}',
        "model_providers.x.base_url=https://me:SECRET@example.invalid/v1",
        "openai_base_url=https://example.invalid/SECRET0123456789abcdef/v1",
        'mcp_servers.x={command="serve",args=["--key","SECRET"],env={name="SECRET"}}',
        "mcp_servers.x.url=https://example.invalid/SECRET",
        "shell_environment_policy.set.TOKEN=SECRET",
        "a_key_of_next_year=SECRET",
    ],
)
def test_no_secret_is_stored_and_no_restriction_is_lost(override):
    limits = ["--disable", "apps", "-cweb_search=disabled", "-c", 'mcp_servers.y.disabled_tools=["rm"]']
    kept = codex_config.without_secrets(codex_config.overrides_in(["codex", "-c", override, *limits]))
    assert "SECRET" not in str(kept)
    assert codex_config.merged(kept, codex_config.overrides_in(["codex", *limits])) == kept
    assert kept["mcp_servers"].get("x", {"enabled": False})["enabled"] is False


def test_a_record_in_an_unknown_shape_gives_no_rights():
    settings = {"model": "m", "cwd": "/p", "permission_profile": {"type": "of next year"}}
    assert "--sandbox=read-only" in codex_sandbox.resume_options(settings)
    assert codex_sandbox.recorded_rules(settings, {}) == SandboxRules()


def test_the_newest_rollout_is_found_by_its_id_not_by_its_local_time(tmp_path):
    thread, older, newer = (f"0{number}a2e728-f0cf-73e1-923a-71d9ab794c81" for number in (1, 2, 3))
    paths = []
    for day, suffix in (("01/05", ""), ("02/02", f"_{older}"), ("02/01", f"_{newer}")):
        paths.append(tmp_path / f"sessions/2027/{day}/rollout-2027-01-05T10-00-00-{thread}{suffix}.jsonl")
        paths[-1].parent.mkdir(parents=True)
        paths[-1].touch()
    conversation = Conversation(thread, "/", {"CODEX_HOME": str(tmp_path)}, {"transcript": str(paths[0])})
    assert Codex().transcript(conversation) == str(paths[2])


def test_what_may_be_read_inside_a_hidden_folder_stays_readable(tmp_path):
    for name in ("work/[project]/a.env", "work/other/x", "keys/x"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    project = tmp_path / "work/[project]"
    rules = SandboxRules(writable=[str(project)], unreadable=[str(tmp_path), f"{project}/**/*.env"])
    assert rules.sandbox().unreadable == (f"{tmp_path}/keys", f"{tmp_path}/work/other", f"{project}/a.env")


def launcher(home, cwd, *, arguments=(), env=None, **options):
    env = {"HOME": str(home), "PATH": f"{home}/.local/bin:/usr/bin:/bin", **(env or {})}
    arguments = [*arguments, "-c", "sandbox_workspace_write.exclude_slash_tmp=true"]
    return Launcher(Codex(), Conversation("", str(cwd), env, {"agentArgs": arguments, **options}))


def test_a_session_in_the_home_folder(tmp_path):
    program = tmp_path / ".local/bin/codex"
    program.parent.mkdir(parents=True)
    program.touch(0o755)
    sandboxed = {"arguments": ["-s", "workspace-write"]}
    recorded = {"program": str(program), "programAt": program.stat().st_ctime}
    assert launcher(tmp_path, tmp_path, arguments=["--yolo"]).program() == [str(program)]
    assert launcher(tmp_path, tmp_path, **sandboxed).program() is None
    assert launcher(tmp_path, tmp_path, **sandboxed, **recorded).program() == [str(program)]
    while program.stat().st_ctime == recorded["programAt"]:
        program.write_text("changed")
    assert launcher(tmp_path, tmp_path, **sandboxed, **recorded).program() is None
    # Nor may it run once the session's rights have been narrowed.
    assert launcher(tmp_path, tmp_path, writable=[str(tmp_path)], **recorded).program() is None


def test_an_interpreter_that_took_the_agents_name_is_not_its_program(tmp_path):
    assert launcher(tmp_path, tmp_path, program="/bin/sh", programAt=time.time()).program() is None


@pytest.mark.parametrize(
    ("name", "value", "withheld"),
    [
        ("NODE_OPTIONS", "--require ./hook.js", True),
        ("NODE_OPTIONS", "--import=file://{project}/hook.js", True),
        ("NODE_OPTIONS", "--max-old-space-size=4096 --use-openssl-ca -r /opt/hook.js", False),
        ("LD_PRELOAD", "/usr/lib/a.so {project}/b.so", True),
        ("LD_LIBRARY_PATH", "/usr/lib:", True),
        ("PYTHONPATH", "src", True),
        ("VIRTUAL_ENV", "{project}/.venv", False),
    ],
)
def test_a_variable_that_loads_the_sessions_code_is_kept_from_the_agent(tmp_path, name, value, withheld):
    env = {name: value.format(project=tmp_path / "project")}
    found = launcher(tmp_path, tmp_path / "project", env=env)
    assert (name not in found.command(["true"], "/", env).env) == withheld


def test_a_secret_argument_arrives_whole_and_is_in_no_file_or_variable(tmp_path):
    secret = "SECRET '$(x)' \n\\"
    conversation = Conversation("", str(tmp_path), {"HOME": str(tmp_path)}, {"flags": ["a"]}, ["a", secret])
    argv = ["/bin/sh", "-c", 'printf %s "$1$2"; /usr/bin/env | /usr/bin/grep ARGUMENT', "sh", "a", secret]
    command = Launcher(Codex(), conversation).command(argv, "/", {})
    assert "SECRET" not in command.script
    ran = subprocess.run(["/bin/sh", "-c", command.script], env=command.env, capture_output=True, text=True)
    assert ran.stdout == "a" + secret
