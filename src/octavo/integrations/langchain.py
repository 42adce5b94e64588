"""An embedder and a reranker for LangChain."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from octavo.errors import missing_extra
from octavo.integrations import _shared

try:
    from langchain_core.documents import BaseDocumentCompressor, Document
    from langchain_core.embeddings import Embeddings
    from pydantic import PrivateAttr
except ImportError as error:
    raise missing_extra("the LangChain adapter", "langchain", error) from error

__all__ = ["OctavoEmbeddings", "OctavoReranker"]


class OctavoEmbeddings(Embeddings):
    """LangChain embeddings from a compiled file or a Model. The other options are those of `predict`."""

    def __init__(
        self,
        model: _shared.Source,
        *,
        query_prompt: str | None = None,
        document_prompt: str | None = None,
        threads: int | None = None,
        **options: Any,
    ) -> None:
        self._embedder = _shared.Embedder(model, query_prompt, document_prompt, threads, **options)

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return self._embedder.documents(texts)

    def embed_query(self, text: str) -> list[float]:
        return self._embedder.query(text)


class OctavoReranker(BaseDocumentCompressor):
    """Gives copies of the `top_n` best documents, or of all for None, with `relevance_score` in their metadata."""

    top_n: int | None = 3
    _reranker: _shared.Reranker = PrivateAttr()

    def __init__(
        self, model: _shared.Source, *, top_n: int | None = 3, threads: int | None = None, **options: Any
    ) -> None:
        super().__init__(top_n=top_n)
        self._reranker = _shared.Reranker(model, threads, **options)

    def compress_documents(self, documents: Sequence[Document], query: str, callbacks: Any = None) -> list[Document]:
        best = self._reranker.best(query, [document.page_content for document in documents], self.top_n)
        return [
            documents[index].model_copy(update={"metadata": {**documents[index].metadata, "relevance_score": score}})
            for index, score in best
        ]
