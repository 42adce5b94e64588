"""The columns that a task's results fill, in any output format."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from octavo.model import Model

ERROR_COLUMN = "error"


@dataclass(frozen=True)
class Vector:
    width: int


@dataclass(frozen=True)
class Records:
    """A list of objects."""

    fields: Mapping[str, type]


# `object` is any JSON value.
Kind = type | Vector | Records

_LABEL: dict[str, type] = {"label": str, "score": float}
_ENTITY: dict[str, type] = {"entity_group": str, "word": str, "start": int, "end": int, "score": float}


def result_columns(model: Model, options: Mapping[str, Any]) -> dict[str, Kind]:
    match model.task:
        case "embedding" | "image-embedding":
            return {"embedding": Vector(options.get("dimensions") or model.dimension or 0)}
        case "text-classification":
            return {"labels": Records(_LABEL)} if "top_k" in options else dict(_LABEL)
        case "image-classification":
            return {"labels": Records(_LABEL)}
        case "language-modeling":
            return {"log_probability": float, "tokens": int, "perplexity": float}
        case "rerank":
            return {"score": float}
        case "question-answering":
            return {"answer": str, "start": int, "end": int, "score": float}
        case "token-classification":
            return {"entities": Records(_ENTITY)}
        case "fill-mask":
            return {"labels": object}  # a text with several masks has a list for each
    return dict.fromkeys(model.outputs, object)


def beside_results(columns: Collection[str], taken: Collection[str]) -> dict[str, str]:
    """The input's columns by their names in the output. One whose name is `taken` by a result becomes input_NAME."""
    named = {}
    for column in columns:
        name = column
        while name in taken or (name != column and name in columns):
            name = f"input_{name}"
        named[name] = column
    return named


def as_columns(result: Any, columns: Mapping[str, Kind]) -> dict[str, Any]:
    return result if isinstance(result, dict) else {next(iter(columns)): result}
