"""How events are spelled in the log."""

import re
from collections.abc import Mapping
from contextlib import suppress

import orjson
import stringzilla

from monitord.clock import stamp

Records = bytes | memoryview

STAMP = slice(7, 34)  # Where a record has its `ts`.

_LARGE = 64 << 10
_LF_TO_DEL = bytes.maketrans(b"\n", b"\x7f")

# Output records start the same way, so that recovery can count a command's lines without parsing them.
OUTPUT_HEAD = re.compile(
    rb'^\{"ts":"[^"]*","type":"(?:monitor\.line","monitorId|turn\.output","messageId)":"([^"]*)",'
    rb'"stream":"(std(?:out|err))"',
    re.MULTILINE,
)


def encode_event(now: float, kind: str, fields: Mapping[str, object]) -> bytes:
    return orjson.dumps({"ts": stamp(now), "type": kind, **fields}, option=orjson.OPT_APPEND_NEWLINE)


def output_head(now: float, source: str, stream: str) -> bytes:
    """The start of a record for the output of a monitor or a message's turn, up to its own fields."""
    names = 'monitor.line","monitorId' if source.startswith("mon_") else 'turn.output","messageId'
    return f'{{"ts":"{stamp(now)}","type":"{names}":"{source}","stream":"{stream}",'.encode()


def _json_string(data: bytes) -> bytes:
    """`data` as a JSON string, with U+FFFD for what is not UTF-8."""
    if len(data) > _LARGE and not data.isascii():
        # orjson takes only `str`, and the way there and back would be a quarter of a flood's whole cost.
        import pydantic_core

        with suppress(pydantic_core.PydanticSerializationError):
            return pydantic_core.to_json(data)
    return orjson.dumps(data.decode(errors="replace"))


def encode_lines(head: bytes, data: bytes, partial: bool = False) -> memoryview:
    """One record for each LF-ended line in `data`, with no Python step per line.

    JSON leaves DEL alone. So the block is encoded as one string with DEL for its newlines, and each DEL then
    becomes the text between two records.
    """
    first, last = head + b'"line":"', b'","partial":true}\n' if partial else b'"}\n'
    if b"\x7f" in data:
        # Encoded, a newline is `\n`. With the escaped backslashes set aside, nothing else reads that way.
        body = _json_string(b"\n" + data).replace(b"\\\\", b"\0")
        body = body.replace(b"\\n", last + first).replace(b"\0", b"\\\\")
    else:
        body = _json_string(stringzilla.translate(b"\n" + data, _LF_TO_DEL))
        body = body.replace(b"\x7f", last + first)
    return memoryview(body)[1 + len(last) : -len(first) - 1]
