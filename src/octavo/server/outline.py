"""Measures a JSON text's depth and width without parsing it, so that a body is refused before it becomes objects."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

# A literal is counted by its first letter, which no other literal and no number has.
_MARKS = b'"[]{}tfn'
_OTHER_BYTES = bytes(set(range(256)) - set(_MARKS))


class Outline(NamedTuple):
    depth: int
    values: int  # keys included, and numbers not, since token ids are many and cost little


def outline_of(text: bytes) -> Outline:
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _OTHER_BYTES), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]  # leaves of each string only its closing quote
    opens, closes = (marks == ord("[")) | (marks == ord("{")), (marks == ord("]")) | (marks == ord("}"))
    depths = np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32)
    return Outline(int(depths.max(initial=0)), len(marks) - int(np.count_nonzero(closes)))
