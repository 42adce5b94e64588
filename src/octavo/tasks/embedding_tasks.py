"""The tasks that turn a text into what a search compares: a dense vector, a sparse one, or a vector for each token."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from octavo.errors import OctavoError, checked_flag, positive_integer
from octavo.graph import sizes
from octavo.graph.ir import Array, Graph
from octavo.runtime import Engine
from octavo.storage.task_settings import (
    DOCUMENT,
    EMBEDDING,
    QUERY,
    TOKEN_VECTORS,
    Expansion,
    TaskSettings,
    TokenFilter,
)
from octavo.support import limits
from octavo.tasks.answers import Embedder, unit_rows
from octavo.tasks.columns import ColumnType, Matrix, Numbers
from octavo.tasks.sentence_tasks import SentenceTask
from octavo.tasks.task import Item, ItemWindow, Request, Role
from octavo.tasks.tokenizer import Window


def route_in(options: Mapping[str, Any]) -> str | None:
    """The route that a call names. The prompt for queries or for documents implies its own."""
    route, prompt_name = options.get("route"), options.get("prompt_name")
    if not isinstance(route, str | None):
        raise OctavoError(f"route must be a name, such as {QUERY!r}, not {route!r:.40}")
    return prompt_name if route is None and prompt_name in (QUERY, DOCUMENT) else route


class TextEncoder(SentenceTask):
    """An embedding task. A query and a document may differ in their prompt, their length and their expansion."""

    shared_options = (*SentenceTask.shared_options, "route")
    implied_prompts = {QUERY: "", DOCUMENT: ""}  # as in sentence-transformers
    embeds = True
    argmax_is_answer = False

    @classmethod
    def check_settings(cls, settings: TaskSettings, graph: Graph) -> None:
        super().check_settings(settings, graph)
        for route, length in settings.route_lengths.items():
            positive_integer(f"the length of a {route}", length)
        if settings.expansion:
            limits.check(settings.expansion.length, limits.EXPANSION, "the expansion", "tokens")

    def request(self, options: Mapping[str, Any]) -> Request:
        route, given = route_in(options), {name: value for name, value in options.items() if value is not None}
        if route in (QUERY, DOCUMENT) and "prompt" not in given:
            given.setdefault("prompt_name", route)
        if route and route in self.settings.route_lengths:
            given.setdefault("max_length", self.settings.route_lengths[route])
        expansion = self._expansion(route)
        request = super().request({**options, **given})
        return replace(request, route=route, reads_masked=expansion is not None and not expansion.is_attended)

    def _expansion(self, route: str | None) -> Expansion | None:
        expansion = self.settings.expansion
        return expansion if expansion and (route == QUERY or not expansion.only_queries) else None

    def finished(self, window: Window, request: Request) -> Window:
        expansion = self._expansion(request.route)
        if expansion is None or (added := expansion.length - len(window.ids)) <= 0:
            return window
        ids, type_ids = window.ids + [expansion.token] * added, window.type_ids + [0] * added
        return Window(ids, type_ids, window.places, 0 if expansion.is_attended else added)


class Embedding(Embedder, TextEncoder):
    name = "embedding"
    heads = ("Model", "ModelWithProjection", "Encoder", "Stack")
    options = (*Embedder.options, "per_token")
    role = Role.EMBEDDER
    for_images = "image-embedding"

    @functools.cached_property
    def _token_vectors(self) -> str:
        graph = self.graph
        value = graph.extra_outputs.get(TOKEN_VECTORS) or next(iter(graph.outputs.values()))
        if graph.types[value].rank != 3:
            raise OctavoError("this model gives only a pooled vector, and none for each token")
        return value

    def request(self, options: Mapping[str, Any]) -> Request:
        request = super().request(options)
        if not checked_flag("per_token", options.get("per_token")):
            return request
        if options.get("dimensions") is not None or options.get("normalize"):
            raise OctavoError("per_token gives the vectors before pooling, which take no dimensions or normalize")
        return replace(request, token_output=self._token_vectors)

    def columns(self, options: Mapping[str, Any]) -> dict[str, ColumnType]:
        return {"vectors": Matrix()} if options.get("per_token") else super().columns(options)

    def results(self, items: Sequence[Item], request: Request) -> list[Any]:
        if request.token_output:
            return [item.outputs[0][0].copy() for item in items]
        return self.vectors([item.outputs[0] for item in items], request.options)


class SparseEmbedding(TextEncoder):
    """SPLADE: a weight for each word of the vocabulary, of which most are zero."""

    name = "sparse-embedding"
    heads: ClassVar[tuple[str, ...]] = ("ForMaskedLM",)
    options = ("max_active_dims",)
    result_columns = {"indices": Numbers(int), "values": Numbers(float)}
    role = Role.SPARSE
    pools = True

    @classmethod
    def fits_settings(cls, settings: TaskSettings, graph: Graph) -> bool:
        return Embedder.fits_settings(settings, graph)

    @property
    def dimension(self) -> int:
        return sizes.evaluate(self.graph.types[self.graph.extra_outputs[EMBEDDING]].shape[-1], {})

    def outputs(self) -> dict[str, str]:
        return {EMBEDDING: self.graph.extra_outputs[EMBEDDING]}

    def checked_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        most = self.settings.max_active_dims if options.get("max_active_dims") is None else options["max_active_dims"]
        checked = None if most is None else positive_integer("max_active_dims", most)
        return super().checked_options(options) | {"max_active_dims": checked}

    def by_window(
        self, arrays: Sequence[Array], batch: Sequence[ItemWindow], engine: Engine, threads: int
    ) -> list[Sequence[Array]]:
        """The indices and the values that are not zero."""
        return [(indices := np.flatnonzero(row != 0), row[indices]) for row in arrays[0]]

    def active(self, item: Item) -> tuple[Array, Array]:
        """An item's indices in order, and their values. Of equal values at the limit, the first are kept."""
        (indices, values), most = item.outputs[0], item.request.options["max_active_dims"]
        if most is None or len(values) <= most:
            return indices, values
        sizes = np.nan_to_num(np.abs(values), nan=np.inf)
        contenders = np.flatnonzero(sizes >= np.partition(sizes, -most)[-most])
        kept = np.sort(contenders[np.argsort(-sizes[contenders], kind="stable")[:most]])
        return indices[kept], values[kept]

    def results(self, items: Sequence[Item], request: Request) -> list[Any]:
        return [{"indices": indices.tolist(), "values": values.tolist()} for indices, values in map(self.active, items)]


class TokenWeights(SparseEmbedding):
    """SPLADE's inference-free queries: each different token of the text has its own fixed weight."""

    name = "token-weights"
    public_name = SparseEmbedding.name
    heads = ()
    output_ranks = (2,)
    pools = False

    @classmethod
    def fits_settings(cls, settings: TaskSettings, graph: Graph) -> bool:
        ids = next(spec.type for spec in graph.inputs.values() if spec.default is None)
        return graph.types[next(iter(graph.outputs.values()))].shape == ids.shape

    @functools.cached_property
    def dimension(self) -> int:
        return self.tokenizer.backend.get_vocab_size()

    def outputs(self) -> dict[str, str]:
        return self.outputs_of(self.graph)

    def by_window(
        self, arrays: Sequence[Array], batch: Sequence[ItemWindow], engine: Engine, threads: int
    ) -> list[Sequence[Array]]:
        found: list[Sequence[Array]] = []
        for weights, (item, place) in zip(arrays[0], batch, strict=True):
            indices, places = np.unique(np.array(item.windows[place].ids, np.int64), return_index=True)
            counts = weights[places] != 0
            found.append((indices[counts], weights[places][counts]))
        return found


class MultiVector(TextEncoder):
    """ColBERT: a vector for each token, but for those that the model skips, such as a document's punctuation."""

    name = "multi-vector"
    heads = ("Model",)
    options = ("dimensions", "normalize")
    result_columns = {"vectors": Matrix()}
    role = Role.MULTI_VECTOR
    per_token = True

    @classmethod
    def fits_settings(cls, settings: TaskSettings, graph: Graph) -> bool:
        shape = graph.types[graph.extra_outputs[TOKEN_VECTORS]].shape if TOKEN_VECTORS in graph.extra_outputs else ()
        return len(shape) == 3 and isinstance(shape[2], int)

    @property
    def dimension(self) -> int:
        return sizes.evaluate(self.graph.types[self.graph.extra_outputs[TOKEN_VECTORS]].shape[-1], {})

    def outputs(self) -> dict[str, str]:
        return {TOKEN_VECTORS: self.graph.extra_outputs[TOKEN_VECTORS]}

    def checked_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        self.check_dimensions(options)
        is_wanted = checked_flag("normalize", options.get("normalize"))
        if self.settings.normalized and not is_wanted and options.get("normalize") is not None:
            raise OctavoError("this model's vectors have unit length, so normalize cannot be false")
        return super().checked_options(options)

    @functools.cached_property
    def _filter(self) -> TokenFilter:
        return self.settings.token_filter or TokenFilter()

    def _is_scored(self, window: Window, route: str | None) -> Array:
        scored = np.ones(len(window.ids), bool)
        if (route or DOCUMENT) in self._filter.skipping_routes:
            scored &= ~np.isin(window.ids, self._filter.skipped)
        if route != QUERY and self._filter.kept:
            scored &= np.isin(window.ids, self._filter.kept)
        return scored

    def results(self, items: Sequence[Item], request: Request) -> list[Any]:
        kept = request.options.get("dimensions")
        found = [item.outputs[0][0][self._is_scored(item.windows[0], request.route), :kept] for item in items]
        # As in sentence-transformers, shortened vectors always get unit length.
        is_done = kept is None and (self.settings.normalized or not request.options.get("normalize"))
        return found if is_done else list(map(unit_rows, found))
