"""Cuts rows into chunks, and gives each row its result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from octavo.data.files import Row, Wanted
from octavo.errors import ItemError, OctavoError
from octavo.model import Model, entry_of, router_of
from octavo.storage.task_settings import IMAGE, TEXT

# For each thread: enough that threads seldom wait for each other, and few enough that progress moves.
_CHUNK_ROWS, _CHUNK_CHARACTERS = 1024, 48_000
_FIRST_CHUNK_ROWS = 32  # so that the first results, or the first error, come at once


@dataclass(frozen=True)
class Failure:
    """A bad row's error, which stands in the place of its item and then of its result."""

    reason: str


class Chunk(NamedTuple):
    rows: list[Row]
    items: list[Any]


def wanted_by(model: Model, options: Mapping[str, Any], instead: tuple[str, ...] = ()) -> Wanted:
    """The fields that the model reads. Two towers take rows of either kind, unless the options name one's route."""
    if model.task is None:
        return Wanted()
    router = router_of(model)
    task = entry_of(model, router.usual_entry(options)).predictor.task
    if router.has_towers and options.get("route") not in (TEXT, IMAGE):
        instead = (*instead, IMAGE)
    return Wanted(task.field_names, 1 + task.needs_pair, instead)


def chunks_of(rows: Iterable[Row], model: Model, options: Mapping[str, Any]) -> Iterator[Chunk]:
    """Splits rows into chunks of items, which hold only the fields that the model reads."""
    wanted = wanted_by(model, options)
    names, leading = (*wanted.fields, *wanted.instead) or model.inputs, (*wanted.fields[:1], *wanted.instead)
    most_rows = (_CHUNK_ROWS if model.task else _FIRST_CHUNK_ROWS) * model.threads
    chunk, characters, limit = Chunk([], []), 0, _FIRST_CHUNK_ROWS
    for row in rows:
        item = {name: row.fields[name] for name in names if name in row.fields}
        characters += sum(len(value) for value in item.values() if isinstance(value, str))
        characters += _CHUNK_CHARACTERS // _FIRST_CHUNK_ROWS if model.task and item.get(IMAGE) is not None else 0
        if model.task and item.keys().isdisjoint(leading) and not row.fault:
            row = row._replace(fault=f"it has no {names[0]!r}, only: {', '.join(row.fields) or 'nothing'}")
        chunk.rows.append(row)
        chunk.items.append(Failure(row.fault) if row.fault else item)
        if len(chunk.rows) >= limit or characters >= _CHUNK_CHARACTERS * model.threads:
            yield chunk
            chunk, characters, limit = Chunk([], []), 0, min(4 * limit, most_rows)
    if chunk.rows:
        yield chunk


def score(model: Model, items: Sequence[Any], options: Mapping[str, Any]) -> list[Any]:
    """A result or a Failure for each item. A model with no task takes each as the inputs of one `run`."""
    if model.task is None:
        return with_results(items, lambda good: [_run(model, item) for item in good])
    return with_results(items, lambda good: router_of(model).predict(good, options, keep_errors=True))


def with_results(items: Sequence[Any], results_of: Callable[[list[Any]], list[Any]]) -> list[Any]:
    """Puts a result or a Failure in the place of each item that is not a Failure already."""
    found = results_of([item for item in items if not isinstance(item, Failure)])
    results = (Failure(result.reason) if isinstance(result, ItemError) else result for result in found)
    return [item if isinstance(item, Failure) else next(results) for item in items]


def predict_rows(model: Model, rows: Iterable[Row], options: Mapping[str, Any]) -> Iterator[Any]:
    """Yields a result for each row. A bad row is an error that names it."""
    for chunk in chunks_of(rows, model, options):
        for row, result in zip(chunk.rows, score(model, chunk.items, options), strict=True):
            if isinstance(result, Failure):
                raise OctavoError(f"{row.where}: {result.reason}")
            yield result


def _run(model: Model, inputs: Mapping[str, Any]) -> Any:
    try:
        outputs = model.run({name: inputs.get(name) for name in model.inputs})
    except OctavoError as error:
        return Failure(f"{error} (With no task, a row must hold the model's own inputs.)")
    return {name: array.tolist() for name, array in outputs.items()}
