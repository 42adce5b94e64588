"""What `compile` and `compare` know of operators: ours by name, and PyTorch's modules, functions and method names."""

from __future__ import annotations

from typing import Any

from octavo.debugging import operators
from octavo.debugging.operators import family, io_type, register
from octavo.interop.pytorch.user_decompositions import register_decomposition

unmatchable: set[Any]
"""What matching steps over: casts, and operators that only move values. Add to it to step over your own."""

__all__ = ["family", "io_type", "register", "register_decomposition", "unmatchable"]


def __getattr__(name: str) -> Any:
    if name == "unmatchable":  # made when asked for, since that imports PyTorch
        return operators.unmatchable()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
