"""Inverses, determinants, solves and factorisations of small matrices, as geometry and Gaussians need them.

Elimination is unrolled, a column at a time, for the whole batch at once. Where PyTorch raises an error, for a matrix
that is singular or not positive definite, the result has infinities or NaN.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.graph.ops.record import broadcast_shapes, expect
from octavo.interop.pytorch.importer.aten.elementwise import sign
from octavo.interop.pytorch.importer.aten.movement import take_along
from octavo.interop.pytorch.importer.aten.reductions import first_place_of, product
from octavo.interop.pytorch.importer.aten.registry import handles

_MOST_ROWS = 64


def _sides(b: Builder, matrix: str) -> tuple[int, int]:
    sides = b.shape(matrix)[-2:]
    is_small = all(isinstance(side, int) and side <= _MOST_ROWS for side in sides)
    expect(is_small, f"on matrices that vary in size, or have more than {_MOST_ROWS} rows or columns")
    return sizes.evaluate(sides[0], {}), sizes.evaluate(sides[1], {})


def _row(b: Builder, matrix: str, place: int) -> str:
    return b.slice(matrix, b.types[matrix].rank - 2, place, 1)


def _column(b: Builder, matrix: str, place: int) -> str:
    return b.slice(matrix, b.types[matrix].rank - 1, place, 1)


def _diagonal(b: Builder, matrix: str) -> str:
    places = b.constant(np.arange(min(_sides(b, matrix))))
    return b.emit("gather", matrix, places, places, axis=b.types[matrix].rank - 2)


def _turned(b: Builder, matrix: str) -> str:
    return b.swap_axes(matrix, -1, -2)


def _where(b: Builder, places: Any, chosen: str | float, other: str | float) -> str:
    return b.apply("where", b.shared_constant(np.asarray(places), "places"), chosen, other)


def _identity(b: Builder, rows: int, columns: int | None = None) -> str:
    return b.shared_constant(np.eye(rows, columns, dtype=np.float32), "identity")


def _with_rows(b: Builder, matrix: str, order: str) -> str:
    """The rows in an order that is given as a column."""
    shape = broadcast_shapes(b.shape(matrix), b.shape(order))
    return take_along(b, b.broadcast(matrix, shape), len(shape) - 2, b.broadcast(order, shape))


def _swapping(b: Builder, rows: int, first: int, second: str) -> str:
    """The order of rows in which two have changed places."""
    places = np.arange(rows)[:, None]
    counts = b.shared_constant(places, "places")
    return _where(b, places == first, second, b.apply("where", b.apply("equal", counts, second), first, counts))


class _Factors(NamedTuple):
    """An LU factorisation as LAPACK keeps it: both triangles in one matrix, and each step's row, counted from 1."""

    packed: str
    pivots: str


def _factorised(b: Builder, matrix: str, pivot: bool = True) -> _Factors:
    expect(pivot, "without pivoting")
    (height, width), batch = _sides(b, matrix), b.shape(matrix)[:-2]
    rows, columns = np.indices((height, width), sparse=True)
    pivots = b.filled(0, "int64", (*batch, min(height, width)))
    for k in range(min(height, width)):
        candidates = _where(b, rows >= k, b.apply("abs", _column(b, matrix, k)), -1.0)
        largest = first_place_of("max", b, Type("int64", (*batch, 1, 1)), candidates, -2)
        pivots = _where(
            b, np.arange(min(height, width)) == k, b.reshape(b.apply("add", largest, 1), (*batch, 1)), pivots
        )
        matrix = _with_rows(b, matrix, _swapping(b, height, k, largest))
        corner = _column(b, _row(b, matrix, k), k)
        factors = b.apply("div", _column(b, matrix, k), b.apply("where", b.apply("equal", corner, 0), 1.0, corner))
        rest = b.apply("sub", matrix, b.apply("mul", factors, _row(b, matrix, k)))
        matrix = _where(b, (rows > k) & (columns > k), rest, _where(b, (rows > k) & (columns == k), factors, matrix))
    return _Factors(matrix, pivots)


def _pivoted(b: Builder, factors: _Factors, matrix: str, undoes: bool = False) -> str:
    """A matrix with its rows swapped as the factors' were, or swapped back."""
    height, (*batch, count) = _sides(b, factors.packed)[0], b.shape(factors.pivots)
    pivots, steps = b.reshape(b.apply("sub", factors.pivots, 1), (*batch, count, 1)), range(sizes.evaluate(count, {}))
    for k in reversed(steps) if undoes else steps:
        matrix = _with_rows(b, matrix, _swapping(b, height, k, _row(b, pivots, k)))
    return b.broadcast(matrix, broadcast_shapes(b.shape(matrix), (*batch, 1, 1)))


def _substituted(b: Builder, triangle: str, right: str, upper: bool, unit: bool = False) -> str:
    """Solves `triangle @ x = right`. The other triangle is not read, and nor is the diagonal if it is `unit`."""
    side = _sides(b, triangle)[0]
    rows = np.arange(side)[:, None]
    for k in reversed(range(side)) if upper else range(side):
        column = _column(b, triangle, k)
        solved = _row(b, right, k) if unit else b.apply("div", _row(b, right, k), _row(b, column, k))
        rest = b.apply("sub", right, b.apply("mul", column, solved))
        right = _where(b, rows < k if upper else rows > k, rest, _where(b, rows == k, solved, right))
    return right


def _solved(b: Builder, factors: _Factors, right: str, transposed: bool = False) -> str:
    if not transposed:
        halfway = _substituted(b, factors.packed, _pivoted(b, factors, right), upper=False, unit=True)
        return _substituted(b, factors.packed, halfway, upper=True)
    packed = _turned(b, factors.packed)
    halfway = _substituted(b, packed, right, upper=False)
    return _pivoted(b, factors, _substituted(b, packed, halfway, upper=True, unit=True), undoes=True)


def _first_failure(b: Builder, out: Type, is_sound: str) -> str:
    """LAPACK's `info`: the first place on the diagonal that is not sound, counted from 1, or else 0."""
    start = b.filled(True, "bool", (*out.shape, 1))
    return first_place_of("min", b, out, b.emit("concat", start, is_sound, axis=out.rank), -1)


@handles("linalg_lu_factor_ex")
def _lu_factor(b: Builder, out: list[Type], matrix: str, pivot: bool = True, check_errors: bool = False) -> list[str]:
    factors = _factorised(b, matrix, pivot)
    return [*factors, _first_failure(b, out[-1], b.convert(_diagonal(b, factors.packed), "bool"))]


@handles("lu_unpack")
def _lu_unpack(
    b: Builder, out: list[Type], packed: str, pivots: str, unpack_data: bool = True, unpack_pivots: bool = True
) -> list[str]:
    height, width = _sides(b, packed)
    rank, inner, below = b.types[packed].rank, min(height, width), np.tri(height, width, -1, bool)
    lower = b.slice(_where(b, below, packed, _identity(b, height, width)), rank - 1, 0, inner)
    upper = b.slice(_where(b, below, 0.0, packed), rank - 2, 0, inner)
    nothing = b.constant(np.zeros(0, np.float32))
    order = _pivoted(b, _Factors(packed, pivots), _identity(b, height), undoes=True) if unpack_pivots else nothing
    return [order, lower, upper] if unpack_data else [order, nothing, nothing]


handles("linalg_lu")(lambda b, out, matrix, pivot=True: _lu_unpack(b, out, *_factorised(b, matrix, pivot)))


@handles("linalg_lu_solve")
def _lu_solve(
    b: Builder, out: Type, packed: str, pivots: str, given: str, left: bool = True, adjoint: bool = False
) -> str:
    if left:
        return _solved(b, _Factors(packed, pivots), given, adjoint)
    return _turned(b, _solved(b, _Factors(packed, pivots), _turned(b, given), not adjoint))


@handles("_linalg_solve_ex")
def _solve(
    b: Builder, out: list[Type], matrix: str, given: str, left: bool = True, check_errors: bool = False
) -> list[str]:
    packed, pivots, info = _lu_factor(b, out, matrix)
    is_vector = b.types[given].rank == 1 or b.shape(given) == b.shape(matrix)[:-1]
    given = b.reshape(given, (*b.shape(given), 1)) if is_vector else given
    return [b.reshape(_lu_solve(b, out[0], packed, pivots, given, left), out[0].shape), packed, pivots, info]


@handles("linalg_inv_ex")
def _inverse(b: Builder, out: list[Type], matrix: str, check_errors: bool = False) -> list[str]:
    packed, pivots, info = _lu_factor(b, out, matrix)
    return [_solved(b, _Factors(packed, pivots), _identity(b, _sides(b, matrix)[0])), info]


def _signed_diagonal(b: Builder, factors: _Factors) -> str:
    """The factors of the determinant: the pivots, each negated if it took a swap."""
    diagonal = _diagonal(b, factors.packed)
    stayed = b.apply("equal", factors.pivots, b.range(b.shape(diagonal)[-1], 1))
    return b.apply("where", stayed, diagonal, b.apply("neg", diagonal))


@handles("_linalg_det")
def _determinant(b: Builder, out: list[Type], matrix: str) -> list[str]:
    factors = _factorised(b, matrix)
    return [product(b, out[0], _signed_diagonal(b, factors), -1), *factors]


@handles("_linalg_slogdet")
def _log_determinant(b: Builder, out: list[Type], matrix: str) -> list[str]:
    factors = _factorised(b, matrix)
    diagonal = _signed_diagonal(b, factors)
    logarithm = b.reduce("sum", b.apply("log", b.apply("abs", diagonal)), out[1].rank)
    return [product(b, out[0], sign(b, out[0], diagonal), -1), b.reshape(logarithm, out[1].shape), *factors]


@handles("linalg_solve_triangular")
def _solve_triangular(
    b: Builder, out: Type, triangle: str, given: str, upper: bool, left: bool = True, unitriangular: bool = False
) -> str:
    if left:
        return b.broadcast(_substituted(b, triangle, given, upper, unitriangular), out.shape)
    solved = _substituted(b, _turned(b, triangle), _turned(b, given), not upper, unitriangular)
    return b.broadcast(_turned(b, solved), out.shape)


@handles("triangular_solve")
def _triangular_solve(
    b: Builder,
    out: list[Type],
    given: str,
    matrix: str,
    upper: bool = True,
    transpose: bool = False,
    unit: bool = False,
) -> list[str]:
    triangle = _turned(b, matrix) if transpose else matrix
    solved = _solve_triangular(b, out[0], triangle, given, upper != transpose, True, unit)
    return [solved, b.broadcast(matrix, out[1].shape)]


@handles("cholesky")
def _cholesky(b: Builder, out: Type, matrix: str, upper: bool = False) -> str:
    matrix, side = _turned(b, matrix) if upper else matrix, _sides(b, matrix)[0]
    rows, columns = np.indices((side, side), sparse=True)
    for k in range(side):
        column = _column(b, matrix, k)
        column = _where(b, rows >= k, b.apply("div", column, b.apply("sqrt", _row(b, column, k))), 0.0)
        rest = b.apply("sub", matrix, b.apply("mul", column, _turned(b, column)))
        matrix = _where(b, columns > k, rest, _where(b, columns == k, column, matrix))
    return _turned(b, matrix) if upper else matrix


@handles("linalg_cholesky_ex")
def _cholesky_and_info(b: Builder, out: list[Type], matrix: str, upper: bool = False, **_: bool) -> list[str]:
    factor = _cholesky(b, out[0], matrix, upper)
    return [factor, _first_failure(b, out[1], b.apply("less", 0, _diagonal(b, factor)))]


@handles("cholesky_solve")
def _cholesky_solve(b: Builder, out: Type, given: str, factor: str, upper: bool = False) -> str:
    lower = _turned(b, factor) if upper else factor
    halfway = _substituted(b, lower, given, upper=False)
    return b.broadcast(_substituted(b, _turned(b, lower), halfway, upper=True), out.shape)


handles("cholesky_inverse")(
    lambda b, out, factor, upper=False: _cholesky_solve(b, out, _identity(b, _sides(b, factor)[0]), factor, upper)
)
