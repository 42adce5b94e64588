from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from octavo.integrations.sentence_transformers._arrays import ArgumentError, quantized
from octavo.integrations.sentence_transformers._encoder import Encoder

_PRECISIONS = ("float32", "int8", "uint8", "binary", "ubinary")


class SentenceTransformer(Encoder):
    """Dense vectors of texts, and with CLIP and its like, of images too."""

    _tasks = ("embedding",)
    _organization = "sentence-transformers"
    _similarities = ("cosine", "dot", "euclidean", "manhattan")

    def __init__(self, model_name_or_path: Any, *, truncate_dim: int | None = None, **options: Any) -> None:
        super().__init__(model_name_or_path, **options)
        self.truncate_dim = self._first_truncate_dim(truncate_dim)

    def encode(
        self,
        inputs: Any = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int = 32,
        show_progress_bar: bool | None = None,
        output_value: str | None = "sentence_embedding",
        precision: str | None = "float32",
        convert_to_numpy: bool = True,
        convert_to_tensor: bool = False,
        device: Any = None,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        **others: Any,
    ) -> Any:
        """A vector for each input, or with `output_value="token_embeddings"`, a matrix."""
        items, is_one, route = self._items(inputs, {"device": device, **others})
        if precision not in (None, *_PRECISIONS):
            raise ArgumentError(f"precision must be one of {', '.join(_PRECISIONS)}, not {precision!r:.40}")
        if output_value not in ("sentence_embedding", "token_embeddings"):
            raise ArgumentError(f"Octavo gives sentence_embedding or token_embeddings, and not {output_value!r:.40}")
        options: dict[str, Any] = {"prompt": self._prompt(prompt, prompt_name), "route": route}
        is_quantized = bool(items) and precision not in (None, "float32")
        if output_value == "token_embeddings":
            if normalize_embeddings or truncate_dim is not None:
                raise ArgumentError("normalize_embeddings and truncate_dim do not apply to token_embeddings")
            found = self._predict(items, batch_size, show_progress_bar, per_token=True, **options)
            if is_quantized:
                found = np.split(
                    quantized(np.concatenate(found), precision or ""), np.cumsum(list(map(len, found)))[:-1]
                )
            else:
                found = list(map(self._results.dense, found))
            return found[0] if is_one else found

        # The library shortens a vector after the model's own Normalize, and leaves it at whatever length that gives.
        kept = self._kept_dimensions(self.truncate_dim if truncate_dim is None else truncate_dim)
        options |= {"normalize": True, "dimensions": kept} if normalize_embeddings else {}
        rows = [row[:kept] for row in self._predict(items, batch_size, show_progress_bar, **options)]
        vectors: Any = np.array(rows, np.float32)
        vectors = quantized(vectors, precision or "") if is_quantized else vectors
        if convert_to_tensor or not convert_to_numpy:
            vectors = self._results.dense(vectors)
        return vectors[0] if is_one else vectors if convert_to_tensor or convert_to_numpy else list(vectors)

    def get_embedding_dimension(self) -> int:
        return self._kept_dimensions(self.truncate_dim) or super().get_embedding_dimension()

    @contextlib.contextmanager
    def truncate_embeddings(self, truncate_dim: int | None) -> Iterator[None]:
        """A context in which `truncate_dim` is this."""
        before, self.truncate_dim = self.truncate_dim, truncate_dim
        try:
            yield
        finally:
            self.truncate_dim = before

    truncate_sentence_embeddings = truncate_embeddings  # its older name
