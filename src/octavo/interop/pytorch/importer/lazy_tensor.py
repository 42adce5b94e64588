"""Tensors whose values stay in their checkpoint. PyTorch can run a module that has them, and trace it without them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from octavo.graph.ir import Array
from octavo.interop.pytorch.importer.dtypes import to_numpy
from octavo.support.lazy_array import LEAST_LAZY_VALUES, lazy_matrix, loaded

_STANDS_FOR = "_octavo_values"
_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


@dataclass
class _Values:
    """What a tensor and its aliases share. Once something may have written to them, they are `held` in memory."""

    array: Array
    held: Any = None


class LazyTensor(torch.Tensor):  # type: ignore[misc]
    """A float32 matrix that is read for each operator that takes it, and dropped after."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    _shared: _Values

    @classmethod
    def of(cls, array: Array) -> LazyTensor:
        return cls._sharing(_Values(array))

    @classmethod
    def _sharing(cls, values: _Values) -> LazyTensor:
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.array.shape, dtype=torch.float32, device="cpu")
        tensor._shared = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if operator in _ALIASES:
            return cls._sharing(arguments[0]._shared)
        # A write may also come through a view, though never through the transpose that each linear layer takes.
        may_write = operator._schema.is_mutable or (operator.is_view and operator is not torch.ops.aten.t.default)

        def values(tensor: LazyTensor) -> Any:
            shared = tensor._shared
            if may_write and shared.held is None:
                shared.held = torch.from_numpy(loaded(shared.array))
            return torch.from_numpy(shared.array[:]) if shared.held is None else shared.held

        # PyTorch ties a view to this tensor's version counter, which one made in inference mode cannot take.
        with torch.inference_mode(False) if operator.is_view else contextlib.nullcontext():
            arguments, options = pytree.tree_map_only(LazyTensor, values, (arguments, options or {}))
            return operator(*arguments, **options)


def as_constant(tensor: Any) -> Array:
    """A tensor's values for a graph. A large matrix is not copied: it is read from where it lies when it is used."""
    if isinstance(tensor, LazyTensor):
        return tensor._shared.array if tensor._shared.held is None else as_constant(tensor._shared.held)
    if hasattr(tensor, _STANDS_FOR):
        return as_constant(getattr(tensor, _STANDS_FOR))
    is_plain = tensor.is_floating_point() and tensor.layout == torch.strided
    if not (is_plain and tensor.ndim == 2 and tensor.numel() >= LEAST_LAZY_VALUES):
        return to_numpy(tensor)
    return lazy_matrix(tuple(tensor.shape), lambda rows: tensor.detach()[rows].to("cpu", torch.float32).numpy())


def _replace(module: Any, make: Callable[[LazyTensor], Any]) -> list[tuple[dict[str, Any], str, LazyTensor]]:
    """Replaces each of a module's lazy tensors, keeping tied ones tied. Returns where they were."""
    places = [
        (tensors, name, tensor)
        for part in module.modules()
        for tensors in (part._parameters, part._buffers)
        for name, tensor in tensors.items()
        if isinstance(tensor, LazyTensor)
    ]
    made: dict[int, Any] = {}
    for tensors, name, tensor in places:
        if id(tensor) not in made:
            made[id(tensor)] = make(tensor)
        tensors[name] = made[id(tensor)]
    return places


@contextlib.contextmanager
def _replacing(module: Any, make: Callable[[LazyTensor], Any]) -> Iterator[None]:
    places = _replace(module, make)
    try:
        yield
    finally:
        for tensors, name, tensor in places:
            tensors[name] = tensor


def _like(tensor: LazyTensor, values: Any) -> Any:
    return torch.nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else values


def _in_memory(tensor: LazyTensor) -> Any:
    return _like(tensor, torch.from_numpy(loaded(as_constant(tensor))))


def _placeholder(tensor: LazyTensor) -> Any:
    empty = _like(tensor, torch.empty(tensor.shape))  # its pages are never touched, and so take no memory
    setattr(empty, _STANDS_FOR, tensor)
    return empty


def load_weights(module: Any) -> None:
    """Reads a module's lazy tensors into memory for good."""
    _replace(module, _in_memory)


def holding_weights(module: Any) -> contextlib.AbstractContextManager[None]:
    """Keeps a module's lazy tensors in memory for a while, so that it runs at its usual speed."""
    return _replacing(module, _in_memory)


def without_weights(module: Any) -> contextlib.AbstractContextManager[None]:
    """Puts empty tensors in the place of a module's lazy ones, for export, which takes no subclass and reads none."""
    return _replacing(module, _placeholder)
