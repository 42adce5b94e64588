"""Embedders with no transformer: Model2Vec's table of vectors, and SPLADE's weights for inference-free queries."""

from __future__ import annotations

import posixpath
from typing import Any

import torch

from octavo.errors import OctavoError
from octavo.interop.huggingface.own_module import OwnModule
from octavo.interop.huggingface.repository import Repository
from octavo.interop.huggingface.sentence_files import SentenceModule
from octavo.interop.huggingface.tokenizer import find_tokenizer, load_tokenizer
from octavo.interop.huggingface.unread import report_weights


class StaticEmbedding(OwnModule):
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


class TokenWeights(OwnModule):
    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(weight)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> dict[str, torch.Tensor]:
        weights = self.weight.gather(0, input_ids.flatten())  # not a lookup, whose table would be rounded
        return {"token_weights": weights.view_as(input_ids)}


def load_token_weights(repository: Repository, module: SentenceModule) -> tuple[TokenWeights, Any]:
    """The module and its tokenizer. Some checkpoints keep the weights by token, in idf.json."""
    tokenizer = find_tokenizer(repository, module.path)
    if tokenizer is None:
        raise OctavoError(f"the module {module.path!r} of {repository.name} has no tokenizer")
    size, file = len(tokenizer.get_vocab()), str(module.config.get("path") or "")
    if file.endswith(".json"):
        by_token = repository.settings("idf.json")
        if by_token is None:
            raise OctavoError(f"{repository.name} keeps its query weights in JSON, and has no idf.json")
        weight = torch.zeros(size)
        for token, value in zip(tokenizer.convert_tokens_to_ids(list(by_token)), by_token.values(), strict=True):
            weight[token] = value
        return TokenWeights(weight), tokenizer
    weights = repository.weights(module.path)
    if "weight" not in weights or weights["weight"].shape != (size,):
        raise OctavoError(f"the module {module.path!r} of {repository.name} needs a weight for each of its tokens")
    weight = weights.pop("weight").float()
    report_weights(repository.name, weights)
    return TokenWeights(weight), tokenizer
