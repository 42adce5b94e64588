"""Reads JSON Lines, and JSON documents of any size."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from octavo.data.files.decoding import DAMAGED, Text, is_damaged
from octavo.data.files.row import Row, repeated_names
from octavo.errors import OctavoError, first_line

_PIECE = 1 << 16  # characters, for an array that is all on one line
_LARGEST_VALUE = 1 << 26  # characters, past which a value that does not parse is broken, and not just unfinished
_SPACE = re.compile(r"\s*")


class _RepeatingObject(dict[str, Any]):
    """A JSON object that has a key twice, which a dict alone would hide."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.names = [name for name, _ in pairs]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    return found if len(found) == len(pairs) else _RepeatingObject(pairs)


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object)


def holds_json(text: Text) -> bool:
    return _start(text)[0] in ('{"', "{", "[", "[{", '["', "[]")


def read_json(text: Text) -> Iterator[Row]:
    start, first, second = _start(text)
    # JSON Lines may begin with a bad row that looks like the start of a document.
    has_lines = first != "[" and not first.endswith(",") and second.startswith('{"')
    is_document = (start == "{" or start.startswith("[")) and not has_lines
    return _Values(text).rows() if is_document else _json_lines(text)


def _start(text: Text) -> tuple[str, str, str]:
    """The first two characters that are not space, the first line that is not, and the next, all left unread."""
    head = [text.line(_PIECE)]
    while head[-1].isspace():
        head.append(text.line(_PIECE))
    first, second = head[-1].strip(), text.line(_PIECE) if head[-1].endswith(("\n", "\r")) else ""
    text.give_back([*head, second])
    return "".join(first.split())[:2], first, second


def _json_lines(text: Text) -> Iterator[Row]:
    for number, line in enumerate(text, 1):
        if line.isspace():
            continue
        where = f"{text.name}, line {number}"
        try:
            row = _row(where, _DECODER.decode(line), line)
        except (ValueError, RecursionError) as error:
            row = Row(where, {}, DAMAGED if is_damaged(line) else f"it is not valid JSON: {_reason(error)}")
        yield row


def _reason(error: Exception) -> str:
    """A JSON error's message without its position, which would count from the wrong place."""
    return error.msg.removesuffix(" starting at") if isinstance(error, json.JSONDecodeError) else first_line(error)


def _row(where: str, value: Any, source: str) -> Row:
    if is_damaged(source):
        return Row(where, {}, DAMAGED)
    if isinstance(value, str):
        return Row(where, {"text": value})
    if not isinstance(value, dict):
        return Row(where, {}, f"it is {source.strip()[:40]}, but a row must be an object or a text")
    return Row.of(where, value, repeated_names(tuple(value.names if isinstance(value, _RepeatingObject) else value)))


class _Values:
    """An array's items, or objects that are each spread over lines, holding only one in memory."""

    def __init__(self, text: Text) -> None:
        self._text, self._buffer, self._at = text, "", 0
        self._line = 1  # of the buffer's start

    def rows(self) -> Iterator[Row]:
        in_array, numbers = self._take("["), itertools.count(1)
        is_closed = in_array and self._take("]")
        while not is_closed and (in_array or self._next_character()):
            yield self._value(next(numbers))
            if in_array:
                has_more, is_closed = self._take(","), self._take("]")
                if not has_more and not is_closed:
                    raise self._broken("the array needs a comma or a closing bracket")
        if self._next_character():
            raise self._broken("there is more after the array. A row must be an object or a text")

    def _value(self, number: int) -> Row:
        self._next_character()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except (ValueError, RecursionError) as error:
                if len(self._buffer) > _LARGEST_VALUE or not self._read_more():
                    raise self._broken(_reason(error)) from None
                continue
            if end < len(self._buffer) or not self._read_more():  # a number may go on in the next piece
                row = _row(f"{self._text.name}, item {number}", value, self._buffer[self._at : end])
                self._at = end
                return row

    def _next_character(self) -> str:
        while True:
            self._at = _SPACE.match(self._buffer, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        found = self._next_character() == character
        self._at += found
        return found

    def _read_more(self) -> bool:
        """At least doubles what is unparsed, so that a long value is not tried many times."""
        pieces, wanted = [], max(_PIECE, len(self._buffer) - self._at)
        while wanted > 0 and (piece := self._text.line(_PIECE)):
            pieces.append(piece)
            wanted -= len(piece)
        if pieces:
            self._line += self._buffer.count("\n", 0, self._at)
            self._buffer, self._at = self._buffer[self._at :] + "".join(pieces), 0
        return bool(pieces)

    def _broken(self, reason: str) -> OctavoError:
        line = self._line + self._buffer.count("\n", 0, self._at)
        return OctavoError(f"{self._text.name}, line {line} is not valid JSON: {reason}")
