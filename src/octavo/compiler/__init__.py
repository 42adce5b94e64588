"""From a source to a checked model: import, passes, recipe, and a comparison with the source."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from octavo.errors import OctavoError, missing_extra
from octavo.model import Model
from octavo.quantization.recipe import Recipe, as_recipe
from octavo.support.extras import importing_extra


def compile(
    source: Any,
    example: Any = None,
    *,
    recipe: str | os.PathLike[str] | Recipe | None = None,
    calibration: Any = None,
    task: str | None = None,
    dynamic_shapes: Any = None,
    tokenizer: Any = None,
    image_processor: Any = None,
    prompts: Mapping[str, str] | None = None,
    max_length: int | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Compiles a Hugging Face name, a folder, an ONNX or PT2E model, or a `torch.nn.Module` with an `example`.

    The result is run against the source, and an `AccuracyWarning` says if it is far off. docs/reference/compiling.md
    describes each option.
    """
    arguments = dict(locals())
    from octavo.compiler.pipeline import compile_and_warn  # late, so that running a model imports none of it

    return compile_and_warn(**arguments)


def simulate(
    module: Any,
    example: Any = None,
    *,
    recipe: str | os.PathLike[str] | Recipe,
    calibration: Any = None,
    **options: Any,
) -> Any:
    """A trainable `torch.nn.Module` that computes with the recipe's casts, as the compiled model does.

    It takes what `compile` does, and leaves the source as it was. Gradients go straight through the casts, and
    `compile` of the result keeps them. See docs/compressing.md.
    """
    with importing_extra("simulating", "torch"):
        from octavo.compiler.simulating import simulate_source
    return simulate_source(module, example, as_recipe(recipe), calibration, options)


def compiler_graph(
    module: Any, example: Any = None, recipe: str | os.PathLike[str] | Recipe | None = None, **options: Any
) -> Any:
    """A differentiable `torch.fx.GraphModule` in which every cast is a quantize and a dequantize node.

    It takes what `compile` does, or a compiled model. Static scales come from `calibration`, or else from the example.
    """
    try:
        from octavo.interop.pytorch.fx.module import to_graph_module
    except ImportError as error:
        raise missing_extra("a compiler graph", "torch", error) from error
    from octavo.interop.pytorch.fx.graph import to_fx_table

    if not isinstance(module, Model):
        if as_recipe(recipe).needs_calibration and example is not None and options.get("calibration") is None:
            options["calibration"] = [example]
        module = compile(module, example, recipe=recipe, **options)
    elif recipe is not None or options:
        raise OctavoError("a compiled model has its casts already. Give its source to use another recipe or option.")
    return to_graph_module(to_fx_table(module.graph))
