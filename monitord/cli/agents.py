"""`monitord install`, `uninstall`, `doctor` and `hook`"""

from typing import Any

from monitord.cli.command import Command, Context, arg, flag

_AGENTS = ("claude", "codex", "opencode")
_TARGET = [
    arg("target", "claude, codex, opencode or service", "WHAT", choices=(*_AGENTS, "service")),
    flag("--dry-run", "list the changes, and make none"),
]


def _change(context: Context) -> None:
    from monitord.install import targets

    change = targets.install if context.command.name == "install" else targets.uninstall
    context.show(change(context.args.target, bool(context.args.dry_run)))


def _changes(result: dict[str, Any]) -> str:
    if not result["changes"]:
        return "Nothing to change."
    return "\n  ".join(["This would:" if result["dryRun"] else "Done:", *result["changes"]])


def _doctor(context: Context) -> int:
    from monitord.install.doctor import examine

    findings = examine(context.paths)
    context.show(findings)
    return int(any(finding["status"] == "problem" for finding in findings))


def _findings(findings: list[dict[str, Any]]) -> str:
    from monitord.cli.render import paint
    from monitord.text import harmless

    lines = []
    for each in findings:
        status = paint(
            f"{each['status']:8}", {"ok": "green", "note": "yellow", "problem": "red"}[each["status"]]
        )
        lines.append(f"{status} {each['subject']:9} {each['check']:9} {harmless(each['detail'])}")
        if each["fix"]:
            lines.append(f"{'':28} {harmless(each['fix'])}")
    return "\n".join(lines)


def _hook(context: Context) -> None:
    from monitord.install.hook import run_hook

    run_hook(context.args.agent)


COMMANDS = [
    Command(
        "install",
        "give an agent monitord's skill, hooks and MCP server, and install the user service",
        "monitord install claude",
        _TARGET,
        show=_changes,
        run=_change,
    ),
    Command(
        "uninstall",
        "remove all that `install` added",
        "monitord uninstall claude",
        _TARGET,
        show=_changes,
        run=_change,
    ),
    Command(
        "doctor",
        "check the daemon, its disk, ledger and `notify`, and each agent, and print the fix for each problem",
        "monitord doctor",
        show=_findings,
        run=_doctor,
    ),
    Command(
        "hook",
        "tell the daemon that an agent's turn has begun or ended; the installed hooks run this",
        "monitord hook claude",
        [arg("agent", "claude, codex or opencode", "AGENT", choices=_AGENTS)],
        run=_hook,
    ),
]
