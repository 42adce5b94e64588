"""Calls a user's module with named NumPy arrays, and leaves it as it was."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from octavo.errors import OctavoError
from octavo.graph.ir import Array
from octavo.interop.pytorch.importer.dtypes import to_numpy


class TorchModel:
    """A module with an example call, which can be repeated with other tensors in the example's places."""

    def __init__(self, module: Any, example: Any) -> None:
        if any(tensor.is_meta for tensor in module.parameters()):
            raise OctavoError("the module's weights are on the meta device, so they have no values. Load them first.")
        half = (torch.float16, torch.bfloat16, torch.float64)
        if any(tensor.dtype in half or tensor.device.type != "cpu" for tensor in module.parameters()):
            module = copy.deepcopy(module).to("cpu").float()
        self.module = module
        if isinstance(example, Mapping):
            # In forward's order, which is how `run` reads a tuple.
            call: Any = (
                (),
                {name: example[name] for name in (*positional_parameters(module), *example) if name in example},
            )
        else:
            call = (tuple(example) if isinstance(example, tuple | list) else (example,), {})
        paths, self._structure = pytree.tree_flatten_with_path(call)
        # Cloned, because export merges two inputs that are one object.
        self._leaves = [_as_example(leaf) for _, leaf in paths]
        self._places = {
            _input_name(positional_parameters(module), path): index
            for index, (path, _) in enumerate(paths)
            if torch.is_tensor(self._leaves[index])
        }
        if not self._places:
            raise OctavoError("the example has no tensors. Give a tuple or dict of the tensors that forward takes.")

    @functools.cached_property
    def example(self) -> dict[str, Array]:
        return {name: to_numpy(self._leaves[index]) for name, index in self._places.items()}

    def with_inputs(self, added: Mapping[str, Array]) -> TorchModel:
        arguments, options = self.arguments(self.example)
        by_name = dict(zip(positional_parameters(self.module), arguments, strict=False))
        return TorchModel(self.module, {**by_name, **options, **added})

    def arguments(self, inputs: Mapping[str, Array]) -> Any:
        leaves = list(self._leaves)
        for name, index in self._places.items():
            leaves[index] = torch.tensor(inputs[name]).to(leaves[index].dtype)
        return pytree.tree_unflatten(leaves, self._structure)

    @contextlib.contextmanager
    def evaluating(self, restores: bool = True) -> Iterator[None]:
        """Puts the module in eval mode, and then gives back its flags and, if this `restores`, its buffers' values."""
        renormed = [part.weight for part in self.module.modules() if getattr(part, "max_norm", None) is not None]
        buffers = [
            (buffer, buffer._version, buffer.detach().clone())
            for buffer in (*self.module.buffers(), *renormed)
            if restores and not buffer.is_inference()
        ]
        flags = [(module, module.training) for module in self.module.modules()]
        had_fast_path = torch.backends.mha.get_fastpath_enabled()
        try:
            # It gives zeros at padded positions, where the path that is traced computes them.
            torch.backends.mha.set_fastpath_enabled(False)
            for module, _ in flags:
                module.training = False
            with torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(had_fast_path)
            for module, training in flags:
                module.training = training
            for buffer, version, values in buffers:
                if buffer._version != version:
                    buffer.detach().copy_(values)

    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        arguments, options = self.arguments(inputs)
        with self.evaluating():
            result = self.module(*arguments, **options)
        return {name: to_numpy(tensor) for name, tensor in named_outputs(result).items()}


def named_inputs(positional: Sequence[str], arguments: Any, options: Any) -> dict[str, Any]:
    """The leaves of a call, by their names as a graph's inputs. `positional` are the parameters of its forward."""
    paths, _ = pytree.tree_flatten_with_path((arguments, options))
    return {_input_name(positional, path): leaf for path, leaf in paths}


def _input_name(positional: Sequence[str], path: Any) -> str:
    group, first, *rest = path
    if group.idx == 1:
        return _join([first, *rest])
    name = positional[first.idx] if first.idx < len(positional) else f"input_{first.idx}"
    return "_".join(filter(None, [name, _join(rest)]))


def output_name(path: Any) -> str:
    """The name of the leaf at this path of a module's result."""
    name = _join(path)
    return name if name[:1].isalpha() else "_".join(filter(None, ["output", name]))


def named_outputs(result: Any) -> dict[str, Any]:
    paths, _ = pytree.tree_flatten_with_path(result)
    return {output_name(path): leaf for path, leaf in paths if torch.is_tensor(leaf)}


def positional_parameters(module: Any) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _as_example(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "biuf":
        raise OctavoError(f"the example holds an array of {leaf.dtype}, and a module's inputs must be numbers")
    leaf = torch.from_numpy(leaf.copy()) if isinstance(leaf, np.ndarray) else leaf
    if not torch.is_tensor(leaf):
        return leaf
    return leaf.detach().cpu().to(torch.float32 if leaf.is_floating_point() else leaf.dtype, copy=True)


def _join(path: Any) -> str:
    return "_".join(str(getattr(key, "key", getattr(key, "name", getattr(key, "idx", key)))) for key in path)
