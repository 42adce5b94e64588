"""The default recipe, given no data, against the float recipe: task metrics, signal-to-noise and search."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

import octavo
from benchmarks.models import VISION, Setup, print_markdown, setup_from_arguments, spread
from octavo.data.files import Row
from octavo.data.samples.user_data import InputReader
from octavo.graph.ir import Array
from octavo.inspection.evaluate import evaluate
from octavo.inspection.metrics import ndcg_at_10
from octavo.model import entry_of
from octavo.support.noise import SignalAndNoise

RECIPES = ("float", "int8")
# model: data set, rows scored, rows for signal-to-noise
TASKS = {
    "sst2": ("sst2", 872, 872),
    "squad": ("squad", 2000, 200),
    "minilm": ("stsb", 1379, 500),
    "mpnet": ("stsb", 1379, 500),
}
PARAGRAPHS, RERANKED_QUESTIONS, CANDIDATES = 700, 300, 10
PERPLEXITY_ROWS = 300


def task_metric(model: octavo.Model, rows: list[dict[str, Any]]) -> tuple[str, float]:
    def predict(items: Sequence[Row], **options: Any) -> list[Any]:
        return model.predict([item.fields for item in items], **options)

    return next(iter(evaluate(model, [Row("data", row) for row in rows], predict).scores.items()))


@functools.lru_cache(2)
def _outputs(model: octavo.Model, texts: tuple[tuple[str, ...], ...]) -> list[Array]:
    """The source's own outputs: logits, or an embedder's token vectors."""
    names = model.outputs[:1] if model.task == "embedding" else model.outputs
    model.tokenizer.enable_truncation(384)
    results = (model.run({"input_ids": [model.tokenizer.encode(*pair).ids]}) for pair in texts)
    return [result[name] for result in results for name in names]


def signal_to_noise(exact: octavo.Model, rounded: octavo.Model, rows: list[dict[str, Any]]) -> float:
    texts = tuple((row["question"], row["context"]) if "question" in row else (row["text"],) for row in rows)
    total = SignalAndNoise()
    for expected, found in zip(_outputs(exact, texts), _outputs(rounded, texts), strict=True):
        total.add(expected, found)
    return total.decibels


class Search:
    """SQuAD's questions, each searching some of its paragraphs for its own."""

    def __init__(self, setup: Setup) -> None:
        self._setup, rows = setup, setup.rows("squad")
        self.paragraphs = spread(list(dict.fromkeys(row["context"] for row in rows)), PARAGRAPHS)
        places = {paragraph: place for place, paragraph in enumerate(self.paragraphs)}
        asked = [row for row in rows if row["context"] in places]
        self.questions, self._relevant = [row["question"] for row in asked], [places[row["context"]] for row in asked]
        self._queries = functools.cache(lambda model: np.stack(model.predict(self.questions)))
        self._index = functools.cache(lambda model: np.stack(model.predict(self.paragraphs)))

    def points(self, for_queries: octavo.Model, for_index: octavo.Model) -> float:
        return 100 * ndcg_at_10(self._queries(for_queries) @ self._index(for_index).T, self._relevant)

    @functools.cached_property
    def _retrieved(self) -> Array:
        embedder = self._setup.octavo("minilm", "float")
        return self._queries(embedder) @ self._index(embedder).T

    def reranked(self, reranker: octavo.Model) -> float:
        """The points of some of the questions, once a reranker has ordered what the float embedder finds."""
        chosen = spread(list(range(len(self.questions))), RERANKED_QUESTIONS)
        scores = np.full((len(chosen), len(self.paragraphs)), -np.inf)
        for row, question in enumerate(chosen):
            candidates = np.argsort(-self._retrieved[question])[:CANDIDATES]
            for entry in reranker.rank(self.questions[question], [self.paragraphs[place] for place in candidates]):
                scores[row, candidates[entry["index"]]] = entry["score"]
        return 100 * ndcg_at_10(scores, [self._relevant[question] for question in chosen])


def search(setup: Setup) -> list[list[str]]:
    found, (exact, rounded) = Search(setup), (setup.octavo("minilm", recipe) for recipe in RECIPES)
    metric, before = f"nDCG@10, {len(found.questions)} questions", f"{found.points(exact, exact):.2f}"
    reranked = (f"{found.reranked(setup.octavo('reranker', recipe)):.2f}" for recipe in RECIPES)
    return [
        ["minilm, search", metric, before, f"{found.points(rounded, rounded):.2f}", ""],
        ["minilm, int8 queries on a float index", metric, before, f"{found.points(rounded, exact):.2f}", ""],
        ["reranker, search", f"nDCG@10, {RERANKED_QUESTIONS} questions", *reranked, ""],
    ]


def images(setup: Setup, name: str) -> list[list[str]]:
    """On the images that calibration did not see, with calibration and without."""
    seen = set(setup.calibration_images())
    rows = [row for row in setup.images() if row["image"] not in seen]
    models = [setup.octavo(name, "float"), setup.octavo(name), octavo.load(setup.octavo_file(name), setup.threads)]
    settings = entry_of(models[0]).settings
    assert settings is not None and settings.image is not None
    reader = InputReader(models[0].graph, settings, "benchmark")
    logits = np.stack(
        [
            [model.run(sample.inputs)["logits"][0] for model in models]
            for sample in reader.samples([row["image"] for row in rows])
        ],
        axis=1,
    )
    exact, *rounded = (100 * np.mean(scores.argmax(axis=1) == [row["label"] for row in rows]) for scores in logits)
    table = []
    for label, found, points in zip((f"{name}, calibrated", name), logits[1:], rounded, strict=True):
        total = SignalAndNoise()
        total.add(logits[0], found)
        table.append([label, f"top-1, {len(rows)} images", f"{exact:.2f}", f"{points:.2f}", f"{total.decibels:.1f}"])
    return table


def perplexity(setup: Setup) -> list[str]:
    rows = spread([row for row in setup.rows("wikitext2") if row["text"].strip()], PERPLEXITY_ROWS)
    figures = [task_metric(setup.octavo("gpt2", recipe), rows)[1] for recipe in RECIPES]
    return [
        "gpt2 on wikitext2",
        f"perplexity, {len(rows)} rows, each alone",
        *(f"{figure:.2f}" for figure in figures),
        "",
    ]


def main() -> None:
    setup, table = setup_from_arguments(__doc__), []
    for name, (data, scored, compared) in TASKS.items():
        if setup.wants(name):
            rows, (exact, rounded) = setup.rows(data), (setup.octavo(name, recipe) for recipe in RECIPES)
            (metric, before), (_, after) = (task_metric(model, spread(rows, scored)) for model in (exact, rounded))
            decibels = signal_to_noise(exact, rounded, spread(rows, compared))
            table.append(
                [f"{name} on {data}", f"{metric}, {scored} rows", f"{before:.2f}", f"{after:.2f}", f"{decibels:.1f}"]
            )
    for name in filter(setup.wants, VISION):
        table += images(setup, name)
    if setup.wants("gpt2"):
        table.append(perplexity(setup))
    if setup.wants("search"):
        table += search(setup)
    setup.record("accuracy", table)
    print_markdown(["model", "metric", *RECIPES, "dB"], table)


if __name__ == "__main__":
    main()
