"""What a caller asks of a model that may have to be compiled."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from octavo.interop.imported import HubAccess
from octavo.model import Model
from octavo.quantization.recipe import Recipe
from octavo.tasks.registry import task_class

OnStage = Callable[[str, float], None]


@dataclass(frozen=True)
class Order:
    recipe: Recipe | None = None
    task: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    access: HubAccess = field(default_factory=HubAccess)
    as_cross_encoder: bool = False  # whether the task is the one that a CrossEncoder would give the model
    # Given the model's name, a context for the time that it compiles, which hears of each stage.
    compiling: Callable[[str], AbstractContextManager[OnStage]] = lambda name: nullcontext(lambda stage, share: None)

    def mismatch(self, model: Model) -> str | None:
        """How a compiled model differs from what is asked for, if it does."""
        if self.recipe is not None and model.recipe != self.recipe:
            return f"with the recipe {str(model.recipe)!r} and not {str(self.recipe)!r}"
        if self.task is not None and model.task not in (self.task, task_class(self.task).for_images):
            return f"for {model.task or 'no task'} and not {self.task}"
        return None
