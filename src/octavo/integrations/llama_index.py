"""An embedder and a reranker for LlamaIndex."""

from __future__ import annotations

import asyncio
from typing import Any

from octavo.errors import OctavoError, missing_extra
from octavo.integrations import _shared
from octavo.model import checksum_of

try:
    from llama_index.core.base.embeddings.base import BaseEmbedding
    from llama_index.core.postprocessor.types import BaseNodePostprocessor
    from llama_index.core.schema import MetadataMode, NodeWithScore, QueryBundle
    from pydantic import PrivateAttr
except ImportError as error:
    raise missing_extra("the LlamaIndex adapter", "llama-index", error) from error

__all__ = ["OctavoEmbedding", "OctavoReranker"]


class OctavoEmbedding(BaseEmbedding):
    """A LlamaIndex embedding from a compiled file or a Model. Other options are `predict`'s or its base's."""

    _embedder: _shared.Embedder = PrivateAttr()

    def __init__(
        self,
        model: _shared.Source,
        *,
        query_prompt: str | None = None,
        document_prompt: str | None = None,
        threads: int | None = None,
        **options: Any,
    ) -> None:
        inherited = {name: options.pop(name) for name in BaseEmbedding.model_fields if name in options}
        embedder = _shared.Embedder(model, query_prompt, document_prompt, threads, **options)
        # LlamaIndex keys its ingestion cache by these fields, so the name must tell models and options apart.
        name = repr((checksum_of(embedder.model)[:16], query_prompt, document_prompt, sorted(options.items())))
        super().__init__(**{"model_name": name, "embed_batch_size": 512, **inherited})
        self._embedder = embedder

    @classmethod
    def class_name(cls) -> str:
        return "OctavoEmbedding"

    def _get_query_embedding(self, query: str) -> list[float]:
        return self._embedder.query(query)

    def _get_text_embedding(self, text: str) -> list[float]:
        return self._embedder.documents([text])[0]

    def _get_text_embeddings(self, texts: list[str]) -> list[list[float]]:
        return self._embedder.documents(texts)

    async def _aget_query_embedding(self, query: str) -> list[float]:
        return await asyncio.to_thread(self._get_query_embedding, query)

    async def _aget_text_embedding(self, text: str) -> list[float]:
        return await asyncio.to_thread(self._get_text_embedding, text)

    async def _aget_text_embeddings(self, texts: list[str]) -> list[list[float]]:
        return await asyncio.to_thread(self._get_text_embeddings, texts)


class OctavoReranker(BaseNodePostprocessor):
    """Gives the `top_n` best nodes, or all for None, with the reranker's scores."""

    top_n: int | None = 3
    _reranker: _shared.Reranker = PrivateAttr()

    def __init__(
        self, model: _shared.Source, *, top_n: int | None = 3, threads: int | None = None, **options: Any
    ) -> None:
        super().__init__(top_n=top_n)
        self._reranker = _shared.Reranker(model, threads, **options)

    @classmethod
    def class_name(cls) -> str:
        return "OctavoReranker"

    def _postprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        if query_bundle is None:
            raise OctavoError("reranking needs a query")
        texts = [node.node.get_content(metadata_mode=MetadataMode.EMBED) for node in nodes]
        best = self._reranker.best(query_bundle.query_str, texts, self.top_n)
        return [NodeWithScore(node=nodes[index].node, score=score) for index, score in best]
