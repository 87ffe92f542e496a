"""Reads which programs a shell command runs, where its text leaves no doubt. No I/O.

It knows only the plainest shell: words, quotes, variables, pipes, lists, redirections and `$(…)`. Anything else is
doubt, since a wrong answer would give a command rights that nobody approved.
"""

import re
import shlex

_MOST = 4096  # Characters. A person does not read more before approving it.
_DEEPEST = 8

_VARIABLE = r"\$(?:\w+|\?|\{\w+\})"
_BLANK = re.compile(r"(?:[ \t]|\\\n)*")
_SEPARATOR = re.compile(r"&&|\|\|?|;|\n")
_REDIRECTION = re.compile(r"(?:\d?>&|&>|\d?>>|\d?>|<)(?![<>(&|])")
_UNQUOTED = re.compile(rf"""(?:[^\s'"\\$`;&|<>()#]|(?<![\s;&|<>()])(?<!^)\#|'[^']*'|\\[^\n]|{_VARIABLE})*""")
_IN_QUOTES = re.compile(rf"""(?:[^"\\$`]|\\[^\n]|{_VARIABLE}|\$(?="))*""")
_ASSIGNMENT = re.compile(
    r"(?:[a-z][a-z0-9_]*|GH_HOST|GH_REPO)="
)  # Others, such as PATH, may change what runs.
_KEYWORDS = frozenset(("!", "if", "then", "elif", "else", "fi", "while", "until", "do", "done", "{", "}"))
_LITERAL = re.compile(r"""(?:[\w \t./:@%+=,-]|(?<=\w)\#|'[^']*'|"[^"\\$`]*")+""", re.ASCII)


class _Doubt(Exception):
    pass


def literal_words(script: str) -> list[str] | None:
    """The argv of a script that is one command, with nothing in it for a shell to expand."""
    script = script.strip()
    return shlex.split(script) if len(script) <= _MOST and _LITERAL.fullmatch(script) else None


def programs_of(script: str) -> set[str] | None:
    """The first word of each command in the script, as it is written. None if there is any doubt."""
    if len(script) > _MOST:
        return None
    reader = _Reader(script)
    try:
        reader.commands(0)
    except _Doubt:
        return None
    return reader.programs if reader.at == len(script) else None


class _Reader:
    def __init__(self, script: str) -> None:
        self.script = script
        self.at = 0
        self.programs: set[str] = set()

    def _take(self, wanted: re.Pattern[str] | str) -> bool:
        found = re.compile(re.escape(wanted) if isinstance(wanted, str) else wanted).match(
            self.script, self.at
        )
        self.at = found.end() if found else self.at
        return bool(found and found[0])

    def commands(self, depth: int) -> None:
        """Read up to the first thing that belongs to no command."""
        is_first = True
        while True:
            self._take(_BLANK)
            if self._take(_SEPARATOR):
                is_first = True
            elif self._take(_REDIRECTION):
                self._take(_BLANK)
                self._word(depth)
            elif not (word := self._word(depth)):
                return
            elif is_first and word not in _KEYWORDS and not _ASSIGNMENT.match(word):
                self.programs.add(word)
                is_first = False

    def _word(self, depth: int) -> str:
        start = self.at
        while self._take(_UNQUOTED) or self._substitution(depth) or self._quotes(depth):
            pass
        if self.script.startswith("\\\n", self.at):  # It would join this word to the next.
            raise _Doubt
        return self.script[start : self.at]

    def _quotes(self, depth: int) -> bool:
        if not self._take('"'):
            return False
        while self._take(_IN_QUOTES) or self._substitution(depth):
            pass
        return self._closed('"')

    def _substitution(self, depth: int) -> bool:
        if depth == _DEEPEST or not self._take("$("):
            return False
        self.commands(depth + 1)
        return self._closed(")")

    def _closed(self, mark: str) -> bool:
        if not self._take(mark):
            raise _Doubt
        return True
