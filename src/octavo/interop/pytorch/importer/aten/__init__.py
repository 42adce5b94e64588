"""What each ATen operator means in our primitives. Every module here is imported, which registers its handlers."""

import importlib
import pkgutil

from octavo.interop.pytorch.importer.aten.registry import HANDLERS, Handler

__all__ = ["HANDLERS", "Handler"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
