"""The tasks that read single tokens: named entities and masked words."""

from __future__ import annotations

import functools
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from octavo.errors import OctavoError, unknown
from octavo.graph.ir import Array, Graph
from octavo.storage.task_settings import TaskSettings
from octavo.tasks.columns import Records
from octavo.tasks.lazy_list import LazyList
from octavo.tasks.task import Item, Request, TextTask
from octavo.tasks.tokenizer import Tokens, Window, room_for_text

_OVERLAP = 128
_AGGREGATIONS = ("simple", "first")


@dataclass
class _Piece:
    """Labelled tokens: one, a word's, or an entity's. It has a score for each label that it was given."""

    label: str
    scores: list[float]
    tokens: list[str]
    start: int
    end: int

    @property
    def kind(self) -> str:
        return self.label[2:] if self.label.startswith(("B-", "I-")) else self.label

    @property
    def group(self) -> str:
        """The name in a result. As in transformers, it loses any prefix, though only B- and I- join tokens."""
        return self.label.split("-", 1)[-1]


class _ListingTask(TextTask):
    """A task whose result is a list that can be far larger than its item."""

    @abstractmethod
    def _listing(self, item: Item, request: Request) -> LazyList: ...

    def lazy_results(self, items: Sequence[Item], request: Request) -> list[Any]:
        return [self._listing(item, request) for item in items]

    def results(self, items: Sequence[Item], request: Request) -> list[Any]:
        return [self._listing(item, request).made() for item in items]


class TokenClassification(_ListingTask):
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

    def windows(self, tokens: Tokens, request: Request) -> Sequence[Window]:
        if request.max_length is None or len(tokens.ids) <= request.max_length:
            return [tokens.whole()]
        special, text, _ = tokens.parts()
        return tokens.sliding(special, text, room_for_text(request.max_length, special), _OVERLAP)

    def _listing(self, item: Item, request: Request) -> LazyList:
        return LazyList(
            {
                "entity_group": entity.group,
                "word": self.tokenizer.join(entity.tokens),
                "start": entity.start,
                "end": entity.end,
                "score": math.fsum(entity.scores) / len(entity.scores),
            }
            for entity in _grouped(self._pieces(item, request))
        )

    def _labels(self, item: Item) -> tuple[Array, Array]:
        """Each token's label and score, from the window in which it is farthest from an edge."""
        count = len(item.tokens.ids)
        labels, scores, margins = np.zeros(count, np.int32), np.zeros(count, np.float32), np.full(count, -1, np.int32)
        for window, (logits,) in zip(item.windows, item.outputs, strict=True):
            places, indices = np.array(window.places), np.arange(len(logits))
            margin = np.minimum(indices, indices[::-1])
            better = margin > margins[places]
            places, found = places[better], self.scores(self.settings.activation, logits)[better]
            labels[places], scores[places], margins[places] = found.argmax(axis=1), found.max(axis=1), margin[better]
        return labels, scores

    def _pieces(self, item: Item, request: Request) -> Iterator[_Piece]:
        encoding, (labels, scores), skipped = item.tokens.encoding, self._labels(item), len(request.prompt)
        unknown_token = getattr(self.tokenizer.backend.model, "unk_token", None)
        by_word = request.options.get("aggregation") == "first"
        piece, last_word = None, None
        for place, token in enumerate(encoding.tokens):
            word, (start, end) = encoding.token_to_word(place), item.tokens.span(place)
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
            label = self.settings.labels[labels.item(place)]
            piece, last_word = _Piece(label, [scores.item(place)], [token], start, end), word
        if piece is not None:
            yield piece


def _grouped(pieces: Iterable[_Piece]) -> Iterator[_Piece]:
    """The entities: runs of pieces of one kind other than O, where a B- label starts a new one."""
    entity = None
    for piece in pieces:
        if entity is not None and entity.kind == piece.kind and not piece.label.startswith("B-"):
            entity.scores += piece.scores
            entity.tokens += piece.tokens
            entity.end = piece.end
            continue
        if entity is not None:
            yield entity
        entity = None if piece.group == "O" else piece
    if entity is not None:
        yield entity


class FillMask(_ListingTask):
    """Predicts masked words. Like transformers, it gives a list of lists for a text with several masks."""

    name = "fill-mask"
    options = ("top_k", "return_sequence")
    result_columns = {"labels": object}
    output_ranks = (3,)
    heads = ("ForMaskedLM",)
    needs_mask = per_token = gives_logits = True
    argmax_is_answer = False
    summary_options = {"top_k": 1}
    inference_parameters = {"top_k": "top_k"}
    inference_options = {"return_sequence": True}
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

    @functools.cached_property
    def _mask_token(self) -> Any:
        return self.tokenizer.backend.get_added_tokens_decoder().get(self.settings.mask_id)

    def encode(self, text: str, pair: str | None, request: Request) -> Tokens:
        mask, mask_id = self._mask_token, self.settings.mask_id
        if request.max_length is None or mask is None or mask_id is None:
            return super().encode(text, pair, request)
        whole = request.prompt + text
        tokens = self.tokenizer.encode_enough(whole, None, request.max_length, request.truncates_left)
        if not tokens.is_partial or tokens.ids.count(mask_id) >= _spellings(mask, whole):
            return tokens
        if mask.normalized or mask.single_word:  # only the tokenizer can tell which of its spellings are masks
            return super().encode(text, pair, request)
        raise _mask_outside(tokens, request)

    def windows(self, tokens: Tokens, request: Request) -> Sequence[Window]:
        (window,), mask = super().windows(tokens, request), self.settings.mask_id
        if mask not in tokens.ids:
            raise OctavoError(f"the text has no {self.tokenizer.backend.id_to_token(mask)} to fill")
        if window.ids.count(mask) < tokens.ids.count(mask):
            raise _mask_outside(tokens, request)
        return [window]

    def _listing(self, item: Item, request: Request) -> LazyList:
        ids, logits = item.windows[0].ids, item.outputs[0][0]
        places = [place for place, token in enumerate(ids) if token == self.settings.mask_id]
        count = min(request.options.get("top_k", 5) or logits.shape[1], logits.shape[1])

        def fills(place: int) -> Iterator[dict[str, Any]]:
            scores = self.scores("softmax", logits[place])
            for token in np.argsort(-scores, kind="stable")[:count].tolist():
                spelling = self.tokenizer.decode([token], skip_special_tokens=False)
                fill = {"token_str": spelling, "token": token, "score": float(scores[token])}
                if request.options.get("return_sequence"):
                    filled = [kept for kept in (*ids[:place], token, *ids[place + 1 :]) if kept != self.settings.pad_id]
                    fill["sequence"] = self.tokenizer.decode(filled, skip_special_tokens=len(places) == 1)
                yield fill

        lists = [LazyList(fills(place), count) for place in places]
        return lists[0] if len(lists) == 1 else LazyList(lists, count * len(lists))


def _spellings(token: Any, text: str) -> int:
    """How often a text spells one of the tokenizer's added tokens, in any case if the token may be lowercased."""
    return text.lower().count(token.content.lower()) if token.normalized else text.count(token.content)


def _mask_outside(tokens: Tokens, request: Request) -> OctavoError:
    return OctavoError(f"the text has {tokens.amount}, and a mask lies outside the {request.max_length} that fit")
