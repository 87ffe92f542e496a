"""One look at a pull request, through the user's own gh."""

import functools
import json
import os
import re
import subprocess
import time

from monitord import programs
from monitord.errors import MonitordError, NotFound
from monitord.prchecks.tracker import Check, Poll

CALL_TIMEOUT = 60
PUSH_LAG = 120  # How long GitHub gets to show a push, before its own head is believed.

# The table is read, not `gh pr checks --json`, which the gh of Debian 12 and Ubuntu 24.04 lacks.
# A description may hold tabs, so the first state that an elapsed time follows is the row's.
_ROW = re.compile(
    r"^(.*?)\t(pass|fail|pending|skipping)\t(?:-?[0-9][^\t\n]*)?\t([^\t\n]*)\t?(.*)$", re.MULTILINE
)
_NO_CHECKS = re.compile(r"no (required )?checks reported|no commit found")
_NO_ACCESS = re.compile(r"HTTP 40[13]|gh auth (login|refresh)|not accessible by|SAML|required scopes")
_NO_TARGET = re.compile(
    r"no (open )?pull requests found|Could not resolve to a|not a git repository|git remotes"
    r"|current branch|expected the .* format|argument required|invalid pull request|default remote repository"
    r"|git executable|dubious ownership"
)
_GOOD = ("SUCCESS", "NEUTRAL", "SKIPPED")
_DEAD = ("STARTUP_FAILURE", "STALE")  # These runs are over, but gh lists them as pending for ever.
_NEVER = "0001-"  # How gh starts a time that GitHub left out.
_OUTPUT_SETTINGS = ("GH_FORCE_TTY", "CLICOLOR_FORCE", "GH_DEBUG", "DEBUG")


class NoAccess(MonitordError):
    """gh is missing, or is not allowed to read the pull request. Waiting would not help."""

    status = 4


class Unanswered(Exception):
    """GitHub did not answer this time."""


def poll(pr: str | None, repo: str | None, *, required: bool) -> Poll:
    """Ask GitHub once. The head is read first, so the checks are never those of an older commit."""
    target = [*([f"--repo={repo}"] if repo else []), "--", *([pr] if pr else [])]
    fields = "number,url,state,mergeable,headRefName,headRefOid,statusCheckRollup"
    viewed = _gh("pr", "view", "--json", fields, *target)
    if viewed.returncode:
        raise _failure(viewed)
    view = json.loads(viewed.stdout)
    found = Poll(
        view["number"],
        view["headRefOid"],
        state=view["state"],
        conflicting=view["mergeable"] == "CONFLICTING",
    )
    if pushed := _unseen_push(view["headRefName"], found.head):
        return found._replace(unseen_push=pushed)

    listed = _gh("pr", "checks", *(["--required"] if required else []), *target)
    checks = [Check(*row) for row in _ROW.findall(listed.stdout)]
    if not checks and not _NO_CHECKS.search(listed.stderr):
        raise _failure(listed)
    rollup = view["statusCheckRollup"] or ()
    dead = {(run["name"], run["detailsUrl"]) for run in rollup if run.get("conclusion") in _DEAD}
    checks = [check._replace(state="fail") if (check.name, check.url) in dead else check for check in checks]
    runs = [run for run in rollup if run.get("workflowName")]  # GitHub Actions.
    checks = [_latest(check, runs, view["url"]) for check in checks]
    return found._replace(checks=tuple(sorted(checks + _hidden(checks, runs, view["url"]))))


def _latest(check: Check, runs: list[dict[str, str]], pr_url: str) -> Check:
    """The re-run of a finished check, if one is queued. gh takes a run with no start time for the oldest."""
    named = [run for run in runs if run["name"] == check.name]
    workflows = {run["workflowName"] for run in named if run["detailsUrl"] == check.url and run["conclusion"]}
    for run in named:
        queued = not run["conclusion"] and run["startedAt"].startswith(_NEVER)
        url = run["detailsUrl"]
        if queued and run["workflowName"] in workflows and _event(pr_url, url) == _event(pr_url, check.url):
            return Check(check.name, "pending", url)
    return check


def _hidden(listed: list[Check], runs: list[dict[str, str]], pr_url: str) -> list[Check]:
    """Unfinished and failed runs that gh left out of its table, although no later run replaced them.

    Old versions of gh show one run of a job that runs for both `push` and `pull_request`.
    """
    shown = {(check.name, check.url) for check in listed}
    names = {check.name for check in listed}
    hidden = []
    for run in runs:
        name, url = run["name"], run["detailsUrl"]
        if run["conclusion"] in _GOOD or name not in names or (name, url) in shown:
            continue
        twins = [twin for twin in runs if (twin["name"], twin["workflowName"]) == (name, run["workflowName"])]
        event = _event(pr_url, url)
        if not any(
            ((name, twin["detailsUrl"]) in shown or twin["startedAt"] > run["startedAt"])
            and _event(pr_url, twin["detailsUrl"]) == event
            for twin in twins
        ):
            hidden.append(Check(name, "fail" if run["conclusion"] else "pending", url))
    return hidden


def _event(pr_url: str, job_url: str) -> str | None:
    """What triggered the workflow run that a job belongs to."""
    found = re.search(r"/actions/runs/(\d+)", job_url)
    _, _, host, owner, repo, *_ = pr_url.split("/")
    return _event_of_run(host, f"repos/{owner}/{repo}/actions/runs/{found[1]}") if found else None


@functools.cache
def _event_of_run(host: str, path: str) -> str | None:
    asked = _gh("api", f"--hostname={host}", path, "--jq=.event")
    if not asked.returncode:
        return asked.stdout.strip()
    if isinstance(failure := _failure(asked), Unanswered) and "HTTP 404" not in asked.stderr:
        raise failure
    return None  # The login may not read Actions, so gh's table stands.


def _run(name: str, *args: str) -> subprocess.CompletedProcess[str]:
    """An agent can write in the project, so neither the program nor those that it starts come from there."""
    env = {key: value for key, value in os.environ.items() if key not in _OUTPUT_SETTINGS}
    project = _project()
    if not (program := programs.find(name, env.get("PATH"), project)):
        raise FileNotFoundError(name)
    env |= {**programs.INERT_GIT, "PATH": programs.trusted_path(env.get("PATH"), project)}
    return subprocess.run(
        [program, *args],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        env=env | {"GH_NO_UPDATE_NOTIFIER": "1", "LC_ALL": "C"},  # gh passes on git's translated errors.
        encoding="utf-8",
        errors="replace",
        timeout=CALL_TIMEOUT,
    )


def _project() -> list[str]:
    try:
        return programs.project_folders(os.getcwd())
    except FileNotFoundError:  # With --repo, the directory may as well be gone.
        return []


def _gh(*args: str) -> subprocess.CompletedProcess[str]:
    try:
        return _run("gh", *args)
    except subprocess.TimeoutExpired:
        raise Unanswered(f"gh gave no answer in {CALL_TIMEOUT} s") from None
    except FileNotFoundError, PermissionError:
        raise NoAccess(
            "gh, the GitHub CLI, is not on PATH, or only inside this project.",
            "Install it (https://cli.github.com), then run `gh auth login`.",
        ) from None


def _failure(call: subprocess.CompletedProcess[str]) -> Exception:
    """gh exits 1 for nearly everything, so its words decide. What is not known to be lasting is retried."""
    said = call.stderr.strip().partition("\n")[0][:300] or f"gh ended with status {call.returncode}"
    if call.returncode == 4:
        return NoAccess("gh is not logged in.", "Run `gh auth login`, or set GH_TOKEN.")
    if "rate limit" in call.stderr.lower():  # It comes as HTTP 403.
        return Unanswered(said)
    if _NO_ACCESS.search(call.stderr):
        return NoAccess(
            f"gh has no login that works here: {said}", "Run `gh auth status`, then `gh auth login`."
        )
    if _NO_TARGET.search(call.stderr):
        return NotFound(
            f"gh found no pull request: {said}", "Name one, as in `monitord pr-checks 123 --repo OWNER/REPO`."
        )
    return Unanswered(said)


def _unseen_push(branch: str, head: str) -> str | None:
    """The commit that this clone has just pushed to `branch`, if GitHub still shows another.

    For some seconds after a push GitHub answers with the old commit and its checks. Taking those for the
    result would report a failure that was just fixed, or pass code that was never tested.
    """
    try:
        refs = _run("git", "for-each-ref", "--format=%(refname)", f"refs/remotes/*/{branch}").stdout.split()
        entries = [
            _run(
                "git", "reflog", "-1", "--no-show-signature", "--date=unix", "--format=%H %gd %gs", ref, "--"
            ).stdout
            for ref in refs
        ]
    except OSError, subprocess.TimeoutExpired:  # With --repo, gh needs neither git nor a clone.
        return None
    pushes = re.findall(r"^(\w+) .*@\{(\d+)\} update by push$", "".join(entries), re.MULTILINE)
    recent: list[str] = [commit for commit, when in pushes if abs(time.time() - int(when)) < PUSH_LAG]
    return recent[0] if recent and head not in recent else None
