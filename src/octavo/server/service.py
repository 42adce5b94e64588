"""The served models: picks one for a request, and runs the request on it within the limits."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from octavo.errors import ItemError, OctavoError
from octavo.model import Model, contents_of, entry_of, generator_of, router_of
from octavo.server import pictures
from octavo.server.answer import Answer
from octavo.server.batcher import Batcher, TokenIds
from octavo.server.gate import CLIENT_LEFT
from octavo.server.generation_lane import GenerationLane
from octavo.server.limits import Limits
from octavo.server.metrics import Metrics
from octavo.server.replies import Refusal, invalid, overloaded, reply
from octavo.server.request_log import note
from octavo.tasks.task import Task, TextTask

T = TypeVar("T")

_BYTES_ON_THE_LOOP = 100_000  # JSON that takes a few milliseconds at most to read or write
_CHARACTERS_ON_THE_LOOP = 2_000  # and text that takes as long to tokenize


@dataclass(frozen=True)
class Served:
    name: str
    model: Model
    batchers: Mapping[str, Batcher]  # by entry
    lane: GenerationLane | OctavoError | None  # or why a decoder cannot generate

    @property
    def threads(self) -> list[Batcher | GenerationLane]:
        return [*self.batchers.values(), *([self.lane] if isinstance(self.lane, GenerationLane) else [])]

    @property
    def task(self) -> type[Task]:
        return entry_of(self.model).kind

    @property
    def takes_images(self) -> bool:
        return self.task.takes_images or router_of(self.model).has_towers


class _Share(NamedTuple):
    """The items of a request that one entry serves."""

    entry: str
    indices: list[int]
    given: list[Any]
    request: Any
    size: int  # how many sequences and images they make


class Service:
    def __init__(self, models: Mapping[str, Model], limits: Limits) -> None:
        self.limits, self.metrics, self._queued_items = limits, Metrics(), 0
        self.metrics.queued_items.set_function(lambda: self._queued_items)
        for name, model in models.items():
            if model.task is None:
                raise OctavoError(
                    f"{name} has no text task or image task, so it cannot be served. Compile it with a task, and with "
                    "a tokenizer or an image processor."
                )
        self.served = [
            Served(
                name,
                model,
                {entry: self._batcher(name, model, entry) for entry in router_of(model).entries},
                self._lane(name, model),
            )
            for name, model in models.items()
        ]
        pictures.leave_limits_to_the_server()
        self._listing = ", ".join(f"{name} ({model.task})" for name, model in models.items())
        self._json_thread = ThreadPoolExecutor(1, "octavo json")  # one, since each would take turns with the GIL
        self._tokenizer_thread = ThreadPoolExecutor(1, "octavo tokenizer")

    def _batcher(self, name: str, model: Model, entry: str) -> Batcher:
        items, tokens = self.metrics.items.labels(name), self.metrics.batch_tokens.labels(name)

        def on_batch(item_count: int, token_count: int) -> None:
            items.inc(item_count)
            tokens.observe(token_count)

        predictor = entry_of(model, entry).predictor
        _ = predictor.plan  # lowered now, so that no request waits for it
        if isinstance(predictor.task, TextTask):
            predictor.task.tokenizer.releases_gil = True
        return Batcher(predictor, model.threads, self.limits.batch_tokens * model.threads, on_batch)

    def _lane(self, name: str, model: Model) -> GenerationLane | OctavoError | None:
        generator = generator_of(model)
        if not generator.is_meant_to_generate:
            return None
        generator.cache_bytes = self.limits.max_cache_bytes
        try:
            _ = generator.plan
        except OctavoError as error:  # it can still score
            return error
        lane = GenerationLane(generator)
        self.metrics.cache_bytes.labels(name).set_function(lambda: lane.scheduler.cache.bytes_in_use)
        return lane

    def close(self) -> None:
        for served in self.served:
            for own in served.threads:
                own.close()
        for thread in (self._json_thread, self._tokenizer_thread):
            thread.shutdown(cancel_futures=True)

    async def aside(self, size: float, work: Callable[[], T]) -> T:
        """Does work on `size` bytes of JSON, off the event loop if they are many, so that the loop keeps answering."""
        if size <= _BYTES_ON_THE_LOOP:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._json_thread, work)

    async def tokenizing(self, texts: Sequence[Sized], work: Callable[[], T]) -> T:
        """Does a tokenizer's work on these, off the event loop unless they are short."""
        if sum(map(len, texts)) + len(texts) <= _CHARACTERS_ON_THE_LOOP:
            return work()
        return await self.on_tokenizer_thread(work)

    async def on_tokenizer_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._tokenizer_thread, work)

    async def reply(self, answer: Answer, content: Callable[[list[Any]], object] = lambda results: results) -> Response:
        """The response whose JSON is `content` of the results."""
        return await self.aside(answer.size, lambda: reply(content(answer.results)))

    def check_count(self, items: Sequence[Any]) -> None:
        """Refuses too many items. A route calls this before it does anything for each."""
        if len(items) > self.limits.max_items:
            raise Refusal(422, f"the request has {len(items):,} items, over the limit of {self.limits.max_items:,}")

    def pick(self, http: Request, name: str | None, tasks: Sequence[str] = (), for_images: bool = False) -> Served:
        """The model for a request: the named one, or else the first that does the earliest of any `tasks`.

        Clients often send another service's model name, so an unknown one is an error only if there is a choice.
        """
        able = (
            [served for task in tasks for served in self.served if served.model.task == task] if tasks else self.served
        )
        able = [served for served in able if served.takes_images or not for_images]
        return self._pick_among(http, name, able, " or ".join(tasks) + (" of images" if for_images else ""))

    def pick_lane(self, http: Request, name: str | None) -> tuple[Served, GenerationLane]:
        served = self._pick_among(http, name, [served for served in self.served if served.lane], "generation")
        if not isinstance(served.lane, GenerationLane):
            raise OctavoError(str(served.lane))
        return served, served.lane

    def _pick_among(self, http: Request, name: str | None, able: Sequence[Served], work: str) -> Served:
        named = [served for served in self.served if name and name in (served.name, contents_of(served.model).source)]
        named.sort(key=lambda served: served.name != name)
        if not able or (named and named[0] not in able):
            which = f"{name} does not do" if named else "no model here does"
            raise invalid(http.scope["path"], f"{which} {work}. The models are: {self._listing}.")
        if name and not named and len(able) > 1:
            raise Refusal(404, f"there is no model {name[:80]!r}. The models are: {self._listing}.", "model_not_found")
        return (named or able)[0]

    async def predict(self, http: Request, served: Served, items: Sequence[Any], /, **options: Any) -> Answer:
        """What `predict` gives for these items and options. An image is its file, in bytes or base64."""
        if not items:
            raise Refusal(400, "the input is empty", "empty")
        self.check_count(items)
        note(http.scope, model=served.name, items=len(items))
        router = router_of(served.model)
        if router.has_towers:
            router.predict([], options)  # checks the options for text, though all the items may be images
        entries = _each(range(len(items)), lambda index: router.entry_for(items[index], options))
        shares = []
        for name in dict.fromkeys(entries):
            indices = [index for index, entry in enumerate(entries) if entry == name]
            task, asked = entry_of(served.model, name).predictor.task, router.options_for(name, options)
            if isinstance(task, TextTask):
                shares.append(_Share(name, indices, *self._texts(task, items, indices, asked)))
            else:
                shares.append(_Share(name, indices, *await self._images(task, items, indices, asked)))
        with self.holding_items(sum(share.size for share in shares)):
            answer = await self._run(http, served, shares)
        note(http.scope, tokens=answer.tokens)
        return answer

    def _texts(
        self, task: TextTask, items: Sequence[Any], indices: list[int], options: Mapping[str, Any]
    ) -> tuple[list[Any], object, int]:
        request = task.request(options)
        given = _each(
            indices, lambda index: items[index] if isinstance(items[index], TokenIds) else task.texts(items[index])
        )
        added = task.added_texts(request.options)
        self.check_count(range(count := len(given) * max(1, len(added))))
        lengths = (len(item[0]) + len(item[1] or "") if isinstance(item, tuple) else len(item) for item in given)
        own = sum(lengths) + len(request.prompt) * len(given)
        self._check_characters(itertools.chain([own * max(1, len(added))], (len(text) * len(given) for text in added)))
        return given, request, count

    async def _images(
        self, task: Task, items: Sequence[Any], indices: list[int], options: Mapping[str, Any]
    ) -> tuple[list[Any], object, int]:
        request = task.checked_options(options)
        added = task.added_texts(request)
        self.check_count(range(count := len(indices) + len(added)))
        self._check_characters(map(len, added))

        def files() -> list[bytes]:
            found = dict(zip(indices, _each(indices, lambda index: pictures.file_in(items[index])), strict=True))
            if sum(_each(indices, lambda index: pictures.pixels_in(found[index]))) > self.limits.max_pixels:
                raise Refusal(413, f"the images come to over {self.limits.max_pixels:,} pixels. Send smaller ones.")
            return list(found.values())

        return await self.aside(math.inf, files), request, count

    def _check_characters(self, counts: Iterable[int]) -> None:
        if any(total > self.limits.max_characters for total in itertools.accumulate(counts)):
            raise Refusal(413, f"the items come to over {self.limits.max_characters:,} characters. Send fewer.")

    @contextlib.contextmanager
    def holding_items(self, count: int, was_admitted: bool = False) -> Iterator[None]:
        if not was_admitted and self._queued_items and self._queued_items + count > self.limits.max_queued_items:
            raise overloaded()
        self._queued_items += count
        try:
            yield
        finally:
            self._queued_items -= count

    async def _run(self, http: Request, served: Served, shares: Sequence[_Share]) -> Answer:
        limit = self.limits.max_answer_bytes
        answers = [
            asyncio.wrap_future(served.batchers[one.entry].submit(one.given, one.request, limit)) for one in shares
        ]
        # The body has been read, so the only message that can come is that the client left.
        leaving = asyncio.ensure_future(http.receive())
        try:
            for share, answer in zip(shares, answers, strict=True):
                await asyncio.wait((answer, leaving), return_when=asyncio.FIRST_COMPLETED)
                if not answer.done():
                    raise Refusal(CLIENT_LEFT, "the client left")
                if isinstance(error := answer.exception(), ItemError):
                    raise ItemError(share.indices[error.index], error.reason)
            return Answer.joined(
                [(share.indices, answer.result()) for share, answer in zip(shares, answers, strict=True)]
            )
        finally:
            leaving.cancel()
            for answer in answers:
                if not answer.cancel() and not answer.cancelled():
                    answer.exception()  # so that asyncio does not log a second share's failure


def _each(indices: Iterable[int], work: Callable[[int], T]) -> list[T]:
    found = []
    for index in indices:
        try:
            found.append(work(index))
        except OctavoError as error:
            raise ItemError(index, str(error)) from None
    return found


def service_of(http: Request) -> Service:
    return http.app.state.service


def check_not_empty(texts: Sequence[Any]) -> None:
    """Refuses an empty text, as both APIs do."""
    for index, text in enumerate(texts):
        if not any(text) and not (text and isinstance(text, TokenIds)):
            raise Refusal(400, f"item {index} is empty", "empty")
