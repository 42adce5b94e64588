"""What each ATen operator means in our primitives. Importing a module here registers its handlers."""

from octavo.interop.pytorch.importer.aten import (
    activations,
    creation,
    division,
    einsum,
    elementwise,
    layers,
    lookups,
    movement,
    norms,
    padding,
    recurrent,
    reductions,
    resampling,
    sorting,
    windows,
)
from octavo.interop.pytorch.importer.aten.registry import HANDLERS, Handler

__all__ = [
    "HANDLERS",
    "Handler",
    "activations",
    "creation",
    "division",
    "einsum",
    "elementwise",
    "layers",
    "lookups",
    "movement",
    "norms",
    "padding",
    "recurrent",
    "reductions",
    "resampling",
    "sorting",
    "windows",
]
