"""Takes tensors and arrays alike, and gives results as tensors if there is PyTorch, or else in NumPy and SciPy."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

import numpy as np

from octavo.errors import OctavoError
from octavo.graph.ir import Array
from octavo.support.extras import importing_extra


class ArgumentError(OctavoError, ValueError):
    """The library raises ValueError for these, which a program written for it may catch."""


class Results:
    """Makes results of one family. A compiled file never imports PyTorch, and uses it only if the program has."""

    def __init__(self, may_import_torch: bool) -> None:
        if may_import_torch:
            with contextlib.suppress(ImportError):
                import torch  # noqa: F401
        self.torch: Any = sys.modules.get("torch")

    def dense(self, array: Array) -> Any:
        return self.torch.from_numpy(np.asarray(array)) if self.torch else array

    def sparse(self, places: Array, values: Array, shape: tuple[int, ...]) -> Any:
        """A sparse tensor or array. `places` has a row for each axis, and is in order."""
        if self.torch:
            parts = map(self.torch.from_numpy, (places, values))
            return self.torch.sparse_coo_tensor(*parts, shape, is_coalesced=True, check_invariants=False)
        return scipy_sparse().coo_array((values, tuple(places)), shape).tocsr()


def scipy_sparse() -> Any:
    with importing_extra("a sparse vector without PyTorch", "sparse"):
        import scipy.sparse
    return scipy.sparse


def is_tensor(value: object) -> bool:
    return hasattr(value, "detach")


def is_sparse(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(is_sparse, value[:1]))
    return "sparse" in str(value.layout) if is_tensor(value) else hasattr(value, "tocsr")


def as_array(value: Any) -> Array:
    """A tensor, an array or a list of either, in float32."""
    if is_tensor(value):
        return value.detach().cpu().float().to_dense().numpy()
    if isinstance(value, list | tuple) and value and (is_tensor(value[0]) or is_sparse(value)):
        return np.stack(list(map(as_array, value)))
    try:
        return np.asarray(value.toarray() if is_sparse(value) else value, np.float32)
    except (TypeError, ValueError):
        raise ArgumentError(f"embeddings must be numbers in rows of one length, not {value!r:.40}") from None


def as_sparse_rows(value: Any) -> Any:
    """One vector or several, of any kind, as SciPy's compressed rows."""
    sparse = scipy_sparse()
    if not is_sparse(value):
        return sparse.csr_array(np.atleast_2d(as_array(value)))
    if isinstance(value, list | tuple):
        return sparse.vstack(list(map(as_sparse_rows, value)), format="csr")
    if not is_tensor(value):
        return sparse.csr_array(value.reshape(1, -1) if value.ndim == 1 else value, dtype=np.float32)
    value = value.detach().cpu().to_sparse_coo().coalesce()
    places, shape = value.indices().numpy(), (1, *value.shape)[-2:]
    starts = np.searchsorted(places[0], np.arange(shape[0] + 1)) if value.ndim == 2 else [0, places.shape[1]]
    return sparse.csr_array((value.values().float().numpy(), places[-1], starts), shape)


def quantized(vectors: Array, precision: str) -> Array:
    """Vectors in one of the library's precisions. For int8, each feature's range is the one that it has in them."""
    if precision.endswith("binary"):
        codes = np.packbits(vectors > 0, axis=-1)
    elif len(vectors) < 2:
        raise ArgumentError(f"{precision} takes each feature's range from the call's vectors, so it needs two or more")
    else:
        lowest = vectors.min(axis=0)
        steps = (vectors.max(axis=0) - lowest) / 255
        codes = np.floor((vectors - lowest) / np.where(steps == 0, 1, steps)).clip(0, 255).astype(np.uint8)
    return codes if precision.startswith("u") else (codes ^ 128).view(np.int8)
