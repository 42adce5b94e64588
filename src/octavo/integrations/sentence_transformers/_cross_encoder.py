from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from octavo.graph.ir import Array
from octavo.integrations.sentence_transformers._arrays import ArgumentError, as_array
from octavo.integrations.sentence_transformers._stand_in import StandIn, check_count, refuse_others
from octavo.model import entry_of, with_settings

Activation = Callable[[Any], Any]

_SAVED_ACTIVATIONS = {"Identity": "none", "Sigmoid": "sigmoid"}  # by the names of PyTorch's modules


class CrossEncoder(StandIn):
    """Scores pairs of texts. An `activation_fn` of None is the model's own."""

    _tasks = ("rerank", "text-classification")
    _organization = "cross-encoder"

    def __init__(
        self,
        model_name_or_path: Any = None,
        *,
        max_length: int | None = None,
        activation_fn: Activation | None = None,
        num_labels: int | None = None,
        **options: Any,
    ) -> None:
        # The library still takes its arguments' older names.
        source = options.pop("model_name", None) if model_name_or_path is None else model_name_or_path
        activation_fn = activation_fn or options.pop("default_activation_function", None)
        options = {"cache_folder" if name == "cache_dir" else name: value for name, value in options.items()}
        super().__init__(source, **options)
        labels = self.octavo_model.labels or []
        if num_labels not in (None, len(labels)):
            raise ArgumentError(f"num_labels is {num_labels}, and the model was trained with {len(labels)}")
        if len(set(labels)) < len(labels):
            raise ArgumentError("two of the model's labels have the same name, so their scores cannot be told apart")
        self.activation_fn, self.num_labels = activation_fn, len(labels)
        if self._settings.drops_empty_pair:  # as transformers' pipeline does, and this class does not
            self.octavo_model = with_settings(self.octavo_model, drops_empty_pair=False)
        if max_length is not None:
            self.max_seq_length = max_length

    max_length = StandIn.max_seq_length  # its older name

    @property
    def config(self) -> SimpleNamespace:
        """The labels, by the names that transformers' configuration has for them."""
        named = dict(enumerate(self.octavo_model.labels or []))
        return SimpleNamespace(
            id2label=named, label2id={label: place for place, label in named.items()}, num_labels=len(named)
        )

    def predict(
        self,
        inputs: Any = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int = 32,
        show_progress_bar: bool | None = None,
        activation_fn: Activation | None = None,
        apply_softmax: bool = False,
        convert_to_numpy: bool = True,
        convert_to_tensor: bool = False,
        **others: Any,
    ) -> Any:
        """A score for each pair, or with several labels, a row of them."""
        inputs = others.pop("sentences", None) if inputs is None else inputs
        activation_fn = activation_fn or others.pop("activation_fct", None)
        refuse_others(others)
        pairs = inputs.tolist() if isinstance(inputs, np.ndarray) else inputs
        pairs = list(pairs) if np.iterable(pairs) and not isinstance(pairs, str) else [pairs]
        is_one = bool(pairs) and not isinstance(pairs[0], list | tuple)
        pairs = [pairs] if is_one else pairs
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            raise ArgumentError("a CrossEncoder takes a pair of texts, or a list of pairs")
        logits = self._logits(pairs, batch_size, show_progress_bar, self._prompt(prompt, prompt_name))
        scores: Any = self._activated(logits, activation_fn or self.activation_fn)
        if self.num_labels == 1:
            scores = scores.reshape(-1)
        elif apply_softmax:
            scores = entry_of(self.octavo_model).predictor.task.scores("softmax", scores)
        if convert_to_tensor or not convert_to_numpy:
            scores = self._results.dense(scores)
        return scores[0] if is_one else scores if convert_to_tensor or convert_to_numpy else list(scores)

    def rank(
        self,
        query: str,
        documents: Sequence[str],
        top_k: int | None = None,
        return_documents: bool = False,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int = 32,
        show_progress_bar: bool | None = None,
        activation_fn: Activation | None = None,
        **others: Any,
    ) -> list[dict[str, Any]]:
        """`{"corpus_id", "score"}` for each document, best first, and with `return_documents` its `"text"`."""
        if self.num_labels != 1:
            raise ArgumentError(f"rank needs a model with one label, and this one has {self.num_labels}. Use predict.")
        if isinstance(documents, str):
            raise ArgumentError("rank takes a list of documents")
        if top_k is not None:
            check_count("top_k", top_k, 0)
        pairs = [(query, document) for document in documents]
        found = self.predict(pairs, prompt_name, prompt, batch_size, show_progress_bar, activation_fn, **others)
        scores = list(map(float, found))
        ranks: list[dict[str, Any]] = [
            {"corpus_id": place, "score": score, **({"text": pair[1]} if return_documents else {})}
            for place, (score, pair) in enumerate(zip(scores, pairs, strict=True))
        ]
        return sorted(ranks, key=lambda rank: rank["score"], reverse=True)[:top_k]

    def _settings_to_save(self) -> dict[str, Any]:
        if self.activation_fn is None:
            return super()._settings_to_save()
        if (name := _SAVED_ACTIVATIONS.get(type(self.activation_fn).__name__)) is None:
            raise ArgumentError(f"save can keep an activation_fn only if it is {' or '.join(_SAVED_ACTIVATIONS)}")
        field = "activation" if self.octavo_model.task == "rerank" else "saved_activation"
        return super()._settings_to_save() | {field: name}

    def _logits(self, pairs: list[Any], batch_size: int, show_progress_bar: bool | None, prompt: str) -> Array:
        options: dict[str, Any] = {"prompt": prompt, "activation": "none"}
        if self.octavo_model.task == "rerank":
            rows = [one["score"] for one in self._predict(pairs, batch_size, show_progress_bar, **options)]
        else:
            labels = self.octavo_model.labels or []
            ranked = self._predict(pairs, batch_size, show_progress_bar, top_k=None, **options)
            rows = [[one["score"] for one in sorted(row, key=lambda one: labels.index(one["label"]))] for row in ranked]
        return np.array(rows, np.float32).reshape(len(pairs), self.num_labels)

    def _activated(self, logits: Array, function: Activation | None) -> Array:
        if function is not None:
            return as_array(function(self._results.dense(logits)))
        settings, usual = self._settings, "sigmoid" if self.num_labels == 1 else "none"
        name = settings.activation if self.octavo_model.task == "rerank" else settings.saved_activation or usual
        if name not in ("none", "sigmoid", "softmax"):
            raise ArgumentError(
                f"the model's files name the activation {name}, which Octavo lacks. Give activation_fn."
            )
        return entry_of(self.octavo_model).predictor.task.scores(name, logits)
