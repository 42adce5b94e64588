"""Sizes: integer expressions over named input sizes, such as `batch * tokens`.

An expression is a polynomial in a canonical form, so sizes that are equal by algebra compare equal, and one
without symbols is a plain int. Floor division, min, max and scaling by a float are opaque factors of it.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from octavo.errors import OctavoError
from octavo.support import limits

_FUNCTIONS: dict[str, Callable[[int, int], int]] = {"floordiv": operator.floordiv, "min": min, "max": max}
_SCALES = {"scale32": 32, "scale64": 64}
_EXACT_NUMERATOR = 256  # below it, a size times a binary fraction needs no rounding


@dataclass(frozen=True)
class Applied:
    """A floor division, min or max of two sizes."""

    function: str
    left: Size
    right: Size

    def __str__(self) -> str:
        return f"{self.function}({self.left}, {self.right})"


@dataclass(frozen=True)
class Scaled:
    """`floor(size * factor)` in floats of so many bits. No fraction does the same: 0.7 takes 10 to 7, but 90 to 62."""

    size: Size
    factor: float
    bits: int

    def __str__(self) -> str:
        return f"scale{self.bits}({self.size}, {self.factor!r})"


Factor: TypeAlias = "str | Applied | Scaled"
Term: TypeAlias = "tuple[tuple[Factor, ...], int]"


@dataclass(frozen=True)
class Expression:
    terms: tuple[Term, ...]

    def __add__(self, other: Size) -> Size:
        return _sum([*self.terms, *_terms(other)])

    def __mul__(self, other: Size) -> Size:
        return _sum((mine + theirs, a * b) for mine, a in self.terms for theirs, b in _terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __repr__(self) -> str:
        def spell(factors: tuple[Factor, ...], times: int) -> str:
            return "*".join(map(str, factors if times == 1 and factors else (times, *factors)))

        return " + ".join(spell(*term) for term in self.terms).replace("+ -", "- ")


Size: TypeAlias = int | Expression
Shape: TypeAlias = tuple[Size, ...]
T = TypeVar("T")


def _terms(size: Size) -> tuple[Term, ...]:
    return size.terms if isinstance(size, Expression) else (((), size),)


def _sum(terms: Iterable[Term]) -> Size:
    totals: Counter[tuple[Factor, ...]] = Counter()
    for factors, times in terms:
        totals[tuple(sorted(factors, key=str))] += times
    kept = sorted((term for term in totals.items() if term[1]), key=lambda term: (-len(term[0]), str(term[0])))
    if any(abs(times) >= 2**63 for _, times in kept):
        raise OctavoError("a size overflows 64 bits")
    return _checked(Expression(tuple(kept))) if any(factors for factors, _ in kept) else totals[()]


def _checked(size: Expression) -> Expression:
    """Refuses an expression that is too long. Each product, and each division, can double its length."""
    limits.check(len(str(size)), limits.SIZE_CHARACTERS, "a size's expression", "characters")
    return size


def symbol(name: str) -> Expression:
    return Expression((((name,), 1),))


def symbol_name(size: Size) -> str | None:
    """The name, if the size is one bare symbol."""
    match _terms(size):
        case (((str(name),), 1),):
            return name
    return None


class SizeSource(NamedTuple):
    """An axis that says how large a symbol is: its length is `times * symbol + offset`."""

    tensor: str
    axis: int
    times: int
    offset: int

    def solve(self, length: int) -> int:
        return (length - self.offset) // self.times


def linear_parts(size: Size) -> tuple[str, int, int] | None:
    """The symbol, its positive factor and the offset, if the size is `times * symbol + offset`."""
    match _terms(size):
        case (((str(name),), times),) if times > 0:
            return name, times, 0
        case (((str(name),), times), ((), offset)) if times > 0:
            return name, times, offset
    return None


def sources_of(shapes: Mapping[str, Shape]) -> dict[str, SizeSource]:
    """Where to read each symbol among these tensors: the first axis that is the bare symbol, or else linear in it."""
    axes = [(tensor, axis, size) for tensor, shape in shapes.items() for axis, size in enumerate(shape)]
    sources: dict[str, SizeSource] = {}
    for tensor, axis, size in sorted(axes, key=lambda entry: symbol_name(entry[2]) is None):
        if parts := linear_parts(size):
            sources.setdefault(parts[0], SizeSource(tensor, axis, *parts[1:]))
    return sources


def apply(function: str, left: Size, right: Size) -> Size:
    if isinstance(left, int) and isinstance(right, int):
        return _FUNCTIONS[function](left, right)
    if function == "floordiv" and isinstance(right, int):
        return _floor_divided(left, right)
    return left if function != "floordiv" and left == right else _opaque(function, left, right)


def scale(size: Size, factor: float, bits: int = 64) -> Size:
    """`floor(size * factor)`, with the product rounded to a float of 64 bits, as in PyTorch, or 32, as in ONNX."""
    if not abs(factor) < 2**63:
        raise OctavoError(f"a size cannot be scaled by {factor}")
    if isinstance(size, int):
        return math.floor(size * factor if bits == 64 else np.float32(size) * np.float32(factor))
    factor = float(factor if bits == 64 else np.float32(factor))
    above, below = factor.as_integer_ratio()
    if below == 1 or abs(above) < _EXACT_NUMERATOR:
        return _floor_divided(size * above, below)
    return _checked(Expression((((Scaled(size, factor, bits),), 1),)))


def _opaque(function: str, left: Size, right: Size) -> Expression:
    return _checked(Expression((((Applied(function, left, right),), 1),)))


def _floor_divided(left: Size, right: int) -> Size:
    """Floor division. Multiples come out and nested divisions join, so that sizes after strides have one spelling."""
    whole = _sum((factors, times // right) for factors, times in _terms(left) if times % right == 0 or not factors)
    rest = left - whole * right
    match _terms(rest):
        case (((), _),):
            return whole
        case (((Applied("floordiv", inner, int(first)),), 1), *others) if first > 0 and right > 0:
            return whole + _floor_divided(inner + _sum(others) * first, first * right)
    return whole + _opaque("floordiv", rest, right)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def divide_exactly(size: Size, by: Size) -> Size:
    """Divides a size that is known to be a multiple. Factors cancel where they can, and else it is a floor division."""
    if by == 0:
        raise OctavoError(f"the size {size} cannot be divided by zero")
    if size == by:
        return 1
    (factors, times), *others = _terms(by)
    if others or any(count % times or Counter(factors) - Counter(held) for held, count in _terms(size)):
        return apply("floordiv", size, by)
    return _sum((tuple((Counter(held) - Counter(factors)).elements()), count // times) for held, count in _terms(size))


def is_polynomial(size: Size) -> bool:
    """Whether `==` decides equality. With opaque factors, two spellings may still be the same number."""
    return all(isinstance(factor, str) for factors, _ in _terms(size) for factor in factors)


def is_monomial(size: Size) -> bool:
    return len(_terms(size)) == 1 and is_polynomial(size)


def symbols_in(value: object) -> set[str]:
    """The symbols of a size, or of a tuple of sizes. Anything else has none."""
    if isinstance(value, tuple):
        return set().union(*map(symbols_in, value))
    if not isinstance(value, Expression):
        return set()
    return set().union(*(_symbols_of(factor) for factors, _ in value.terms for factor in factors))


def _symbols_of(factor: Factor) -> set[str]:
    if isinstance(factor, str):
        return {factor}
    return symbols_in(factor.size if isinstance(factor, Scaled) else (factor.left, factor.right))


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size

    def factor_value(factor: Factor) -> int:
        if isinstance(factor, str):
            return values[factor]
        if isinstance(factor, Scaled):
            return evaluate(scale(evaluate(factor.size, values), factor.factor, factor.bits), {})
        return _FUNCTIONS[factor.function](evaluate(factor.left, values), evaluate(factor.right, values))

    try:
        return sum(times * math.prod(map(factor_value, factors)) for factors, times in size.terms)
    except ZeroDivisionError:
        raise OctavoError(f"the size {size} divides by zero") from None


def fold(
    size: Expression,
    part: Callable[[Size], T],
    named: Callable[[str], T],
    join: Callable[[str, T, T], T],
    scaled: Callable[[Scaled], T],
) -> T:
    """Translates an expression into another language's arithmetic.

    `part` translates its numbers and inner expressions, `named` its symbols, `join` an "add", "multiply",
    "floordiv", "min" or "max" of two translations, and `scaled` a scaling.
    """

    def translated(factor: Factor) -> T:
        if isinstance(factor, Applied):
            return join(factor.function, part(factor.left), part(factor.right))
        return named(factor) if isinstance(factor, str) else scaled(factor)

    def term(factors: tuple[Factor, ...], times: int) -> T:
        parts = list(map(translated, factors))
        if times != 1 or not factors:
            parts.append(part(times))
        return functools.reduce(functools.partial(join, "multiply"), parts)

    return functools.reduce(functools.partial(join, "add"), [term(*each) for each in size.terms])


def substitute(value: Any, values: Mapping[str, Size]) -> Any:
    """A size or a shape, with other sizes in the place of some symbols."""
    if isinstance(value, tuple):
        return tuple(substitute(size, values) for size in value)
    if not isinstance(value, Expression):
        return value

    def join(function: str, left: Size, right: Size) -> Size:
        return (
            left + right
            if function == "add"
            else left * right
            if function == "multiply"
            else apply(function, left, right)
        )

    return fold(
        value,
        lambda part: substitute(part, values),
        lambda name: values.get(name, symbol(name)),
        join,
        lambda scaled: scale(substitute(scaled.size, values), scaled.factor, scaled.bits),
    )


def parse(text: str) -> Size:
    """The inverse of `str`."""

    def read(node: ast.expr) -> Size:
        match node:
            case ast.Constant(int(number)):
                return int(number)
            case ast.Name(name):
                return symbol(name)
            case ast.UnaryOp(ast.USub(), operand):
                return -read(operand)
            case ast.BinOp(left, ast.Add(), right):
                return read(left) + read(right)
            case ast.BinOp(left, ast.Sub(), right):
                return read(left) - read(right)
            case ast.BinOp(left, ast.Mult(), right):
                return read(left) * read(right)
            case ast.Call(ast.Name(function), [left, right], []) if function in _FUNCTIONS:
                return apply(function, read(left), read(right))
            case ast.Call(ast.Name(function), [inner, number], []) if function in _SCALES:
                if isinstance(factor := ast.literal_eval(number), float):
                    return scale(read(inner), factor, _SCALES[function])
        raise SyntaxError

    limits.check(len(text), limits.SIZE_CHARACTERS, "a size's expression", "characters")
    try:
        return read(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError, MemoryError):
        raise OctavoError(f"{text[:200]!r} is not a size expression") from None
