"""From a source to a checked model: import, passes, recipe, and a comparison with the source."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from octavo.errors import AccuracyWarning
from octavo.model import Model
from octavo.quantization.recipe import Recipe


def compile(
    source: Any,
    example: Any = None,
    *,
    recipe: str | Recipe | None = None,
    calibration: Any = None,
    task: str | None = None,
    dynamic_shapes: Any = None,
    tokenizer: Any = None,
    prompts: Mapping[str, str] | None = None,
    max_length: int | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Compiles a Hugging Face name, a model folder, or a `torch.nn.Module` with an `example` of its inputs.

    The result is run against the source, and an `AccuracyWarning` says if it is far from it. docs/compiling.md
    describes each option.
    """
    from octavo.compiler.pipeline import compile_and_check  # here, so that running a model imports none of it

    compiled = compile_and_check(
        source,
        example,
        recipe=recipe,
        calibration=calibration,
        task=task,
        dynamic_shapes=dynamic_shapes,
        tokenizer=tokenizer,
        prompts=prompts,
        max_length=max_length,
        revision=revision,
        trust_remote_code=trust_remote_code,
    )
    if compiled.check.warning:
        warnings.warn(compiled.check.warning, AccuracyWarning, stacklevel=2)
    return compiled.model
