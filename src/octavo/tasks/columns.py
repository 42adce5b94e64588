"""The types of the columns that results fill in a table."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Vector:
    width: int


@dataclass(frozen=True)
class Matrix:
    """Any number of vectors."""


@dataclass(frozen=True)
class Numbers:
    """A list of any length."""

    kind: type


@dataclass(frozen=True)
class Records:
    """A list of objects."""

    fields: Mapping[str, type]


ColumnType = type | Vector | Matrix | Numbers | Records  # `object` is any JSON value
