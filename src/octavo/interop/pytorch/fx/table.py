"""A torch.fx graph as plain data, so that it can be written and printed without PyTorch."""

from __future__ import annotations

import builtins
import keyword
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

# FX renames a node that has one of these names.
_TAKEN = frozenset([*keyword.kwlist, *dir(builtins), "self", "torch", "device", "inf", "nan", "NoneType", "pytree"])


class Ref(str):
    """An earlier row's result, by its name."""

    def __repr__(self) -> str:
        return str(self)


class Global(Ref):
    """A dotted name, such as torch.float32."""


@dataclass(frozen=True)
class FxRow:
    """One FX node. A function's `target` is its dotted name, and `module` is the path in the source model."""

    opcode: str
    name: str
    target: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    module: str


@dataclass
class Table:
    """An FX graph as rows. `attributes` gives what each get_attr reads on demand, since printing needs none."""

    rows: list[FxRow] = field(default_factory=list)
    attributes: dict[str, Callable[[], Any]] = field(default_factory=dict)
    module: str = ""
    _names: set[str] = field(default_factory=lambda: set(_TAKEN))
    _counts: dict[str, int] = field(default_factory=dict)

    def add(self, opcode: str, target: str, *args: Any, name: str | None = None, **kwargs: Any) -> Ref:
        stem = name = re.sub(r"\W|^(?=\d)", "_", name or target, flags=re.ASCII)
        while name in self._names:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._names.add(name)
        self.rows.append(FxRow(opcode, name, target, args, kwargs, self.module))
        return Ref(name)

    def call(self, function: str, *args: Any, name: str | None = None, **kwargs: Any) -> Ref:
        return self.add("call_function", function, *args, name=name or function.rpartition(".")[2], **kwargs)

    def attribute(self, path: str, name: str, value: Callable[[], Any]) -> Ref:
        """Adds a get_attr row. The path is empty, or ends in a dot."""
        self.attributes[path + name] = value
        return self.add("get_attr", path + name, name=name)
