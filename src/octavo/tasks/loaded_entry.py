"""An entry of a model, ready to run on this CPU."""

from __future__ import annotations

from functools import cached_property

from octavo.errors import OctavoError
from octavo.runtime import Engine, Plan
from octavo.storage.task_settings import TaskSettings, check_task_settings
from octavo.tasks.image_tasks import ImagePredictor
from octavo.tasks.predictor import Predictor


class LoadedEntry:
    """An entry's engine, and its predictor if it has a task. Nothing is lowered until it is first run."""

    def __init__(self, engine: Engine, settings: TaskSettings | None) -> None:
        self.engine, self.graph, self.settings = engine, engine.graph, settings
        self._predictor: Predictor | ImagePredictor | None = None
        if settings is not None and settings.task is not None:
            check_task_settings(settings, self.graph)
            self._predictor = (ImagePredictor if settings.image else Predictor)(engine, settings)

    @cached_property
    def plan(self) -> Plan:
        """The plan behind `run`, from the source model's inputs to its outputs."""
        return self.engine.plan()

    @property
    def predictor(self) -> Predictor | ImagePredictor:
        if self._predictor is None:
            raise OctavoError(
                "this model has no text task or image task, so it only has run(). To predict, compile it with a task, "
                "and with a tokenizer or an image_processor."
            )
        return self._predictor

    @property
    def text_predictor(self) -> Predictor:
        predictor = self.predictor
        assert isinstance(predictor, Predictor)
        return predictor
