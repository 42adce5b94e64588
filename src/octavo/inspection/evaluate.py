"""Each task's usual metric on labelled rows, in points out of 100 but for perplexity."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from octavo.data.files import Row
from octavo.data.files.cells import unpacked_texts
from octavo.data.files.headers import NUMBER
from octavo.errors import OctavoError
from octavo.inspection import metrics
from octavo.inspection.labels import expected_labels
from octavo.inspection.likeness import all_scores, paired_scores
from octavo.model import Model, entry_of
from octavo.storage.task_settings import DOCUMENT, IMAGE, QUERY, TEXT
from octavo.support.json_text import to_json
from octavo.tasks.language_modeling import perplexity

# Predicts an item for each row, and blames the row if that fails.
Predict = Callable[..., list[Any]]

_ENTITY_ALIASES = {"person": "per", "location": "loc", "organization": "org", "organisation": "org"}


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, float]  # the first is the main one
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class TaskMetric:
    score: Callable[[Model, Sequence[Row], Predict], Evaluation]
    label_fields: tuple[str, ...]  # a labelled row has one of these. Names joined by a space go together


def evaluate(model: Model, rows: Sequence[Row], predict: Predict) -> Evaluation:
    if not rows:
        raise OctavoError("the data has no rows")
    if model.task is None:
        raise OctavoError("this model has no task, so there is no metric for it")
    if model.task not in METRICS:
        raise OctavoError(f"there is no metric for {model.task}. To measure it against float, use octavo compare.")
    return METRICS[model.task].score(model, rows, predict)


def has_labels(model: Model, rows: Sequence[Row]) -> bool:
    """Whether the rows seem made for this task's metric, going by the first."""
    given = {name for name, value in rows[0].fields.items() if value is not None}
    metric = METRICS.get(model.task or "")
    return metric is not None and any(set(names.split()) <= given for names in metric.label_fields)


def _field(row: Row, *names: str) -> Any:
    for name in names:
        if name in row.repeated:
            raise OctavoError(f"{row.where} names the column {name!r} twice. Rename one.")
        if row.fields.get(name) is not None:
            return row.fields[name]
    raise OctavoError(
        f"{row.where} has no {' or '.join(map(repr, names))}, which eval needs. It has: {', '.join(row.fields)}."
    )


def _strings(row: Row, *names: str) -> list[str]:
    value = _field(row, *names)
    if not (isinstance(value, str) and value in str(row.fields.get("context", ""))):  # an answer may look like a list
        value = unpacked_texts(value, f"{row.where}: {names[0]!r}")
    value = value.get("text", value) if isinstance(value, dict) else value  # as SQuAD is on the hub
    values: list[Any] = (
        [item.get("text") if isinstance(item, dict) else item for item in value] if isinstance(value, list) else [value]
    )
    if not all(isinstance(item, str) for item in values):
        raise OctavoError(f"{row.where}: {names[0]!r} must be text, or a list of texts")
    return values


def _number(row: Row, *names: str) -> float:
    value = _field(row, *names)
    try:
        if math.isfinite(float(value)):
            return float(value)
    except (TypeError, ValueError):
        pass
    raise OctavoError(f"{row.where}: {names[0]!r} is {value!r}, which is not a number such as 2.5")


def _points(values: Sequence[float]) -> float:
    return 100 * float(np.mean(values))


def _classification(model: Model, rows: Sequence[Row], predict: Predict, top_5: bool = False) -> Evaluation:
    labels = model.labels or []
    if len(labels) == 1:
        return _correlation([result["score"] for result in predict(rows)], rows)
    expected = expected_labels(labels, rows, [_field(row, "label") for row in rows])
    if entry_of(model).predictor.task.settings.activation != "sigmoid":
        counts = {"accuracy": 1, "top_5_accuracy": 5} if top_5 else {"accuracy": 1}
        ranked = list(zip(predict(rows, top_k=max(counts.values())), expected, strict=True))
        return Evaluation(
            {
                name: _points([any(entry["label"] in right for entry in best[:count]) for best, right in ranked])
                for name, count in counts.items()
            }
        )
    found = [{entry["label"] for entry in entries if entry["score"] > 0.5} for entries in predict(rows, top_k=None)]
    exact = _points([ours == theirs for ours, theirs in zip(found, expected, strict=True)])
    return Evaluation({"f1": _micro_f1(found, expected), "accuracy": exact})


def _micro_f1(found: Sequence[set[Any]], expected: Sequence[set[Any]]) -> float:
    right = sum(len(ours & theirs) for ours, theirs in zip(found, expected, strict=True))
    return 100 * metrics.f1(right, sum(map(len, found)), sum(map(len, expected)))


def _answers(model: Model, rows: Sequence[Row], predict: Predict) -> Evaluation:
    expected = [_strings(row, "answers", "answer") or [""] for row in rows]
    pairs = [(result["answer"], answers) for result, answers in zip(predict(rows), expected, strict=True)]
    overlap = [max(metrics.answer_f1(ours, theirs) for theirs in answers) for ours, answers in pairs]
    exact = [metrics.answer_words(ours) in map(metrics.answer_words, answers) for ours, answers in pairs]
    return Evaluation({"f1": _points(overlap), "exact_match": _points(exact)})


def _correlation(scores: Sequence[float], rows: Sequence[Row]) -> Evaluation:
    found = metrics.spearman(scores, [_number(row, "score", "label") for row in rows])
    if found is None:
        raise OctavoError("rank correlation needs at least two rows whose scores differ")
    return Evaluation({"spearman": 100 * found})


def _embedded(rows: Sequence[Row], name: str, predict: Predict, **options: Any) -> list[Any]:
    field = IMAGE if name == IMAGE else TEXT
    return predict([Row(row.where, {field: _field(row, name)}) for row in rows], **options)


def _embeddings(model: Model, rows: Sequence[Row], predict: Predict) -> Evaluation:
    if IMAGE in rows[0].fields and IMAGE in model.routes:
        return _search(model, rows, predict, (TEXT, IMAGE), lambda row: to_json(_field(row, IMAGE)))
    if "question" in rows[0].fields:
        return _search(model, rows, predict, ("question", "context"), lambda row: _strings(row, "context")[0])
    for row in rows:
        _number(row, "score", "label")  # before the long part
    if all(_field(row, "text") == _field(row, "text_pair") for row in rows):
        raise OctavoError("'text' and 'text_pair' are the same in every row. Name two columns with --column.")
    return _correlation(paired_scores(model, *(_embedded(rows, name, predict) for name in ("text", "text_pair"))), rows)


def _search(
    model: Model, rows: Sequence[Row], predict: Predict, fields: tuple[str, str], identify: Callable[[Row], object]
) -> Evaluation:
    """Each row's query searches all the different documents for its own."""
    documents = {identify(row): row for row in rows}
    places = {document: place for place, document in enumerate(documents)}
    # A dense model with one route gets a prompt only if it is asked for.
    settings = entry_of(model).text_task.settings
    has_sides = {QUERY, DOCUMENT} <= {*model.routes} and bool(
        settings.routes or settings.route_lengths or model.task != "embedding"
    )
    sides = [{"route": route} if has_sides else {} for route in (QUERY, DOCUMENT)]
    queries = _embedded(rows, fields[0], predict, **sides[0])
    index = _embedded(list(documents.values()), fields[1], predict, **sides[1])
    found = metrics.ndcg_at_10(all_scores(model, queries, index), [places[identify(row)] for row in rows])
    note = f"Each {fields[0]} searched all {len(documents)} {fields[1]}s for its own."
    return Evaluation({"ndcg_at_10": 100 * found}, [note])


def _zero_shot(model: Model, rows: Sequence[Row], predict: Predict) -> Evaluation:
    expected = [str(_field(row, "label")) for row in rows]
    labels = list(dict.fromkeys(expected))
    if len(labels) < 2 or any(NUMBER.fullmatch(label) for label in labels):
        raise OctavoError("the data's labels are the candidates, so there must be two or more, and they must be words")
    best = [found[0]["label"] for found in predict(rows, candidate_labels=labels, top_k=1)]
    right = [ours == theirs for ours, theirs in zip(best, expected, strict=True)]
    return Evaluation({"accuracy": _points(right)}, [f"The candidates were the data's {len(labels)} labels."])


def _reranking(model: Model, rows: Sequence[Row], predict: Predict) -> Evaluation:
    for row in rows:
        _number(row, "score", "label")
    return _correlation([result["score"] for result in predict(rows)], rows)


def _entity_kind(name: str) -> str:
    return _ENTITY_ALIASES.get(name.lower(), name.lower())


def _tagged_spans(row: Row) -> set[tuple[str, int, int]]:
    """The row's entities as (kind, start, end), in its tokens joined by spaces."""
    words, tags = _strings(row, "tokens"), _strings(row, "tags")
    if len(words) != len(tags):
        raise OctavoError(f"{row.where} has {len(words)} tokens and {len(tags)} tags")
    spans: list[tuple[str, int, int]] = []
    start = 0
    for word, tag in zip(words, tags, strict=True):
        kind, end = _entity_kind(tag.split("-", 1)[-1]), start + len(word)
        if tag != "O":
            continues = not tag.startswith("B-") and spans and spans[-1][::2] == (kind, start - 1)
            spans.append((kind, spans.pop()[1] if continues else start, end))
        start = end + 1
    return set(spans)


def _entities(model: Model, rows: Sequence[Row], predict: Predict) -> Evaluation:
    expected = list(map(_tagged_spans, rows))
    ours = {_entity_kind(label.split("-", 1)[-1]) for label in model.labels or [] if label != "O"}
    theirs = {span[0] for spans in expected for span in spans}
    if theirs and not ours & theirs:
        raise OctavoError(
            f"the data's entity types ({', '.join(sorted(theirs))}) are none of the model's ({', '.join(sorted(ours))})"
        )
    counted = ours if theirs <= ours else ours & theirs
    texts = [Row(row.where, {"text": " ".join(_strings(row, "tokens"))}) for row in rows]
    found = [
        {(_entity_kind(e["entity_group"]), e["start"], e["end"]) for e in entities}
        for entities in predict(texts, aggregation="first")
    ]
    found, expected = ([{span for span in spans if span[0] in counted} for spans in side] for side in (found, expected))
    note = f"Only {', '.join(sorted(counted))} count: the model has no {', '.join(sorted(theirs - ours))}."
    return Evaluation({"f1": _micro_f1(found, expected)}, [note] if theirs - ours else [])


def _filled_masks(model: Model, rows: Sequence[Row], predict: Predict) -> Evaluation:
    expected = [[word.strip().lower() for word in _strings(row, "label", "answers")] for row in rows]
    right = []
    for row, fills, words in zip(rows, predict(rows, top_k=1), expected, strict=True):
        if isinstance(fills[0], list):
            raise OctavoError(f"{row.where} has several masks, and eval scores one")
        right.append(fills[0]["token_str"].strip().lower() in words)
    return Evaluation({"accuracy": _points(right)})


def _perplexity(model: Model, rows: Sequence[Row], predict: Predict) -> Evaluation:
    results = predict([row for row in rows if row.fields.get("text") != ""])
    tokens = sum(result["tokens"] for result in results)
    found = perplexity(math.fsum(result["log_probability"] for result in results), tokens)
    if found is None:
        raise OctavoError("perplexity needs a text of at least two tokens")
    note = f"Over {tokens:,} tokens. Each row was scored by itself, with its first token only as context."
    return Evaluation({"perplexity": found}, [note])


METRICS = {
    "text-classification": TaskMetric(_classification, ("label", "score")),
    "token-classification": TaskMetric(_entities, ("tags",)),
    "question-answering": TaskMetric(_answers, ("answers", "answer")),
    "fill-mask": TaskMetric(_filled_masks, ("label", "answers")),
    **dict.fromkeys(
        ("embedding", "sparse-embedding", "multi-vector"),
        TaskMetric(_embeddings, ("text_pair score", "text_pair label", "question context")),
    ),
    "zero-shot-classification": TaskMetric(_zero_shot, ("label",)),
    "rerank": TaskMetric(_reranking, ("score", "label")),
    "language-modeling": TaskMetric(_perplexity, ("text",)),
    "image-classification": TaskMetric(functools.partial(_classification, top_5=True), ("label",)),
}
