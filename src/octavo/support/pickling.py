"""Pickles that outlive Octavo's own layout: each names only `octavo.unpickle`, a kind, a version and plain values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, SupportsIndex

from octavo.errors import OctavoError

_VERSION = 2  # those of the first release carry none, and name the classes themselves
_MAKERS: dict[str, Callable[..., object]] = {}

Reduced = tuple[Callable[..., object], tuple[object, ...]]


def restores(kind: str, make: Callable[..., object]) -> None:
    """Registers the function that makes an object of a public class again, from what `reduced` was given."""
    _MAKERS[kind] = make


def reduced(kind: str, *values: object) -> Reduced:
    """What the `__reduce__` of a public class returns."""
    return unpickle, (kind, _VERSION, *values)


class Portable:
    """A base for a public class that users may subclass. Their subclasses pickle in Python's own way."""

    def _pickled_values(self) -> tuple[object, ...]:
        raise NotImplementedError

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if Portable not in type(self).__bases__:
            return super().__reduce_ex__(protocol)
        return reduced(type(self).__name__, *self._pickled_values())


def unpickle(kind: str, version: int, *values: object) -> Any:
    """The one function that Octavo's pickles name. It is public so that it stays, and only `pickle` need call it."""
    if version != _VERSION or kind not in _MAKERS:
        raise OctavoError(
            f"this pickle holds a {kind} of version {version}, which this Octavo cannot read. Upgrade it."
        )
    return _MAKERS[kind](*values)


unpickle.__module__ = "octavo"
