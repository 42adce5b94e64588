"""What the three encoders share: queries and documents, one input or many, and the similarity function."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from octavo.data.files.images import IMAGE_SUFFIXES
from octavo.integrations.sentence_transformers import _similarity
from octavo.integrations.sentence_transformers._arrays import ArgumentError
from octavo.integrations.sentence_transformers._stand_in import StandIn, check_count, refuse_others
from octavo.model import router_of
from octavo.storage.task_settings import DOCUMENT, DOCUMENT_PROMPTS, IMAGE, QUERY


class Encoder(StandIn, ABC):
    _default_prompts: ClassVar = {QUERY: "", DOCUMENT: ""}
    _similarities: ClassVar[tuple[str, ...]]  # the first is the default

    def __init__(self, model_name_or_path: Any, *, similarity_fn_name: Any = None, **options: Any) -> None:
        super().__init__(model_name_or_path, **options)
        saved = self._settings.similarity
        self.similarity_fn_name = similarity_fn_name or (saved if saved in self._similarities else None)

    @abstractmethod
    def encode(self, *arguments: Any, **options: Any) -> Any: ...

    def encode_query(
        self,
        inputs: Any = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        *others: Any,
        **options: Any,
    ) -> Any:
        """`encode` with the prompt and the route for queries."""
        return self._encode_as(QUERY, inputs, prompt_name, prompt, others, options)

    def encode_document(
        self,
        inputs: Any = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        *others: Any,
        **options: Any,
    ) -> Any:
        """`encode` with the prompt and the route for documents."""
        return self._encode_as(DOCUMENT, inputs, prompt_name, prompt, others, options)

    def _encode_as(
        self, route: str, inputs: Any, prompt_name: str | None, prompt: str | None, others: Any, options: Any
    ) -> Any:
        if prompt is None and prompt_name is None:
            names = (QUERY,) if route == QUERY else DOCUMENT_PROMPTS
            prompt_name = next((name for name in names if name in self.prompts), None)
        return self.encode(inputs, prompt_name, prompt, *others, task=route, **options)

    @property
    def similarity_fn_name(self) -> str:
        return self._similarity_name

    @similarity_fn_name.setter
    def similarity_fn_name(self, name: Any) -> None:
        name = getattr(name, "value", name) or self._similarities[0]
        if name not in self._similarities:
            raise ArgumentError(f"similarity_fn_name must be one of {', '.join(self._similarities)}, not {name!r:.40}")
        self._similarity_name: str = name

    def similarity(self, embeddings1: Any, embeddings2: Any) -> Any:
        """Of each of the first embeddings with each of the second."""
        return self._results.dense(_similarity.similarities(self.similarity_fn_name, embeddings1, embeddings2))

    def similarity_pairwise(self, embeddings1: Any, embeddings2: Any) -> Any:
        """Of each of the first embeddings with the second one at its place."""
        return self._results.dense(_similarity.paired_similarities(self.similarity_fn_name, embeddings1, embeddings2))

    def get_embedding_dimension(self) -> int:
        return self.octavo_model.dimension or 0

    def get_sentence_embedding_dimension(self) -> int:
        """The older name of `get_embedding_dimension`."""
        return self.get_embedding_dimension()

    def _items(self, inputs: Any, others: dict[str, Any]) -> tuple[list[Any], bool, str | None]:
        """The items, whether the caller gave just one, and their route. It refuses what is left of `others`."""
        inputs, route = others.pop("sentences", None) if inputs is None else inputs, others.pop("task", None)
        refuse_others(others)
        is_one = isinstance(inputs, str | bytes | Mapping) or not np.iterable(inputs) or _is_pixels(inputs)
        items = [inputs] if is_one else list(inputs)
        if router_of(self.octavo_model).has_towers:
            items = [{IMAGE: one} if _names_image(one) else _as_image(one) if _is_pixels(one) else one for one in items]
        return items, is_one, route

    def _first_truncate_dim(self, given: int | None) -> int | None:
        """The one that the constructor is given, or else the one that the model was saved with."""
        self._kept_dimensions(given)  # checks it
        return given or (self.octavo_model.dimension if self._settings.is_shortened else None)

    def _kept_dimensions(self, asked: int | None) -> int | None:
        """`truncate_dim` as the option `dimensions`. As in the library, more than all is all."""
        whole = self.octavo_model.dimension or 0
        if asked is None:
            return None
        check_count("truncate_dim", asked)
        if asked > whole and self._settings.is_shortened:
            raise ArgumentError(f"truncate_dim is {asked}, but the model was saved with {whole}, and keeps no more")
        return min(asked, whole)

    def _settings_to_save(self) -> dict[str, Any]:
        if self.get_embedding_dimension() != self.octavo_model.dimension:
            raise ArgumentError("save cannot keep truncate_dim. Set it to None, and give it when you load the model.")
        return super()._settings_to_save() | {"similarity": self.similarity_fn_name}


def _names_image(item: object) -> bool:
    """Whether the library would open a string as an image. A URL is then refused, since Octavo fetches none."""
    if not isinstance(item, str):
        return False
    is_url = item.startswith(("http://", "https://")) and " " not in item
    has_suffix = (item.partition("?")[0] if is_url else item).lower().endswith(IMAGE_SUFFIXES)
    return has_suffix and (is_url or os.path.isfile(item))


def _is_pixels(item: object) -> bool:
    return getattr(item, "ndim", None) == 3


def _as_image(pixels: Any) -> Any:
    """An array or a tensor of bytes, with its channels first or last, as a PIL image."""
    import PIL.Image

    array = np.asarray(pixels)
    array = array.transpose(1, 2, 0) if array.shape[0] == 3 else array
    if array.dtype != np.uint8 or array.shape[2] != 3:
        raise ArgumentError(f"an image's array must be of uint8 in three channels, not {array.dtype} {array.shape}")
    return PIL.Image.fromarray(array)
