"""The tasks that read single tokens: named entities and masked words."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from octavo.errors import OctavoError, unknown
from octavo.graph.ir import Graph
from octavo.storage.task_settings import TaskSettings
from octavo.tasks.columns import Records
from octavo.tasks.task import Item, Request, TextTask
from octavo.tasks.tokenizer import Tokens, Window, room_for_text

_OVERLAP = 128
_AGGREGATIONS = ("simple", "first")


@dataclass
class _Piece:
    """A labelled token, or a word's tokens."""

    label: str
    score: float
    tokens: list[str]
    start: int
    end: int

    @property
    def kind(self) -> str:
        return self.label[2:] if self.label.startswith(("B-", "I-")) else self.label


class TokenClassification(TextTask):
    """Finds named entities. It groups tokens as transformers' aggregation strategies of the same names do."""

    name = "token-classification"
    options = ("aggregation",)
    result_columns = {"entities": Records({"entity_group": str, "word": str, "start": int, "end": int, "score": float})}
    output_ranks = (3,)
    heads = ("ForTokenClassification",)
    has_labels = per_token = gives_logits = True
    argmax_is_answer = False
    summary_options = {}
    inference_parameters = {"aggregation_strategy": "aggregation"}

    @classmethod
    def summary(cls, result: Any) -> str:
        return ", ".join(f"{entity['word']} ({entity['entity_group']})" for entity in result) or "nothing"

    def request(self, options: Mapping[str, Any]) -> Request:
        if options.get("aggregation") not in (None, *_AGGREGATIONS):
            raise unknown("aggregation", options["aggregation"], _AGGREGATIONS)
        return super().request(options)

    def windows(self, tokens: Tokens, request: Request) -> list[Window]:
        if request.max_length is None or len(tokens.ids) <= request.max_length:
            return [tokens.whole()]
        special, text, _ = tokens.parts()
        return tokens.sliding(special, text, room_for_text(request.max_length, special), _OVERLAP)

    def results(self, items: Sequence[Item], request: Request) -> list[Any]:
        return [self._entities(list(self._pieces(item, request))) for item in items]

    def _labels(self, item: Item) -> dict[int, tuple[int, float]]:
        """Each token's label and score, from the window in which it is farthest from an edge."""
        labels: dict[int, tuple[int, float]] = {}
        margins: dict[int, int] = {}
        for window, (logits,) in zip(item.windows, item.outputs, strict=True):
            scores = self.scores(self.settings.activation, logits)
            found = zip(window.places, scores.argmax(axis=1).tolist(), scores.max(axis=1).tolist(), strict=True)
            for index, (place, label, score) in enumerate(found):
                margin = min(index, len(logits) - 1 - index)
                if margin > margins.get(place, -1):
                    margins[place], labels[place] = margin, (label, score)
        return labels

    def _pieces(self, item: Item, request: Request) -> Iterator[_Piece]:
        encoding, labels, skipped = item.tokens.encoding, self._labels(item), len(request.prompt)
        unknown_token = getattr(self.tokenizer.backend.model, "unk_token", None)
        by_word = request.options.get("aggregation") == "first"
        piece, last_word = None, None
        for place, (token, word, (start, end)) in enumerate(
            zip(encoding.tokens, encoding.word_ids, encoding.offsets, strict=True)
        ):
            if word is None or (skipped and end <= skipped):
                continue
            start, end = max(0, start - skipped), end - skipped
            token = item.text[start:end] if token == unknown_token else token
            if piece is not None and by_word and word == last_word:
                piece.tokens.append(token)
                piece.end = end
                continue
            if piece is not None:
                yield piece
            label, score = labels[place]
            piece, last_word = _Piece(self.settings.labels[label], score, [token], start, end), word
        if piece is not None:
            yield piece

    def _entities(self, pieces: list[_Piece]) -> list[dict[str, Any]]:
        groups: list[list[_Piece]] = []
        for piece in pieces:
            if groups and groups[-1][-1].kind == piece.kind and not piece.label.startswith("B-"):
                groups[-1].append(piece)
            else:
                groups.append([piece])
        return [
            {
                "entity_group": group[0].kind,
                "word": self.tokenizer.join([token for piece in group for token in piece.tokens]),
                "start": group[0].start,
                "end": group[-1].end,
                "score": math.fsum(piece.score for piece in group) / len(group),
            }
            for group in groups
            if group[0].kind != "O"
        ]


class FillMask(TextTask):
    """Predicts masked words. Like transformers, it gives a list of lists for a text with several masks."""

    name = "fill-mask"
    options = ("top_k",)
    result_columns = {"labels": object}
    output_ranks = (3,)
    heads = ("ForMaskedLM",)
    per_token = gives_logits = True
    argmax_is_answer = False
    summary_options = {"top_k": 1}
    inference_parameters = {"top_k": "top_k"}
    batch_tokens = 128  # each token's logits span the vocabulary

    @classmethod
    def check_imported(cls, settings: TaskSettings) -> None:
        if settings.mask_id is None:
            raise OctavoError("fill-mask needs a tokenizer with a mask token")

    @classmethod
    def fits_settings(cls, settings: TaskSettings, graph: Graph) -> bool:
        return settings.mask_id is not None

    @classmethod
    def summary(cls, result: Any) -> str:
        return ", ".join(map(cls.summary, result)) if isinstance(result, list) else result["token_str"]

    def windows(self, tokens: Tokens, request: Request) -> list[Window]:
        (window,), mask = super().windows(tokens, request), self.settings.mask_id
        if mask not in tokens.ids:
            raise OctavoError(f"the text has no {self.tokenizer.backend.id_to_token(mask)} to fill")
        if window.ids.count(mask) < tokens.ids.count(mask):
            raise OctavoError(
                f"the text has {len(tokens.ids)} tokens, and a mask lies outside the {request.max_length} that fit"
            )
        return [window]

    def results(self, items: Sequence[Item], request: Request) -> list[Any]:
        results: list[Any] = []
        for item in items:
            logits = item.outputs[0][0][np.array(item.windows[0].ids) == self.settings.mask_id]
            fills = [
                [
                    {
                        "token_str": self.tokenizer.decode([token], skip_special_tokens=False),
                        "token": token,
                        "score": float(row[token]),
                    }
                    for token in np.argsort(-row, kind="stable")[: request.options.get("top_k", 5)].tolist()
                ]
                for row in self.scores("softmax", logits)
            ]
            results.append(fills[0] if len(fills) == 1 else fills)
        return results
