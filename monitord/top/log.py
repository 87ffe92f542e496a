"""The live log. Only the lines on the screen are ever styled."""

import time
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import ClassVar

import orjson
import regex
from rich.text import Text
from textual.binding import BindingType

from monitord import patterns
from monitord.client.results import Json
from monitord.errors import Invalid
from monitord.text import harmless, one_line
from monitord.top import palette
from monitord.top.columns import dotted, plain
from monitord.top.panel import Panel, key
from monitord.top.tail import KEPT, LONGEST_LINE

# What is told of an event that is not a line of output, in this order. `monitord logs` has the rest.
_TOLD = (
    *("kind", "name", "origin", "runner", "state", "status", "verdict", "reason", "description"),
    *("condition", "input", "error", "text", "reply", "payload"),
)
_HIGHLIGHTING = 0.02  # The time that patterns may take for one screen.
_MOST_HIGHLIGHTS = 50


@lru_cache(maxsize=256)
def _compiled(source: str) -> regex.Pattern[str]:
    return patterns.compile_pattern(source, "the pattern")


def _summary(event: Json) -> Text:
    values = (event[name] for name in _TOLD if event.get(name))
    words = [value if isinstance(value, str) else orjson.dumps(value).decode() for value in values]
    if event["type"] == "monitor.ended" and event.get("exitCode") is not None:
        words.append(f"exit {event['exitCode']}")
    return dotted(plain(word, palette.of_state(word)) for word in words)


class Log(Panel):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("up,k", "back(1)"),
        key("down,j", "back(-1)"),
        key("pageup", "page(1)"),
        key("pagedown", "page(-1)"),
        key("home,g", f"back({KEPT})"),
        key("end,G", f"back(-{KEPT})", "Follow"),
        key("left,h", "across(-20)"),
        key("right,l", "across(20)"),
    ]

    def __init__(self) -> None:
        super().__init__("log")
        self.events: list[Json] = []
        self.monitors: dict[str, Json] = {}
        self.back = 0  # How far it is scrolled up. While it is, new events wait.
        self._across = 0
        self._search: str | None = None
        self._names_sessions = True

    def reset(self, events: list[Json], search: str | None, names_sessions: bool) -> None:
        self.events, self.back, self._search, self._names_sessions = events, 0, search, names_sessions
        self.redraw()

    def extend(self, events: list[Json]) -> None:
        if events:
            self.events = sorted([*self.events, *events], key=lambda event: event["ts"])[-KEPT:]
            self.action_back(len(events) if self.back else 0)

    def know(self, monitors: list[Json]) -> None:
        known, self.monitors = self.monitors, {monitor["id"]: monitor for monitor in monitors}
        if known.keys() != self.monitors.keys():
            self.redraw()

    def action_back(self, lines: int) -> None:
        self.back = max(0, min(self.back + lines, len(self.events) - self.size.height))
        self.redraw()

    def action_page(self, pages: int) -> None:
        self.action_back(pages * max(self.size.height - 1, 1))

    def action_across(self, cells: int) -> None:
        self._across = max(0, min(self._across + cells, LONGEST_LINE))
        self.redraw()

    def on_resize(self) -> None:
        self.action_back(0)

    def on_mouse_scroll_down(self) -> None:
        self.action_back(-3)

    def on_mouse_scroll_up(self) -> None:
        self.action_back(3)

    def _source(self, event: Json) -> Text:
        monitor = self.monitors.get(event.get("monitorId", ""))
        if event["type"] == "monitor.line":
            return plain(one_line(monitor["description"] if monitor else event["monitorId"], 60), palette.DIM)
        if event["type"] == "monitor.matched":
            return Text("matched", palette.YELLOW)
        return plain(event["type"], palette.of_source(event["type"].partition(".")[0]))

    def _body(self, event: Json, until: float) -> Text:
        is_output = "line" in event
        body = Text(harmless(event["line"])) if is_output else _summary(event)
        monitor = self.monitors.get(event.get("monitorId", "")) if is_output else None
        searched = monitor and (event["stream"] == "stdout" or event["type"] == "monitor.matched")
        wanted = [(source, palette.MATCH) for source in monitor["onLine"]] if monitor and searched else []
        for source, style in [*wanted, *([(self._search, palette.FOUND)] if self._search else [])]:
            if (left := until - time.process_time()) > 0:
                with suppress(TimeoutError, Invalid):
                    matches = _compiled(source).finditer(body.plain, timeout=left)
                    for _, match in zip(range(_MOST_HIGHLIGHTS), matches, strict=False):
                        body.stylize(style, *match.span())
        body.expand_tabs(4)
        return body

    def lay_out(self) -> list[Text]:
        end = len(self.events) - self.back
        events = self.events[max(end - self.size.height, 0) : end]
        if not events:
            return [Text(" No event passes the filter." if self._search else " No events yet.", palette.DIM)]
        until, lines, is_wide = time.process_time() + _HIGHLIGHTING, [], self.size.width >= 100
        named = min(max(len(event["session"]) for event in self.events), 20 if is_wide else 8)
        named *= self._names_sessions
        for event in reversed(events):
            session, source = Text(event["session"]), self._source(event)
            session.truncate(named, overflow="ellipsis" if named else "crop", pad=True)
            source.truncate(15 if is_wide else 12, overflow="ellipsis", pad=True)
            bar = ("!", palette.RED) if event.get("stream") == "stderr" else ("│", palette.DIM)
            clock = f" {datetime.fromisoformat(event['ts']).astimezone():%H:%M:%S} "
            body = self._body(event, until)[self._across : self._across + self.size.width]
            lines.append(
                Text.assemble((clock, palette.DIM), session, " " * bool(named), source, " ", bar, " ", body)
            )
        return lines[::-1]
