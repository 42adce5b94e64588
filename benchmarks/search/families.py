"""SPLADE, ColBERT and SigLIP in int8, each beside sentence-transformers in float."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import PIL.Image
import sentence_transformers as library
import torch

from benchmarks.models import Setup, print_markdown, spread
from octavo.inspection.metrics import ndcg_at_10
from octavo.integrations import sentence_transformers as ours
from octavo.support.timing import time_in_turns

_DISTILBERT = "distilbert/distilbert-base-uncased"
_PARAGRAPHS, _QUESTIONS, _IMAGES = 100, 200, 32
_INDEXED = 2000  # documents, for MaxSim


def _timed(work: Callable[..., Any], items: list[Any]) -> tuple[Any, float]:
    work(items[:2])
    began = time.perf_counter()
    return work(items), len(items) / (time.perf_counter() - began)


def _distilbert_colbert(setup: Setup) -> str:
    """Real DistilBERT weights under a seeded projection."""
    folder = setup.cache / "search" / "distilbert-colbert"
    if not folder.exists():
        torch.manual_seed(0)
        library.MultiVectorEncoder(_DISTILBERT, device="cpu").save(str(folder), create_model_card=False)
    return str(folder)


def _text_row(label: str, kind: str, name: str, setup: Setup, **options: Any) -> list[str]:
    rows = setup.rows("squad")
    paragraphs = spread(list(dict.fromkeys(row["context"] for row in rows)), _PARAGRAPHS)
    asked = spread([row for row in rows if row["context"] in paragraphs], _QUESTIONS)
    rates, points = [], []
    for model in (
        getattr(library, kind)(name, device="cpu", **options),
        getattr(ours, kind)(name, threads=setup.threads, **options),
    ):
        index, document_rate = _timed(model.encode_document, paragraphs)
        queries, query_rate = _timed(model.encode_query, [row["question"] for row in asked])
        rates.append((document_rate, query_rate))
        relevant = [paragraphs.index(row["context"]) for row in asked]
        points.append(f"{100 * ndcg_at_10(np.asarray(model.similarity(queries, index)), relevant):.2f}")
    speeds = (f"{before:.1f} to {after:.1f}" for before, after in zip(*rates, strict=True))
    return [label, *speeds, f"nDCG@10 {' to '.join(points)}"]


def _siglip_row(setup: Setup) -> list[str]:
    name, rows = "google/siglip-base-patch16-224", spread(setup.images(), _IMAGES)
    images, captions = (
        [PIL.Image.open(row["image"]).convert("RGB") for row in rows],
        [f"a photo of {row['label']}" for row in rows],
    )
    theirs = library.SentenceTransformer(name, device="cpu")
    theirs[0].processing_kwargs = {"text": {"padding": "max_length"}}  # as it was trained, and as Octavo does
    model, speeds, cosines = ours.SentenceTransformer(name, threads=setup.threads), [], []
    for items in (images, captions):
        (exact, before), (rounded, after) = _timed(theirs.encode, items), _timed(model.encode, items)
        speeds.append(f"{before:.1f} to {after:.1f}")
        cosines.append(f"{float(model.similarity_pairwise(exact, rounded).min()):.3f}")
    return ["SigLIP base: images, and captions", *speeds, f"least cosine {' and '.join(cosines)}"]


def _time_max_sim(name: str, setup: Setup) -> None:
    random, model = np.random.default_rng(0), ours.MultiVectorEncoder(name, threads=setup.threads)
    documents, queries = (
        [torch.from_numpy(random.standard_normal((length, 128), np.float32)) for length in lengths]
        for lengths in (random.integers(60, 180, _INDEXED), [32] * 16)
    )
    table = []
    for some in (queries[:1], queries):
        scorers = {"theirs": library.util.maxsim, "ours": model.similarity}
        seconds = time_in_turns(
            {key: functools.partial(score, some, documents) for key, score in scorers.items()}, rounds=3, least_calls=1
        )
        table.append(
            [
                str(len(some)),
                *(f"{1e3 * one:.0f}" for one in seconds.values()),
                f"{seconds['theirs'] / seconds['ours']:.1f}x",
            ]
        )
    print_markdown(
        [f"queries, against {_INDEXED:,} documents", "sentence-transformers, ms", "Octavo, ms", "speed"], table
    )


def race_families(setup: Setup) -> None:
    torch.set_num_threads(setup.threads)
    table = [
        _text_row("SPLADE on DistilBERT", "SparseEncoder", _DISTILBERT, setup, max_active_dims=256),
        _text_row("ColBERT on DistilBERT", "MultiVectorEncoder", _distilbert_colbert(setup), setup),
        _text_row("ColBERTv2", "MultiVectorEncoder", "colbert-ir/colbertv2.0", setup),
        _siglip_row(setup),
    ]
    print_markdown(["sentence-transformers to Octavo", "paragraphs a second", "questions a second", "answers"], table)
    _time_max_sim("colbert-ir/colbertv2.0", setup)
