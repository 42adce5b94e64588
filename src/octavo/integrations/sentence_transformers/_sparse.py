from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from octavo.errors import positive_integer
from octavo.integrations.sentence_transformers._arrays import ArgumentError, Results, as_sparse_rows, is_tensor
from octavo.integrations.sentence_transformers._encoder import Encoder


class SparseEncoder(Encoder):
    """SPLADE's sparse vectors, with a place for each word of the vocabulary."""

    _tasks = ("sparse-embedding",)
    _organization = "sparse-encoder"
    _similarities = ("dot", "cosine", "euclidean", "manhattan")

    def __init__(self, model_name_or_path: Any, *, max_active_dims: int | None = None, **options: Any) -> None:
        super().__init__(model_name_or_path, **options)
        is_given = max_active_dims is not None
        self.max_active_dims = (
            positive_integer("max_active_dims", max_active_dims) if is_given else self._settings.max_active_dims
        )

    def encode(
        self,
        inputs: Any = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int = 32,
        show_progress_bar: bool | None = None,
        convert_to_tensor: bool = True,
        convert_to_sparse_tensor: bool = True,
        save_to_cpu: bool = False,
        device: Any = None,
        max_active_dims: int | None = None,
        **others: Any,
    ) -> Any:
        """A sparse vector for each input. They are on the CPU, whatever `save_to_cpu` says."""
        items, is_one, route = self._items(inputs, {"device": device, **others})
        width, results = self.get_embedding_dimension(), self._results
        most = next(limit for limit in (max_active_dims, self.max_active_dims, width) if limit is not None)
        options = {"prompt": self._prompt(prompt, prompt_name), "route": route, "max_active_dims": most}
        found = self._predict(items, batch_size, show_progress_bar, **options)
        if convert_to_tensor and not is_one:
            return _stacked(results, found, (len(found), width), convert_to_sparse_tensor)
        vectors = [_stacked(results, [one], (width,), convert_to_sparse_tensor) for one in found]
        return vectors[0] if is_one else vectors

    def _settings_to_save(self) -> dict[str, Any]:
        most = None if self.max_active_dims is None else positive_integer("max_active_dims", self.max_active_dims)
        return super()._settings_to_save() | {"max_active_dims": most}

    def decode(self, embeddings: Any, top_k: int | None = None) -> list[Any]:
        """Each vector's tokens with their weights, heaviest first."""
        rows, spell = as_sparse_rows(embeddings), self.octavo_model.tokenizer.id_to_token
        kept, found = None if top_k is None else positive_integer("top_k", top_k), []
        for start, end in zip(rows.indptr, rows.indptr[1:], strict=False):
            order = start + np.argsort(-rows.data[start:end], kind="stable")[:kept]
            found.append(list(zip(map(spell, rows.indices[order].tolist()), rows.data[order].tolist(), strict=True)))
        return found[0] if getattr(embeddings, "ndim", 2) == 1 else found

    @staticmethod
    def sparsity(embeddings: Any) -> dict[str, float]:
        """The mean number of values that are not zero, and the share of those that are."""
        rows = as_sparse_rows(embeddings)
        active = rows.nnz / rows.shape[0] if all(rows.shape) else 0.0
        return {"active_dims": active, "sparsity_ratio": 1 - active / max(1, rows.shape[1])}

    @staticmethod
    def intersection(embeddings_1: Any, embeddings_2: Any) -> Any:
        """The products of one vector's weights with another's, or with each of several, where they are positive."""
        if embeddings_1.ndim != 1 or embeddings_1.shape[-1] != embeddings_2.shape[-1]:
            raise ArgumentError("intersection takes one vector, and one or more others of the same length")
        products = as_sparse_rows(embeddings_2).multiply(as_sparse_rows(embeddings_1)).tocoo()
        products.sum_duplicates()  # which puts them in order
        places, kept = np.array(products.coords[-embeddings_2.ndim :], np.int64), products.data > 0
        return Results(is_tensor(embeddings_2)).sparse(places[:, kept], products.data[kept], tuple(embeddings_2.shape))


def _stacked(results: Results, found: Sequence[Mapping[str, Any]], shape: tuple[int, ...], is_sparse: bool) -> Any:
    rows = np.repeat(np.arange(len(found)), [len(one["indices"]) for one in found])
    columns, values = (
        np.concatenate([np.array(one[key], kind) for one in found] or [np.empty(0, kind)])
        for key, kind in (("indices", np.int64), ("values", np.float32))
    )
    places = np.stack([rows, columns][-len(shape) :])
    if is_sparse:
        return results.sparse(places, values, shape)
    dense = np.zeros(shape, np.float32)
    dense[tuple(places)] = values
    return results.dense(dense)
