"""A model's `generate` and `stream`."""

from __future__ import annotations

import functools
import os
import threading
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from octavo.errors import OctavoError, SourceWarning
from octavo.generation.beams import BeamSearch
from octavo.generation.encoder import Encoder
from octavo.generation.options import USUAL_NEW_TOKENS, Options, read_options
from octavo.generation.processors import processors_for
from octavo.generation.prompts import Prompt, PromptReader, PromptTooLongError
from octavo.generation.sampling import Sampler
from octavo.generation.scheduler import Scheduler
from octavo.generation.search import Request, Search
from octavo.generation.text_stream import TextStream
from octavo.graph.stepping import cannot_generate
from octavo.runtime import Engine
from octavo.runtime.kv_cache import PAGE_TOKENS, pages_for
from octavo.runtime.step_plan import StepPlan
from octavo.storage.contents import MAIN, Contents
from octavo.storage.generation_settings import DECODER, GenerationSettings
from octavo.tasks.registry import task_class
from octavo.tasks.results import Results

if TYPE_CHECKING:
    from octavo.generation.grammar import Grammar, Vocabulary

CACHE_VARIABLE = "OCTAVO_KV_CACHE_BYTES"
_USUAL_CACHE_BYTES = 4 << 30  # or a quarter of the memory, if that is less
_LONGEST = 1 << 24  # for a model that sets no limit. Past it, float32 cannot tell positions apart
_ITEMS_AT_ONCE = 256  # of a long list, so that memory does not grow with it


class Generator:
    """Turns a model's prompts into searches, and runs them. Nothing is derived or lowered until it is first used."""

    def __init__(self, contents: Contents, engines: Mapping[str, Engine]) -> None:
        self._contents, self._engines, text = contents, engines, contents.main.settings
        self.settings = contents.generation or GenerationSettings(positions=text.max_length if text else None)
        self.prompts = PromptReader(text, self.settings)
        self.cache_bytes: int | None = None  # may be set before the first use
        self._schedulers: dict[int, Scheduler] = {}  # by process, since a child must not wait for its parent's threads
        self._vocabularies: dict[tuple[int, ...], Vocabulary] = {}  # the last one, by its end token
        self._starting = threading.Lock()

    @property
    def is_meant_to_generate(self) -> bool:
        text = self._contents.main.settings
        return self._contents.generation is not None or bool(text and task_class(text.task).is_causal)

    @functools.cached_property
    def plan(self) -> StepPlan:
        text = self._contents.main.settings
        if not self.is_meant_to_generate and text and text.task:
            raise cannot_generate(
                f"it was compiled for {text.task}. That needs a decoder with its language model's head, or a whole "
                "encoder-decoder."
            )
        plan = self._engines[DECODER if self.settings.encoder_output else MAIN].step_plan()
        if bool(plan.step.source) != bool(self.settings.encoder_output):
            raise cannot_generate("its decoder does not fit its encoder, or it has only one of them")
        if not self.is_meant_to_generate and plan.id_bounds and plan.id_bounds[1] != plan.vocabulary:
            raise cannot_generate("its output is not a score for each token of its vocabulary. It may lack its head.")
        return plan

    @property
    def longest(self) -> int:
        """The most tokens in a prompt and its answer together, or in an encoder-decoder's answer."""
        return min(filter(None, (self.plan.step.longest, self.settings.positions, _LONGEST)))

    @functools.cached_property
    def _encoder(self) -> Encoder | None:
        output = self.settings.encoder_output
        return Encoder(self._engines[MAIN], output, self.plan.step) if output else None

    @property
    def scheduler(self) -> Scheduler:
        if (scheduler := self._schedulers.get(os.getpid())) is None:
            plan, engine = self.plan, self._engines[MAIN]
            most = self.cache_bytes or _cache_bytes_asked() or min(_USUAL_CACHE_BYTES, engine.machine.memory // 4)
            scheduler = Scheduler(plan, self._encoder, min(most, engine.machine.memory), engine.threads)
            scheduler = self._schedulers.setdefault(os.getpid(), scheduler)
        return scheduler

    def grammar(self, options: Options) -> Grammar | None:
        if options.json_schema is None:
            return None
        from octavo.generation.grammar import (  # here, so that other work never loads llguidance
            Grammar,
            read_vocabulary,
        )

        tokenizer, size = self.prompts.needed_tokenizer("a JSON schema"), self.plan.vocabulary
        ends = tuple(token for token in options.end_tokens if token < size)
        with self._starting:
            if ends[:1] not in self._vocabularies:
                self._vocabularies = {ends[:1]: read_vocabulary(tokenizer, size, ends[0] if ends else None)}
            vocabulary = self._vocabularies[ends[:1]]
        return Grammar(vocabulary, options.json_schema, ends)

    def options(self, given: Mapping[str, Any]) -> Options:
        options = read_options(given, self.settings.defaults, self.plan.vocabulary)
        if self._contents.generation is None and given.get("eos_token_id") is None:
            warnings.warn(
                "this model has no generation settings, so no token ends its text. Give eos_token_id, or compile it "
                "again from its Hugging Face folder.",
                SourceWarning,
                stacklevel=4,
            )
        if options.stops:
            self.prompts.needed_tokenizer("a stop string")
        return options

    def search(self, item: Any, options: Options, usual_tokens: int | None = None) -> Search:
        """The search for an item's answer, ready to submit. A caller that was given no length may give `usual_tokens`.

        It then gets that many, or fewer if the model's own settings, its positions or the cache say so.
        """
        self.plan.check_weights()  # the steps ask only now and then, and reading a file that was cut short would crash
        encoder, positions, longest = self._encoder, self.settings.positions, self.longest
        if encoder:
            source = self.prompts.read(item, options, min(filter(None, (encoder.longest, positions, _LONGEST)))).ids
            _check_ids(source, encoder.id_bounds)
            start = options.bos_token_id if options.decoder_start_token_id is None else options.decoder_start_token_id
            if start is None:
                raise OctavoError("the model's settings name no token to start from. Give decoder_start_token_id.")
            prompt = Prompt([start])
        else:
            source, prompt = [], self.prompts.read(item, options, longest - 1)
            if not prompt.ids and options.bos_token_id is not None:
                prompt = Prompt([options.bos_token_id])
        _check_ids(prompt.ids, self.plan.id_bounds)
        first, end = len(prompt.ids), self._end(options, len(prompt.ids), len(source), longest, usual_tokens)
        tokenizer, context = self.prompts.tokenizer, [] if encoder or prompt.is_chat else prompt.ids
        request = Request(
            prompt.ids,
            source,
            end,
            options,
            processors_for(options, first, end, source or prompt.ids, self.plan.vocabulary),
            functools.partial(TextStream, tokenizer, options.stops, context, self.settings.cleans_spaces)
            if tokenizer
            else None,
            self._engines[MAIN].isa,
        )
        return BeamSearch(request) if options.num_beams > 1 else Sampler(request, self.grammar(options))

    def _end(self, options: Options, first: int, source: int, longest: int, usual_tokens: int | None) -> int:
        """The most tokens that a sequence may grow to."""
        cache = self.scheduler.cache
        fitting = (cache.capacity - pages_for(source)) // options.num_beams * PAGE_TOKENS
        end = first + options.max_new_tokens if options.max_new_tokens else options.max_length
        if usual_tokens:
            end = max(first + 1, min(fitting, first + usual_tokens, end if end and end > first else longest))
        end = min(longest, end or first + USUAL_NEW_TOKENS)
        if end <= first:
            raise PromptTooLongError(
                f"the prompt has {first:,} tokens, and max_length is {end:,}. Give max_new_tokens."
            )
        if end > fitting:
            needed = (options.num_beams * pages_for(end) + pages_for(source)) * self.plan.page_bytes
            raise PromptTooLongError(
                f"the prompt and {end - first:,} new tokens need {needed:,} bytes of KV cache, and its limit is "
                f"{cache.memory.nbytes:,}. Ask for fewer, or raise {CACHE_VARIABLE}."
            )
        return end

    def generate(self, items: Any, given: Mapping[str, Any], keep_errors: bool = False) -> list[Any]:
        """A result for each prompt. With `keep_errors`, a bad item's is its ItemError."""
        options, scheduler, results = self.options(given), self.scheduler, Results(items, keep_errors, verb="generate")
        if not keep_errors and any(isinstance(item, Mapping) and "role" in item for item in results.items):
            raise OctavoError("generate takes a list of prompts. Put one chat's messages in a list of their own.")
        submitted = deque[tuple[int, Search]]()

        def collect(most_left: int) -> None:
            while len(submitted) > most_left:
                index, search = submitted[0]
                scheduler.run_until(lambda: search.is_done)  # noqa: B023
                submitted.popleft()
                if search.error:
                    results.fail(index, str(search.error))
                else:
                    results.fill([index], [search.result()])

        try:
            for first in range(0, len(results.items), _ITEMS_AT_ONCE):
                indices = range(first, min(first + _ITEMS_AT_ONCE, len(results.items)))
                for index, search in results.each(indices, lambda at: self.search(results.items[at], options)).items():
                    submitted.append((index, search))
                    scheduler.submit(search)
                collect(_ITEMS_AT_ONCE // 2)
            collect(0)
        finally:
            for _, search in submitted:
                scheduler.cancel(search)
        return results.found

    def stream(self, item: Any, given: Mapping[str, Any]) -> Iterator[str]:
        self.prompts.needed_tokenizer("streaming")
        return self.pieces(self.search(item, self.options(given)))

    def pieces(self, search: Search) -> Iterator[str]:
        scheduler, read = self.scheduler, 0
        search.on_progress = lambda: None  # so that its text is kept up to date
        scheduler.submit(search)
        try:
            while not search.is_done or read < len(search.pieces):
                scheduler.run_until(lambda: search.is_done or read < len(search.pieces))  # noqa: B023
                if new := search.pieces[read:]:
                    read += len(new)
                    yield from new
        finally:
            scheduler.cancel(search)
        if search.error:
            raise search.error


def _check_ids(ids: list[int], bounds: tuple[int, int] | None) -> None:
    if not ids:
        raise OctavoError("the prompt is empty")
    end = bounds[1] if bounds else 2**31
    if min(ids) < 0 or max(ids) >= end:
        raise OctavoError(f"the token id {min(ids) if min(ids) < 0 else max(ids)} is outside the vocabulary of {end}")


def _cache_bytes_asked() -> int | None:
    asked = os.environ.get(CACHE_VARIABLE)
    if asked and not (asked.isdecimal() and int(asked)):
        raise OctavoError(f"{CACHE_VARIABLE} must be a number of bytes, not {asked[:40]!r}")
    return int(asked) if asked else None
