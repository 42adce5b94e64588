"""Octavo: a quantizing compiler and CPU inference engine for PyTorch models.

The names here are the whole public interface. Every submodule is private.
"""

from octavo.compiler import compile
from octavo.errors import AccuracyWarning, OctavoError
from octavo.model import Model, load
from octavo.quantization.recipe import Recipe

__version__ = "0.1.0"
__all__ = ["AccuracyWarning", "Model", "OctavoError", "Recipe", "compile", "load"]
