"""What a job does with each row: `predict`, or `generate`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from octavo.data.files import Row, Wanted
from octavo.data.files.cells import unpacked_texts
from octavo.errors import OctavoError
from octavo.jobs.results import result_columns
from octavo.jobs.scoring import Chunk, Failure, chunks_of, score, wanted_by, with_results
from octavo.model import Model, generator_of
from octavo.tasks.columns import ColumnType, Numbers
from octavo.tasks.router import is_blank

# Enough to keep a step's rows filled for most of a chunk, and few enough that little is lost if the job is killed.
_FIRST_PROMPTS, _PROMPTS = 16, 128
_FIELDS = ("text", "prompt", "messages")  # --column fills the first


class Work(Protocol):
    """It is sent to Ray's workers, and its `repr` is part of the journal's name."""

    def check(self, model: Model) -> None: ...
    def wanted(self, model: Model) -> Wanted: ...
    def columns(self, model: Model) -> dict[str, ColumnType]: ...
    def chunks(self, model: Model, rows: Iterable[Row]) -> Iterator[Chunk]: ...
    def score(self, model: Model, items: Sequence[Any]) -> list[Any]: ...


@dataclass(frozen=True)
class Predicting:
    options: Mapping[str, Any]

    def check(self, model: Model) -> None:
        if model.task is not None or self.options:
            model.predict([], **self.options)

    def wanted(self, model: Model) -> Wanted:
        return wanted_by(model, self.options)

    def columns(self, model: Model) -> dict[str, ColumnType]:
        return result_columns(model, self.options)

    def chunks(self, model: Model, rows: Iterable[Row]) -> Iterator[Chunk]:
        return chunks_of(rows, model, self.options)

    def score(self, model: Model, items: Sequence[Any]) -> list[Any]:
        return score(model, items, self.options)


@dataclass(frozen=True)
class Generating:
    """With `as_chat`, a text is a user's message. A chat that has no system message gets `system`."""

    options: Mapping[str, Any]
    as_chat: bool = False
    system: str | None = None

    def check(self, model: Model) -> None:
        generator = generator_of(model)
        generator.grammar(generator.options(self.options))
        if self.as_chat:
            generator.prompts.check_takes_chat()

    def wanted(self, model: Model) -> Wanted:
        return Wanted(_FIELDS[:1], 1, _FIELDS[1:])

    def columns(self, model: Model) -> dict[str, ColumnType]:
        columns: dict[str, ColumnType] = {"text": str, "token_ids": Numbers(int), "finish_reason": str}
        return columns | ({"logprobs": Numbers(float)} if self.options.get("logprobs") else {})

    def chunks(self, model: Model, rows: Iterable[Row]) -> Iterator[Chunk]:
        rows, size = iter(rows), _FIRST_PROMPTS
        while part := list(itertools.islice(rows, size)):
            yield Chunk(part, list(map(self._prompt, part)))
            size = _PROMPTS

    def _prompt(self, row: Row) -> Any:
        try:
            name = _prompt_field(row)
            prompt = unpacked_texts(row.fields[name], "'messages'") if name == "messages" else row.fields[name]
        except OctavoError as error:
            return Failure(str(error))
        if self.as_chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        first = prompt[0] if isinstance(prompt, list) and prompt else None
        if self.system is not None and isinstance(first, Mapping) and first.get("role") != "system":
            return [{"role": "system", "content": self.system}, *prompt]
        return prompt

    def score(self, model: Model, items: Sequence[Any]) -> list[Any]:
        return with_results(items, lambda good: generator_of(model).generate(good, self.options, keep_errors=True))


def _prompt_field(row: Row) -> str:
    names = [name for name in _FIELDS if not is_blank(row.fields.get(name))]
    if row.fault or not names:
        raise OctavoError(row.fault or "it has no text, prompt or messages")
    if names[1:] and row.columns is None:
        raise OctavoError(f"it has both {names[0]!r} and {names[1]!r}. Choose with --column.")
    return names[0]
