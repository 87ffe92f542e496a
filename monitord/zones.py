"""Time zones by the names that people type."""

from functools import cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from monitord.errors import Invalid


@cache
def _zone_names() -> dict[str, str]:
    return {name.lower(): name for name in sorted(available_timezones())}


def find_zone(name: str) -> ZoneInfo:
    """The IANA zone of that name, in any letter case."""
    try:
        return ZoneInfo(name)
    except ZoneInfoNotFoundError, ValueError, OSError:
        names = _zone_names()
    wanted = name.strip().lower().replace(" ", "_")[:100]
    if wanted in names:
        return ZoneInfo(names[wanted])
    from difflib import get_close_matches

    close = [key for key in names if key.endswith(f"/{wanted}")] or get_close_matches(wanted, names, 1, 0.8)
    fix = f"Did you mean {names[close[0]]}?" if close else "Use an IANA name, such as Europe/Rome or UTC."
    raise Invalid(f"Unknown time zone {name[:100]!r}.", fix)
