"""Reads the lists and objects that a table's cells hold as text."""

from __future__ import annotations

import ast
import contextlib
import json
import re
from typing import Any

from octavo.errors import OctavoError

# Texts or objects in brackets. Prose such as "[1]" or "[sic]" is not.
_OF_TEXTS = re.compile(r"""\s*((array\()?[\[{]\s*(['"{\[].*)?[\]}](, dtype=.*\))?|\('.*',.*\))\s*""", re.DOTALL)


def unpacked(cell: str, where: str) -> Any:
    """The value that a cell spells in JSON, or as Python prints it, which is how pandas writes a list."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = ast.literal_eval(cell.strip())
        # NumPy prints ['a' 'b'], which Python would read as ['ab'].
        if "".join(repr(value).split()) == "".join(cell.split()):
            return list(value) if isinstance(value, tuple) else value
    raise OctavoError(
        f"{where} seems to hold a list or an object, but {cell[:60]!r} is not JSON or plain Python. "
        "Save the data as JSON Lines or Parquet."
    )


def unpacked_texts(value: Any, where: str) -> Any:
    """A value as it is, unless it is a cell that spells a list or an object of texts."""
    return unpacked(value, where) if isinstance(value, str) and _OF_TEXTS.fullmatch(value) else value
