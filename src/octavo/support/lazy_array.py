"""Matrices that are read only when they are used, so that a large model is never in memory in float."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

LEAST_LAZY_VALUES = 1 << 16  # a smaller matrix is not worth reading twice
MOST_WHOLE_VALUES = 1 << 25  # a larger one, such as a vocabulary's, is only ever read in slabs
SLAB_VALUES = 1 << 22

ReadRows = Callable[[slice], NDArray[Any]]


class LazyArray(NDArrayOperatorsMixin):
    """A float32 matrix that keeps no values. It passes for a read-only array, and each use reads it anew.

    Slicing or picking rows reads little more than those. Any other use reads it whole, so code that meets large ones
    goes through `slabs`.
    """

    dtype, ndim = np.dtype(np.float32), 2

    def __init__(self, shape: tuple[int, ...], read_rows: ReadRows) -> None:
        self.shape, self._read_rows = shape, read_rows
        self.size = shape[0] * shape[1]
        self.nbytes = self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self[:], dtype, copy=copy or None)

    def __getitem__(self, key: Any) -> NDArray[Any]:
        if isinstance(key, slice) and (key.step or 1) > 0:
            return np.ascontiguousarray(self._read_rows(slice(*key.indices(len(self)))))
        if not (isinstance(key, np.ndarray) and key.dtype.kind == "i" and (key >= 0).all()):
            return self[:][key]
        picked, step = np.empty((*key.shape, self.shape[1]), np.float32), _slab_rows(self.shape)
        for first in np.unique(key // step * step).tolist():
            within = (key >= first) & (key < first + step)
            low, high = int(key[within].min()), int(key[within].max())
            picked[within] = self[low : high + 1][key[within] - low]
        return picked

    def __array_ufunc__(self, function: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        return getattr(function, method)(*(x[:] if isinstance(x, LazyArray) else x for x in operands), **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self[:], name)


def lazy_matrix(shape: tuple[int, ...], read_rows: ReadRows) -> NDArray[Any]:
    """A `LazyArray`, typed as the array that it passes for."""
    return cast("NDArray[Any]", LazyArray(shape, read_rows))


def is_lazy(array: object) -> bool:
    return isinstance(array, LazyArray)


def loaded(array: NDArray[Any]) -> NDArray[Any]:
    """The array itself, or a lazy one's values in memory of their own."""
    if not is_lazy(array):
        return array
    whole, step = np.empty(array.shape, np.float32), _slab_rows(array.shape)
    for first in range(0, len(whole), step):
        whole[first : first + step] = array[first : first + step]
    return whole


def slabs(matrix: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """A matrix's rows, a few megabytes at a time."""
    step = _slab_rows(matrix.shape)
    return (matrix[first : first + step] for first in range(0, len(matrix), step))


def by_rows(matrix: NDArray[Any], function: Callable[[NDArray[Any]], NDArray[Any]]) -> NDArray[Any]:
    """What a function makes of each row. The result is lazy if the matrix is."""
    result = lazy_matrix(matrix.shape, lambda rows: function(matrix[rows]))
    return result if is_lazy(matrix) else loaded(result)


def _slab_rows(shape: tuple[int, ...]) -> int:
    return max(1, SLAB_VALUES // max(1, int(np.prod(shape[1:]))))
