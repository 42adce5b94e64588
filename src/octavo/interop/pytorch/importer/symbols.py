"""Gives torch.export's symbols names, and says for which sizes its trace may not hold."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from octavo.errors import OctavoError
from octavo.graph import sizes
from octavo.graph.ir import Limits
from octavo.graph.sizes import Shape, Size
from octavo.interop.pytorch.origins import TOKEN_INPUTS

_LARGEST_SIZE = 2**62
_FINEST_FRACTION = 2**16
_LARGEST_NAMED_SIZE = 2**16  # a number in a guard is searched too
_SEARCHED_SIZES = [*range(2, 130), *(2**power + offset for power in range(8, 13) for offset in (0, 1))]


def user_placeholders(program: Any) -> list[Any]:
    names = set(program.graph_signature.user_inputs)
    return [
        node
        for node in program.graph.find_nodes(op="placeholder")
        if node.name in names and torch.is_tensor(node.meta.get("val"))
    ]


def _floor_divide(left: Size, right: Size) -> Size:
    if not isinstance(right, int) and sizes.is_monomial(right):
        rounded_up = sizes.divide_exactly(left + 1, right)  # the length of a range whose step is a size
        if sizes.is_polynomial(rounded_up):
            return rounded_up - 1
    return sizes.apply("floordiv", left, right)


_OPERATIONS: dict[str, Callable[[Size, Size], Size]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": _floor_divide,
    "CleanDiv": _floor_divide,
    "Mod": lambda left, right: left - _floor_divide(left, right) * right,
    "PythonMod": lambda left, right: left - _floor_divide(left, right) * right,
}


@dataclass(frozen=True)
class Symbols:
    """A program's symbolic sizes under our names, with their limits and the guards of its trace."""

    axes: Mapping[tuple[int, int], str]  # each dynamic axis's name, by input and axis
    names: Mapping[Any, str]  # by SymPy's symbol
    example: Mapping[str, int]  # each name's traced size
    limits: dict[str, Limits]
    guards: Sequence[Any]

    def for_program(self, program: Any) -> Symbols:
        """The same names for a program that was traced again, which may have new symbols."""
        tensors = [node.meta["val"] for node in user_placeholders(program)]
        names = {
            tensors[index].shape[axis].node.expr: name
            for (index, axis), name in self.axes.items()
            if isinstance(tensors[index].shape[axis], torch.SymInt)
        }
        return replace(self, names={**self.names, **names})

    def shape(self, tensor: Any) -> Shape:
        return tuple(map(self.size, tensor.shape))

    def size(self, length: Any) -> Size:
        return self._read(length.node.expr) if isinstance(length, torch.SymInt) else int(length)

    def _read(self, expression: Any) -> Size:
        kind = type(expression).__name__
        if expression.is_Integer:
            return int(expression)
        if expression in self.names:
            return sizes.symbol(self.names[expression])
        if kind in ("Pow", "PowByNatural") and expression.args[1].is_Integer and expression.args[1] >= 0:
            return sizes.product([self._read(expression.args[0])] * int(expression.args[1]))
        if kind in ("TruncToInt", "FloorToInt", "CeilToInt"):
            if ratio := self._ratio(expression.args[0]):
                return _floor_divide(ratio[0] + (ratio[1] - 1 if kind == "CeilToInt" else 0), ratio[1])
            factor, rest = expression.args[0].as_coeff_Mul()
            if type(rest).__name__ == "ToFloat" and factor > 0:
                sign = -1 if kind == "CeilToInt" else 1
                return sign * sizes.scale(self._read(rest.args[0]), sign * float(factor))
        if kind in ("Min", "Max"):
            return functools.reduce(functools.partial(self._extreme, kind.lower()), map(self._read, expression.args))
        if kind in _OPERATIONS:
            return functools.reduce(_OPERATIONS[kind], map(self._read, expression.args))
        raise OctavoError(f"with a size ({expression}) that does not follow from the sizes of the inputs")

    def _extreme(self, function: str, left: Size, right: Size) -> Size:
        """A min or max, simplified if one side wins at every allowed size, so that equal sizes are spelled alike."""
        names = sizes.symbols_in(gap := left - right)
        if len(names) == 1 and sizes.is_polynomial(gap):
            (name,) = names
            tried = (1, 2, self.limits[name].most or _LARGEST_SIZE)
            at_one, at_two, at_most = (sizes.evaluate(gap, {name: size}) for size in tried)
            if gap == at_one + (at_two - at_one) * (sizes.symbol(name) - 1) and at_one * at_most >= 0:
                return left if (at_one + at_most > 0) == (function == "max") else right
        return sizes.apply(function, left, right)

    def _ratio(self, expression: Any) -> tuple[Size, int] | None:
        """A float as a size over a positive number, where float arithmetic is exact enough for rounding to agree."""
        kind, parts = type(expression).__name__, expression.args
        if kind == "ToFloat":
            return self._read(parts[0]), 1
        if kind == "IntTrueDiv" and parts[1].is_Integer and parts[1] > 0:
            return self._read(parts[0]), int(parts[1])
        if expression.is_Float:
            above, below = float(expression).as_integer_ratio()
            return (above, below) if above > 0 and below <= _FINEST_FRACTION else None
        if kind == "Mul" and len(ratios := list(filter(None, map(self._ratio, parts)))) == len(parts):
            return sizes.product(above for above, _ in ratios), math.prod(below for _, below in ratios)
        return None

    def doubtful_sizes(self) -> Iterator[tuple[str, int]]:
        """Sizes at which the module may take another path than the traced one.

        Tracing assumes that no size is 1, and records a guard or a range for every other question it is asked.
        """
        for name, limits in self.limits.items():
            around = [1, limits.least - 1, *([] if limits.most is None else [limits.most + 1])]
            named = {
                abs(int(number)) + step
                for guard in self.guards
                for number in guard.atoms()
                if number.is_Integer
                for step in (-1, 0, 1)
            }
            searched = sorted({*_SEARCHED_SIZES, *(size for size in named if size <= _LARGEST_NAMED_SIZE)})
            inside = [size for size in searched if limits.least <= size <= (limits.most or size)]
            broken = [next((size for size in inside if not self._holds(guard, name, size)), 0) for guard in self.guards]
            for size in sorted({*around, *broken} - {0}):
                yield name, size

    def _holds(self, guard: Any, name: str, size: int) -> bool:
        if name not in {self.names.get(symbol) for symbol in guard.free_symbols}:
            return True
        values = {**self.example, name: size}
        try:
            return bool(guard.xreplace({symbol: values[self.names[symbol]] for symbol in guard.free_symbols}))
        except (KeyError, TypeError, ZeroDivisionError):
            return True


def name_symbols(program: Any, input_names: Sequence[str], chosen: Mapping[tuple[int, int], str]) -> Symbols:
    """Names a program's symbolic sizes. `chosen` are the names that the caller gave to axes.

    Export leaves sizes apart unless the model compares them, so first axes of equal length are joined here, as are the
    token axes of a text model's inputs.
    """
    names: dict[Any, str] = {}
    axes: dict[tuple[int, int], str] = {}
    example: dict[str, int] = {}
    limits: dict[str, Limits] = {}
    environment = None
    tensors = [node.meta["val"] for node in user_placeholders(program)]
    for index, axis in itertools.chain.from_iterable(((i, a) for a in range(t.dim())) for i, t in enumerate(tensors)):
        length = tensors[index].shape[axis]
        if not isinstance(length, torch.SymInt) or not length.node.expr.is_Symbol:
            continue
        symbol, hint, environment = length.node.expr, length.node.hint, length.node.shape_env
        usual = "batch" if axis == 0 else "tokens" if axis == 1 and input_names[index] in TOKEN_INPUTS else None
        name = chosen.get((index, axis), usual)
        if name is None or example.get(name, hint) != hint:
            name = f"{''.join(c if c.isalnum() else '_' for c in input_names[index])}_{axis}"
        name = axes[index, axis] = names.setdefault(symbol, name)
        example[name] = hint
        bounds, known = program.range_constraints[symbol], limits.get(name, Limits())
        mosts = [int(most) for most in (bounds.upper, known.most) if most is not None and most < 2**62]
        limits[name] = Limits(max(known.least, int(bounds.lower)), min(mosts, default=None))

    guards = []
    if environment is not None:
        asserts = itertools.chain.from_iterable(environment.deferred_runtime_asserts.values())
        guards = list({environment.replace(guard.expr) for guard in (*environment.guards, *asserts)})
    return Symbols(axes, names, example, limits, guards)
