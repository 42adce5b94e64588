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

# Enough to keep a step's rows filled for most of a chunk, and few enough that little is lost if the job is killed.
_FIRST_PROMPTS, _PROMPTS = 16, 128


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
    """With `as_chat`, a text is a user's message, after any `system` one."""

    options: Mapping[str, Any]
    as_chat: bool = False
    system: str | None = None

    def check(self, model: Model) -> None:
        generator_of(model).options(self.options)

    def wanted(self, model: Model) -> Wanted:
        return Wanted(("text",), 1, ("prompt", "messages"))

    def columns(self, model: Model) -> dict[str, ColumnType]:
        columns: dict[str, ColumnType] = {"text": str, "token_ids": Numbers(int), "finish_reason": str}
        return columns | ({"logprobs": Numbers(float)} if self.options.get("logprobs") else {})

    def chunks(self, model: Model, rows: Iterable[Row]) -> Iterator[Chunk]:
        rows, size = iter(rows), _FIRST_PROMPTS
        while part := list(itertools.islice(rows, size)):
            yield Chunk(part, list(map(self._prompt, part)))
            size = _PROMPTS

    def _prompt(self, row: Row) -> Any:
        name = next((name for name in ("text", "messages", "prompt") if row.fields.get(name) not in (None, "")), None)
        if row.fault or name is None:
            return Failure(row.fault or "it has no text, prompt or messages")
        if name == "messages":
            try:
                return unpacked_texts(row.fields[name], "'messages'")
            except OctavoError as error:
                return Failure(str(error))
        if not (self.as_chat and isinstance(row.fields[name], str)):
            return row.fields[name]
        turns = {"system": self.system, "user": row.fields[name]}
        return [{"role": role, "content": content} for role, content in turns.items() if content is not None]

    def score(self, model: Model, items: Sequence[Any]) -> list[Any]:
        return with_results(items, lambda good: generator_of(model).generate(good, self.options, keep_errors=True))
