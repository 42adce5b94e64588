"""Rewrites an exported program in operators that have handlers, with the user's decompositions and PyTorch's."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

from octavo.errors import OctavoError, first_line
from octavo.interop.pytorch.importer.aten import HANDLERS, Handler
from octavo.interop.pytorch.importer.markers import MARKER, translate_marker
from octavo.interop.pytorch.importer.stand_ins import without_unrolling
from octavo.interop.pytorch.user_decompositions import registered_for

_READ_AS_THEY_ARE = re.compile(r"aten\.(sym_|_assert|item)|quantized_decomposed\.|torchao\.")
_MOST_ROUNDS = 5  # a decomposition may give operators that need their own


def handler_of(target: Any) -> Handler | None:
    if target is MARKER:
        return translate_marker
    namespace, _, name = str(target).partition(".")
    return HANDLERS.get(name) or HANDLERS.get(name.split(".")[0]) if namespace == "aten" else None


@functools.cache
def _core_decompositions() -> Any:
    return torch.export.default_decompositions()


def _decomposition(op: Any) -> Callable[..., Any] | None:
    """The user's decomposition, export's, or PyTorch's reference one. That ends in `prims`, which name ATen calls."""
    if found := registered_for(op):
        return found
    if op in _core_decompositions():
        return _core_decompositions()[op]
    if op.namespace == "prims":
        return getattr(op, "impl_aten", None)
    return None if op._can_decompose() else decomposition_table.get(op)


def _needed_targets(program: Any) -> set[Any]:
    """What the outputs are computed with. A model's checks of its inputs feed nothing, and need no handlers."""
    needed = {program.graph.output_node()}
    for node in reversed(program.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return {node.target for node in needed}


def in_known_operators(program: Any) -> Any:
    """The program without in-place operators or `no_grad` blocks, and with the operators that we lack decomposed."""
    tried: set[frozenset[Any]] = set()
    for _ in range(_MOST_ROUNDS):
        targets = frozenset(node.target for node in program.graph.nodes if node.op == "call_function")
        unhandled = {
            op for op in _needed_targets(program) if isinstance(op, torch._ops.OpOverload) and handler_of(op) is None
        }
        lacking = {op for op in unhandled if not _READ_AS_THEY_ARE.match(str(op))}
        table = {op: found for op in lacking if (found := _decomposition(op))}
        # Composite views, such as `movedim`, are in no table: any run takes them apart.
        has_composite = any(op._can_decompose() for op in lacking)
        mutates = any(getattr(getattr(op, "_schema", None), "is_mutable", False) for op in targets)
        has_no_grad_block = "wrap_with_set_grad_enabled" in map(str, targets)
        if targets in tried or not (table or has_composite or mutates or has_no_grad_block):
            break
        tried.add(targets)
        try:
            with warnings.catch_warnings(), without_unrolling():
                warnings.simplefilter("ignore")
                program = program.run_decompositions(table)
        except Exception as error:
            names = ", ".join(sorted(map(str, lacking))) or "the module's in-place operators"
            raise OctavoError(
                f"Octavo does not support {names}, which PyTorch fails to decompose: {first_line(error)}"
            ) from error
    return program
