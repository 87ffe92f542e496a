"""Hides secrets in text that leaves the machine, such as a notice. No I/O.

The rules:

- A secret is the value of a variable whose name looks like a secret's, or the password in a URL.
- Any ten characters in a row of a secret are hidden too, since text is often clipped in the middle of one.
- Well-known shapes of token are hidden wherever they come from.
"""

import re
from collections.abc import Iterable, Mapping

MASK = "***"
_SHORTEST, _PIECE = 6, 10

_SECRET_WORD = r"token|secret|passw(?:or)?d|passphrase|credentials?|api[_-]?key|webhook"
_SECRET_NAME = re.compile(rf"(?i){_SECRET_WORD}|(?:^|_)(?:key|pass|pwd|pat|auth|dsn|cookie)(?:_|$)")
_NOT_A_SECRET = re.compile(r"(?i)^PWD$|_(?:file|path|dir|sock|tokens)$")
_URL_PASSWORD = re.compile(r"://[^\s/:@]*:([^\s/@]+)(?:@|…)")

# Each has one group, which is the part to hide.
_SHAPES = re.compile(
    "|".join((
        r"(?<![A-Za-z0-9])((?:gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|xapp-|npm_(?![a-z_]+\b)|pypi-AgE|hf_(?![a-z_]+\b)"
        r"|dckr_pat_|sk-(?=ant-|proj-|[\w-]{20})|[rs]k_(?:live|test)_|AIza|ya29\.)[\w-]{8,})",
        r"(?<![A-Za-z0-9])((?:AKIA|ASIA)[A-Z0-9]{8,})",
        r"(?<![\w-])(eyJ[\w-]{10,}(?:\.[\w-]+){0,2})",  # A JSON Web Token.
        r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]*)",
        r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]+)",
        r"api\.telegram\.org/bot([\w:-]+)",
        _URL_PASSWORD.pattern,
        r"(?:\bBearer|(?i:authorization: ?(?:bearer|basic|token))) +([\w.~+/=-]{6,})",
        r"(?<!\S)(?:-u|--user)[ =]['\"]?[^\s:'\"]+:(?![$0-9]+(?:\s|$)|\$)([^\s'\"]+)",
        rf"(?i:(?:{_SECRET_WORD})(?:_\w{{1,20}})?=|(?:--|-)(?:token|password|secret|api-?key):? )"
        r"['\"]?(?![$-])([^\s'\"&;|)`]{6,})",
    ))
)  # fmt: skip


def secrets_in(env: Mapping[str, str]) -> frozenset[str]:
    found = {
        password for value in env.values() if "://" in value for password in _URL_PASSWORD.findall(value)
    }
    for name, value in env.items():
        if _SECRET_NAME.search(name) and not _NOT_A_SECRET.search(name) and not _is_path(value):
            found.add(value.strip())
    return frozenset(secret for secret in found if len(secret) >= _SHORTEST)


def _is_path(value: str) -> bool:
    """A key in base 64 may start with a slash too, but has no dot."""
    return value.startswith(("/", "~/")) and "." in value


def mask(text: str, secrets: Iterable[str] = ()) -> str:
    spans = [found.span(found.lastindex or 0) for found in _SHAPES.finditer(text)]
    pieces = set[str]()
    for secret in secrets:
        # Its scheme and host are no secret, and would hide every link to that host.
        part = re.sub(r"^\w+://[^/@]*/(?=.{10})", "", secret)
        pieces.update(part[at : at + _PIECE] for at in range(max(len(part) - _PIECE, 0) + 1))
    for size in set(map(len, pieces)):
        spans += [(at, at + size) for at in range(len(text) - size + 1) if text[at : at + size] in pieces]
    parts, shown_from = list[str](), 0
    for start, end in sorted(spans):
        if start > shown_from or not parts:
            parts += [text[shown_from:start], MASK]
        shown_from = max(shown_from, end)
    return "".join([*parts, text[shown_from:]])
