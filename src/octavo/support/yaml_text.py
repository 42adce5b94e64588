"""YAML in which plain words stay text, since YAML 1.1 reads the mask 2:4 as 124 and the module 1.10 as 1.1."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from octavo.errors import OctavoError, first_line
from octavo.support import limits


class _TextLoader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise OctavoError(f"line {key.start_mark.line + 1}: the key {key.value!r} is given twice")
            seen.add(key.value)
        return super().construct_mapping(node, deep)


class _RecipeLoader(_TextLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        for key, value in node.value:
            # Read as not given, an empty `module:` would widen its rule to the whole model.
            if value.tag.endswith(":null") and key.value != "rules":
                raise OctavoError(f"line {key.start_mark.line + 1}: {key.value!r:.40} has no value")
        return super().construct_mapping(node, deep)


_RecipeLoader.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile(r"^(?:true|false|yes|no)$", re.I), "tTfFyYnN")
_RecipeLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(?:~|null|)$"), ["~", "n", ""])


def _check_extent(data: bytes) -> None:
    """Limits depth and size, since aliases let a few lines stand for billions of values, or a list hold itself."""
    count, opened = 0, list[tuple[str | None, int]]()
    anchored: dict[str | None, int] = {}
    for event in yaml.parse(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            anchored[event.anchor] = limits.YAML_VALUES
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            anchored[anchor] = count - start
        count += anchored.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        limits.check(len(opened), limits.NESTING, "it", "levels of nesting")
        limits.check(count, limits.YAML_VALUES, "it", "values")


def read_yaml(path: Path, only_text: bool = False) -> Any:
    """Reads a file with its scalars as text. Booleans and null keep their meaning, unless it is to be `only_text`."""
    with path.open("rb") as file:
        data = file.read(limits.YAML_BYTES + 1)
    limits.check(len(data), limits.YAML_BYTES, "it", "bytes")
    try:
        _check_extent(data)
        return yaml.load(data, _TextLoader if only_text else _RecipeLoader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        advice = "" if only_text else " Put quotes around a value that has *, [ or {."
        raise OctavoError(f"{line}{error.problem}.{advice}") from None
    except (
        yaml.YAMLError,
        RecursionError,
        LookupError,
        AttributeError,
        TypeError,
        ValueError,
    ) as error:  # most from a misused tag
        raise OctavoError(f"it is not YAML ({first_line(error)})") from None


def write_yaml(fields: dict[str, Any], **style: Any) -> str:
    return yaml.safe_dump(fields, sort_keys=False, allow_unicode=True, **style)
