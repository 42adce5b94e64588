"""Reads dataclasses from untrusted JSON, by their own type annotations, and writes them."""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

from octavo.errors import OctavoError, unknown
from octavo.formats import Format, parse_format
from octavo.graph import sizes

T = TypeVar("T")


def to_json(value: Any) -> Any:
    """Fields at their defaults are left out."""
    if isinstance(value, Format | sizes.Expression):
        return str(value)
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        defaults = _defaults(typing.cast(Any, type(value)))
        return {name: to_json(item) for name, item in fields.items() if name not in defaults or item != defaults[name]}
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    return list(map(to_json, value)) if isinstance(value, tuple | list) else value


@functools.cache
def _defaults(kind: Any) -> dict[str, Any]:
    missing = dataclasses.MISSING
    return {
        field.name: field.default if field.default_factory is missing else field.default_factory()
        for field in dataclasses.fields(kind)
        if field.default is not missing or field.default_factory is not missing
    }


_field_types = functools.cache(typing.get_type_hints)


def from_json(kind: type[T], data: Any, where: str) -> T:
    return _read(kind, data, where)


def _read(kind: Any, data: Any, where: str) -> Any:
    if kind is Any or (type(data) is kind and (kind is not int or abs(data) < 2**62)):
        return data
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        if data is None and types.NoneType in arguments:
            return None
        return _read(
            sizes.Expression if sizes.Expression in arguments and type(data) is str else arguments[0], data, where
        )
    if kind in (Format, sizes.Expression):
        if type(data) is str:
            return parse_format(data) if kind is Format else sizes.parse(data)
    elif origin is tuple and type(data) is list:
        return tuple([_read(arguments[0], item, where) for item in data])
    elif origin is Mapping and type(data) is dict:
        return {key: _read(arguments[1], item, f"{where}.{key}") for key, item in data.items()}
    elif isinstance(kind, type) and dataclasses.is_dataclass(kind) and type(data) is dict:
        fields = _field_types(kind)
        for name in data.keys() - fields.keys():
            raise unknown(f"field of {where}", name, fields)
        for name in fields.keys() - data.keys() - _defaults(kind).keys():
            raise OctavoError(f"{where} lacks {name!r}")
        return kind(**{name: _read(fields[name], item, f"{where}.{name}") for name, item in data.items()})
    raise OctavoError(f"{where} cannot be {str(data)[:60]!r}")
