"""Static embedders, such as Model2Vec's: the mean of a table's rows for a text's tokens, with no transformer."""

from __future__ import annotations

import posixpath
from typing import Any

import torch

from octavo.errors import OctavoError
from octavo.interop.huggingface.repository import Repository
from octavo.interop.huggingface.tokenizer import load_tokenizer
from octavo.interop.huggingface.unread import report_weights


class StaticEmbedding(torch.nn.Module):  # type: ignore[misc]
    """The lookup alone. Mean pooling follows it, as it would a transformer."""

    def __init__(self, table: torch.Tensor) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding.from_pretrained(table)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"token_embeddings": self.embedding(input_ids)}


def load_static_embedding(repository: Repository, folder: str) -> tuple[StaticEmbedding, Any]:
    """The module and its tokenizer. Model2Vec may share rows among tokens, and weigh each token."""
    weights, tokenizer = repository.weights(folder), repository.path(posixpath.join(folder, "tokenizer.json"))
    name = next((name for name in ("embedding.weight", "embeddings") if name in weights), None)
    if name is None or tokenizer is None:
        raise OctavoError(f"the static embedder {repository.name} needs embedding.weight and a tokenizer.json")
    table = weights.pop(name).float()
    if name == "embeddings":
        table = table[weights.pop("mapping").long()] if "mapping" in weights else table
        table = table * weights.pop("weights").float()[:, None] if "weights" in weights else table
    report_weights(repository.name, weights)
    return StaticEmbedding(table), load_tokenizer(tokenizer, trust_remote_code=False)
