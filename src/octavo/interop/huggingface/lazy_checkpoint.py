"""Has transformers load a safetensors checkpoint without reading its matrices, which stay there in their own dtype.

transformers still builds the model in float32, and renames, ties and checks its weights. Only its reader is replaced.
The same reader shows it a quantized checkpoint as the float one that its codes stand for.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import safetensors
import torch
import transformers

from octavo.errors import OctavoError
from octavo.graph.ir import Array
from octavo.interop.huggingface.quantized import QuantizedCheckpoint, is_read_here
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
    def __init__(self, real: Any, values: Array, is_lazy: bool = True) -> None:
        super().__init__(real)
        self._values, self._is_lazy = values, is_lazy

    def get_shape(self) -> list[int]:
        return list(self._values.shape)

    def get_dtype(self) -> str:
        return self._real.get_dtype() if self._real else "F32"

    def __getitem__(self, key: Any) -> Any:
        return LazyTensor.of(self._values) if key is ... and self._is_lazy else torch.from_numpy(self._values[:])[key]


class _File(_Forwarding):
    def __init__(self, real: Any, path: str, is_lazy: bool, quantized: QuantizedCheckpoint | None) -> None:
        super().__init__(real)
        self._path, self._version, self._is_lazy, self._quantized = path, _version_of(path), is_lazy, quantized

    def keys(self) -> list[str]:
        if self._quantized is None:
            return self._real.keys()
        plain = [name for name in self._real.keys() if name not in self._quantized.parts]  # noqa: SIM118
        return [*plain, *(self._quantized.layers if os.path.samefile(self._path, self._quantized.files[0]) else ())]

    def __enter__(self) -> Any:
        return self._real.__enter__()

    def __exit__(self, *details: object) -> None:
        self._real.__exit__(*details)

    def get_slice(self, name: str) -> Any:
        if self._quantized and (layer := self._quantized.layers.get(name)):
            is_large = math.prod(layer.shape) >= LEAST_LAZY_VALUES
            return _Slice(None, lazy_matrix(layer.shape, layer.values), self._is_lazy and is_large)
        real, path, version = self._real.get_slice(name), self._path, self._version
        shape = tuple(real.get_shape())
        if (
            not self._is_lazy
            or len(shape) != 2
            or math.prod(shape) < LEAST_LAZY_VALUES
            or real.get_dtype() not in _FLOATS
        ):
            return real

        def read_rows(rows: slice) -> Array:
            if not os.path.exists(path) or _version_of(path) != version:
                raise OctavoError(f"{path} changed while it was being compiled. Compile it again.")
            with safetensors.safe_open(path, "pt") as file:  # mapped anew, so that its pages go when the rows do
                return file.get_slice(name)[rows].to(torch.float32).numpy()

        return _Slice(real, lazy_matrix(shape, read_rows))


@contextlib.contextmanager
def reading_weights(lazily: bool, quantized: Sequence[QuantizedCheckpoint] = ()) -> Iterator[None]:
    """In this context, and on this thread, transformers loads `LazyTensor`s, and these checkpoints as float ones."""
    thread = threading.get_ident()

    def safe_open(path: Any, *arguments: Any, **options: Any) -> Any:
        real = safetensors.safe_open(path, *arguments, **options)
        owner = next((one for one in quantized for file in one.files if os.path.samefile(file, path)), None)
        return _File(real, os.path.abspath(path), lazily, owner) if threading.get_ident() == thread else real

    def get_hf_quantizer(config: Any, *arguments: Any, **options: Any) -> Any:
        if threading.get_ident() == thread and is_read_here(vars(config)):
            del config.quantization_config
        return transformers.quantizers.auto.get_hf_quantizer(config, *arguments, **options)

    with contextlib.ExitStack() as stack:
        if lazily or quantized:
            stack.enter_context(_patching)
            stack.enter_context(mock.patch("transformers.modeling_utils.safe_open", safe_open))
        if quantized:
            stack.enter_context(mock.patch("transformers.modeling_utils.get_hf_quantizer", get_hf_quantizer))
        yield
