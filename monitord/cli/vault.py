"""`monitord vault …`"""

import os
from collections.abc import Callable, Iterable
from typing import Any

from monitord.cli.command import Argument, Command, Context, arg, flag, note
from monitord.cli.render import fields, paint, table, when
from monitord.cli.sessions import RUNNER_ARGUMENTS
from monitord.errors import Refused
from monitord.text import harmless, one_line, plural

Json = dict[str, Any]

_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def _vault(vault: Json) -> str:
    nightly = vault["nightly"]
    return fields(
        {
            "vault": vault["dir"],
            "dreams run by": vault["runner"] or "no session",
            "nightly dream": f"at {nightly['time']} {nightly['timezone']}" if nightly else "off",
            "kept from models": [one_line(path, 2000) for path in vault["exclude"]] or None,
            "dreaming now": vault["dreaming"],
        }
    )


def _saved(saved: Json) -> str:
    verb = {"created": "Created", "appended": "Added to", "unchanged": "That text is already in"}
    return one_line(f"{verb[saved['action']]} {saved['path']}.", 2000)


def _search(context: Context) -> None:
    context.params["query"] = " ".join(context.args.query)
    context.call_and_show()


def _hits(hits: list[Json]) -> str:
    lines = []
    for hit in hits:
        lines.append(paint(one_line(hit["path"], 2000), "bold"))
        lines += [f"{excerpt['line']:6}: {one_line(excerpt['text'], 900)}" for excerpt in hit["excerpts"]]
    return "\n".join(lines) or "No note has all of those words."


def _section(title: str, count: int, lines: Iterable[str]) -> list[str]:
    shown = [f"  {one_line(line, 2000)}" for line in lines]
    more = [f"  and {count - len(shown):,} more"] * (count > len(shown))
    return [paint(f"{title} ({count:,})", "bold"), *shown, *more, ""] if count else []


def _finding(found: Json) -> str:
    what = " or ".join(found.get("candidates", ())) or found.get("target")
    why = f" ({found['reason']})" if "reason" in found else ""
    return f"{found['note']}:{found['line']}: {found['link']}{f' -> {what}' if what else ''}{why}"


def _report(report: Json) -> str:
    sections: dict[str, tuple[str, Callable[[Any], str]]] = {
        "broken": ("Broken links, or links to notes not yet written", _finding),
        "ambiguous": ("Ambiguous links", _finding),
        "repairable": ("Links that a dream will repair", _finding),
        "orphans": ("Notes that no other links to", str),
        "duplicates": ("Duplicates", lambda it: f"{it['reason']}: {', '.join(it['notes'])}"),
        "skipped": ("Not read", lambda it: f"{it['path']}: {it['reason']}"),
    }
    lines = []
    for key, (title, line) in sections.items():
        lines += _section(title, report["counts"][key], map(line, report[key]))
    total = f"{plural(report['notes'], 'note')} and {plural(report['links'], 'link')}"
    return "\n".join([*lines, f"{total}." if lines else f"{total}. Nothing to report."])


def _change(change: Json) -> str:
    others = [source["path"] for source in change["sources"] if source["path"] != change["path"]]
    moves = (f", from {', '.join(others)}" if others else "") + (
        f", into {', '.join(change['into'])}" if change["into"] else ""
    )
    return f"{change['action']} {change['path']}{moves}"


def _receipt(receipt: Json, *, diff: bool = True) -> str:
    def lines(items: Iterable[str]) -> list[str] | None:
        return [one_line(item, 2000) for item in items] or None

    made = receipt["state"] in ("applied", "undone")
    repairs = (f"{it['note']}:{it['line']}: {it['before']} -> {it['after']}" for it in receipt["repairs"])
    text = fields(
        {
            "dream": receipt["id"],
            "state": receipt["state"],
            "session": receipt["sessionId"],
            "started": when(receipt["startedAt"]),
            "ended": receipt["endedAt"] and when(receipt["endedAt"]),
            "undone": receipt["undoneAt"] and when(receipt["undoneAt"]),
            "problems": lines(receipt["problems"]),
            "changes" if made else "proposed": lines(map(_change, receipt["changes"])),
            "links": lines(repairs),
            "left alone": lines(receipt["leftAlone"]),
            "ignored": lines(receipt["ignored"]),
            "to undo": f"monitord vault undo {receipt['id']}" if receipt["state"] == "applied" else None,
        }
    )
    if diff and receipt["diff"]:
        shown = harmless(receipt["diff"]).removesuffix("\n").split("\n")
        text += "\n\n" + "\n".join(paint(line, _DIFF_COLOURS.get(line[:1])) for line in shown)
    return text


def _receipts(found: Json | list[Json]) -> str:
    if isinstance(found, dict):
        return _receipt(found)
    rows = (
        (
            it["id"],
            it["state"],
            when(it["startedAt"]),
            len(it["changes"]),
            len(it["repairs"]),
            next(iter(it["problems"]), None),
        )
        for it in found
    )
    return table(("ID", "STATE", "STARTED", "NOTES", "LINKS", "PROBLEM"), rows, "No dreams.")


def _dream(context: Context) -> None:
    # Two calls, because the second can be sent again if the daemon is killed meanwhile.
    receipt = context.call("vault.dream", dryRun=bool(context.args.dry_run), noWait=True)
    if not context.args.no_wait:
        if os.isatty(2):
            note(f"Waiting for dream {receipt['id']}. Ctrl-C leaves it running.")
        receipt = context.call("vault.wait", id=receipt["id"])
    context.show(receipt)
    if receipt["problems"]:
        raise Refused(f"The dream changed no note. {receipt['problems'][0]}")


def _undone(undone: Json) -> str:
    labels = {
        "restored": "restored",
        "removed": "removed",
        "leftAlone": "left alone",
        "copies": "old versions",
    }
    return fields({"undid": undone["id"], **{label: undone[key] or None for key, label in labels.items()}})


def _limit(about: str) -> Argument:
    return arg("--limit", about, "N", type=int)


COMMANDS = [
    Command(
        "vault init",
        "choose the folder of notes, and the agent or command that tidies it",
        "monitord vault init ~/Notes --agent claude",
        [
            arg("dir", "the folder, new or in use (default: notes in the state folder)", "DIR", nargs="?"),
            arg("--agent", "dream with this agent", choices=["claude", "codex", "opencode"]),
            arg("--exec", "dream with this shell command, in a copy, with the prompt on stdin", "CMD"),
            flag(
                "--no-sandbox", "let a dream's runner write wherever its own settings and your rights allow"
            ),
            *(it for it in RUNNER_ARGUMENTS if it[0][0] not in ("--agent", "--exec", "--cwd")),
        ],
        show=_vault,
    ),
    Command("vault show", "say where the vault is, and when it dreams", "monitord vault show", show=_vault),
    Command(
        "vault save",
        "start a note, or add to the end of the one with that title",
        "monitord vault save 'Flaky tests' 'test_login needs a free port. See [[CI]].' --tag ci",
        [
            arg("title", "the note's name, or the path of one that exists", "TITLE"),
            arg("message", "Markdown, or - to read it from stdin", "TEXT"),
            arg("--folder", "a folder inside the vault", "F"),
            arg("--tag", "a tag; repeat for several", "T", action="append"),
        ],
        show=_saved,
    ),
    Command(
        "vault search",
        "find the notes that have all these words, best first",
        "monitord vault search flaky login",
        [
            arg("query", 'words, or a "quoted phrase"', "WORD", nargs="+"),
            _limit("the most notes (default: 10)"),
        ],
        show=_hits,
        run=_search,
    ),
    Command(
        "vault read",
        "print a note",
        "monitord vault read 'Flaky tests'",
        [arg("note", "its path, or its name as in a link", "NOTE")],
        show=lambda found: harmless(found["text"]).removesuffix("\n"),
    ),
    Command(
        "vault check",
        "report broken and ambiguous links, orphans and duplicates",
        "monitord vault check --limit 20",
        [_limit("the most entries of each list (default: all)")],
        show=_report,
    ),
    Command(
        "vault dream",
        "repair links and consolidate notes now, all or nothing",
        "monitord vault dream --dry-run",
        [
            flag("--dry-run", "show the diff, and change nothing"),
            flag("--no-wait", "return once it has begun"),
        ],
        show=lambda receipt: _receipt(receipt, diff=receipt["dryRun"]),
        run=_dream,
    ),
    Command(
        "vault receipts",
        "list past dreams, newest first, or show one with its diff",
        "monitord vault receipts --note 'Flaky tests'",
        [
            arg("id", "a dream's id", "ID", nargs="?"),
            arg("--note", "only dreams whose changes include the note at this path", "PATH"),
            _limit("the most dreams (default: 20)"),
        ],
        show=_receipts,
    ),
    Command(
        "vault undo",
        "put back every byte that a dream changed",
        "monitord vault undo",
        [
            arg("id", "a dream's id (default: the latest that is applied)", "ID", nargs="?"),
            flag("--keep-edits", "go ahead if notes were edited since; their old versions go beside them"),
        ],
        show=_undone,
    ),
]
