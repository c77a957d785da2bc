"""Counts the fields of a protocol buffer without building it.

Two bytes of a file can stand for a whole message, so a small file could fill the memory of a
parser before any other limit is looked at.
"""

import contextlib
from functools import cache
from typing import Any

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def has_more_fields(data: bytes, descriptor: Any, limit: int) -> bool:
    """Whether there are over `limit`, at all depths. Damage is left for the parser to report."""
    if len(data) <= 2 * limit:
        return False
    at, outer = 0, list[tuple[int, dict[int, Any]]]()
    end, children = len(data), _children(descriptor)
    with contextlib.suppress(IndexError):
        for _ in range(limit + 1):
            while at >= end:
                end, children = outer.pop()  # after the last field, this raises
            tag, at = _varint(data, at)
            if tag & 7 not in (_VARINT, _DELIMITED):
                at += _FIXED_SIZES.get(tag & 7, 0)
                continue
            value, at = _varint(data, at)
            if tag & 7 == _DELIMITED and tag >> 3 in children:
                outer.append((end, children))
                end, children = at + value, _children(children[tag >> 3])
            elif tag & 7 == _DELIMITED:
                at += value
        return True
    return False


@cache
def _children(descriptor: Any) -> dict[int, Any]:
    """The type of each field that is a message itself, by the field's number."""
    return {f.number: f.message_type for f in descriptor.fields if f.message_type is not None}


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """A number in base 128, and the place after it."""
    value = shift = 0
    while data[at] > 127 and shift < 63:
        value |= (data[at] & 127) << shift
        at, shift = at + 1, shift + 7
    return value | data[at] << shift, at + 1
