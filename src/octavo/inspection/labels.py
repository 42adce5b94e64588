"""Reads the classes that labelled rows name: by name, by index, or by a flag for each class."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from octavo.data.files import Row
from octavo.data.files.cells import unpacked
from octavo.errors import OctavoError

_LISTED_LABELS = 20


def expected_labels(labels: list[str], rows: Sequence[Row], given: Sequence[Any]) -> list[set[str]]:
    """Each row's classes, from its `given` label or list of them."""
    lists = [_as_list(labels, row, value) for row, value in zip(rows, given, strict=True)]
    if _are_flags(lists, len(labels)):
        return [{label for label, flag in zip(labels, flags, strict=True) if float(flag)} for flags in lists]
    expected = []
    for row, values in zip(rows, lists, strict=True):
        expected.append({_label_name(labels, row, value) for value in values})
        has_booleans = len(values) > 1 and any(isinstance(value, bool) for value in values)
        if all(map(_is_flag, values)) and (len(expected[-1]) < len(values) or has_booleans):
            raise OctavoError(
                f"{row.where} has the label {values!r:.80}, which looks like a flag for each class. "
                f"Then every row needs {len(labels)}, one for each of the model's."
            )
    return expected


def _as_list(labels: list[str], row: Row, value: Any) -> list[Any]:
    is_cell = isinstance(value, str) and re.fullmatch(r"\s*\[.*\]\s*", value, re.DOTALL)
    if is_cell and value.strip().lower() not in map(str.lower, labels):
        value = unpacked(value, f"{row.where}: 'label'")
    return list(value) if isinstance(value, list | tuple) else [value]


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool) or str(value) in ("0", "1", "0.0", "1.0")


def _are_flags(lists: Sequence[list[Any]], count: int) -> bool:
    """Whether the labels are multi-hot vectors. With three classes or more, no list of indices looks like one."""
    if not all(len(values) == count and all(map(_is_flag, values)) for values in lists):
        return False
    if all(list(map(str, values)) == ["0", "1"] for values in lists):
        raise OctavoError("every label is [0, 1], which may be two indices or two flags. Give the labels by name.")
    return True


def _label_name(labels: list[str], row: Row, given: Any) -> str:
    """The label that a row means by a name in any case, an index, or a synonym as in "tench, Tinca tinca"."""
    spelled = str(int(given) if isinstance(given, bool) else given).strip()
    by_name = [label for label in labels if label == spelled] or [
        label for label in labels if label.lower() == spelled.lower()
    ]
    index = spelled.removesuffix(".0")
    if by_name or (index.isdecimal() and int(index) < len(labels)):
        return by_name[0] if by_name else labels[int(index)]
    by_synonym = [label for label in labels if spelled.lower().replace("_", " ") in label.lower().split(", ")]
    if len(by_synonym) == 1:
        return by_synonym[0]
    listed = ", ".join(labels[:_LISTED_LABELS]) + (" and more" if len(labels) > _LISTED_LABELS else "")
    raise OctavoError(f"{row.where} has the label {given!r}. The model's are {listed}, or 0 to {len(labels) - 1}.")
