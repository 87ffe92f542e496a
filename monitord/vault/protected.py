"""The notes that something other than a note depends on, and so what a dream may not do to them.

- A template is neither changed nor removed, and no note is added to a folder of templates.
- A daily or other periodic note keeps its path.
- So does whatever Obsidian's settings name, as a bookmark does.
- An excluded note is not changed, and none is added to an excluded folder.
- While a file that may hold links cannot be read, no note is removed.

Links from a canvas, a base or an excluded note cannot be rewritten, so `relink` rejects what would break them.
"""

from collections.abc import Iterator, Mapping

from monitord.vault.graph import Graph
from monitord.vault.notes import is_note


def kept_in_place(graph: Graph) -> list[str]:
    """Every note that a dream can see and must not remove. Daily notes come last, as there may be thousands."""
    settings = graph.settings
    fixed = [(source, link) for source, link in graph.links() if not graph.can_rewrite(link, source)]
    named = {graph.file_of(link, source) for source, link in fixed}
    named |= {graph.file_of(link, "") for _, link in settings.named}
    notes = graph.visible.hashes
    first = [path for path in notes if path in named or graph.template_setting(path)]
    return list(dict.fromkeys([*first, *filter(settings.is_periodic, notes)]))


def problems(before: Graph, after: Graph, edits: Mapping[str, bytes | None]) -> Iterator[str]:
    settings = before.settings
    for path, data in edits.items():
        if before.is_excluded(path):
            yield f"{path} is excluded from dreams, under [vault] in config.toml."
        elif setting := before.template_setting(path):
            yield f"{path} is a template, according to {setting}, so it must stay as it is."
        elif data is None and settings.is_periodic(path):
            yield f"{path} is a daily or other periodic note, so it must keep its name."
    for setting, link in (*settings.templates, *settings.named):
        target = before.file_of(link, "")
        if target and is_note(target) and not (target in edits and before.template_setting(target)):
            lost_anchor = before.opens(link, "") and not after.opens(link, "")
            if lost_anchor or after.file_of(link, "") != target:
                yield f"{setting} names {link.target}, and would no longer find it."
    if removed := next((path for path, data in edits.items() if data is None), None):
        for path, reason in before.unread.items():
            name = "an excluded file" if before.is_excluded(path) else path
            yield f"{removed} cannot be removed while {name}, which may link to it, cannot be read: {reason}."
