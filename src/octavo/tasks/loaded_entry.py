"""An entry of a model, ready to run on this CPU."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, partial

from octavo.errors import OctavoError
from octavo.runtime import Engine, Plan
from octavo.storage.contents import MAIN
from octavo.storage.task_settings import IMAGE, TaskSettings
from octavo.tasks.image_tasks import ImageTask
from octavo.tasks.predictor import ImagePredictor, TextPredictor
from octavo.tasks.registry import task_class
from octavo.tasks.scores import Scores
from octavo.tasks.sentence_tasks import TextClassification
from octavo.tasks.task import TextTask


class LoadedEntry:
    """An entry's engine, and its predictor if it has a task. Nothing is lowered until it is first run."""

    def __init__(self, engine: Engine, settings: TaskSettings | None) -> None:
        self.engine, self.graph, self.settings = engine, engine.graph, settings
        self.kind, self.routes = task_class(settings.task if settings else None), settings.routes if settings else {}
        self._predictor: TextPredictor | ImagePredictor | None = None
        if settings is not None and settings.task is not None:
            self.kind.check_settings(settings, self.graph)
            task = self.kind(self.graph, settings, Scores(engine.isa))
            assert isinstance(task, TextTask | ImageTask)
            self._predictor = (
                TextPredictor(engine, task) if isinstance(task, TextTask) else ImagePredictor(engine, task)
            )

    @cached_property
    def plan(self) -> Plan:
        """The plan behind `run`, from the source model's inputs to its outputs."""
        return self.engine.plan()

    @property
    def predictor(self) -> TextPredictor | ImagePredictor:
        if self._predictor is None:
            raise OctavoError(
                "this model has no text task or image task, so it only has run(). To predict, compile it with a task, "
                "and with a tokenizer or an image_processor."
            )
        return self._predictor

    @property
    def text_task(self) -> TextTask:
        """The task that reads text. A model with a tokenizer and no task reads it as a classifier does."""
        if self._predictor is not None:
            return self.text_predictor.task
        assert self.settings is not None
        return TextClassification(self.graph, self.settings, Scores(self.engine.isa))

    @property
    def text_predictor(self) -> TextPredictor:
        predictor = self.predictor
        assert isinstance(predictor, TextPredictor)
        return predictor


def link_routes(entries: Mapping[str, LoadedEntry]) -> None:
    """Checks the main entry's routes, and lets its task call the other entries that they name."""
    main = entries[MAIN]
    for route, name in main.routes.items():
        other = entries.get(name)
        if other is None or other._predictor is None or other.kind.takes_images != (route == IMAGE):
            raise OctavoError(f"the model's route {route[:80]!r} names no entry that suits it")
        if other is not main:
            if main.kind.embeds and (not other.kind.embeds or (route != IMAGE and other.kind.role != main.kind.role)):
                raise OctavoError(f"the model's route {route[:80]!r} does another task than the model")
            main.predictor.task.other_routes[route] = partial(other.predictor.predict, options={})
