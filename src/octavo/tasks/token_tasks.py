"""The tasks that read single tokens: named entities and masked words."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from octavo.errors import OctavoError, unknown
from octavo.tasks.task import Item, Request, TextTask
from octavo.tasks.tokenizer import Tokens, Window, room_for_text

_OVERLAP = 128
_AGGREGATIONS = ("simple", "first")


@dataclass
class _Piece:
    label: str
    score: float
    tokens: list[str]
    start: int
    end: int

    @property
    def kind(self) -> str:
        return self.label[2:] if self.label.startswith(("B-", "I-")) else self.label


class TokenClassification(TextTask):
    """Groups tokens as transformers' aggregation strategies of the same names do."""

    options = ("aggregation",)
    per_token = True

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
        by_word = request.own.get("aggregation") == "first"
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
    """Like transformers, gives a list of lists for a text with several masks."""

    options = ("top_k",)
    per_token = True
    batch_tokens = 128  # each token's logits span the vocabulary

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
                    for token in np.argsort(-row, kind="stable")[: request.own.get("top_k", 5)].tolist()
                ]
                for row in self.scores("softmax", logits)
            ]
            results.append(fills[0] if len(fills) == 1 else fills)
        return results
