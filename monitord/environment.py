"""Which variables may be stored or inherited, and which say who a caller is."""

import os
import re
from collections.abc import Collection, Iterable, Mapping

_HARMLESS = frozenset(
    """PATH HOME USER LOGNAME SHELL LANG LANGUAGE TZ TMPDIR PYTHONPATH VIRTUAL_ENV
    XDG_CONFIG_HOME XDG_DATA_HOME XDG_STATE_HOME XDG_CACHE_HOME XDG_RUNTIME_DIR
    LC_ALL LC_COLLATE LC_CTYPE LC_MESSAGES LC_MONETARY LC_NUMERIC LC_TIME
    CLAUDE_CONFIG_DIR CODEX_HOME OPENCODE_CONFIG OPENCODE_CONFIG_DIR GH_CONFIG_DIR
    MONITORD_BACKEND MONITORD_PORTABLE MONITORD_UMASK""".split()  # noqa: SIM905
)

# These choose an account, a cluster or a toolchain, and hold no secret. A command that lost one would not fail, but
# act on the default. They are stored for the caller that had them, and no daemon inherits them.
_SELECTORS = frozenset(
    """AWS_PROFILE AWS_DEFAULT_PROFILE AWS_REGION AWS_DEFAULT_REGION AWS_CONFIG_FILE AWS_SHARED_CREDENTIALS_FILE
    CLOUDSDK_CONFIG CLOUDSDK_CORE_PROJECT CLOUDSDK_ACTIVE_CONFIG_NAME GOOGLE_CLOUD_PROJECT
    GOOGLE_APPLICATION_CREDENTIALS AZURE_CONFIG_DIR AZURE_SUBSCRIPTION_ID ARM_SUBSCRIPTION_ID
    KUBECONFIG HELM_KUBECONTEXT HELM_NAMESPACE DOCKER_CONTEXT DOCKER_HOST DOCKER_CONFIG
    COMPOSE_FILE COMPOSE_PROFILES COMPOSE_PROJECT_NAME TF_WORKSPACE PULUMI_STACK ANSIBLE_CONFIG ANSIBLE_INVENTORY
    GH_HOST GH_REPO GIT_CONFIG_GLOBAL PGHOST PGPORT PGDATABASE PGUSER PGSERVICE
    NODE_ENV RAILS_ENV RACK_ENV APP_ENV MIX_ENV DJANGO_SETTINGS_MODULE SPRING_PROFILES_ACTIVE
    CONDA_PREFIX CONDA_DEFAULT_ENV PYENV_ROOT PYENV_VERSION NVM_DIR JAVA_HOME GOPATH GOROOT
    CARGO_HOME RUSTUP_HOME RUSTUP_TOOLCHAIN CUDA_VISIBLE_DEVICES MONITORD_LIMITS""".split()  # noqa: SIM905
)

# A shell sets these itself, or they are about a terminal or a login that a reboot has ended anyway.
_EPHEMERAL = (
    r"_|PWD|OLDPWD|SHLVL|PS[0-4]|COLUMNS|LINES|(COLOR)?TERM(_\w+|INFO)?|LS_?COLORS|TMUX(_\w+)?|STY|WINDOWID"
    r"|(GIT_)?EDITOR|VISUAL|PAGER"
    r"|SSH_(TTY|CLIENT|CONNECTION)|XDG_(SESSION_\w+|SEAT|VTNR)|(ITERM|KITTY|WEZTERM|VTE|KONSOLE|GNOME|MONITORD)_\w+"
)

# What stands before a variable's name where shell text, a Makefile or a program reads that variable.
_READS = (
    r"(?:\$[{(]?[#!]?|\(\([^)\n]{0,200}?\b|\s-v\s+['\"]?|printenv(?: +\w+)* +"
    r"|(?i:env|environ)(?:\.get|\.fetch|::var)?\\?[.(\[{]+[\\'\"]*)"
)

# Where each agent names its conversation.
SESSION_VARIABLES = {
    "claude": "CLAUDE_CODE_SESSION_ID",
    "codex": "CODEX_SESSION_ID",
    "opencode": "OPENCODE_SESSION_ID",
}

# A child that inherited one of these would be taken for the session, turn or agent that they name.
_IDENTITY = frozenset(
    """MONITORD_SESSION_ID MONITORD_MESSAGE_ID MONITORD_ORIGIN MONITORD_CONVERSATION_ID
    MONITORD_MONITOR_ID MONITORD_GOAL_ID MONITORD_JOB MONITORD_WORKFLOW MONITORD_RUN_ID MONITORD_SCHEDULE
    CLAUDECODE CLAUDE_PID CLAUDE_CODE_ENTRYPOINT CLAUDE_CODE_SESSION_ID CLAUDE_CODE_SESSION_ATTENDED
    CLAUDE_CODE_MESSAGING_SOCKET CLAUDE_CODE_MESSAGING_TOKEN
    CODEX_SESSION_ID CODEX_THREAD_ID OPENCODE OPENCODE_PID OPENCODE_SESSION_ID""".split()  # noqa: SIM905
)


def harmless_part(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that an auto-started daemon inherits, and that the service's file holds."""
    return {name: value for name, value in env.items() if name in _HARMLESS}


def storable_env(env: Mapping[str, str], more: Collection[str] = ()) -> dict[str, str]:
    """The variables that may be written to disk. `more` are names that a person has added."""
    return {
        name: value
        for name, value in env.items()
        if (name in _HARMLESS or name in _SELECTORS or name in more) and value.isprintable()
    }


def worth_missing(name: str) -> bool:
    """Whether a person should hear that this variable has been lost."""
    return name.isascii() and name.isidentifier() and not re.fullmatch(_EPHEMERAL, name)


def used_in(script: str, names: Iterable[str]) -> list[str]:
    """Those of the variables that this shell text reads."""
    return [name for name in names if name in script and re.search(rf"{_READS}{name}\b", script)]


def pack(env: Mapping[str, str]) -> bytes:
    return os.fsencode("\0".join(map("=".join, env.items())))


def unpack(packed: bytes) -> dict[str, str]:
    return dict(entry.split("=", 1) for entry in os.fsdecode(packed).split("\0") if entry)


def without_identity(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name not in _IDENTITY}


def without_growth(env: Mapping[str, str], given: Mapping[str, str]) -> dict[str, str]:
    """`env` of a turn that was `given` one, less what it has added to lists such as PATH.

    The next turn adds that again, so that they would grow until no command could start.
    """

    def grew(name: str, old: str) -> bool:
        in_a_list = any(f"{gap}{old}{gap}" in f"{gap}{env[name]}{gap}" for gap in ": ")
        return in_a_list or name in ("SHLVL", "MONITORD_LIMITS")  # Such as by `nice`.

    return {**env, **{name: old for name, old in given.items() if old and name in env and grew(name, old)}}
