"""Notices go to phones and chats, so they hold no secret."""

import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monitord.masking import MASK, mask, secrets_in
from tests.harness import until

TAIL = "Zx81Qw93Er27Ty64Ui50Op12"  # Tokens are built from parts, so that no scanner takes one for real.


@pytest.mark.parametrize("reboot", [False, True])
def test_no_token_in_a_command_reaches_notify(one_box, reboot):
    box, told = one_box, one_box.cwd / "told"
    box.configure(f"notify = 'cat >> {told}'")
    box.client.new_session("s")
    command = f"sleep 300 # ghp_{TAIL} deploy-key-of-mine {'x' * 29} cut-through-the-middle"
    env = {"DEPLOY_TOKEN": "deploy-key-of-mine", "DB_PASSWORD": "cut-through-the-middle"}
    box.cli(
        "sessions",
        "monitor",
        "start",
        "s",
        "--command",
        command,
        "--timeout",
        "5m" if reboot else "1s",
        env=env,
    )
    if reboot:
        box.reboot()
        box.cli("daemon", "start")
    text = until(lambda: told.exists() and told.read_text())
    assert "sleep 300" in text
    assert not [part for part in (TAIL[:8], "deploy-key", "cut-thro") if part in text]


def test_no_secret_in_a_failed_turns_output_reaches_a_notice(one_box):
    command = 'echo "no login with $SERVICE_KEY at $DATABASE_URL" >&2; exit 1'
    env = {"SERVICE_KEY": "opaque-value", "DATABASE_URL": "postgres://app:pa55word@db/app"}
    one_box.cli("sessions", "new", "--id", "s", "--exec", command, env=env)
    one_box.client.send("s", "go")
    (notice,) = until(one_box.client.notices)
    assert "no login with *** at postgres://app:***@db/app" in notice["text"]


@pytest.mark.parametrize(
    "text",
    [
        *(f"x {prefix}{TAIL} y" for prefix in ("ghp_", "github_pat_", "glpat-", "xoxb-", "sk-ant-api03-")),
        *(f"x {prefix}{TAIL} y" for prefix in ("sk-", "AIza")),
        *(
            f"x {prefix}{TAIL} y"
            for prefix in ("npm_", "hf_", "sk_live_", "eyJ", "Bearer ", "--token ", "--password=")
        ),
        f"curl -H 'Authorization: token {TAIL}' y",
        f"curl -H 'X-Api-Key: {TAIL}' y",
        f"curl -u me:{TAIL} y",
        f"curl https://x/?a=1&access_token={TAIL}&b=2",
        f"GH_TOKEN={TAIL} gh",
        f"AWS_SECRET_ACCESS_KEY='{TAIL}' aws",
        f"git clone https://me:{TAIL}@host/r",
        f"curl https://hooks.slack.com/services/T0/B0/{TAIL}",
        f"AKIA{TAIL.upper()[:16]}",
    ],
)
def test_well_known_shapes(text):
    assert TAIL[:6].lower() not in mask(text).lower() and MASK in mask(text)


@pytest.mark.parametrize(
    "text",
    [
        "Session task-runner failed: see `monitord sessions queue retry task-runner msg_5f3a9c0e1b2d4a68`.",
        'curl -H "Authorization: Bearer $TOKEN" https://example.com:8443/a@b --token "$T"',
        "docker run -u 1000:1000 img; echo $npm_config_prefix; git log e3b0c44298fc1c149afbf4c8996fb92427ae41e4",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert mask(text) == text


def test_which_variables_look_secret():
    secret = {"GH_TOKEN": "secret1", "PGPASSWORD": "secret2", "api_key": "secret3", "SENTRY_DSN": "secret4"}
    plain = {"PWD": "/home/me", "SSH_AUTH_SOCK": "/tmp/agent", "KEYBOARD": "dvorak-uk", "USE_TOKEN": "true"}
    paths = {"SSH_KEY": "/home/me/.ssh/id", "TOKEN_FILE": "/run/token", "MAX_OUTPUT_TOKENS": "1000000"}
    assert secrets_in(secret | plain | paths) == set(secret.values())


@given(st.text(string.ascii_uppercase, min_size=10, max_size=60), st.text("ab ,", max_size=20), st.data())
def test_any_ten_characters_of_a_secret_are_hidden_and_nothing_else(secret, around, data):
    start = data.draw(st.integers(0, len(secret) - 10))
    piece = secret[start : data.draw(st.integers(start + 10, len(secret)))]
    assert mask(around + piece + around, [secret]) == around + MASK + around
