"""`monitord pr-checks`"""

import time
from functools import partial
from typing import TYPE_CHECKING

from monitord.cli.command import Command, Context, arg, flag, print_json
from monitord.cli.render import paint
from monitord.errors import Invalid
from monitord.text import one_line

if TYPE_CHECKING:
    from monitord.prchecks.follow import Update

_STATUS = {"pass": 0, "fail": 1, "pending": 8}
_COLOURS = {"pass": "green", "fail": "red", "pending": "yellow", "skipping": "dim"}


def _as_json(update: Update) -> dict[str, object]:
    poll = update.poll
    return {
        "result": update.report.result,
        "reason": update.report.reason,
        "final": update.final,
        "number": poll and poll.number,
        "head": poll and poll.head,
        "checks": [check._asdict() for check in poll.checks] if poll else [],
    }


def _print(update: Update) -> None:
    # Failures come last, because a follow-up and a goal's reason keep the end of long output.
    for check in sorted(update.changed, key=lambda check: check.state == "fail"):
        about = "  ".join(one_line(text, 300) for text in (check.name, check.url, check.description) if text)
        print(paint(f"{check.state:8}", _COLOURS[check.state]), about)
    # Each line starts with a word of ours, so no check's name can pass for the result.
    print(f"-- {one_line(update.report.reason, 400)}", flush=True)
    if update.final:
        print(f"RESULT {update.report.result}", flush=True)


def _run(context: Context) -> int:
    from monitord.clock import parse_duration
    from monitord.prchecks import gh
    from monitord.prchecks.follow import follow

    args = context.args
    if not 0 < (interval := parse_duration(args.interval, "--interval")) <= 3600:
        raise Invalid("--interval must be more than zero, and at most 1h.")
    if args.pr is not None and not args.pr.strip():
        raise Invalid("PR is empty.", "Leave it out to mean the current branch's pull request.")
    if args.repo and not args.pr:
        raise Invalid("--repo needs a PR.", "For example: monitord pr-checks 123 --repo OWNER/REPO")
    updates = follow(
        partial(gh.poll, args.pr and args.pr.strip(), args.repo, required=bool(args.required)),
        time.sleep,
        interval=interval,
        watch=bool(args.watch),
        fail_fast=bool(args.fail_fast),
        required=bool(args.required),
    )
    last = None
    for update in updates:
        news = update.changed or update.report != last
        if not context.json and (news or update.final):
            _print(update)
        elif context.json and (update.final or (news and args.watch)):
            print_json(_as_json(update))
        last = update.report
    assert last
    return _STATUS[last.result]


COMMANDS = [
    Command(
        "pr-checks",
        "print a pull request's checks, then RESULT pass, fail or pending, and exit 0, 1 or 8",
        "monitord pr-checks 123 --watch --required",
        [
            arg("pr", "a number, URL or branch (default: the current branch)", "PR", nargs="?"),
            flag("--watch", "print changes until every check has finished"),
            flag("--fail-fast", "with --watch, stop at the first failure"),
            flag("--required", "count only required checks"),
            arg("--repo", "[HOST/]OWNER/REPO (default: this directory's)", "R"),
            arg("--interval", "the time between polls (default: 10s)", "D", default="10s"),
        ],
        run=_run,
    )
]
