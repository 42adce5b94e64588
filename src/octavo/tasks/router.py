"""Sends each item to the entry that serves it: a query's or a document's route, or the tower for text or for images."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from octavo.errors import ItemError, OctavoError, unknown
from octavo.storage.contents import MAIN
from octavo.storage.task_settings import DOCUMENT, IMAGE, QUERY, TEXT
from octavo.tasks import images
from octavo.tasks.embedding_tasks import TextEncoder, route_in
from octavo.tasks.loaded_entry import LoadedEntry
from octavo.tasks.results import Results


class Router:
    """A model's `predict`, over all its entries. Most models have just one."""

    def __init__(self, entries: Mapping[str, LoadedEntry]) -> None:
        self.entries = entries
        self._takes_route = "route" in entries[MAIN].kind.shared_options
        self._routes = entries[MAIN].routes if self._takes_route else {}

    @property
    def has_towers(self) -> bool:
        """Whether it takes both text and images."""
        return IMAGE in self._routes

    @property
    def routes(self) -> list[str]:
        """The values of the option `route`. A model that does not tell queries from documents takes either."""
        if not self._takes_route:
            return []
        takes_either = self.has_towers or not self._routes
        return [*self._routes, *((QUERY, DOCUMENT) if takes_either else ())]

    def usual_entry(self, options: Mapping[str, Any]) -> str:
        """The entry for these options, of an item that is not plainly an image."""
        if not self._takes_route:
            return MAIN
        route = route_in(options)
        if options.get("route") is not None and route not in self.routes:
            raise unknown("route", (route or "")[:80], self.routes)
        return self._routes.get(route or "", MAIN)

    def entry_for(self, item: Any, options: Mapping[str, Any]) -> str:
        if self.has_towers and options.get("route") not in (TEXT, IMAGE) and _shows_image(item):
            return self._routes[IMAGE]
        return self.usual_entry(options)

    def options_for(self, name: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """The options that an entry takes. An image tower is not given those that describe text."""
        if name != self._routes.get(IMAGE):
            return options
        return {key: value for key, value in options.items() if key not in TextEncoder.shared_options}

    def predict(
        self,
        items: Any,
        options: Mapping[str, Any],
        keep_errors: bool = False,
        on_done: Callable[[int], object] | None = None,
    ) -> list[Any]:
        """As a predictor's `predict`."""
        usual = self.usual_entry(options)
        if not self.has_towers:
            return self.entries[usual].predictor.predict(items, options, keep_errors, on_done)
        results = Results(items, keep_errors)
        names = results.each(range(len(results.items)), lambda index: self.entry_for(results.items[index], options))
        groups = defaultdict[str, list[int]](list, {usual: []})  # which checks the options, though it gets no item
        for index, name in names.items():
            groups[name].append(index)
        for name, indices in groups.items():
            given = [results.items[index] for index in indices]
            found = self.entries[name].predictor.predict(given, self.options_for(name, options), True, on_done)
            for index, result in zip(indices, found, strict=True):
                if isinstance(result, ItemError):
                    results.fail(index, result.reason)
                else:
                    results.fill([index], [result])
        return results.found


def _shows_image(item: Any) -> bool:
    """Whether an item is an image, where a string is text unless it is an image's data URL."""
    if isinstance(item, str):
        return item.startswith(images.DATA_URL)
    if not isinstance(item, Mapping) or is_blank(item.get(IMAGE)):
        return images.is_image(item) and not (isinstance(item, Mapping) and TEXT in item)
    if not is_blank(item.get(TEXT)):
        raise OctavoError(f"it has both a text and an image. Choose one with the route {TEXT!r} or {IMAGE!r}.")
    return True


def is_blank(cell: object) -> bool:
    """Whether a value is an empty cell, which pandas spells as NaN."""
    return cell is None or (isinstance(cell, str) and not cell) or (isinstance(cell, float) and math.isnan(cell))
