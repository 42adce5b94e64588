"""Opens the model that a command names, and shows the work if it must be compiled first."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from octavo.cli.stages import showing_stages
from octavo.cli.terminal import complain
from octavo.loading import open_model
from octavo.loading.order import OnStage, Order
from octavo.model import Model
from octavo.quantization.recipe import as_recipe


def opened(source: str, threads: int | None = None, recipe: str | None = None, **options: Any) -> Model:
    order = Order(None if recipe is None else as_recipe(recipe), compiling=_compiling, **options)
    return open_model(source, threads, order)[0]


@contextlib.contextmanager
def _compiling(name: str) -> Iterator[OnStage]:
    from octavo.compiler.pipeline import STAGES

    complain("compiling", f"{name}, which later starts will find in the cache")
    with showing_stages(STAGES) as on_stage:
        yield on_stage
