"""Octavo: a quantizing compiler and CPU inference engine for PyTorch models.

The names here and in `octavo.integrations` are the whole public interface. Every other submodule is private.
"""

from octavo.compiler import compile, compiler_graph
from octavo.errors import AccuracyWarning, DataWarning, OctavoError
from octavo.formats import Format
from octavo.formats.casting import cast
from octavo.jobs.batch_predictor import BatchPredictor
from octavo.model import Model, load
from octavo.pruning import prune
from octavo.quantization.recipe import Recipe
from octavo.quantization.rule import Rule
from octavo.version import __version__ as __version__

__all__ = [
    "AccuracyWarning",
    "BatchPredictor",
    "DataWarning",
    "Format",
    "Model",
    "OctavoError",
    "Recipe",
    "Rule",
    "cast",
    "compile",
    "compiler_graph",
    "load",
    "prune",
]
