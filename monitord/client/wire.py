"""What both ends of the socket agree on."""

import os
import re
from collections.abc import Iterable, Mapping

from monitord.text import is_utf8

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_REQUEST = 16 << 20


def encode_env(env: Mapping[str, str]) -> dict[str, Any]:
    """JSON carries only Unicode, so a variable that is not goes in `rawEnv`, as hexadecimal."""
    raw = {name for name, value in env.items() if not (is_utf8(name) and is_utf8(value))}
    return {
        "env": {name: value for name, value in env.items() if name not in raw},
        "rawEnv": [os.fsencode(f"{name}={env[name]}").hex() for name in raw],
    }


def decode_env(env: Mapping[str, str], raw: Iterable[str]) -> dict[str, str]:
    decoded = {**env, **dict(os.fsdecode(bytes.fromhex(entry)).split("=", 1) for entry in raw)}
    if any("=" in name or not name or "\0" in name + value for name, value in decoded.items()):
        raise ValueError("a variable has a NUL byte, or an empty name or one with =")
    return decoded


def is_newer(version: str, than: str) -> bool:
    def numbers(text: str) -> list[int]:
        return [int(number) for number in re.findall("[0-9]{1,9}", text)[:3]]

    return version != than and numbers(version) > numbers(than)
