"""Brings the JSON document of an earlier format version up to the current one, a version at a time.

A step only moves and adds fields. Those that it does not know go along, for the schema to refuse by name.
"""

from __future__ import annotations

from collections.abc import Callable

import msgspec

from octavo.errors import OctavoError
from octavo.storage.schema import VERSION

Json = dict[str, object]


def _from_version_1(document: Json) -> Json:
    """Version 1 had one graph, with its fields at the top. It becomes the entry "main"."""
    graph = dict(document)
    shared: Json = {name: graph.pop(name) for name in ("source", "recipe", "constants") if name in graph}
    entry = {name: graph.pop(name) for name in ("settings", "sqnr", "clipped") if name in graph}
    graph["constants"] = {name: name for name in msgspec.convert(shared.get("constants", {}), Json)}
    graph["keeps_first_kernels"] = True
    return {**shared, "entries": {"main": {"graph": graph, **entry}}}


_STEPS: dict[int, Callable[[Json], Json]] = {1: _from_version_1}


def check_version(version: int, subject: str) -> None:
    if version != VERSION and version not in _STEPS:
        raise OctavoError(f"{subject} has format version {version}, and this Octavo reads 1 to {VERSION}. Upgrade it.")


def migrated(document: object, version: int) -> Json:
    current = msgspec.convert(document, Json)
    for earlier in range(version, VERSION):
        current = _STEPS[earlier](current)
    return current
