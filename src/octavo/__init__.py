"""Octavo: a quantizing compiler and CPU inference engine for PyTorch models.

The names here, in `octavo.ops` and in `octavo.integrations` are the whole public interface. The rest is private.
"""

from octavo import ops
from octavo.compiler import compile, compiler_graph, simulate
from octavo.compression.pruning import prune
from octavo.compression.tuning import tune
from octavo.data.files import data_file
from octavo.debugging import compare
from octavo.errors import AccuracyWarning, BudgetError, DataWarning, OctavoError, SourceWarning
from octavo.formats import Format, cast
from octavo.jobs.batch_predictor import BatchPredictor
from octavo.loading import load
from octavo.model import Model
from octavo.quantization.recipe import Recipe
from octavo.quantization.rule import Rule
from octavo.support.pickling import unpickle
from octavo.support.version import __version__ as __version__

__all__ = [
    "AccuracyWarning",
    "BatchPredictor",
    "BudgetError",
    "DataWarning",
    "Format",
    "Model",
    "OctavoError",
    "Recipe",
    "Rule",
    "SourceWarning",
    "cast",
    "compare",
    "compile",
    "compiler_graph",
    "data_file",
    "load",
    "ops",
    "prune",
    "simulate",
    "tune",
    "unpickle",
]
