"""What `predict` needs beside the graph. Importers fill it in, and the file stores it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from octavo.storage.image_settings import Preparation

# An embedding model's extra outputs, with and without a last Normalize module, and the extra input of one that
# leaves its prompt out of pooling.
EMBEDDING, UNNORMALIZED = "embedding", "unnormalized_embedding"
PROMPT_LENGTH = "prompt_length"


@dataclass(frozen=True)
class TaskSettings:
    """An entry's task, and how its inputs are prepared and its outputs read.

    `tokenizer` is a tokenizer.json with padding and truncation off. A vision model has `image` in its place.
    `pooling` and `normalized` only describe the graph, which does that work.
    """

    tokenizer: str | None = field(default=None, repr=False)
    task: str | None = None
    max_length: int | None = None
    pad_id: int = 0
    mask_id: int | None = None
    uses_token_types: bool = False
    truncates_left: bool = False
    labels: tuple[str, ...] = ()
    activation: str = "none"
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    pooling: tuple[str, ...] = ()
    normalized: bool = False
    image: Preparation | None = None
