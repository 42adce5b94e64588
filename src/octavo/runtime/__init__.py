"""Lowers graphs to native plans and runs them. It knows no importer and no task."""

from octavo.runtime.engine import Engine
from octavo.runtime.plan import Plan

__all__ = ["Engine", "Plan"]
