"""What `vault check` reports."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import msgspec

from monitord.vault.graph import Graph
from monitord.vault.receipts import Record
from monitord.vault.repair import Guesser, loose_name

_MAX_CANDIDATES = 10


class Finding(Record, omit_defaults=True):
    note: str
    line: int
    link: str
    reason: str | None = None
    target: str | None = None
    candidates: list[str] | None = None


class Duplicates(Record):
    reason: str
    notes: list[str]


class Skipped(Record):
    path: str
    reason: str


class Report(Record):
    notes: int
    links: int
    broken: list[Finding]
    ambiguous: list[Finding]
    repairable: list[Finding]
    orphans: list[str]
    duplicates: list[Duplicates]
    skipped: list[Skipped]


def check(graph: Graph, earlier: Mapping[str, str]) -> Report:
    skipped = [Skipped(*item) for item in sorted({**graph.skipped, **graph.unread}.items())]
    report = Report(len(graph.hashes), 0, [], [], [], [], [], skipped)
    guesser, linked = Guesser(graph, earlier), set()
    for source, link in graph.links():
        where = source, link.line, link.target
        if found := graph.find(link, source):
            target, reason, rivals = found.path, None, found.rivals
        elif graph.leaves(link, source):
            continue
        else:
            reason, rivals = guesser.candidates(link, source)
            target = rivals[0] if len(rivals) == 1 else ""
        report.links += 1
        if target != source:
            linked.add(target)
        if target and not graph.has(target, link.anchor):
            missing = "no such block" if link.anchor.startswith("^") else "no such heading"
            report.broken.append(Finding(*where, missing, target))
        elif len(rivals) > 1:
            report.ambiguous.append(Finding(*where, reason, target or None, rivals[:_MAX_CANDIDATES]))
        elif not target:
            namesakes = graph.ending_in(link.path.rpartition("/")[2])[:_MAX_CANDIDATES]
            report.broken.append(Finding(*where, "no such file", None, namesakes or None))
        elif not found and graph.can_rewrite(link, source):
            report.repairable.append(Finding(*where, reason, target))
        elif not found:
            report.broken.append(Finding(*where, "no such file", None, [target]))
    linked.update(graph.file_of(link, "") or "" for _, link in graph.settings.named)
    # Nothing is meant to link to a template or a daily note, and they are alike by design.
    ordinary = [
        path
        for path in graph.hashes
        if not graph.template_setting(path) and not graph.settings.is_periodic(path)
    ]
    report.orphans = [path for path in ordinary if path not in linked]
    report.duplicates = [
        *_alike(ordinary, "same text", lambda path: graph.notes[path].body),
        *_alike(ordinary, "same name", loose_name),
    ]
    return report


def shortened(report: Report, limit: int | None) -> dict[str, object]:
    """The report with each list cut to `limit`, and their full lengths as `counts`."""
    fields = msgspec.structs.asdict(report)
    lists = {name: value for name, value in fields.items() if isinstance(value, list)}
    counts = {name: len(value) for name, value in lists.items()}
    return {**fields, **{name: value[:limit] for name, value in lists.items()}, "counts": counts}


def _alike(notes: list[str], reason: str, key: Callable[[str], str]) -> list[Duplicates]:
    groups = defaultdict(list)
    for path in notes:
        groups[key(path)].append(path)
    return [Duplicates(reason, paths) for value, paths in groups.items() if value and len(paths) > 1]
