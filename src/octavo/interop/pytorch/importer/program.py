"""Imports an ExportedProgram, or the .pt2 file that holds one."""

from __future__ import annotations

import contextlib
import importlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from octavo.errors import OctavoError, first_line
from octavo.graph.ir import Graph, Limits
from octavo.interop.pytorch.importer.capture import graph_of
from octavo.interop.pytorch.importer.screening import NotOnlyDataError, screen
from octavo.interop.pytorch.importer.symbols import user_placeholders
from octavo.interop.pytorch.importer.torch_model import TorchModel
from octavo.support.quiet import quiet

# Each registers operators or output types that a saved program may name.
_REGISTERING = (
    "torch.ao.quantization.fx._decomposed",
    "torchao.quantization.quant_primitives",
    "transformers.modeling_outputs",
)
_LEAST_TRACED = 2  # export assumes it of every size, though the graph is right for 1 too


def load_program(path: Path, is_trusted: bool) -> Any:
    with quiet():
        for name in _REGISTERING:
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
        try:
            if not is_trusted:
                screen(path)
            program = torch.export.load(path)
            program._guards_code = []  # Python that PyTorch would run, and that says no more than the sizes' ranges
            return program
        except NotOnlyDataError as error:
            raise OctavoError(
                f"{path} has {error}, which could run code. If you trust it, set trust_remote_code."
            ) from None
        except Exception as error:
            raise OctavoError(f"cannot read {path} as an exported program: {first_line(error)}") from error


class _Runner(torch.nn.Module):  # type: ignore[misc]
    """Calls the graph itself, since the program's own module refuses sizes of 1."""

    def __init__(self, program: Any) -> None:
        super().__init__()
        self._program = program

    def forward(self, **inputs: Any) -> Any:
        program, signature = self._program, self._program.graph_signature
        tensors = {**program.state_dict, **program.constants}
        flat = program.graph_module(
            *(
                tensors[spec.target] if spec.target else inputs.get(spec.arg.name, getattr(spec.arg, "value", None))
                for spec in signature.input_specs
            )
        )
        results = [
            value for value, spec in zip(flat, signature.output_specs, strict=True) if spec.kind.name == "USER_OUTPUT"
        ]
        return pytree.tree_unflatten(results, program.call_spec.out_spec)


def import_program(program: Any, example: Any) -> tuple[Graph, TorchModel]:
    placeholders = user_placeholders(program)
    given = pytree.tree_leaves(program.example_inputs if example is None else example)
    tensors = [leaf for leaf in given if hasattr(leaf, "shape")]
    names = [node.name for node in placeholders]
    if len(tensors) != len(names):
        raise OctavoError(f"the program needs an example of its inputs: {', '.join(names)}")
    is_named = isinstance(example, dict) and example.keys() == set(names)
    by_name = example if is_named else dict(zip(names, tensors, strict=True))
    model = TorchModel(_Runner(program), {name: by_name[name] for name in names})
    try:
        outputs = model(model.example)
    except Exception as error:
        raise OctavoError(f"the program fails on its example: {first_line(error)}") from error
    graph, _ = graph_of(program, model.example, list(outputs), {})
    limits = {
        name: Limits(1 if span.least <= _LEAST_TRACED else span.least, span.most) for name, span in graph.limits.items()
    }
    return replace(graph, limits=limits), model
