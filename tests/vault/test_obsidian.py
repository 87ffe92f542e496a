"""What Obsidian's settings, bases and canvases depend on survives a dream."""

import datetime
import json
import random

import pytest

from monitord.vault.check import check
from monitord.vault.folder import Folder
from monitord.vault.reading import Reader
from tests.vault.support import Dreamer, tree, write

TEXT = "# Agenda\nWho came, and what was decided. ^outcome\n"
FILES = {"Meta/Meeting.md": TEXT, "Other.md": "Something else entirely.\n"}
RENAME = {"Meta/Meeting.md": None, "New.md": TEXT, "sources.json": '{"New.md": ["Meta/Meeting.md"]}'}
TEMPLATER, PERIODIC = "plugins/templater-obsidian/data.json", "plugins/periodic-notes/data.json"


def settings(name, value, folder=".obsidian"):
    return {f"{folder}/{name}": json.dumps(value, indent=2)}


def report(dreamer):
    return check(Reader(dreamer.state.cache).read(Folder(dreamer.vault)), {})


def check_rejected(dreamer, edits, problem):
    receipt = dreamer.run(edits)
    assert receipt.state == "rejected" and problem in receipt.problems[0], receipt.problems
    assert tree(dreamer.vault) == dreamer.original


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("templates.json", {"folder": "Meta"}),
        ("templates.json", {"folder": "/meta/", "dateFormat": "YYYY"}),
        ("daily-notes.json", {"template": "Meta/Meeting"}),
        ("daily-notes.json", {"template": "Meeting"}),
        ("zk-prefixer.json", {"folder": "/", "template": "Meta/Meeting"}),
        ("note-composer.json", {"template": "Meta/Meeting.md"}),
        (TEMPLATER, {"templates_folder": "Meta", "templates_pairs": [["", ""]]}),
        (TEMPLATER, {"folder_templates": [{"folder": "/", "template": "Meta/Meeting.md"}]}),
        (TEMPLATER, {"templates_folder": "", "startup_templates": ["", "Meta/Meeting.md"]}),
        (PERIODIC, {"weekly": {"enabled": True, "template": "Meta/Meeting.md"}}),
        (PERIODIC, {"calendarSets": [{"id": "Default", "day": {"templatePath": "Meta/Meeting.md"}}]}),
        ("plugins/calendar/data.json", {"weeklyNoteTemplate": "Meta/Meeting"}),
        ("plugins/quickadd/data.json", {"choices": [{"templatePath": "Meta/Meeting.md"}]}),
    ],
)
def test_a_template_is_not_merged_renamed_or_edited(tmp_path, name, value):
    dreamer = Dreamer(tmp_path, FILES | {"Meeting notes/Meeting.md": TEXT} | settings(name, value))
    found = report(dreamer)
    assert (found.orphans, found.duplicates) == (["Meeting notes/Meeting.md", "Other.md"], [])
    merged_into = {"Meta/Meeting.md": TEXT + FILES["Other.md"], "Other.md": None}
    for edits in (RENAME, merged_into | {"sources.json": '{"Meta/Meeting.md": ["Other.md"]}'}):
        check_rejected(dreamer, edits, f"Meta/Meeting.md is a template, according to .obsidian/{name}")
    assert dreamer.run({"Other.md": "Something else entirely. More.\n"}).state == "applied"


@pytest.mark.parametrize("where", ["another name", "a link", "above", "below", "utf-16"])
def test_the_settings_are_found_wherever_obsidian_keeps_them(tmp_path, where):
    dreamer, name = Dreamer(tmp_path, FILES), "daily-notes.json"
    match where:
        case "another name":
            write(dreamer.vault, settings(name, {"template": "Meta/Meeting"}, ".phone"))
            write(dreamer.vault, settings("core-plugins.json", {}, ".phone"))
        case "a link":
            write(tmp_path, settings(name, {"template": "Meta/Meeting"}, "shared"))
            (dreamer.vault / ".obsidian").symlink_to(tmp_path / "shared")
        case "above":
            write(tmp_path, settings(name, {"template": "notes/Meta/Meeting"}))
        case "below":
            write(dreamer.vault / "Meta", settings(name, {"template": "Meeting"}))
        case "utf-16":
            write(dreamer.vault, {f".obsidian/{name}": '{"template": "Meta/Meeting"}'.encode("utf-16")})
    dreamer.original = tree(dreamer.vault)
    check_rejected(dreamer, RENAME, "is a template")


def test_links_in_templates_and_daily_notes_follow_a_merge(tmp_path):
    linking = dict.fromkeys(["T/Day.md", "2030-01-01.md"], "See [[Meeting]].\n")
    dreamer = Dreamer(tmp_path, FILES | linking | settings("templates.json", {"folder": "T"}))
    assert dreamer.run(RENAME).state == "applied"
    assert [dreamer.text(path) for path in linking] == ["See [[New|Meeting]].\n"] * 2


BASE = "views:\n  - type: table\n    name: Meeting\n    filters:\n      and:\n        - {}\n"
NAMING = [
    'file.hasLink("Meeting")',
    "'!file.hasLink(\"Meta/Meeting.md\")'",
    "kind == link('Meeting', 'a meeting')",
    'up.contains(link("[[Meeting#Agenda]]"))',
    '"up == \\"[[Meeting]]\\""',
    'file("Meta/Meeting.md").size > 0',
    'file.name != "Meeting"',
    "'\"Meta/Meeting.md\" == file.path'",
]


@pytest.mark.parametrize("expression", NAMING)
@pytest.mark.parametrize("path", ["All.base", "Index.md"])
def test_a_note_that_a_base_names_is_not_renamed(tmp_path, path, expression):
    base = BASE.format(expression)
    dreamer = Dreamer(tmp_path, FILES | {path: base if path == "All.base" else f"```base\n{base}```\n"})
    found = report(dreamer)
    assert (found.links, found.broken, "Meta/Meeting.md" in found.orphans) == (1, [], False)
    check_rejected(dreamer, RENAME, f"in {path} would no longer work")
    dreamer.start()
    assert json.loads((dreamer.copy / "dream.json").read_text())["keepInPlace"] == ["Meta/Meeting.md"]


@pytest.mark.parametrize(
    "expression",
    [
        'status == "Meeting"',
        'file.hasLink("Meeting" + year)',
        'file.hasTag("Meeting")',
        'link("[[" + name + "]]")',
        'image("https://example.com/Meeting")',
        "list([[1, 2]]).flat()",
    ],
)
def test_other_text_in_a_base_is_no_link(tmp_path, expression):
    dreamer = Dreamer(tmp_path, FILES | {"All.base": BASE.format(expression), "Empty.base": ""})
    assert report(dreamer).links == 0 and dreamer.run(RENAME).state == "applied"


def test_a_bookmark_keeps_its_note_and_its_block(tmp_path):
    mark = {"type": "file", "path": "Meta/Meeting.md", "subpath": "#^outcome"}
    dreamer = Dreamer(
        tmp_path, FILES | settings("bookmarks.json", {"items": [{"type": "group", "items": [mark]}]})
    )
    for edits in (RENAME, {"Meta/Meeting.md": TEXT.replace("^outcome", "outcome")}):
        check_rejected(dreamer, edits, ".obsidian/bookmarks.json names Meta/Meeting.md#^outcome")
    assert report(dreamer).orphans == ["Other.md"]
    assert dreamer.run({"Meta/Meeting.md": TEXT + "\nMore.\n"}).state == "applied"


@pytest.mark.parametrize("path", ["All.base", "Map.canvas", ".obsidian/templates.json"])
def test_no_note_is_removed_while_a_file_that_may_name_it_cannot_be_read(tmp_path, path):
    dreamer = Dreamer(tmp_path, FILES | {path: '{"folder": "Meta', ".obsidian/plugins/x/data.json": "?"})
    assert [it.path for it in report(dreamer).skipped] == [path]
    check_rejected(dreamer, RENAME, f"while {path}, which may link to it, cannot be read")
    assert dreamer.run({"Other.md": "Something else entirely. More.\n"}).state == "applied"


@pytest.mark.parametrize(
    ("name", "value", "spelling"),
    [
        ("app.json", {}, "%Y-%m-%d"),
        ("daily-notes.json", {"folder": "Log/"}, "Log/Old/%Y-%m-%d"),
        ("daily-notes.json", {"folder": "Log", "format": "YYYY/MMMM/DD"}, "Log/%Y/%B/%d"),
        ("daily-notes.json", {"format": "dddd, MMM Do YYYY"}, "%A, %b %-dth %Y"),
        ("daily-notes.json", {"format": "DD.MM.YY [(Day)]"}, "%d.%m.%y (Day)"),
        ("daily-notes.json", {"format": "YYYYMMDD"}, "%Y%m%d"),
        (PERIODIC, {"weekly": {"enabled": True, "folder": "Log", "format": ""}}, "Log/%G-W%V"),
        (PERIODIC, {"calendarSets": [{"month": {"enabled": True}}]}, "%Y-%m"),
        ("plugins/calendar/data.json", {"weeklyNoteFormat": "[Week] w, gggg"}, "Week %-V, %G"),
    ],
)
def test_daily_notes_are_no_duplicates_or_orphans_and_keep_their_names(tmp_path, name, value, spelling):
    days = [datetime.date.fromordinal(730_000 + n) for n in random.Random(spelling).sample(range(9000), 30)]
    daily = {f"{day:{spelling}}.md": TEXT for day in days}
    dreamer = Dreamer(tmp_path, daily | {"Log/Plans for 2030.md": "x", "12.md": "y"} | settings(name, value))
    found = report(dreamer)
    assert (found.orphans, found.duplicates) == (["12.md", "Log/Plans for 2030.md"], [])
    first, second, *_ = daily
    check_rejected(dreamer, {first: None, "sources.json": json.dumps({second: [first]})}, "periodic note")
