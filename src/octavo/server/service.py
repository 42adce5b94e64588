"""The served models: picks one for a request, and runs the request on it within the limits."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from octavo.errors import ItemError, OctavoError
from octavo.model import Model, contents_of, entry_of
from octavo.server.answer import Answer
from octavo.server.batcher import Batcher, Texts, TokenIds
from octavo.server.gate import CLIENT_LEFT
from octavo.server.limits import Limits
from octavo.server.metrics import Metrics
from octavo.server.replies import Refusal, invalid, overloaded, reply
from octavo.tasks.registry import task_class
from octavo.tasks.task import Task

T = TypeVar("T")

_BYTES_ON_THE_LOOP = 100_000  # JSON that takes a few milliseconds at most to read or write


@dataclass(frozen=True)
class Served:
    name: str
    model: Model
    batcher: Batcher

    @property
    def task(self) -> type[Task]:
        return task_class(self.model.task)


class Service:
    def __init__(self, models: Mapping[str, Model], limits: Limits) -> None:
        self.limits, self.metrics, self._queued_items = limits, Metrics(), 0
        self.metrics.queued_items.set_function(lambda: self._queued_items)
        for name, model in models.items():
            if model.task is None:
                raise OctavoError(
                    f"{name} has no text task, so it cannot be served. Compile it with a tokenizer and a task."
                )
            if task_class(model.task).takes_images:
                raise OctavoError(f"{name} takes images, and the server only takes text. Use octavo run, or predict.")
        self.served = [Served(name, model, self._batcher(name, model)) for name, model in models.items()]
        self._listing = ", ".join(f"{name} ({model.task})" for name, model in models.items())
        self._json_thread = ThreadPoolExecutor(1, "octavo json")  # one, since each would take turns with the GIL

    def _batcher(self, name: str, model: Model) -> Batcher:
        items, tokens = self.metrics.items.labels(name), self.metrics.batch_tokens.labels(name)

        def on_batch(item_count: int, token_count: int) -> None:
            items.inc(item_count)
            tokens.observe(token_count)

        _ = entry_of(model).predictor.plan  # lowered now, so that no request waits for it
        predictor = entry_of(model).text_predictor
        predictor.task.tokenizer.releases_gil = True
        return Batcher(predictor, model.threads, self.limits.batch_tokens * model.threads, on_batch)

    def close(self) -> None:
        for served in self.served:
            served.batcher.close()
        self._json_thread.shutdown(cancel_futures=True)

    async def aside(self, size: int, work: Callable[[], T]) -> T:
        """Does work on `size` bytes of JSON, off the event loop if they are many, so that the loop keeps answering."""
        if size <= _BYTES_ON_THE_LOOP:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._json_thread, work)

    async def reply(self, answer: Answer, content: Callable[[list[Any]], object] = lambda results: results) -> Response:
        """The response whose JSON is `content` of the results."""
        return await self.aside(answer.size, lambda: reply(content(answer.results)))

    def check_count(self, items: Sequence[Any]) -> None:
        """Refuses too many items. A route calls this before it does anything for each."""
        if len(items) > self.limits.max_items:
            raise Refusal(422, f"the request has {len(items):,} items, over the limit of {self.limits.max_items:,}")

    def pick(self, http: Request, name: str | None, tasks: Sequence[str] = ()) -> Served:
        """The model for a request: the named one, or else the first that does the earliest of any `tasks`.

        Clients often send another service's model name, so an unknown one is an error only if there is a choice.
        """
        able = (
            [served for task in tasks for served in self.served if served.model.task == task] if tasks else self.served
        )
        named = [served for served in self.served if name and name in (served.name, contents_of(served.model).source)]
        named.sort(key=lambda served: served.name != name)
        if not able or (named and named[0] not in able):
            which = f"{name} does not do" if named else "no model here does"
            raise invalid(http.scope["path"], f"{which} {' or '.join(tasks)}. The models are: {self._listing}.")
        if name and not named and len(able) > 1:
            raise Refusal(404, f"there is no model {name[:80]!r}. The models are: {self._listing}.", "model_not_found")
        return (named or able)[0]

    async def predict(self, http: Request, served: Served, items: Sequence[Any], /, **options: Any) -> Answer:
        """What `predict` gives for these items and options."""
        limits, task = self.limits, entry_of(served.model).text_predictor.task
        if not items:
            raise Refusal(400, "the input is empty", "empty")
        self.check_count(items)
        request = task.request(options)
        given: list[Texts | TokenIds] = []
        for index, item in enumerate(items):
            try:
                given.append(item if isinstance(item, TokenIds) else task.texts(item))
            except OctavoError as error:
                raise ItemError(index, str(error)) from None
        lengths = (len(item[0]) + len(item[1] or "") if isinstance(item, tuple) else len(item) for item in given)
        if sum(lengths) + len(request.prompt) * len(given) > limits.max_characters:
            raise Refusal(413, f"the items come to over {limits.max_characters:,} characters. Send fewer.")
        if self._queued_items and self._queued_items + len(given) > limits.max_queued_items:
            raise overloaded()

        self._queued_items += len(given)
        answer = asyncio.wrap_future(served.batcher.submit(given, request, limits.max_answer_bytes))
        # The body has been read, so the only message that can come is that the client left.
        leaving = asyncio.ensure_future(http.receive())
        try:
            await asyncio.wait((answer, leaving), return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                raise Refusal(CLIENT_LEFT, "the client left")
            return answer.result()
        finally:
            self._queued_items -= len(given)
            answer.cancel()
            leaving.cancel()


def service_of(http: Request) -> Service:
    return http.app.state.service


def check_not_empty(texts: Sequence[Any]) -> None:
    """Refuses an empty text, as both APIs do."""
    for index, text in enumerate(texts):
        if not any(text) and not (text and isinstance(text, TokenIds)):
            raise Refusal(400, f"item {index} is empty", "empty")
