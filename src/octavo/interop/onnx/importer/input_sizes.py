"""Names the dynamic axes of a file's inputs, and finds which of them have to be equal or fixed.

Files often give one size several names, or none, or call a size dynamic that the weights fix. Our sizes must agree by
algebra, so a node that fails gives the equations that it needs, and the file is read again with their solution.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from octavo.graph import sizes
from octavo.graph.ops.record import SizeMismatchError
from octavo.graph.sizes import Shape, Size
from octavo.interop.pytorch.origins import TOKEN_INPUTS

Equation = tuple[Size, Size]

_LONGEST_SOLVED = 4096


class InputSizes:
    def __init__(self, inputs: Sequence[ir.Value]) -> None:
        self._inputs = inputs
        self._labels = {getattr(size, "value", None) for value in inputs for size in value.shape or ()}
        self._has_cache = any("past" in str(value.name) for value in inputs)
        self._symbols: dict[object, str] = {}
        self._solved: dict[str, Size] = {}

    def shape(self, value: ir.Value) -> Shape:
        return tuple(
            size if isinstance(size, int) and size >= 0 else self._latest(self._symbol(str(value.name), axis, size))
            for axis, size in enumerate(value.shape or ())
        )

    def _latest(self, size: Size) -> Size:
        while (name := sizes.symbol_name(size)) and name in self._solved:
            size = self._solved[name]
        return size

    def _symbol(self, name: str, axis: int, size: Any) -> Size:
        """Different labels differ, but a text model's inputs share batch and tokens."""
        label = None if isinstance(size, int) or size.value in ("?", "None") else size.value
        key = label or (name, axis)
        if key not in self._symbols:
            is_text = name in TOKEN_INPUTS and axis < 2 and not self._has_cache
            plain = re.sub(r"\W|^(?=\d)", "_", label or f"{name}_{axis}", flags=re.ASCII)
            wanted = ("batch", "tokens")[axis] if is_text or (axis == 0 and "batch" not in self._labels) else plain
            while not is_text and wanted in self._symbols.values():
                wanted = plain if wanted == "batch" != plain else f"{wanted}_"
            self._symbols[key] = wanted
        return sizes.symbol(self._symbols[key])

    def solve(self, equations: Sequence[Equation]) -> bool:
        """Narrows the inputs by a failed node's equations, or else joins their first axes. False if that is no news."""
        before = len(self._solved)
        for left, right in equations:
            self._equate(*sorted((self._latest(left), self._latest(right)), key=lambda size: isinstance(size, int)))
        if len(self._solved) == before:
            firsts = [size for value in self._inputs for size in self.shape(value)[:1] if sizes.symbol_name(size)]
            for size in firsts[1:]:
                self._equate(self._latest(firsts[0]), self._latest(size))
        return len(self._solved) > before

    def _equate(self, left: Size, right: Size) -> None:
        if sizes.symbols_in((left, right)) & self._solved.keys():
            return  # it comes again, in the names that are left
        order = ["batch", "tokens", *self._symbols.values()]
        on_left, on_right = sizes.symbols_in(left), sizes.symbols_in(right)
        if on_left and on_right:
            only_left, only_right = (
                sorted(names, key=order.index) for names in (on_left - on_right, on_right - on_left)
            )
            for pair in zip(only_left, only_right, strict=False):
                kept, dropped = sorted(pair, key=order.index)
                self._solved[dropped] = sizes.symbol(kept)
        elif names := on_left | on_right:
            # Such as the side of an image, from its number of patches. The roundest that fits is what it was made for.
            difference = left - right
            tried = range(1, _LONGEST_SOLVED) if not sizes.symbol_name(left) else [sizes.evaluate(right, {})]
            fitting = [n for n in tried if n > 0 and sizes.evaluate(difference, dict.fromkeys(names, n)) == 0]
            self._solved |= dict.fromkeys(names, max(fitting, key=lambda n: n & -n)) if fitting else {}


def equations_behind(error: BaseException | None) -> Sequence[Equation]:
    """The sizes that would have to be equal, if that is what an error came from."""
    while error is not None and not isinstance(error, SizeMismatchError):
        error = error.__cause__ or error.__context__
    return error.equations if error else ()
