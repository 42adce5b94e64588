"""Has transformers load a safetensors checkpoint without reading its matrices, which stay there in their own dtype.

transformers still builds the model in float32, and renames, ties and checks its weights. Only its reader is replaced.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import safetensors
import torch

from octavo.errors import OctavoError
from octavo.graph.ir import Array
from octavo.interop.pytorch.importer.lazy_tensor import LazyTensor
from octavo.support.lazy_array import LEAST_LAZY_VALUES, lazy_matrix

_FLOATS = ("F16", "BF16", "F32", "F64")
_patching = threading.RLock()


def _version_of(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns


class _Forwarding:
    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _Slice(_Forwarding):
    def __init__(self, real: Any, values: Array) -> None:
        super().__init__(real)
        self._values = values

    def __getitem__(self, key: Any) -> Any:
        return LazyTensor.of(self._values) if key is ... else self._real[key]


class _File(_Forwarding):
    def __init__(self, real: Any, path: str) -> None:
        super().__init__(real)
        self._path, self._version = path, _version_of(path)

    def __enter__(self) -> Any:
        return self._real.__enter__()

    def __exit__(self, *details: object) -> None:
        self._real.__exit__(*details)

    def get_slice(self, name: str) -> Any:
        real, path, version = self._real.get_slice(name), self._path, self._version
        shape = tuple(real.get_shape())
        if len(shape) != 2 or math.prod(shape) < LEAST_LAZY_VALUES or real.get_dtype() not in _FLOATS:
            return real

        def read_rows(rows: slice) -> Array:
            if not os.path.exists(path) or _version_of(path) != version:
                raise OctavoError(f"{path} changed while it was being compiled. Compile it again.")
            with safetensors.safe_open(path, "pt") as file:  # mapped anew, so that its pages go when the rows do
                return file.get_slice(name)[rows].to(torch.float32).numpy()

        return _Slice(real, lazy_matrix(shape, read_rows))


@contextlib.contextmanager
def reading_lazily(enabled: bool = True) -> Iterator[None]:
    """In this context, and on this thread, the models that transformers loads get `LazyTensor`s."""
    thread = threading.get_ident()

    def safe_open(path: Any, *arguments: Any, **options: Any) -> Any:
        real = safetensors.safe_open(path, *arguments, **options)
        return _File(real, os.path.abspath(path)) if threading.get_ident() == thread else real

    with contextlib.ExitStack() as stack:
        if enabled:
            stack.enter_context(_patching)
            stack.enter_context(mock.patch("transformers.modeling_utils.safe_open", safe_open))
        yield
