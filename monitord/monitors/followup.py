"""What a follow-up says, and when it is due. No I/O here."""

import itertools
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from monitord.clock import MINUTE, span
from monitord.sessions.prompts import fence
from monitord.text import clip, harmless, plural

BURST = 1.0  # A follow-up waits this long, so that a burst of lines is one turn.
FIRST_SPACING, LONGEST_SPACING = 15.0, 15 * MINUTE

# Quoted output stays within 16 KiB: the first matches, the last matches, and each stream's last lines.
_LINE_BYTES, _MATCH_BYTES, _TAIL_BYTES, _TAIL_LINES = 1000, 5000, 1500, 20


class Pace(msgspec.Struct, frozen=True):
    """Spaces out one monitor's follow-ups. Its times are awake time."""

    last_due: float = 0.0
    spacing: float = 0.0
    last_match: float = 0.0

    def next(self, now: float, cooldown: float | None) -> Pace:
        """The pace after a new follow-up, which is due at the result's `last_due`."""
        if cooldown is not None:
            spacing = cooldown if self.last_due else 0.0
        elif not self.last_due or now - self.last_match >= LONGEST_SPACING:
            spacing = 0.0
        else:
            spacing = min(max(self.spacing * 2, FIRST_SPACING), LONGEST_SPACING)
        return Pace(max(now + BURST, min(self.last_due, now) + spacing), spacing, now)


def _fitting(lines: Iterable[str], budget: int) -> list[str]:
    kept = []
    for line in lines:
        budget -= len(line.encode()) + 3  # With its bar and newline.
        if budget < 0:
            break
        kept.append(line)
    return kept


def quotable(line: bytes) -> str:
    return clip(harmless(line[: 8 * _LINE_BYTES].decode(errors="replace")), _LINE_BYTES)


def _last_lines(output: str) -> str:
    lines = output.removesuffix("\n").split("\n")[-_TAIL_LINES:]
    return "\n".join(
        _fitting((clip(harmless(line), _LINE_BYTES) for line in reversed(lines)), _TAIL_BYTES)[::-1]
    )


class FollowUp(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that has been folded into one queued message."""

    count: int = 0
    first: tuple[str, ...] = ()
    last: tuple[str, ...] = ()
    switched_off: tuple[str, ...] = ()
    quiet_spells: int = 0
    ends: int = 0
    end: str = ""  # The latest, completing "The command …".
    stdout: str = ""
    stderr: str = ""
    end_notes: tuple[str, ...] = ()

    def with_matches(self, lines: list[bytes]) -> FollowUp:
        first, rest = self.first, lines
        if len(first) == self.count:
            first = tuple(_fitting(itertools.chain(first, map(quotable, lines)), _MATCH_BYTES))
            rest = lines[len(first) - self.count :]
        last = _fitting(itertools.chain(map(quotable, reversed(rest)), reversed(self.last)), _MATCH_BYTES)
        return replace(self, count=self.count + len(lines), first=first, last=tuple(reversed(last)))

    def with_end(self, summary: str, stdout: str, stderr: str, notes: Iterable[str] = ()) -> FollowUp:
        return replace(
            self,
            ends=self.ends + 1,
            end=summary,
            stdout=_last_lines(stdout),
            stderr=_last_lines(stderr),
            end_notes=tuple(notes),
        )

    def text(self, heading: str, silence: float | None, read_more: str) -> str:
        parts = [heading]
        if self.count:
            skipped = self.count - len(self.first) - len(self.last)
            if skipped:
                parts.append(
                    f"{self.count} lines matched. The first {len(self.first)}:\n"
                    + fence("\n".join(self.first) + "\n")
                )
                parts.append(f"The last {len(self.last)}:\n" + fence("\n".join(self.last) + "\n"))
            else:
                matched = "1 line matched" if self.count == 1 else f"{self.count} lines matched"
                parts.append(f"{matched}:\n" + fence("\n".join((*self.first, *self.last)) + "\n"))
        parts += [
            f"The pattern {clip(source, 100)!r} timed out on a line and was switched off. It matches no more."
            for source in self.switched_off
        ]
        if self.quiet_spells and silence:
            spells = f" ({plural(self.quiet_spells, 'time')})" if self.quiet_spells > 1 else ""
            parts.append(f"The command has been silent: it printed nothing for {span(silence)}{spells}.")
        if self.ends:
            parts.append(
                f"The command {self.end}." + (f" It has ended {self.ends} times." if self.ends > 1 else "")
            )
            parts += [
                f"Its last {name} lines:\n{fence(lines)}"
                for name, lines in (("stdout", self.stdout), ("stderr", self.stderr))
                if lines
            ]
            parts += self.end_notes
        return "\n\n".join([*parts, f"Read more with `{read_more}`."])
