from __future__ import annotations

from typing import Any

import numpy as np

from octavo.graph.ir import Array
from octavo.integrations.sentence_transformers._arrays import ArgumentError, Results, as_array
from octavo.integrations.sentence_transformers._encoder import Encoder
from octavo.integrations.sentence_transformers._stand_in import refuse_others
from octavo.model import entry_of
from octavo.runtime.max_sim import max_sim
from octavo.tasks.answers import unit_rows


class MultiVectorEncoder(Encoder):
    """ColBERT's vectors, one for each token, and their MaxSim."""

    _tasks = ("multi-vector",)
    _similarities = ("maxsim", "meanmaxsim")

    def __init__(
        self, model_name_or_path: Any, *, truncate_dim: int | None = None, token_pooling: Any = None, **options: Any
    ) -> None:
        super().__init__(model_name_or_path, **options)
        self.truncate_dim, self.token_pooling = self._first_truncate_dim(truncate_dim), token_pooling

    def encode(
        self,
        inputs: Any = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int = 32,
        show_progress_bar: bool | None = None,
        output_value: str | None = "token_embeddings",
        convert_to_numpy: bool = False,
        device: Any = None,
        normalize_embeddings: bool = False,
        token_pooling: Any = None,
        truncate_dim: int | None = None,
        **others: Any,
    ) -> Any:
        """A matrix for each input. `token_pooling` is one of the library's, which does that work."""
        items, is_one, route = self._items(inputs, {"device": device, **others})
        if output_value != "token_embeddings":
            raise ArgumentError(f"Octavo gives token_embeddings, and not {output_value!r:.40}")
        kept = self._kept_dimensions(self.truncate_dim if truncate_dim is None else truncate_dim)
        options = {
            "prompt": self._prompt(prompt, prompt_name),
            "route": route,
            "normalize": normalize_embeddings or None,
        }
        found = self._predict(items, batch_size, show_progress_bar, **options)
        if (pooling := self.token_pooling if token_pooling is None else token_pooling) is not None:
            found = list(map(as_array, pooling.pool(list(map(Results(True).dense, found)), task=route)))
        if kept is not None:
            found = [unit_rows(vectors[:, :kept]) for vectors in found]
        if not convert_to_numpy:
            found = list(map(self._results.dense, found))
        return found[0] if is_one else found

    def get_embedding_dimension(self) -> int:
        return self._kept_dimensions(self.truncate_dim) or super().get_embedding_dimension()

    def similarity(self, embeddings1: Any, embeddings2: Any, **options: Any) -> Any:
        """The MaxSim of each query with each document. It takes `a_mask`, `b_mask` and `length_normalize`."""
        queries, documents, is_mean = self._sides(embeddings1, embeddings2, **options)
        return self._results.dense(self._scores(queries, documents, is_mean))

    def similarity_pairwise(self, embeddings1: Any, embeddings2: Any, **options: Any) -> Any:
        """The MaxSim of each query with the document at its place."""
        queries, documents, is_mean = self._sides(embeddings1, embeddings2, **options)
        if len(queries) != len(documents):
            raise ArgumentError(f"{len(queries)} queries cannot be paired with {len(documents)} documents")
        scores = [self._scores([one], [other], is_mean).item() for one, other in zip(queries, documents, strict=True)]
        return self._results.dense(np.array(scores, np.float32))

    def _settings_to_save(self) -> dict[str, Any]:
        if self.token_pooling is not None:
            raise ArgumentError("save cannot keep token_pooling. Set it to None, and give it when you load the model.")
        return super()._settings_to_save()

    def _sides(
        self,
        queries: Any,
        documents: Any,
        a_mask: Any = None,
        b_mask: Any = None,
        length_normalize: bool | None = None,
        chunk_elements: int | None = None,  # a bound on memory, which one tile for each thread is far within
        **others: Any,
    ) -> tuple[list[Array], list[Array], bool]:
        refuse_others(others)
        is_mean = self.similarity_fn_name == "meanmaxsim" if length_normalize is None else length_normalize
        return _matrices(queries, a_mask), _matrices(documents, b_mask), is_mean

    def _scores(self, queries: list[Array], documents: list[Array], is_mean: bool) -> Array:
        scores = max_sim(entry_of(self.octavo_model).engine, queries, documents)
        return scores / np.array([max(1, len(query)) for query in queries], np.float32)[:, None] if is_mean else scores


def _matrices(side: Any, masks: Any) -> list[Array]:
    """One matrix, a list of them, or a padded stack, in which a row of zeros is padding unless there are masks."""
    if isinstance(side, list | tuple):
        matrices = list(map(as_array, side))
    else:
        stack = as_array(side)
        matrices = list(stack.reshape(-1, *stack.shape[-2:]) if stack.ndim != 2 else stack[None])
        masks = [matrix.any(axis=-1) for matrix in matrices] if masks is None else masks
    if masks is None:
        return matrices
    masks = list(map(as_array, masks)) if isinstance(masks, list | tuple) else list(np.atleast_2d(as_array(masks)))
    masks = masks * len(matrices) if len(masks) == 1 else masks
    if len(masks) != len(matrices) or any(len(mask) < len(one) for mask, one in zip(masks, matrices, strict=True)):
        raise ArgumentError("a mask does not cover its embeddings' tokens")
    return [matrix[mask[: len(matrix)] != 0] for matrix, mask in zip(matrices, masks, strict=True)]
