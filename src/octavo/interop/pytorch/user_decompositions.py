"""The decompositions that users register for operators that Octavo lacks. Registering imports no PyTorch."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

from octavo.errors import OctavoError

Decomposition = Callable[..., Any]

_registered: dict[str, Decomposition] = {}


def _name_of(op: Any) -> str:
    """An operator's `namespace::name`, and `.overload` after that if it is one overload."""
    name = op if isinstance(op, str) else getattr(op, "_qualname", None) or getattr(op, "_qualified_op_name", None)
    if name is None and hasattr(op, "_overloadname"):
        name = f"{op._schema.name}.{op._overloadname}"
    if not (isinstance(name, str) and re.fullmatch(r"\w+::\w+(\.\w+)?", name)):
        raise OctavoError(
            f"an operator is one of torch.ops, a torch.library.custom_op or a name like 'mylib::gate', not {op!r:.60}"
        )
    return name


def register_decomposition(op: Any, function: Decomposition | None = None) -> Any:
    """Has `compile` trace `function` wherever a model calls an operator that Octavo lacks. It is also a decorator.

    The function takes the operator's arguments, and computes its results with other PyTorch operators.
    """
    name = _name_of(op)
    if function is None:
        return functools.partial(register_decomposition, name)
    if not callable(function):
        raise OctavoError(f"a decomposition is a function, not {function!r:.60}")
    _registered[name] = function
    return function


def registered_for(overload: Any) -> Decomposition | None:
    return _registered.get(_name_of(overload)) or _registered.get(overload._schema.name)
