"""The module that `simulate` gives. It is called as its source is, and computes the compiled model's graph."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from octavo.errors import OctavoError, unknown
from octavo.graph.ir import Graph
from octavo.interop.imported import Imported, SourceOptions
from octavo.interop.pytorch.fx.eager import EagerGraph, Tensors
from octavo.interop.pytorch.importer.torch_model import TorchModel, named_inputs, output_name, positional_parameters
from octavo.interop.pytorch.simulation.weights import LOG_GAIN, Start, TrainableWeights, without_codes
from octavo.runtime.signature import Signature
from octavo.storage import model_file
from octavo.storage.contents import Contents

_HARMLESS = {"return_dict": True, "use_cache": False, "output_attentions": False, "output_hidden_states": False}


@dataclass(frozen=True)
class _Convention:
    """How the source is called, and how its results are arranged."""

    positional: list[str]
    fixed: Mapping[str, Any]  # the arguments that are no tensors, as they were traced
    outputs: list[str]
    structure: Any

    @classmethod
    def of(cls, graph: Graph, source: object) -> _Convention:
        if not isinstance(source, TorchModel):
            names = list(graph.outputs)
            return cls(
                list(graph.inputs), {}, names, pytree.tree_structure(dict.fromkeys(names, 0) if names[1:] else 0)
            )
        positional, (arguments, options) = positional_parameters(source.module), source.arguments(source.example)
        with source.evaluating():
            paths, structure = pytree.tree_flatten_with_path(source.module(*arguments, **options))
        given = named_inputs(positional, arguments, options)
        fixed = {name: leaf for name, leaf in given.items() if not torch.is_tensor(leaf)}
        parameters = inspect.signature(source.module.forward).parameters.values()
        defaults = {one.name: one.default for one in parameters if isinstance(one.default, int | float | str)}
        return cls(positional, _HARMLESS | defaults | fixed, [output_name(path) for path, _ in paths], structure)


class _Compiled:
    """The model that a simulation began as. It never changes, so copies share it, and a pickle holds its file."""

    def __init__(self, contents: Contents) -> None:
        self.contents, self.graph = contents, contents.main.graph
        self.runnable = without_codes(self.graph).extract(self.graph.outputs)
        self.signature = Signature(self.runnable)
        self._on: dict[torch.device, EagerGraph] = {}

    def on(self, device: torch.device) -> EagerGraph:
        if device not in self._on:
            self._on[device] = EagerGraph(self.runnable, device, lean=False)
        return self._on[device]

    def __deepcopy__(self, memo: object) -> _Compiled:
        return self

    def __getstate__(self) -> bytes:
        return model_file.to_bytes(self.contents)

    def __setstate__(self, file: bytes) -> None:
        vars(self).update(vars(_Compiled(model_file.from_bytes(file, "the pickled simulation").contents)))


class Simulation(TrainableWeights):
    def __init__(self, contents: Contents, starts: Mapping[str, Start], source: Imported) -> None:
        model = source.reference if isinstance(source.reference, TorchModel) else None
        theirs = dict(model.module.named_parameters()) if model else {}
        super().__init__(contents.main.graph, starts, theirs)
        if any(one.requires_grad for one in theirs.values()):  # else it was frozen only to be run
            for name, parameter in self.named_parameters():
                parameter.requires_grad_(theirs.get(name.removesuffix(LOG_GAIN), parameter).requires_grad)
        self._compiled, self._example = _Compiled(contents), source.example
        self._convention = _Convention.of(contents.main.graph, model)

    def forward(self, *arguments: Any, **options: Any) -> Any:
        compiled, convention = self._compiled, self._convention
        graph, given = compiled.runnable, self._inputs(named_inputs(convention.positional, arguments, options))
        shapes = compiled.signature.solve(
            [tuple(given[name].shape) if name in given else None for name in graph.inputs]
        )
        device = next(iter(given.values())).device
        for (name, spec), shape in zip(graph.inputs.items(), shapes.inputs, strict=True):
            dtype = getattr(torch, spec.type.dtype)
            given[name] = (
                given[name].to(dtype) if name in given else torch.full(shape, spec.default, dtype=dtype, device=device)
            )
        given |= self.rounded([name for name in self.by_constant if name in graph.constants])
        symbols = dict(zip(graph.limits, shapes.symbols, strict=True))
        eager = compiled.on(device)
        found = eager.evaluate(eager.graph.outputs.values(), given, symbols)
        results = {name: found[value] for name, value in eager.graph.outputs.items()}
        return pytree.tree_unflatten([results.get(name) for name in convention.outputs], convention.structure)

    def _inputs(self, given: Mapping[str, Any]) -> Tensors:
        graph, fixed = self._compiled.runnable, self._convention.fixed
        for name, leaf in given.items():
            if name in graph.inputs or name in graph.ignored_inputs or (leaf is None and fixed.get(name) is None):
                continue
            if name not in fixed:
                raise unknown("input", name, graph.inputs)
            if torch.is_tensor(leaf) or leaf != fixed[name]:
                raise OctavoError(f"the simulation was made with {name}={fixed[name]!r}, and cannot take another")
        for name, spec in graph.inputs.items():
            if spec.default is None and given.get(name) is None:
                raise OctavoError(f"the input {name!r} is missing. The model takes: {', '.join(graph.inputs)}.")
        return {name: torch.as_tensor(given[name]) for name in graph.inputs if given.get(name) is not None}

    def get_extra_state(self) -> torch.Tensor:
        """A digest of the smoothing and the static scales, without which its parameters mean something else."""
        graph, digest = self._compiled.runnable, hashlib.sha256()
        for node in graph.nodes:
            digest.update(repr({slot: (str(cast.format), cast.rotated) for slot, cast in node.casts.items()}).encode())
            for name in (name for cast in node.casts.values() for name in cast.constants):
                digest.update(np.ascontiguousarray(graph.constants[name]).data)
        return torch.tensor(list(digest.digest()), dtype=torch.uint8)

    def set_extra_state(self, state: torch.Tensor) -> None:
        if not torch.equal(state.cpu(), self.get_extra_state()):
            raise OctavoError(
                "this state is of a simulation with other casts, smoothing or static scales. Simulate with the same "
                "recipe and calibration data, or save and load the whole module."
            )

    def extra_repr(self) -> str:
        return f"{self._compiled.contents.source}, {self._compiled.contents.recipe['base']}"

    def imported(self, options: SourceOptions) -> Imported:
        """It as a source to compile, with its present weights."""
        for option in fields(options):
            if option.name != "trust_remote_code" and getattr(options, option.name) != option.default:
                raise OctavoError(f"a simulation has been traced already, so give {option.name} to simulate")
        contents, graph = self._compiled.contents, self.written_into(self._compiled.graph)
        return Imported(
            contents.source,
            graph,
            contents.main.settings,
            None,
            self._example,
            generation=contents.generation,
            recipe=contents.recipe,
        )
