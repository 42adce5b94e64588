"""A model's thread of generation, and a request's view of its searches there."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncIterator, Callable, Sequence

from starlette.requests import Request

from octavo.generation.generator import Generator
from octavo.generation.search import Search
from octavo.server.gate import CLIENT_LEFT
from octavo.server.replies import Refusal


class GenerationLane:
    """Runs the scheduler's steps, for all requests together, while there are any."""

    def __init__(self, generator: Generator) -> None:
        self.generator, self.scheduler = generator, generator.scheduler
        if generator.prompts.tokenizer:
            generator.prompts.tokenizer.releases_gil = True
        self._has_work, self._is_closed = threading.Event(), False
        self._thread = threading.Thread(target=self._serve, name="octavo generation", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        self._is_closed = True
        self._has_work.set()
        self._thread.join()

    def _serve(self) -> None:
        while self._has_work.wait() and not self._is_closed:
            self._has_work.clear()
            try:
                self.scheduler.run_until(lambda: self.scheduler.is_idle or self._is_closed)
            except Exception:  # its searches have failed, and later ones start afresh
                logging.getLogger("octavo").exception("generation failed")
                self._has_work.set()

    @contextlib.asynccontextmanager
    async def running(
        self, http: Request, searches: Sequence[Search], by_token: bool
    ) -> AsyncIterator[AsyncIterator[None]]:
        """Gives an iterator that wakes when the searches have news, and ends with them. Leaving cancels them."""
        loop, news = asyncio.get_running_loop(), asyncio.Event()

        def announcer(search: Search) -> Callable[[], None]:
            def announce() -> None:
                if (by_token or search.is_done) and not loop.is_closed():
                    loop.call_soon_threadsafe(news.set)

            return announce

        async def wakings() -> AsyncIterator[None]:
            is_last = False
            while not is_last:
                await news.wait()
                news.clear()
                if leaving.done():
                    raise Refusal(CLIENT_LEFT, "the client left")
                is_last = all(search.is_done for search in searches)
                if error := next((search.error for search in searches if search.error), None):
                    raise error
                yield

        # The body has been read, so the only message that can come is that the client left.
        leaving = asyncio.ensure_future(http.receive())
        leaving.add_done_callback(lambda _: news.set())
        for search in searches:
            search.on_progress = announcer(search)
            self.scheduler.submit(search)
        self._has_work.set()
        try:
            yield wakings()
        finally:
            leaving.cancel()
            for search in searches:
                self.scheduler.cancel(search)
