"""The wall clock, and durations and times as people type and read them.

Inside monitord a duration is seconds, and a time is seconds since the epoch.
"""

import re
import time
from datetime import UTC, datetime, tzinfo
from functools import lru_cache

from monitord.errors import Invalid

MINUTE, HOUR, DAY = 60, 3600, 86400
LONGEST = 36500 * DAY

_UNITS = {
    word: seconds
    for words, seconds in {
        "ms msec msecs millisecond milliseconds": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": MINUTE,
        "h hr hrs hour hours": HOUR,
        "d day days": DAY,
        "w wk wks week weeks": 7 * DAY,
    }.items()
    for word in words.split()
}
_TERM = r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)\s*([A-Za-z]+)(?:\s*,?\s*and\s|\s*,)?\s*"


class Clock:
    """The machine's clocks. A host may be given a subclass, to simulate time."""

    def now(self) -> float:
        """The wall clock."""
        return time.time()

    def monotonic(self) -> float:
        """Stands still while the machine sleeps, and is never set. A subclass with only `now` has just one clock."""
        return time.monotonic() if type(self).now is Clock.now else self.now()


@lru_cache(maxsize=32)
def parse_duration(text: str, flag: str = "duration") -> float:
    def refuse(why: str) -> Invalid:
        return Invalid(f"{flag} {text[:40]!r} {why}.", "Write it like 500ms, 30s, 5m, 1h30m or '2 days'.")

    rest = text.strip()
    if rest.startswith("-"):
        raise refuse("is negative")
    if len(rest) > 100 or not re.fullmatch(f"(?:{_TERM})+", rest):
        raise refuse("has no unit" if rest.replace(".", "", 1).isdigit() else "is not a duration")
    total = 0.0
    for number, unit in re.findall(_TERM, rest):
        if unit == "M":
            raise refuse("could mean minutes or months")
        if unit.lower() not in _UNITS:
            raise refuse(f"has the unknown unit {unit!r}")
        total += float(number) * _UNITS[unit.lower()]
    if total > LONGEST:
        raise refuse("is longer than 100 years")
    return total


def parse_time(text: str, flag: str = "time", zone: tzinfo | None = None) -> float:
    """Read ISO 8601. A time without an offset is in `zone`, or else in this process's local zone."""
    try:
        moment = datetime.fromisoformat(text.strip().upper())
        if moment.tzinfo is None and zone is not None:
            moment = moment.replace(tzinfo=zone)
        moment = moment.astimezone(UTC)
    except (ValueError, OverflowError) as error:
        detail = "" if "isoformat" in str(error) else f": {error}"
        raise Invalid(
            f"{flag} {text[:60]!r} is not an ISO 8601 time{detail}.",
            "Write it like 2027-03-01T09:30 (local time) or 2027-03-01T09:30:00Z.",
        ) from None
    if not 1900 <= moment.year < 9999:
        raise Invalid(f"{flag} {text!r} is outside the years 1900 to 9998.")
    return moment.timestamp()


def parse_since(text: str, now: float) -> float:
    """A time, or a duration before now."""
    is_time = re.match(r"\s*[0-9]{4}-?[0-9]{2}-?[0-9]{2}(?:[Tt ]|$)", text)
    return parse_time(text, "--since") if is_time else now - parse_duration(text, "--since")


def named_zone(tz: str | None) -> tzinfo:
    """The zone of a process whose TZ variable is `tz`, as the C library would read it."""
    import io
    import struct
    from zoneinfo import ZoneInfo

    name = "/etc/localtime" if tz is None else tz.removeprefix(":")
    try:
        if name.startswith("/"):
            with open(name, "rb") as file:
                return ZoneInfo.from_file(file)
        try:
            return ZoneInfo(name)
        except KeyError:
            # A rule such as CET-1CEST. zoneinfo reads those only from the end of a zone file (RFC 8536).
            empty = b"TZif2" + bytes(15) + struct.pack(">6l", 0, 0, 0, 0, 1, 1) + bytes(7)
            return ZoneInfo.from_file(io.BytesIO(empty * 2 + f"\n{name}\n".encode()))
    except OSError, ValueError:
        return UTC


def iso(when: float) -> str:
    """RFC 3339 in UTC, to the millisecond, with no fraction when that is zero."""
    text = datetime.fromtimestamp(round(when, 3), UTC).isoformat(timespec="milliseconds")
    return text[:-6].removesuffix(".000") + "Z"


def iso_or_none(when: float | None) -> str | None:
    return None if when is None else iso(when)


def stamp(when: float) -> str:
    """An event's `ts`. Its width is fixed, so stamps sort as text."""
    return datetime.fromtimestamp(when, UTC).isoformat(timespec="microseconds")[:-6] + "Z"


def span(seconds: float) -> str:
    """A duration in its two largest units, such as `1h30m`."""
    if seconds < 1:
        return f"{round(seconds * 1000)}ms" if seconds >= 0.0005 else "0s"
    if seconds < 10:
        return f"{round(seconds, 1):g}s"
    whole = round(seconds)
    for large, name, small, small_name in (
        (DAY, "d", HOUR, "h"),
        (HOUR, "h", MINUTE, "m"),
        (MINUTE, "m", 1, "s"),
    ):
        if whole >= large:
            count, rest = divmod(round(whole / small) * small, large)
            return f"{count}{name}" + (f"{rest // small}{small_name}" if rest else "")
    return f"{whole}s"
