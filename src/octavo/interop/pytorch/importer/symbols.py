"""Gives torch.export's symbols names, and says for which sizes its trace may not hold."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch

from octavo.errors import OctavoError
from octavo.graph import sizes
from octavo.graph.ir import Limits
from octavo.graph.sizes import Shape, Size
from octavo.interop.pytorch.origins import TOKEN_INPUTS

_LARGEST_SIZE = 2**62
_LONGEST_STEP = 256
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

    axes: Mapping[tuple[int, int], Size]  # each dynamic axis's size, by input and axis
    names: Mapping[Any, Size]  # by SymPy's symbol
    example: Mapping[str, int]  # each name's traced size
    limits: dict[str, Limits]
    guards: Sequence[Any]

    def for_program(self, program: Any) -> Symbols:
        """The same names for a program that was traced again, which may have new symbols."""
        tensors = [node.meta["val"] for node in user_placeholders(program)]
        names = dict(self.names)
        for (index, axis), size in self.axes.items():
            if parts := _linear_parts(tensors[index].shape[axis]):
                names[parts[0]] = sizes.apply("floordiv", size - parts[2], parts[1])
        return replace(self, names=names)

    def shape(self, tensor: Any) -> Shape:
        return tuple(map(self.size, tensor.shape))

    def size(self, length: Any) -> Size:
        return self._read(length.node.expr) if isinstance(length, torch.SymInt) else int(length)

    def _read(self, expression: Any) -> Size:
        kind = type(expression).__name__
        if expression.is_Integer:
            return int(expression)
        if expression in self.names:
            return self.names[expression]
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
        if not expression.free_symbols <= self.names.keys():
            raise OctavoError("with a size that depends on the data")
        named = {symbol: type(symbol)(str(self.names[symbol])) for symbol in expression.free_symbols}
        with sympy.evaluate(False):
            raise OctavoError(f"with a size that Octavo cannot compute: {expression.xreplace(named)}")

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
        if name not in sizes.symbols_in(tuple(map(self.names.get, guard.free_symbols))):
            return True
        values = {**self.example, name: size}
        try:
            return bool(guard.xreplace({s: sizes.evaluate(self.names[s], values) for s in guard.free_symbols}))
        except (KeyError, TypeError, ZeroDivisionError):
            return True

    def in_steps(self) -> Symbols | None:
        """The same, with each size whose guards hold only at every nth length as a multiple of n, if there is one.

        A U-Net's halves fit together only at such lengths, which is then plain to see: `2 * (4*h // 2)` is `4*h`.
        """
        equations = [guard for guard in self.guards if isinstance(guard, sympy.Eq) and len(guard.free_symbols) == 1]
        stepped: dict[Size, Size] = {}
        example, limits = dict(self.example), dict(self.limits)
        for name, traced in self.example.items():
            lengths = range(traced + 1, traced + _LONGEST_STEP + 1)
            following = next((n for n in lengths if all(self._holds(guard, name, n) for guard in equations)), traced)
            if (step := following - traced) > 1 and name not in ("batch", "tokens"):
                size = stepped[sizes.symbol(name)] = step * sizes.symbol(name) - -traced % step
                example[name], limits[name] = -(-traced // step), root_limits(size, limits[name])
        axes = {place: stepped.get(size, size) for place, size in self.axes.items()}
        names = {symbol: stepped.get(size, size) for symbol, size in self.names.items()}
        return Symbols(axes, names, example, limits, self.guards) if stepped else None


def root_limits(size: Size, limits: Limits) -> Limits:
    """The limits of a symbol, from those of a size that is linear in it."""
    _, times, offset = sizes.linear_parts(size) or ("", 1, 0)
    return Limits(max(1, -((offset - limits.least) // times)), limits.most and (limits.most - offset) // times)


def _linear_parts(length: Any) -> tuple[Any, int, int] | None:
    """SymPy's symbol, its factor and the offset, if a traced size is `times * symbol + offset`."""
    if not isinstance(length, torch.SymInt):
        return None
    offset, rest = length.node.expr.as_coeff_Add()
    times, symbol = rest.as_coeff_Mul()
    return (symbol, int(times), int(offset)) if symbol.is_Symbol and times.is_Integer and times > 0 else None


def name_symbols(program: Any, input_names: Sequence[str], chosen: Mapping[tuple[int, int], str]) -> Symbols:
    """Names a program's symbolic sizes. `chosen` are the names that the caller gave to axes.

    Export leaves sizes apart unless the model compares them, so first axes of equal length are joined here, as are the
    token axes of a text model's inputs.
    """
    names: dict[Any, str] = {}
    axes: dict[tuple[int, int], Size] = {}
    example: dict[str, int] = {}
    limits: dict[str, Limits] = {}
    environment = None
    tensors = [node.meta["val"] for node in user_placeholders(program)]
    lengths = {(index, axis): length for index, x in enumerate(tensors) for axis, length in enumerate(x.shape)}
    dynamic = {place: parts for place, length in lengths.items() if (parts := _linear_parts(length))}
    # An axis that is a bare symbol names it, before any that is derived from it.
    for (index, axis), (symbol, times, offset) in sorted(dynamic.items(), key=lambda entry: entry[1][1:] != (1, 0)):
        node = lengths[index, axis].node
        hint, environment = (node.hint - offset) // times, node.shape_env
        usual = "batch" if axis == 0 else "tokens" if axis == 1 and input_names[index] in TOKEN_INPUTS else None
        name = chosen.get((index, axis), usual if (times, offset) == (1, 0) else None)
        if name is None or example.get(name, hint) != hint:
            name = f"{''.join(c if c.isalnum() else '_' for c in input_names[index])}_{axis}"
        name = names.setdefault(symbol, name)
        axes[index, axis], example[name] = times * sizes.symbol(name) + offset, hint
        bounds, known = program.range_constraints[symbol], limits.get(name, Limits())
        mosts = [int(most) for most in (bounds.upper, known.most) if most is not None and most < 2**62]
        limits[name] = Limits(max(known.least, int(bounds.lower)), min(mosts, default=None))

    guards = []
    if environment is not None:
        asserts = itertools.chain.from_iterable(environment.deferred_runtime_asserts.values())
        guards = list({environment.replace(guard.expr) for guard in (*environment.guards, *asserts)})
    return Symbols(axes, {symbol: sizes.symbol(name) for symbol, name in names.items()}, example, limits, guards)
